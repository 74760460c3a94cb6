"""Tiny models of Inkling 2 with looped layers."""

import copy
import functools

from models.attention_cases import randomised

from support.families import TINY, build

SLIDING, FULL = "hybrid_sliding", "hybrid"
# The clips, caps and floor are so low that each is reached.
INKLING = TINY | {
    "unpadded_vocab_size": 117,
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, SLIDING, FULL, SLIDING],
    "head_dim": 32,
    "swa_num_attention_heads": 6,
    "swa_num_key_value_heads": 2,
    "swa_head_dim": 16,
    "sliding_window_size": 20,
    "d_rel": 8,
    "rel_extent": 37,
    "log_scaling_n_floor": 16,
    "log_scaling_alpha": 0.2,
    "qk_l2_clip_threshold": 4.0,
    "rel_l2_clip_threshold": 3.0,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "intermediate_size": 32,
    "mlp_gate_softcap": 1.0,
    "mlp_up_softcap": 1.5,
    "route_scale": 0.125,  # more, and one near tie between experts shows in every later token of a loop
    "final_logit_softcapping": 4.0,
    "n_layers_per_attn_res_block": 1,
    "loop_config": {"core_start": 1, "core_end": 3, "num_passes": 3, "gate_rank": 16, "is_varloop": False},
}
ODD = {
    "num_hidden_layers": 6,
    "layer_types": [FULL, SLIDING, SLIDING, FULL, SLIDING, SLIDING],
    "n_layers_per_attn_res_block": 2,
    "sconv_kernel_size": 3,
    "unpadded_vocab_size": 128,
    "d_rel": 5,
    "loop_config": {"core_start": 2, "core_end": 6, "num_passes": 2, "gate_rank": 72, "is_varloop": False},
}
ONCE = {"scoring_func": "sqrtsoftplus", "loop_config": INKLING["loop_config"] | {"num_passes": 1, "is_varloop": True}}
ONCE |= {"route_scale": 0.5}

CASES = {
    "inkling": ("inkling2_loop_text", INKLING),
    "inkling-odd": ("inkling2_loop_text", INKLING | ODD),
    "inkling-once": ("inkling2_loop_text", INKLING | ONCE),
}


@functools.cache
def tiny_model(case):
    """Shared between tests: leave it as it is."""
    model_type, options = CASES[case]
    model = randomised(build(model_type, **copy.deepcopy(options), attn_implementation="eager"))
    for name, parameter in model.named_parameters():
        if name.endswith(("query", "norm.scale", "static_weight", "bias.proj")):  # of a size that shows in the logits
            parameter /= parameter.std() * (1 if name.endswith("scale") else 3)
        elif name.endswith("gate_up_proj"):
            parameter /= 4
        elif "_message_gate" in name:  # or the loop would magnify every rounding
            parameter /= 2
    return model
