"""Qwen4 as llama.cpp's converter writes it."""

from itertools import accumulate
from typing import Any

from steelyard.models.config import Config
from steelyard.models.gguf import Gguf, size_by_layer
from steelyard.models.parts.qwen_hybrid import read_gguf_with_experts
from steelyard.models.qwen3_5 import GGUF_MODULES

_TABLE = "per_layer_token_embd"
_GATES = {
    "hc_norm": "norm",
    "input_mix_weight_down": "down",
    "input_mix_weight_up": "up",
    "block_inject_weight": "inject",
    "down_and_inject": "down_inject",
}
_SITES = {
    "attn_hyper_connection": "hc_attn",
    "mlp_hyper_connection": "hc_ffn",
    "model.hyper_connection_mixer": "output_hc",
    "hyper_connection_mixer": "nextn.hc_head",
}
_MODULES = {
    **GGUF_MODULES,
    **{f"{site}.{gate}": f"{_SITES[site]}_{_GATES[gate]}" for site in _SITES for gate in _GATES},
    **{f"self_attn.indexer.index_{x}_proj": f"indexer.{x}_proj" for x in "qk"},
    **{f"self_attn.indexer.{x}_layernorm": f"indexer.{x}_norm" for x in "qk"},
    **{f"ple.{x}_proj": f"ple_{x}" for x in ("key", "value")},
    **{f"ple.{x}": f"ple_{x}" for x in ("norm_key", "norm_query", "norm_conv", "conv1d")},
    "model.ngrams": _TABLE,
}


def _multipliers(keys: Config, length: int) -> list[int]:
    key = "ple.layer_multipliers"
    value: Any = keys.values.get(key)
    items = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(items, list) or len(items) != length or not all(type(n) is int and 0 <= n < 2**63 for n in items):
        raise keys.refuse(key, f"a list of {length} whole numbers below 2**63")
    return items


def _ngram_keys(keys: Config) -> dict[str, Any]:
    layers = keys.counts("ple.layers")
    if not layers:
        return {}
    if len(layers) > 1:
        raise keys.refuse("ple.layers", "one layer, since a GGUF has one n-gram table")
    length = keys.count("ple.ngram_size", least=2)
    heads = (length - 1) * keys.count("ple.heads_per_ngram")
    sizes = keys.counts("ple.head_vocab_sizes")
    if len(sizes) != heads or not all(sizes):
        raise keys.refuse("ple.head_vocab_sizes", f"a size for each of the {heads} heads")
    if keys.counts("ple.head_offsets") != [0, *accumulate(sizes[:-1])]:
        raise keys.refuse("ple.head_offsets", "the running sum of ple.head_vocab_sizes")
    table = keys.headers.get(f"{_TABLE}.weight")
    return {
        "ple_layer_ids": [layers[0] + 1],
        "ple_embed_dim": heads * keys.count("embedding_length_per_layer_input"),
        "ple_conv_kernel_size": keys.count("ple.conv_kernel"),
        "ple_eos_token_id": keys.count("ple.eos_token_id", least=0),
        "ple_multipliers": _multipliers(keys, length),
        "ple_sizes": sizes,
        "ple_rows": max(table.shape[0] if table else 0, sum(sizes)),  # no key says how far it is padded
        "ngram_size": length,
    }


def _read(keys: Config) -> dict[str, Any]:
    key = "attention.compress_ratios"
    ratios = size_by_layer(keys, key)
    if any(not ratio and f"blk.{index}.attn_q.weight" in keys.names for index, ratio in enumerate(ratios)):
        raise keys.refuse(key, "above 0 in each layer with attention; the converter has lost the indexer's setting")
    return read_gguf_with_experts(keys) | {
        "layer_types": ["indexed_attention" if ratio else "linear_attention" for ratio in ratios],
        "output_gate_type": "sigmoid",  # no key says so, and llama.cpp takes it to be
        "hc_count": keys.count("hyper_connection.count"),
        "hc_lowrank": keys.count("hyper_connection.low_rank"),
        "indexer_n_heads": keys.count("attention.indexer.head_count"),
        "indexer_head_dim": keys.count("attention.indexer.key_length"),
        "indexer_budget": keys.count("attention.indexer.top_k"),
        "indexer_compress_ratio": max(ratios, default=0),
        **_ngram_keys(keys),
    }


QWEN4EXP = Gguf("qwen4exp", _read, _MODULES)
