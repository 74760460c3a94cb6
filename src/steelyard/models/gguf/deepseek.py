"""llama.cpp's dialects for DeepSeek. `deepseek2` holds V2, V3 and Kimi K2, which differ only in their routers."""

from typing import Any

from steelyard.models.config import Config
from steelyard.models.gguf import Gguf, size_by_layer
from steelyard.models.gguf.rope import MULTIPLIER, rope_keys

# The values of expert_gating_func.
_SOFTMAX = 1
_SIGMOID = 2
_SQRT_SOFTPLUS = 4

_INDEXER_KEYS = {
    "index_n_heads": "attention.indexer.head_count",
    "index_head_dim": "attention.indexer.key_length",
    "index_topk": "attention.indexer.top_k",
}
_STREAM_KEYS = {"hc_mult": "hyper_connection.count", "hc_sinkhorn_iters": "hyper_connection.sinkhorn_iterations"}
_GLM5_NEXT_KEYS = {
    **_STREAM_KEYS,
    "index_kpool": "attention.indexer.kpool",
    "linear_num_heads": "attention.head_count",
    "linear_head_dim": "kda.head_dim",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
}
_V4_KEYS = {
    **_INDEXER_KEYS,
    **_STREAM_KEYS,
    "head_dim": "attention.key_length",
    "q_lora_rank": "attention.q_lora_rank",
    "sliding_window": "attention.sliding_window",
    "o_groups": "attention.output_group_count",
    "o_lora_rank": "attention.output_lora_rank",
}

_LATENT_MODULES = {
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": "attn_kv_b",
    "self_attn.k_b_proj": "attn_k_b",
    "self_attn.v_b_proj": "attn_v_b",
    "self_attn.indexer.wq_b": "indexer.attn_q_b",
    "self_attn.indexer.wk": "indexer.attn_k",
    "self_attn.indexer.k_norm": "indexer.k_norm",
    "self_attn.indexer.weights_proj": "indexer.proj",
}
_COMPRESSOR = {"kv_proj": "kv", "gate_proj": "gate", "kv_norm": "norm", "position_bias": "ape.weight"}
_MIXERS = {"attn_hc.": "hc_attn", "ffn_hc.": "hc_ffn", "model.hc_head.hc_": "output_hc"}
_STREAM_MODULES = {
    f"{ours}{part}": f"{its}_{part}.weight" for ours, its in _MIXERS.items() for part in ("fn", "base", "scale")
}
_V4_MODULES = {
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_norm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_proj": "attn_kv",
    "self_attn.kv_norm": "attn_kv_a_norm",
    "self_attn.sinks": "attn_sinks.weight",
    "self_attn.o_a_proj": "attn_output_a",
    "self_attn.o_b_proj": "attn_output_b",
    "self_attn.compressor.indexer.q_b_proj": "indexer.attn_q_b",
    "self_attn.compressor.indexer.scorer.weights_proj": "indexer.proj",
    "mlp.gate.tid2eid": "ffn_gate_tid2eid.weight",
    "mlp.experts.{}.w1": "ffn_gate_exps",
    "mlp.experts.{}.w2": "ffn_down_exps",
    "mlp.experts.{}.w3": "ffn_up_exps",
    **{f"self_attn.compressor.{ours}": f"attn_compressor_{its}" for ours, its in _COMPRESSOR.items()},
    **{f"self_attn.compressor.indexer.{ours}": f"indexer_compressor_{its}" for ours, its in _COMPRESSOR.items()},
    **_STREAM_MODULES,
}
_GLM5_NEXT_MODULES = {
    **_LATENT_MODULES,
    **_STREAM_MODULES,
    "self_attn.indexer.index_kpool_compress_gate": "indexer_compressor_gate.weight",
    "self_attn.indexer.index_kpool_compress_ape": "indexer_compressor_ape.weight",
    "self_attn.A_log": "ssm_a",
    "self_attn.dt_bias": "ssm_dt.bias",
    "self_attn.b_proj": "ssm_beta",
    "self_attn.o_norm": "ssm_norm",
    **{f"self_attn.{x}_conv1d": f"ssm_conv1d_{x}" for x in "qkv"},
    **{f"self_attn.{x}_proj": f"ssm_{x}" for x in ("f_a", "f_b", "g_a", "g_b")},
}


def _counts(keys: Config, names: dict[str, str]) -> dict[str, int]:
    return {ours: keys.count(its) for ours, its in names.items()}


def _shared_keys(keys: Config, gating: int) -> dict[str, Any]:
    keys.count("expert_gating_func", gating, least=gating, most=gating)
    keys.require("attention.temperature_scale", 0, "scores that grow with the position are not supported")
    keys.require(MULTIPLIER, 1, "it is not supported in this family")
    groups = keys.count("expert_group_count", 0, least=0) or 1
    return {
        "num_attention_heads": keys.count("attention.head_count"),
        "qk_rope_head_dim": keys.count("rope.dimension_count", least=0),
        "rope_parameters": rope_keys(keys),
        "n_routed_experts": keys.count("expert_count", 0, least=0),
        "num_experts_per_tok": keys.count("expert_used_count", 0, least=0),
        "moe_intermediate_size": keys.count("expert_feed_forward_length"),
        "routed_scaling_factor": keys.number("expert_weights_scale", 0, above=-1) or 1,  # 0 means unset
        "norm_topk_prob": keys.flag("expert_weights_norm"),
        "topk_method": "group_limited_greedy" if groups > 1 else "greedy",
        "n_group": groups,
        "topk_group": keys.count("expert_group_used_count", 0, least=0) or groups,
    }


def _latent_keys(keys: Config, gating: int) -> dict[str, Any]:
    """The keys of latent attention. Newer files split `kv_b` in two, and give a head's lengths under `_mla` keys."""
    shared = _shared_keys(keys, gating)
    split_kv_b = keys.has("attention.key_length_mla")
    suffix = "_mla" if split_kv_b else ""
    turned = shared["qk_rope_head_dim"]
    mscale = 10 * keys.number("rope.scaling.yarn_log_multiplier", 0, above=-1)
    return shared | {
        "split_kv_b": split_kv_b,
        "qk_nope_head_dim": keys.count(f"attention.key_length{suffix}", least=turned + 1) - turned,
        "v_head_dim": keys.count(f"attention.value_length{suffix}"),
        "kv_lora_rank": keys.count("attention.kv_lora_rank"),
        "q_lora_rank": keys.count("attention.q_lora_rank", 0, least=0) or None,
        "rope_parameters": shared["rope_parameters"] | {"mscale": mscale, "mscale_all_dim": mscale},
        "intermediate_size": keys.count("feed_forward_length"),
        "first_k_dense_replace": keys.count("leading_dense_block_count", 0, least=0),
        "n_shared_experts": keys.count("expert_shared_count", least=0),
    }


def _read_v2_or_v3(keys: Config) -> dict[str, Any]:
    """V3's keys if the router has a correction bias, and otherwise V2's. Many files have no expert_gating_func."""
    if any(name.endswith(".exp_probs_b.bias") for name in keys.names):
        return _latent_keys(keys, _SIGMOID) | {"model_type": "deepseek_v3"}
    return _latent_keys(keys, _SOFTMAX)


def _read_v32(keys: Config) -> dict[str, Any]:
    return _latent_keys(keys, _SIGMOID) | _counts(keys, _INDEXER_KEYS)


def _read_glm(keys: Config) -> dict[str, Any]:
    """Older files lack the indexers' types. As llama.cpp does, we know GLM-5.2's among them by their context."""
    values = _read_v32(keys)
    if own := keys.counts("attention.indexer.types"):
        return values | {"indexer_types": ["full" if each else "shared" for each in own]}
    if keys.count("context_length") >= 1 << 20:
        return values | {"index_topk_freq": 4, "index_skip_topk_offset": 3}
    return values


def _one_limit(keys: Config) -> float:
    """The model's `swiglu_limit`. A GGUF has one for each layer's routed and shared experts, which must agree."""
    key = "swiglu_clamp_exp"
    limits = set()
    for name in (key, keys.first("swiglu_clamp_shexp", key)):
        stored: Any = keys.values.get(name)
        items = stored.tolist() if hasattr(stored, "tolist") else stored
        for item in items if isinstance(items, list) else [items]:
            limits.add(keys.with_values(**{name: item}).number(name))
    if len(limits) != 1:
        raise keys.refuse(key, "the same in every layer, and for the shared expert")
    return limits.pop()


def _read_v4(keys: Config) -> dict[str, Any]:
    keys.require("expert_weights_norm", True, "this family always normalizes its experts' weights")
    if keys.count("expert_group_count", 0, least=0) > 1:
        raise keys.refuse("expert_group_count", "1: this family does not choose experts by group")
    layers = keys.count("block_count")
    if any(".nextn." in name for name in keys.names):  # early files declare a prediction layer that they do not count
        layers -= keys.count("nextn_predict_layers", 0, least=0)
    v4_keys = {
        "num_hidden_layers": layers,
        "num_hash_layers": keys.count("hash_layer_count", least=0),
        "compress_ratios": keys.counts("attention.compress_ratios"),
        "rope_theta": keys.number("rope.freq_base", 10000),
        "compress_rope_theta": keys.number("attention.compress_rope_freq_base"),
        "hc_eps": keys.number("hyper_connection.epsilon"),
        "swiglu_limit": _one_limit(keys),
    }
    return _shared_keys(keys, _SQRT_SOFTPLUS) | _counts(keys, _V4_KEYS) | v4_keys


def _read_glm5_next(keys: Config) -> dict[str, Any]:
    """A layer without KV heads has Kimi delta attention."""
    values = _read_v32(keys) | _counts(keys, _GLM5_NEXT_KEYS)
    kv_heads = size_by_layer(keys, "attention.head_count_kv")
    own_indexers = keys.counts("attention.indexer.types") or [1] * len(kv_heads)
    return values | {
        "layer_types": ["indexed_attention" if heads else "linear_attention" for heads in kv_heads],
        "mlp_layer_types": ["dense" if i < values["first_k_dense_replace"] else "sparse" for i in range(len(kv_heads))],
        "indexer_types": ["full" if each else "shared" for each in own_indexers],
        "index_kpool_always_select_tail": keys.flag("attention.indexer.kpool_select_tail", True),
        "linear_lower_bound": keys.values.get("kda.gate_lower_bound"),
        "hc_eps": keys.number("hyper_connection.epsilon"),
        "swiglu_limit": _one_limit(keys),
    }


DEEPSEEK2 = Gguf("deepseek2", _read_v2_or_v3, _LATENT_MODULES)
DEEPSEEK32 = Gguf("deepseek32", _read_v32, _LATENT_MODULES)
GLM_DSA = Gguf("glm-dsa", _read_glm, _LATENT_MODULES)
GLM5_NEXT = Gguf("glm5-next", _read_glm5_next, _GLM5_NEXT_MODULES)
DEEPSEEK4 = Gguf("deepseek4", _read_v4, _V4_MODULES)
