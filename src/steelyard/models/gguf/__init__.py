"""GGUF's names for what `transformers` calls otherwise: tensors, and config keys."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from steelyard.blocks.decoder import Decoder
from steelyard.models.config import MAX_LAYERS, Config
from steelyard.models.gguf.generation import generation_config as generation_config
from steelyard.models.gguf.generation import sampling_written as sampling_written
from steelyard.models.gguf.rope import rope_keys, with_released_magnitude

# By module. A name that ends in neither .weight nor .bias is given whole, with its GGUF suffix.
_MODULES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "enorm": "nextn.enorm",
    "hnorm": "nextn.hnorm",
    "eh_proj": "nextn.eh_proj",
    "shared_head.norm": "nextn.shared_head_norm",
    "mlp.gate": "ffn_gate_inp",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "mlp.experts.down_proj": "ffn_down_exps.weight",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
} | {
    f"mlp.{where}{matrix}_proj": f"ffn_{matrix}{suffix}"
    for matrix in ("gate", "up", "down")
    for where, suffix in {
        "": "",
        "experts.{}.": "_exps",
        "shared_expert.": "_shexp",
        "shared_experts.": "_shexp",
    }.items()
}
_NAME = re.compile(r"(?:\w+\.layers\.(\d+)\.)?(.+?)(\.weight|\.bias)?")

RMS_EPSILON = "attention.layer_norm_rms_epsilon"
LAYER_NORM_EPSILON = "attention.layer_norm_epsilon"

_SIGMOID = 2  # as a gating function; 0 leaves it to the family


def plain_keys(keys: Config) -> dict[str, Any]:
    """The widths that most families have. It refuses the keys that would make the model another one."""
    heads = keys.count("attention.head_count")
    head_size = keys.count("attention.key_length", keys.count("embedding_length") // heads)
    turned = keys.count("rope.dimension_count", head_size)
    for key in ("attention.value_length", "attention.key_length_swa", "attention.value_length_swa"):
        keys.require(key, head_size, "all heads have one size in this family")
    keys.require("rope.dimension_count_swa", turned, "RoPE turns as many channels in every layer of this family")
    keys.require("rope.scaling.yarn_log_multiplier", 0, "this family has no use for it")
    return {
        "num_attention_heads": heads,
        "num_key_value_heads": keys.count("attention.head_count_kv", heads),
        "head_dim": head_size,
        "intermediate_size": keys.values.get("feed_forward_length"),
        "partial_rotary_factor": turned / head_size,
        "rope_parameters": rope_keys(keys),
    }


def expert_keys(keys: Config, width_key: str, sigmoid: bool = False) -> dict[str, Any]:
    """The experts' sizes. `width_key` is the family's key for one's width, and `sigmoid` is how it scores them."""
    if sigmoid and keys.count("expert_gating_func", 0, least=0) not in (0, _SIGMOID):
        raise keys.refuse("expert_gating_func", f"{_SIGMOID} (sigmoid) in this family")
    return {
        "num_local_experts": keys.count("expert_count"),
        "num_experts_per_tok": keys.count("expert_used_count"),
        width_key: keys.count("expert_feed_forward_length"),
    }


def per_layer(keys: Config, key: str) -> list[int]:
    """A key that holds one number for every layer, or an array."""
    layers = keys.count("block_count", most=MAX_LAYERS)
    if type(keys.values.get(key)) is int:
        return [keys.count(key, least=0)] * layers
    values = keys.counts(key)
    if len(values) != layers:
        raise keys.refuse(key, f"a whole number, or one for each of the {layers} layers")
    return values


def size_by_layer(keys: Config, key: str) -> list[int]:
    """A size for each layer of a hybrid, which is 0 where the layer is of another kind."""
    sizes = per_layer(keys, key)
    if len(set(sizes) - {0}) > 1:
        raise keys.refuse(key, "the same in every layer where it is not 0")
    return sizes[: len(sizes) - keys.count("nextn_predict_layers", 0, least=0)]


def hybrid_keys(keys: Config, other_kind: str) -> dict[str, Any]:
    """`plain_keys` of a model in which a layer without KV heads is of `other_kind`."""
    key = "attention.head_count_kv"
    kv_heads = size_by_layer(keys, key)
    kinds = ["full_attention" if heads else other_kind for heads in kv_heads]
    return plain_keys(keys.with_values(**{key: max(kv_heads, default=0) or None})) | {"layer_types": kinds}


def window_keys(keys: Config, period: int, window: int = 0, *, full_first: bool = False) -> dict[str, Any]:
    """The sliding window, and which layers have it.

    The pattern is a flag for each layer, or a period with one layer of full attention: its last, unless `full_first`.
    A window of 0 is none.
    """
    key = "attention.sliding_window_pattern"
    layers = keys.count("block_count", most=MAX_LAYERS)
    window = keys.count("attention.sliding_window", window, least=0)
    if keys.has(key) and type(keys.values[key]) is not int:
        windowed = per_layer(keys, key)
    else:
        period = keys.count(key, period)
        full = 0 if full_first else period - 1
        windowed = [index % period != full for index in range(layers)]
    kinds = ["sliding_attention" if window and each else "full_attention" for each in windowed]
    return {"sliding_window": window or None, "layer_types": kinds}


@dataclass(frozen=True)
class Gguf:
    """How a family is written as a GGUF. `read` gets the keys without their prefix, and may change `model_type`."""

    architecture: str
    read: Callable[[Config], dict[str, Any]] = plain_keys
    modules: Mapping[str, str] = field(default_factory=dict)  # beyond the common ones, or instead of them
    write: Callable[[Config, Decoder], dict[str, Any]] | None = None  # where only q, k and norms need converting
    epsilon_keys: tuple[str, ...] = (RMS_EPSILON,)  # the first of these that a file has is its norms' epsilon

    def stored_name(self, name: str) -> str:
        match = _NAME.fullmatch(name)
        assert match, name
        layer, module, kind = match.groups("")
        prefix = f"blk.{layer}." if layer else ""
        stored = self.modules.get(module) or _MODULES.get(module, module)
        return f"{prefix}{stored}{kind}"

    def config(self, metadata: Config, model_type: str, embedding_rows: int | None) -> Config:
        prefix = f"{self.architecture}."
        values = {key.removeprefix(prefix): value for key, value in metadata.values.items() if key.startswith(prefix)}
        keys = replace(metadata, values=values, origin=f"{metadata.origin}, under {prefix}*", from_gguf=True)
        keys = with_released_magnitude(keys, metadata)
        keys.require("attention.causal", True, "only causal attention is supported")
        if metadata.has("prism.hadamard.version"):
            raise metadata.refuse("prism.hadamard.version", "left out: weights rotated in that way are not supported")
        tokens = metadata.values.get("tokenizer.ggml.tokens")
        predicting = keys.count("nextn_predict_layers", 0, least=0)
        common = {
            "model_type": model_type,
            "num_hidden_layers": keys.count("block_count") - predicting,
            "num_nextn_predict_layers": predicting,
            "hidden_size": keys.count("embedding_length"),
            "max_position_embeddings": keys.count("context_length"),
            "vocab_size": keys.count("vocab_size", len(tokens) if isinstance(tokens, list) else embedding_rows),
            "rms_norm_eps": keys.number(keys.first(*self.epsilon_keys)),
            "eos_token_id": metadata.values.get("tokenizer.ggml.eos_token_id"),
            # GGUF has no keys for these: storing the tensor is the declaration. Every layer must follow the first.
            "tie_word_embeddings": "output.weight" not in keys.names,
            "attention_bias": "blk.0.attn_q.bias" in keys.names,
            "mlp_bias": "blk.0.ffn_up.bias" in keys.names,
        }
        family_keys = self.read(keys)
        if "n_group" not in family_keys and keys.count("expert_group_count", 0, least=0) > 1:
            raise keys.refuse("expert_group_count", "1: this family does not choose experts by group")
        return Config(common | family_keys, metadata.origin, from_gguf=True, names=keys.names)
