"""The blocks that families with multi-head latent attention share, read from DeepSeek's config keys."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from steelyard.blocks.decoder import Block, Decoder
from steelyard.blocks.experts import Experts
from steelyard.blocks.latent_attention import LatentAttention, QueryLatent
from steelyard.models.config import Config
from steelyard.models.parts.dense import MAX_HEAD_SIZE, Parts
from steelyard.models.parts.rope import read_rope, rope_settings
from steelyard.models.parts.sparse import MAX_EXPERTS, routed_experts
from steelyard.spec.ops import Router
from steelyard.spec.rope import Rope, yarn_magnitude
from steelyard.spec.state import PagedCache
from steelyard.spec.weights import Axis, Linear, RmsNorm, Sharding

INNER_EPS = 1e-6  # the norms inside attention do not follow rms_norm_eps

ReadRouter = Callable[[Parts, str, int], Router]


def rope_head_dim(config: Config) -> int:
    """The channels of a head that RoPE turns."""
    channels = config.count("qk_rope_head_dim", most=MAX_HEAD_SIZE)
    if channels % 2:
        raise config.refuse("qk_rope_head_dim", "even, since RoPE turns pairs of channels")
    return channels


def _softmax_mscale(config: Config) -> float:
    """YaRN's factor on the softmax scale, from `mscale_all_dim`. It covers the channels without RoPE too."""
    settings = rope_settings(config)
    if settings.values["rope_type"] in (None, "default") or not settings.values.get("mscale_all_dim"):
        return 1.0
    return yarn_magnitude(settings.number("factor"), settings.number("mscale_all_dim")) ** 2


def _splits_kv_b(config: Config) -> bool:
    """Whether a converter has stored the halves of `kv_b` that make keys and values apart."""
    if config.from_mlx:
        return any(name.endswith(".embed_q.weight") for name in config.names)
    return config.from_gguf and config.flag("split_kv_b")


@dataclass(frozen=True)
class LatentParts(Parts):
    interleaved: bool = True
    expert_count_aliases: tuple[str, ...] = ()  # the keys that overrule n_routed_experts in this family
    inner_eps: float = INNER_EPS
    has_rope: bool = True

    @cached_property
    def rope(self) -> tuple[Rope, int]:
        return read_rope(self.config, rope_head_dim(self.config), self.interleaved)

    def latent_attention(self, layer: str) -> LatentAttention:
        config = self.config
        name = f"{layer}.self_attn"
        bias = config.flag("attention_bias")
        nope_dim = config.count("qk_nope_head_dim", most=MAX_HEAD_SIZE)
        value_dim = config.count("v_head_dim", most=MAX_HEAD_SIZE)
        heads = Axis("heads", config.count("num_attention_heads"), split=Sharding.REFUSE)
        turned = rope_head_dim(config) if self.has_rope else 0
        queries = heads.widened(nope_dim + turned)
        latent = Axis.replicated("latent", config.count("kv_lora_rank"))
        entry = Axis("latent and key", 1, latent.size + turned, Sharding.REPLICATE)

        if config.has("q_lora_rank"):
            q_rank = Axis.replicated("query latent", config.count("q_lora_rank"))
            down = Linear.named(f"{name}.q_a_proj", q_rank, self.hidden, bias=bias)
            q_latent = QueryLatent(down, RmsNorm.named(f"{name}.q_a_layernorm", q_rank, self.inner_eps))
            q = Linear.named(f"{name}.q_b_proj", queries, q_rank)
        else:
            q_latent = None
            q = Linear.named(f"{name}.q_proj", queries, self.hidden)

        kv_b: tuple[Linear, ...] = (Linear.named(f"{name}.kv_b_proj", heads.widened(nope_dim + value_dim), latent),)
        if _splits_kv_b(config):
            kv_b = (
                Linear.named(f"{name}.k_b_proj", heads, latent, Axis.replicated("key", nope_dim)),
                Linear.named(f"{name}.v_b_proj", heads, Axis.replicated("value", value_dim), latent),
            )

        return LatentAttention(
            norm=self.norm(f"{layer}.input_layernorm"),
            q_latent=q_latent,
            q=q,
            kv=Linear.named(f"{name}.kv_a_proj_with_mqa", entry, self.hidden, bias=bias),
            kv_norm=RmsNorm.named(f"{name}.kv_a_layernorm", latent, self.inner_eps),
            kv_b=kv_b,
            o=Linear.named(f"{name}.o_proj", self.hidden, heads.widened(value_dim), bias=bias),
            rope=self.rope[0] if self.has_rope else None,
            cache=PagedCache(name, entry, planes=1),
            scale=queries.width**-0.5 * (_softmax_mscale(config) if self.has_rope else 1),
        )

    def experts(self, layer: str, router: ReadRouter, bias: bool = False) -> Experts:
        """Routed and shared experts. The shared ones are stored as one MLP, and only it can have biases."""
        config = self.config
        name = f"{layer}.mlp"
        count = config.count(config.first(*self.expert_count_aliases, "n_routed_experts"), most=MAX_EXPERTS)
        width = config.count("moe_intermediate_size")
        shared = config.count("n_shared_experts", 0, least=0)
        if bias and not shared:
            raise config.refuse("mlp_bias", "false where n_shared_experts is 0")
        return Experts(
            self.norm(f"{layer}.post_attention_layernorm"),
            router(self, f"{name}.gate", count),
            routed_experts(self, f"{name}.experts", count, width),
            self.feed_forward(f"{name}.shared_experts", shared * width, bias) if shared else None,
        )

    def decoder(self, layer: Callable[[str, int], tuple[Block, ...]], context: int | None = None) -> Decoder:
        """The decoder, ignoring two things that `transformers` leaves in checkpoints and never runs."""
        decoder = super().decoder(layer, context)
        ignored = [*decoder.ignored, r"model\.layers\.61\."]  # V3's prediction layer, whatever the config says
        if not self.config.count("n_shared_experts", 0, least=0):
            ignored.append(r"\.shared_experts\.")  # an MLP of no width
        return replace(decoder, ignored=tuple(ignored))
