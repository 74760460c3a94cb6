"""Laguna: layers that differ in window, RoPE and number of heads, a softplus gate on attention, and experts."""

from dataclasses import replace
from functools import cache

from steelyard.blocks.attention import OutputGate
from steelyard.blocks.decoder import Block, Decoder
from steelyard.blocks.experts import Experts
from steelyard.models.config import Config
from steelyard.models.family import Family
from steelyard.models.gguf.laguna import GGUF
from steelyard.models.parts.dense import Parts, layer_kinds, layer_windows
from steelyard.models.parts.rope import kind_rope
from steelyard.models.parts.sparse import MAX_EXPERTS, corrected_router, routed_experts
from steelyard.spec.weights import Linear

DEFAULTS = {
    "vocab_size": 100352,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 40,
    "num_attention_heads": 48,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "gating": True,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_ROPES = {
    "full_attention": {"rope_theta": 5e5, "partial_rotary_factor": 0.5},
    "sliding_attention": {"rope_theta": 1e4, "partial_rotary_factor": 1.0},
}
_RELEASED_NAMES = ((r"\.gate\.e_score", ".experts.e_score"), (r"\.shared_experts\.", ".shared_expert."))


def experts(parts: Parts, name: str) -> Experts:
    config = parts.config
    config.require("moe_router_logit_softcapping", 0, "a cap on the router's scores is not supported")
    config.require("moe_apply_router_weight_on_input", False, "`transformers` does not run it either")
    count = config.count("num_experts", most=MAX_EXPERTS)
    return Experts(
        parts.norm(f"{name}.post_attention_layernorm"),
        corrected_router(parts, f"{name}.mlp.gate", count),
        routed_experts(parts, f"{name}.mlp.experts", count, config.count("moe_intermediate_size")),
        parts.feed_forward(f"{name}.mlp.shared_experts", config.count("shared_expert_intermediate_size")),
    )


def describe(config: Config) -> Decoder:
    routing = {"routed_scaling_factor": config.number("moe_routed_scaling_factor", 1), "norm_topk_prob": True}
    config = config.with_values(**routing, n_group=1, topk_group=1)
    parts = Parts(config)
    windows = layer_windows(config, lambda _: False)
    kinds = layer_kinds(config, "mlp_layer_types", ("dense", "sparse"), lambda index: "sparse" if index else "dense")
    heads = config.counts("num_attention_heads_per_layer") or [config.count("num_attention_heads")] * config.layers
    if len(heads) != config.layers:
        raise config.refuse("num_attention_heads_per_layer", f"a list for each of the {config.layers} layers")
    per_head = config.values["gating"] is True or config.choice("gating", ("per-head", "per-element")) == "per-head"
    bias = config.flag("attention_bias")

    @cache
    def parts_of(windowed: bool, count: int) -> Parts:
        layer_config = kind_rope(config, "sliding_attention" if windowed else "full_attention", _ROPES)
        return Parts(layer_config.with_values(num_attention_heads=count), partial_rope=True)

    def layer(name: str, index: int) -> tuple[Block, ...]:
        own = parts_of(windows[index] is not None, heads[index])
        attention = own.attention(name, windows[index], qkv_bias=bias, out_bias=bias, head_norms=True)
        gated = own.heads[0].widened(1) if per_head else own.heads[0]
        gate = OutputGate(Linear.named(f"{name}.self_attn.g_proj", gated, parts.hidden), "softplus")
        return replace(attention, output_gate=gate), parts.mlp(name) if kinds[index] == "dense" else experts(
            parts, name
        )

    context = parts_of(all(windows), heads[0]).rope[1]
    return replace(parts.decoder(layer, context), spellings=(_RELEASED_NAMES,))


LAGUNA = Family("laguna", describe, DEFAULTS, GGUF)
