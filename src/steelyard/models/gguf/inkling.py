"""Inkling 2 with looped layers, as llama.cpp's converter writes it."""

from typing import Any

from steelyard.models.config import Config
from steelyard.models.gguf import Gguf, expert_keys, per_layer

_GATES = {"down_proj": "down", "forget_gate_proj": "forget", "message_gate_proj": "gain"}
_MESSAGES = {"q": "q", "k": "k", "v": "v", "mlp": "ffn"}
_MODULES = {
    "model.embed_tokens.embed_norm": "token_embd_norm",
    "model.final_input.query": "output_res_query.weight",
    "attention_input.query": "attn_res_query.weight",
    "mlp_input.query": "ffn_res_query.weight",
    "message_input.query": "loop_msg_query.weight",
    "post_attention_convolution.conv1d": "attn_post_conv",
    "post_mlp_convolution.conv1d": "ffn_post_conv",
    "self_attn.q_proj.norm.scale": "attn_q_clip.weight",
    "self_attn.o_proj.linear": "attn_output",
    "self_attn.o_proj.gate_proj": "attn_gate",
    "self_attn.sink_proj": "attn_sink_proj",
    "self_attn.relative_position_bias.linear": "attn_rel",
    "self_attn.relative_position_bias.norm.scale": "attn_rel_clip.weight",
    "self_attn.relative_position_bias.proj": "attn_rel_bias.weight",
    **{f"{x}_input_layernorm": f"attn_{x}_inp_norm" for x in "qkv"},
    **{f"self_attn.{x}_proj.linear": f"attn_{x}" for x in "qkv"},
    **{f"self_attn.{x}_proj.sconv.conv1d": f"attn_{x}_conv" for x in "kv"},
    **{f"self_attn.{x}_proj.sconv.weight_proj": f"attn_{x}_conv_proj" for x in "kv"},
    **{f"{x}_message_gate.{gate}": f"loop_{_MESSAGES[x]}_ctrl_{_GATES[gate]}" for x in _MESSAGES for gate in _GATES},
}
_COUNTS = {
    "unpadded_vocab_size": "vocab_size_unpadded",
    "head_dim": "attention.key_length",
    "swa_head_dim": "attention.key_length_swa",
    "sliding_window_size": "attention.sliding_window",
    "d_rel": "attention.relative_length",
    "rel_extent": "attention.relative_extent",
    "log_scaling_n_floor": "attention.log_scale_floor",
    "conv_kernel_size": "shortconv.l_cache",
    "n_layers_per_attn_res_block": "attn_res.block_size",
    "loop_layer_index_start": "loop.start",
    "loop_layer_index_end": "loop.end",
    "loop_num_passes": "loop.count",
    "loop_gate_rank": "loop.gate_rank",
}
_NUMBERS = {
    "qk_l2_clip_threshold": "attention.qk_clip",
    "rel_l2_clip_threshold": "attention.relative_clip",
    "route_scale": "expert_weights_scale",
    "mlp_gate_softcap": "activation.situ_beta",
    "mlp_up_softcap": "activation.situ_linear_beta",
    "final_logit_softcapping": "final_logit_softcapping",
}
_HEADS = {"num_attention_heads": "attention.head_count", "num_key_value_heads": "attention.head_count_kv"}


def _read(keys: Config) -> dict[str, Any]:
    slides = per_layer(keys, "attention.sliding_window_pattern")
    values: dict[str, Any] = {ours: keys.count(key) for ours, key in _COUNTS.items()}
    values |= {ours: keys.number(key) for ours, key in _NUMBERS.items()}
    values |= expert_keys(keys, "moe_intermediate_size", sigmoid=True)
    values["log_scaling_alpha"] = keys.number("attention.log_scale_alpha", above=-1)
    values["layer_types"] = ["hybrid_sliding" if flag else "hybrid" for flag in slides]
    keys.require("attention.value_length", values["head_dim"], "keys and values have one size")
    keys.require("attention.value_length_swa", values["swa_head_dim"], "keys and values have one size")
    for ours, key in _HEADS.items():
        for flag, count in zip(slides, per_layer(keys, key), strict=True):
            if values.setdefault(f"swa_{ours}" if flag else ours, count) != count:
                raise keys.refuse(key, "the same in all layers with a window, and in all without")
    return values


INKLING2_LOOP = Gguf("inkling2_loop", _read, _MODULES)
