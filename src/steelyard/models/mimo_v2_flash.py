"""MiMo-V2-Flash: short windows with sinks between layers of full attention, values narrower than keys, and experts."""

from dataclasses import replace

from steelyard.blocks.decoder import Block, Decoder
from steelyard.blocks.experts import Experts
from steelyard.models.config import Config
from steelyard.models.family import Family
from steelyard.models.gguf.mimo import GGUF
from steelyard.models.parts.dense import Parts, layer_kinds, layer_windows
from steelyard.models.parts.mimo_attention import attention, layer_parts
from steelyard.models.parts.sparse import MAX_EXPERTS, corrected_router, routed_experts

DEFAULTS = {
    "vocab_size": 152576,
    "hidden_size": 4096,
    "intermediate_size": 16384,
    "num_hidden_layers": 48,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 192,
    "v_head_dim": 128,
    "attention_value_scale": 0.707,
    "sliding_window": 129,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "norm_topk_prob": True,
    "topk_group": 1,
}
_RELEASED = ((r"\.sinks$", ".attention_sink_bias"),)


def _refuse_other_patterns(config: Config, **flags: list[bool]) -> None:
    """The released config has its own keys for the kinds of layer. `transformers` ignores them, so they must agree."""
    for key, ours in flags.items():
        if config.has(key) and config.counts(key)[: config.layers] != ours:
            raise config.refuse(key, "in agreement with layer_types and mlp_layer_types, or with their defaults")


def describe(config: Config) -> Decoder:
    if config.has("sliding_window_size"):  # which leaves out the token itself
        config = config.with_values(sliding_window=config.count("sliding_window_size") + 1)
    parts = Parts(config)
    config.require("layernorm_epsilon", parts.eps, "`transformers` reads only rms_norm_eps")
    config.require("n_shared_experts", 0, "this family has none")
    windows = layer_windows(config, lambda index: index > 0 and (index + 1) % 6 > 0)
    windowed = [window is not None for window in windows]
    kinds = layer_kinds(config, "mlp_layer_types", ("dense", "sparse"), lambda index: "sparse" if index else "dense")
    _refuse_other_patterns(config, hybrid_layer_pattern=windowed, moe_layer_freq=[kind == "sparse" for kind in kinds])
    parts_of = {kind: layer_parts(config, kind) for kind in set(windowed)}
    count = config.count(config.first("num_local_experts", "n_routed_experts"), most=MAX_EXPERTS)

    def experts(name: str) -> Experts:
        routed = routed_experts(parts, f"{name}.mlp.experts", count, config.count("moe_intermediate_size"))
        router = corrected_router(parts, f"{name}.mlp.gate", count)
        return Experts(parts.norm(f"{name}.post_attention_layernorm"), router, routed)

    def layer(name: str, index: int) -> tuple[Block, ...]:
        feed_forward = parts.mlp(name) if kinds[index] == "dense" else experts(name)
        return attention(parts_of[windowed[index]], name, windows[index]), feed_forward

    decoder = parts.decoder(layer, parts_of[all(windowed)].rope[1])
    return replace(decoder, ignored=(*decoder.ignored, r"^model\.mtp\."), spellings=(_RELEASED,))


# The released config has an attention_chunk_size, which `transformers` gives to no layer.
MIMO_V2_FLASH = Family("mimo_v2_flash", describe, DEFAULTS, GGUF, attention_chunk_size=True)
