"""Muse Glimmer as llama.cpp writes it."""

from typing import Any

from steelyard.models.config import Config
from steelyard.models.gguf import Gguf, plain_keys, window_keys
from steelyard.models.gguf.rope import refuse_window_rope

_MODULES = {
    "self_attn.gate_proj": "attn_gate",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


def _read(keys: Config) -> dict[str, Any]:
    """A file does not say which layers have RoPE. As in llama.cpp, they are those with a window."""
    refuse_window_rope(keys)
    windows = window_keys(keys, period=4)
    head = {
        "output_multiplier": keys.number("logit_scale"),
        "final_logit_softcapping": keys.number("final_logit_softcapping"),
    }
    thetas = [int(kind == "sliding_attention") for kind in windows["layer_types"]]
    return plain_keys(keys) | windows | head | {"layer_rope_theta": thetas}


GGUF = Gguf("muse-glimmer", _read, _MODULES)
