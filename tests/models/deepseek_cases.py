"""Tiny random DeepSeek and Kimi models, over the options that change their equations."""

import copy

import torch
import transformers

from support import tiny

SLIDING = "sliding_attention"
SPARSE = "compressed_sparse_attention"
HEAVY = "heavily_compressed_attention"

_COMMON = {
    "vocab_size": tiny.SHAPE["vocab_size"],
    "hidden_size": 64,
    "num_attention_heads": 4,
    "max_position_embeddings": 1024,
    "q_lora_rank": 32,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
LATENT = _COMMON | {
    "num_hidden_layers": 2,
    "num_key_value_heads": 4,
    "intermediate_size": 96,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    "n_group": 4,
    "topk_group": 2,
}
# A key scores 0 where every head's ReLU is 0, and `torch.topk` breaks ties as it likes. Many heads avoid it.
_INDEXER = {"index_n_heads": 32, "index_head_dim": 12, "index_topk": 6}
INDEXED = LATENT | _INDEXER
COMPRESSED = {
    **_COMMON,
    **_INDEXER,
    "num_hidden_layers": 3,
    "head_dim": 32,
    "qk_rope_head_dim": 8,
    "o_groups": 2,
    "o_lora_rank": 16,
    "sliding_window": 16,
    "compress_ratios": [0, 4, 128],
    "num_hash_layers": 1,
    "swiglu_limit": 0.8,
    "compress_rope_theta": 900.0,
}

YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 32}
_RELEASED_YARN = YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}
_LONG_ROPE = {
    "rope_type": "longrope",
    "factor": 32.0,
    "original_max_position_embeddings": 32,
    "short_factor": [1.0, 1.2, 1.5, 2.0],
    "long_factor": [2.0, 3.0, 5.0, 9.0],
}
_ONE_GROUP = {"n_group": 1, "topk_group": 1}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}

CASES = {
    "v2": ("deepseek_v2", LATENT | {"topk_method": "group_limited_greedy", "routed_scaling_factor": 4.0}),
    "v2-lite": ("deepseek_v2", LATENT | _ONE_GROUP | {"q_lora_rank": None, "rope_scaling": _RELEASED_YARN}),
    "v2-biases": ("deepseek_v2", LATENT | {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.05}),
    "v3": ("deepseek_v3", LATENT | {"rope_scaling": _RELEASED_YARN}),
    "v3-halves": (
        "deepseek_v3",
        LATENT
        | {"rope_interleave": False, "norm_topk_prob": False, "q_lora_rank": None, "tie_word_embeddings": True}
        | {"rope_scaling": YARN | {"mscale": 1.5, "mscale_all_dim": 0.5}, "n_shared_experts": 0},
    ),
    "v32": ("deepseek_v32", INDEXED | {"rope_scaling": _RELEASED_YARN}),
    "v32-biases": (
        "deepseek_v32",
        INDEXED
        | {"attention_bias": True, "mlp_layer_types": ["sparse", "dense"], "index_topk": 40}
        | {"rope_scaling": _LONG_ROPE},
    ),
    "v4": ("deepseek_v4", COMPRESSED | {"rope_scaling": YARN}),
    "v4-odd-ratios": (
        "deepseek_v4",
        COMPRESSED
        | {"layer_types": [SPARSE, HEAVY, SPARSE], "compress_rates": {SPARSE: 3, HEAVY: 41}, "sliding_window": 40}
        | {"scoring_func": "sigmoid", "hc_mult": 3, "hc_sinkhorn_iters": 2, "hc_eps": 0.05, "mlp_bias": True},
    ),
    "v4-one-stream": (
        "deepseek_v4",
        COMPRESSED
        | {"mlp_layer_types": ["moe", "moe", "hash_moe"], "compress_rate_hca": 8}
        | {"hc_mult": 1, "o_groups": 1, "rms_norm_eps": 0.05, "rope_scaling": YARN | {"attention_factor": 1.3}},
    ),
    "kimi": (
        "kimi_k25",
        {
            "text_config": LATENT | _ONE_GROUP | {"model_type": "kimi_k2", "rope_scaling": YARN},
            "vision_config": TOWER,
            "projection_hidden_size": 16,
            "tie_word_embeddings": False,
        },
    ),
}


def tiny_model(name, **changes):
    """The case's model in `transformers`. Its norms, biases, routers' corrections and tables of experts are random."""
    model_type, options = CASES[name]
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(options | changes))
    auto = transformers.AutoModelForImageTextToText if config.sub_configs else transformers.AutoModelForCausalLM
    model = auto.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for key, tensor in model.state_dict().items():
        if key.endswith("tid2eid"):
            tensor.random_(config.n_routed_experts, generator=generator)
        elif tensor.ndim > 1 and not key.endswith("position_bias"):
            gain = 2 if "embed" in key or "lm_head" in key else 1
            tensor.normal_(0, gain * max(tensor.shape[-1], 1) ** -0.5, generator=generator)
        else:
            is_scale = key.endswith(("norm.weight", "scale"))
            tensor.normal_(float(is_scale), tiny.SPREAD, generator=generator)
    return model


class _NearTies(torch.overrides.TorchFunctionMode):
    """Notes the rows in which an indexer's last choice leads the next by under a hundredth of its scores' RMS."""

    def __init__(self, top_k):
        super().__init__()
        self.top_k = top_k
        self.rows = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.topk and args[0].shape[-2] == args[0].shape[-1] and args[1] == self.top_k:
            for row, scores in enumerate(args[0][0][self.top_k :], self.top_k):
                seen = scores[: row + 1].sort(descending=True).values
                if seen[self.top_k - 1] - seen[self.top_k] < 0.01 * seen.square().mean().sqrt():
                    self.rows.append(row)
        return function(*args, **kwargs or {})


def without_near_ties(model, ids):
    """A prompt like `ids` in which no choice of a V3.2's indexers is near a tie.

    16 bits anywhere may tip such a tie, and where a random model chooses 6 entries, each one changes a row wholly.
    """
    ids = list(ids)
    for _ in range(len(ids)):
        with _NearTies(model.config.index_topk) as ties:
            tiny.logits(model, ids)
        if not ties.rows:
            return ids
        for row in set(ties.rows):
            ids[row] = (ids[row] + 1) % model.config.vocab_size
    raise AssertionError("ties are too many to avoid")


def release_v4(tensors):
    """Rename the tensors that `save_pretrained` wrote for DeepSeek-V4 to those of DeepSeek's own checkpoints."""
    changes = {"model.": "", "embed_tokens": "embed", "hc_head.hc_": "hc_head_", ".attn.norm": ".attn.kv_norm"}
    for old, new in changes.items():
        for name in list(tensors):
            tensors[name.replace(old, new)] = tensors.pop(name)
