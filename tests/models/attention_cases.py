"""Tiny models of the families that keep plain keys and values but depart from Llama's layer."""

import copy
import functools

import numpy as np
import torch
import transformers

from support import tiny
from support.families import TINY, build

TOKENS = tiny.tokens(40, vocabulary=100)
SLIDING, FULL = "sliding_attention", "full_attention"
UNTIED = {"tie_word_embeddings": False}
GEMMA = {"head_dim": 24, "sliding_window": 16, "query_pre_attn_scalar": 10}
USUAL_SCALE = {"query_pre_attn_scalar": 24}  # the only one that a GGUF can have
GEMMA4 = GEMMA | {"global_head_dim": 32, "vocab_size_per_layer_input": 128, "hidden_size_per_layer_input": 0}
K_IS_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
SHARING = {"num_hidden_layers": 6, "layer_types": [SLIDING, SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16}
GLM = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GROUPS = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "norm_topk_prob": False}


def long_rope(pairs, trained, kind="longrope"):
    factors = {"short_factor": np.linspace(1, 2, pairs).tolist(), "long_factor": np.linspace(2, 9, pairs).tolist()}
    scaling = factors | {"type": kind, "original_max_position_embeddings": trained}
    return {"rope_scaling": scaling, "original_max_position_embeddings": trained}


CASES = {
    "gemma2": ("gemma2", GEMMA | USUAL_SCALE | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma2-uncapped": (
        "gemma2",
        GEMMA | UNTIED | {"attn_logit_softcapping": None, "final_logit_softcapping": None, "attention_bias": True},
    ),
    "gemma3": (
        "gemma3_text",
        GEMMA | USUAL_SCALE | {"num_hidden_layers": 7, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma3-pattern": (
        "gemma3_text",
        GEMMA | {"sliding_window_pattern": 2, "rope_theta": 500.0, "rope_local_base_freq": 50.0},
    ),
    "gemma3-capped": ("gemma3_text", GEMMA | {"final_logit_softcapping": 3.0, "attn_logit_softcapping": 2.0}),
    "gemma4": ("gemma4_text", GEMMA4 | UNTIED | {"attention_bias": True, "num_global_key_value_heads": 1}),
    "gemma4-small": ("gemma4_text", GEMMA4 | SHARING | {"hidden_size_per_layer_input": 8, "use_double_wide_mlp": True}),
    "gemma4-experts": ("gemma4_text", GEMMA4 | K_IS_V | GEMMA4_EXPERTS | {"final_logit_softcapping": 3.0}),
    "gemma4-unified": ("gemma4_unified_text", GEMMA4 | K_IS_V | SHARING),
    "gemma4-unified-unread": ("gemma4_unified_text", GEMMA4 | GEMMA4_EXPERTS | {"hidden_size_per_layer_input": 8}),
    "gemma4-few-inputs": (
        "gemma4_text",
        GEMMA4 | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 100},
    ),
    "phi3-window": ("phi3", {"sliding_window": 16, "tie_word_embeddings": True}),
    "phi3-short": ("phi3", long_rope(8, trained=64, kind="su")),
    "phi3-long": ("phi3", long_rope(6, trained=32) | {"partial_rotary_factor": 0.75}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "smollm3-biases": ("smollm3", UNTIED | {"no_rope_layers": [0, 1], "attention_bias": True, "mlp_bias": True}),
    "smollm3-window": ("smollm3", {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 16}),
    "gpt-oss": ("gpt_oss", EXPERTS | {"sliding_window": 16}),
    "gpt-oss-unbiased": ("gpt_oss", EXPERTS | {"attention_bias": False, "layer_types": [FULL, SLIDING]}),
    "glm": ("glm4_moe", GLM | {"attention_bias": True, "head_dim": 24}),
    "glm-groups": ("glm4_moe", GLM | GROUPS | {"use_qk_norm": True, "n_shared_experts": 2, "first_k_dense_replace": 0}),
    "minimax": ("minimax_m2", EXPERTS),
    "minimax-partial": ("minimax_m2", EXPERTS | {"head_dim": 32, "partial_rotary_factor": 0.5, "rotary_dim": 16}),
}


def randomised(model):
    """Norms, biases and saved buffers too, so that leaving out any of them shows in the logits."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        if tensor.ndim > 1:
            spread = 4 if "gate_up_proj" in name else 1  # enough to reach a clamp
            tensor.normal_(0, spread * tensor.shape[-1] ** -0.5, generator=generator)
        else:
            tensor.normal_(1.0 if "norm" in name or "scal" in name else 0.0, 0.2, generator=generator)
    return model


@functools.cache
def tiny_model(case):
    """Shared between tests: leave it as it is."""
    model_type, options = CASES[case]
    return randomised(build(model_type, **copy.deepcopy(TINY | options), attn_implementation="eager"))


TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
MROPE = {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}


def wrapped(model_type, text, tower):
    configs = copy.deepcopy({"text_config": TINY | text | {"pad_token_id": 0}, "vision_config": tower})
    return randomised(build(model_type, transformers.AutoModelForImageTextToText, **configs))
