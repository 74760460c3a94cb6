"""Tiny models of the families with recurrent layers."""

import copy
import functools

from models.attention_cases import randomised

from support.families import TINY, build

DELTA_NET = TINY | {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 40,
}
NEMOTRON = TINY | {
    "head_dim": 24,
    "mamba_num_heads": 4,
    "mamba_head_dim": 16,
    "n_groups": 2,
    "ssm_state_size": 10,
    "chunk_size": 16,
    "n_routed_experts": 6,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 160,
}
STEP_FLOOR = {"time_step_limit": [0.7, float("inf")], "time_step_min": 0.7}  # `transformers` reads the second
ATTENTION_FIRST = {"num_hidden_layers": 3, "layer_types": ["attention", "mamba", "linear_attention"]}
LATENT = {"moe_latent_size": 16, "mlp_bias": True, "use_conv_bias": False, "n_groups": 1}
SOME_EXPERTS = {"decoder_sparse_step": 2, "mlp_only_layers": [3], "attention_bias": True}

CASES = {
    "qwen3-next": ("qwen3_next", DELTA_NET | EXPERTS),
    "qwen3-next-some-experts": ("qwen3_next", DELTA_NET | EXPERTS | SOME_EXPERTS),
    "qwen3-next-dense": (
        "qwen3_next",
        DELTA_NET | {"num_experts": 0, "full_attention_interval": 2, "linear_conv_kernel_dim": 2},
    ),
    "qwen3.5": ("qwen3_5_text", DELTA_NET | {"tie_word_embeddings": True, "linear_num_value_heads": 2}),
    "qwen3.5-attention-first": (
        "qwen3_5_text",
        DELTA_NET | ATTENTION_FIRST | {"attention_bias": True, "linear_conv_kernel_dim": 5},
    ),
    "qwen3.5-moe": ("qwen3_5_moe_text", DELTA_NET | EXPERTS | {"mlp_only_layers": [0], "full_attention_interval": 3}),
    "nemotron": ("nemotron_h", NEMOTRON),
    "nemotron-biases": (
        "nemotron_h",
        NEMOTRON | {"hybrid_override_pattern": "M-M*E", "use_bias": True, "mlp_bias": True},
    ),
    "nemotron-experts": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "ME*E", "routed_scaling_factor": 2.5}),
    "nemotron-dense": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M-*-"}),
    "nemotron-latent": ("nemotron_h", NEMOTRON | LATENT | {"hybrid_override_pattern": "MEM*E"}),
    "nemotron-groups": (
        "nemotron_h",
        NEMOTRON | STEP_FLOOR | {"attention_bias": True, "n_group": 2, "routed_scaling_factor": 2.5},
    ),
}


@functools.cache
def tiny_model(case):
    """Shared between tests: leave it as it is."""
    model_type, options = CASES[case]
    model = randomised(build(model_type, **copy.deepcopy(options), attn_implementation="eager"))
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter -= 3  # a slow decay, so that the state of an earlier chunk still shows in the logits
    return model
