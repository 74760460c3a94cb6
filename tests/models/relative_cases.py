"""Tiny models of Granite, Mistral 3, Ministral and Qwen3-VL."""

import copy
import functools

import transformers
from models.attention_cases import FULL, QWEN_TOWER, SLIDING, TOWER, randomised

from support.families import TINY, build
from support.headers import edit_tensors

# Each is far from 1 and from the others, and the epsilon is large enough to show if it were not scaled with them.
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.22,
    "logits_scaling": 0.7,
    "rms_norm_eps": 0.05,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 64.0,
    "original_max_position_embeddings": 16,
    "mscale": 1.0,
    "mscale_all_dim": 0.5,
    "llama_4_scaling_beta": 0.3,
}
MINISTRAL3 = {"head_dim": 24, "max_position_embeddings": 1024, "rope_parameters": YARN}
UNSCALED = {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.0, "mscale_all_dim": 0.0}}  # as in Devstral 2 123B
MROPE = {"head_dim": 16, "rope_parameters": {"rope_type": "default", "rope_theta": 5e3, "mrope_section": [4, 2, 2]}}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24}

CASES = {
    "granite": ("granite", GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granite-moe": ("granitemoe", GRANITE | {"num_local_experts": 6, "num_experts_per_tok": 3}),
    "ministral": ("ministral", {"head_dim": 24, "sliding_window": 16, "layer_types": [FULL, SLIDING]}),
    "ministral3": ("ministral3", MINISTRAL3),
    "mistral3": ("mistral3", {"model_type": "mistral", "head_dim": 24, "sliding_window": None}),
    "mistral3-devstral": ("mistral3", MINISTRAL3 | UNSCALED | {"model_type": "ministral3"}),
    "qwen3-vl": ("qwen3_vl", MROPE | {"attention_bias": True}),
    "qwen3-vl-moe": ("qwen3_vl_moe", MROPE | EXPERTS | {"norm_topk_prob": False}),
}
QWEN3_TOWER = QWEN_TOWER | {"deepstack_visual_indexes": [0], "num_position_embeddings": 4}
TOWERS = {"mistral3": TOWER | {"head_dim": 8}, "qwen3_vl": QWEN3_TOWER, "qwen3_vl_moe": QWEN3_TOWER}


def randomised_model(model_type, options, towers, **outer):
    options = copy.deepcopy(options)
    if model_type not in towers:
        return randomised(build(model_type, **TINY | options, attn_implementation="eager"))
    configs = {"text_config": TINY | options, "vision_config": dict(towers[model_type])}
    return randomised(build(model_type, transformers.AutoModelForImageTextToText, **configs, **outer))


@functools.cache
def tiny_model(case):
    """Shared between tests: leave it as it is."""
    return randomised_model(*CASES[case], TOWERS)


def save_as_released(case, folder):
    """Qwen3-VL's experts were released with their last two axes swapped, and `transformers` does not swap them back."""

    def swap(tensors):
        tensors |= {name: tensor.mT.contiguous() for name, tensor in tensors.items() if ".mlp.experts." in name}

    tiny_model(case).save_pretrained(folder)
    edit_tensors(folder, swap)
    return folder
