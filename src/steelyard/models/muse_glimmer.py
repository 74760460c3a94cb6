"""Muse Glimmer: Gemma's norms around each branch, a gate on attention, and no RoPE in one layer of four."""

from dataclasses import replace

from steelyard.blocks.attention import Attention, OutputGate
from steelyard.blocks.decoder import Block, Decoder
from steelyard.blocks.mlp import Mlp
from steelyard.blocks.rescale import UnitRms
from steelyard.models.config import Config
from steelyard.models.family import Family
from steelyard.models.gguf.muse_glimmer import GGUF
from steelyard.models.parts.dense import Parts, activation, layer_windows
from steelyard.spec.weights import Linear, RmsNorm

DEFAULTS = {
    "vocab_size": 202048,
    "hidden_size": 6656,
    "intermediate_size": 19968,
    "num_hidden_layers": 52,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "hidden_activation": "silu",
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "post_norm_eps": 1e-8,
    "sliding_window": 2048,
    "final_logit_softcapping": 20.0,
    "qk_scale_factor": 3.87,
    "output_multiplier": 0.19611613513818404,
    "eos_token_id": 200001,
}


def post_norm(parts: Parts, name: str) -> RmsNorm:
    return replace(parts.norm(name), eps=parts.config.number("post_norm_eps"))


def attention(parts: Parts, name: str, window: int | None, turns: bool) -> Attention:
    config = parts.config
    bias = config.flag("attention_bias")
    block = replace(
        parts.attention(name, window, qkv_bias=bias, out_bias=bias, head_norms=config.from_gguf),
        rope=parts.rope[0] if turns else parts.still_rope,
        post_norm=post_norm(parts, f"{name}.post_attention_layernorm"),
        output_gate=OutputGate(Linear.named(f"{name}.self_attn.gate_proj", parts.heads[0], parts.hidden)),
    )
    if config.from_gguf:  # whose norms of q and k hold qk_scale_factor
        return block
    # The norm of q and k has no weight, so it commutes with RoPE but for the magnitude.
    gain = parts.rope[0].magnitude ** 2 if turns else 1
    return replace(block, late_norm_eps=parts.eps * gain, scale=block.scale * gain * config.number("qk_scale_factor"))


def describe(config: Config) -> Decoder:
    config = config.with_values(hidden_act=activation(config, "hidden_activation"))
    parts = Parts(config, norm_offset=0.0 if config.from_gguf else 1.0, interleaved=config.from_gguf)
    usual = [(config.layers - 1 - index) % 4 for index in range(config.layers)]
    windows = layer_windows(config, lambda index: usual[index] != 0)
    thetas = config.numbers("layer_rope_theta", config.layers, above=-1) if config.has("layer_rope_theta") else usual

    def layer(name: str, index: int) -> tuple[Block, ...]:
        matrices = parts.feed_forward(f"{name}.mlp", config.count("intermediate_size"))
        after = post_norm(parts, f"{name}.post_feedforward_layernorm")
        mlp = Mlp(parts.norm(f"{name}.pre_feedforward_layernorm"), matrices, after)
        embedding_norm = () if index else (UnitRms(parts.eps),)
        return *embedding_norm, attention(parts, name, windows[index], turns=thetas[index] != 0), mlp

    whole = parts.decoder(layer).with_lm_head(
        norm=replace(parts.norm("model.norm"), offset=0.0),
        logit_scale=config.number("output_multiplier"),
        soft_cap=config.number("final_logit_softcapping"),
    )
    return replace(whole, ignored=(*whole.ignored, r"^model\.vision_(adapter|projection)\."))


MUSE_GLIMMER = Family("muse_glimmer_text", describe, DEFAULTS, GGUF, wrapped_in=("muse_glimmer",))
