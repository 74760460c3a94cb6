"""MiniMax-M3 as llama.cpp writes it."""

from typing import Any

from steelyard.models.config import MAX_LAYERS, Config
from steelyard.models.gguf import Gguf, expert_keys, plain_keys

_INDEXER_KEYS = {
    "index_n_heads": "head_count",
    "index_head_dim": "key_length",
    "index_topk_blocks": "top_k",
    "index_block_size": "block_size",
    "index_local_blocks": "local_blocks",
}
_MODULES = {f"self_attn.indexer.{x}": f"indexer.{x}" for x in ("q_proj", "k_proj", "q_norm", "k_norm")}


def _read(keys: Config) -> dict[str, Any]:
    """Older files lack the indexers' types. As llama.cpp does, we then give one to each layer with experts."""
    keys.require("expert_weights_norm", True, "this family always normalizes its experts' weights")
    dense = keys.count("leading_dense_block_count", 0, least=0)
    routed = [index >= dense for index in range(keys.count("block_count", most=MAX_LAYERS))]
    values = plain_keys(keys) | expert_keys(keys, "intermediate_size", sigmoid=True)
    values |= {ours: keys.count(f"attention.indexer.{its}", least=0) for ours, its in _INDEXER_KEYS.items()}
    return values | {
        "sparse_attention_config": {"sparse_attention_freq": keys.counts("attention.indexer.types") or routed},
        "moe_layer_freq": routed,
        "dense_intermediate_size": keys.count("feed_forward_length"),
        "shared_intermediate_size": keys.count("expert_shared_count") * values["intermediate_size"],
        "routed_scaling_factor": keys.number("expert_weights_scale", 0, above=-1) or 1,  # 0 means unset
    }


GGUF = Gguf("minimax-m3", _read, _MODULES)
