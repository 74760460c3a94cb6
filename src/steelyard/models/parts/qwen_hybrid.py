"""What Qwen3-Next and Qwen3.5 share: gated delta nets between layers of gated attention."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from steelyard.blocks.decoder import Block, Decoder
from steelyard.blocks.delta_net import DeltaNet, Projections
from steelyard.blocks.experts import Experts
from steelyard.models.config import Config
from steelyard.models.drafts.mtp import PredictionLayer
from steelyard.models.gguf import plain_keys
from steelyard.models.parts.dense import Parts, activation, layer_kinds
from steelyard.models.parts.recurrent import ATTENTION, RECURRENT, decay, quotient, state_format
from steelyard.models.parts.sparse import routed_experts, softmax_router
from steelyard.spec.formats import Format
from steelyard.spec.ops import Convolution
from steelyard.spec.state import FixedState
from steelyard.spec.weights import Axis, Linear, RmsNorm, Role, Sharding, Weight

MAX_SERVED = 256  # value heads for each key head

DEFAULTS = {
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}

GGUF_MODULES = {
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
}


@dataclass(frozen=True)
class HybridParts(Parts):
    """Builds the blocks of a Qwen hybrid. A delta net is placed by key head, with the value heads that each serves."""

    tiled: bool = False  # see GatedDeltaRule
    gate_format: Format | None = None  # usual for the decay's rate and the gated norm, where not the config's dtype

    @classmethod
    def of(cls, config: Config, tiled: bool = False, gate_format: Format | None = None) -> Self:
        # Prediction layers may store their experts in the other way, so they must not choose ours.
        config = replace(config, names={name for name in config.names if not name.startswith("mtp.")})
        offset = 0.0 if config.from_gguf or config.from_mlx else 1.0  # their converters have added it
        return cls(config, norm_offset=offset, partial_rope=True, tiled=tiled, gate_format=gate_format)

    @classmethod
    def of_prediction_layer(cls, config: Config) -> Self:
        """The same, where only that layer's own tensors choose."""
        own = {name for name in config.names if config.from_gguf or "mtp." in name}
        return replace(cls.of(config), config=replace(config, names=own))

    @cached_property
    def keys(self) -> Axis:
        heads = self.config.count("linear_num_key_heads")
        size = self.config.count("linear_key_head_dim")
        return Axis("delta net key heads", heads, size, Sharding.REFUSE)

    def _of_value_heads(self, width: int) -> Axis:
        served = quotient(self.config, "linear_num_value_heads", "linear_num_key_heads")
        if served > MAX_SERVED:
            raise self.config.refuse("linear_num_value_heads", f"at most {MAX_SERVED} for each key head")
        if self.tiled:
            return Axis.fused("value heads", *[self.keys.widened(width)] * served)
        return self.keys.widened(served * width)

    @cached_property
    def value_heads(self) -> Axis:
        return self._of_value_heads(1)

    @cached_property
    def values(self) -> Axis:
        return self._of_value_heads(self.config.count("linear_value_head_dim"))

    @cached_property
    def qkv(self) -> Axis:
        return Axis.fused("queries, keys and values", self.keys, self.keys, self.values)

    def apart(self, name: str, role: Role, **outputs: Axis) -> Projections:
        """Projections that each have their own matrix."""
        linears = (Linear.named(f"{name}.in_proj_{x}", axis, self.hidden, role=role) for x, axis in outputs.items())
        return Projections(tuple(linears))

    def together(self, name: str, role: Role, *pieces: Axis, by_head: bool) -> Projections:
        """Projections that are fused into one matrix."""
        alternating = self.keys.widened(sum(piece.width for piece in pieces))
        outputs = alternating if by_head else Axis.fused("projections", *pieces)
        return Projections((Linear.named(name, outputs, self.hidden, role=role),), pieces, by_head)

    def delta_net(self, layer: str, qkv_and_gate: Projections, beta_and_dt: Projections) -> DeltaNet:
        config = self.config
        name = f"{layer}.linear_attn"
        norm = self.norm(f"{layer}.input_layernorm")
        key, value = (Axis.replicated("head", config.count(f"linear_{x}_head_dim")) for x in ("key", "value"))
        return DeltaNet(
            norm,
            qkv_and_gate,
            beta_and_dt,
            Convolution.named(f"{name}.conv1d", self.qkv, config.count("linear_conv_kernel_dim"), activation(config)),
            decay(config, name, self.value_heads, self.gate_format),
            FixedState(name, (self.value_heads, key, value), state_format(config, "mamba_ssm_dtype")),
            self.tiled,
            # The one norm that scales by weight, and not by (1 + weight).
            RmsNorm(Weight(f"{name}.norm.weight", (value,), usual_format=self.gate_format), norm.eps),
            Linear.named(f"{name}.out_proj", self.hidden, self.values),
        )

    def experts(self, layer: str, count: int, renormalize: bool = True, stacked: bool = False) -> Experts:
        config = self.config
        name = f"{layer}.mlp"
        return Experts(
            self.norm(f"{layer}.post_attention_layernorm"),
            softmax_router(self, f"{name}.gate", count, renormalize),
            routed_experts(self, f"{name}.experts", count, config.count("moe_intermediate_size"), stacked=stacked),
            self.feed_forward(f"{name}.shared_expert", config.count("shared_expert_intermediate_size")),
            Linear.named(f"{name}.shared_expert_gate", Axis.replicated("gate", 1), self.hidden, role=Role.SENSITIVE),
        )

    def gated_attention(self, layer: str) -> Block:
        bias = self.config.flag("attention_bias")
        return self.attention(layer, qkv_bias=bias, out_bias=bias, head_norms=True, gated=True)

    def hybrid(
        self,
        projections: Callable[["HybridParts", str], tuple[Projections, Projections]],
        feed_forward: Callable[["HybridParts", str, int], Block],
    ) -> Decoder:
        """The whole model. The families differ in how they store a delta net's projections, and in their MLPs."""
        interval = self.config.count("full_attention_interval", 4)

        def usual_kind(index: int) -> str:
            return RECURRENT if (index + 1) % interval else ATTENTION

        kinds = layer_kinds(self.config, "layer_types", (RECURRENT, ATTENTION), usual_kind)

        def mixer(layer: str, kind: str) -> Block:
            if kind == ATTENTION:
                return self.gated_attention(layer)
            return self.delta_net(layer, *projections(self, f"{layer}.linear_attn"))

        decoder = self.decoder(lambda name, index: (mixer(name, kinds[index]), feed_forward(self, name, index)))
        return replace(decoder, ignored=(*decoder.ignored, r"^(model\.)?mtp\."))


def prediction_layer(feed_forward: Callable[[HybridParts, str, int], Block], config: Config) -> PredictionLayer:
    parts = HybridParts.of_prediction_layer(config)
    if config.from_gguf:
        layer = parts.layer_after_last
        return PredictionLayer.in_layer(parts, layer, parts.gated_attention(layer), feed_forward(parts, layer, 0))
    blocks = parts.gated_attention("mtp.layers.0"), feed_forward(parts, "mtp.layers.0", 0)
    return PredictionLayer.named(
        parts, blocks, "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"
    )


def stores_in_gguf(config: Config, module: str) -> bool:
    return config.from_gguf and any(name.endswith(f".{module}.weight") for name in config.names)


def read_gguf(keys: Config) -> dict[str, Any]:
    values = plain_keys(keys) | {
        "linear_conv_kernel_dim": keys.count("ssm.conv_kernel"),
        "linear_key_head_dim": keys.count("ssm.state_size"),
        "linear_value_head_dim": quotient(keys, "ssm.inner_size", "ssm.time_step_rank"),
        "linear_num_key_heads": keys.count("ssm.group_count"),
        "linear_num_value_heads": keys.count("ssm.time_step_rank"),
        "full_attention_interval": keys.count("full_attention_interval", 4),
        "attention_bias": any(name.endswith(".attn_q.bias") for name in keys.names),
    }
    if flags := keys.counts("attention.recurrent_layers"):
        layers = keys.count("block_count") - keys.count("nextn_predict_layers", 0, least=0)
        values["layer_types"] = [RECURRENT if flag else ATTENTION for flag in flags[:layers]]
    return values


def read_gguf_with_experts(keys: Config) -> dict[str, Any]:
    return read_gguf(keys) | {
        "num_experts": keys.count("expert_count"),
        "num_experts_per_tok": keys.count("expert_used_count"),
        "moe_intermediate_size": keys.count("expert_feed_forward_length"),
        "shared_expert_intermediate_size": keys.count("expert_shared_feed_forward_length"),
    }
