"""The trial of config keys in `test_config_keys`, for DeepSeek and Kimi."""

import pytest
from models import key_probe
from models.deepseek_cases import COMPRESSED, HEAVY, INDEXED, LATENT, SLIDING, SPARSE, TOWER, YARN
from models.test_config_keys import ROPES, Trial, changes

pytestmark = pytest.mark.slow

SMALL = {"vocab_size": 40, "max_position_embeddings": 64, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
FAMILIES = {
    "deepseek_v2": LATENT | SMALL | {"topk_method": "group_limited_greedy"},
    "deepseek_v3": LATENT | SMALL,
    "deepseek_v32": INDEXED | SMALL,
    "deepseek_v4": COMPRESSED | SMALL | {"compress_rate_hca": 8, "index_topk": 3, "index_head_dim": 32},
}

# Values that the probe cannot guess, and keys that only DeepSeek's own code reads.
ROUTING = [("topk_method", "greedy"), ("scoring_func", "softmax"), ("scoring_func", "sigmoid"), ("n_group", 3)]
ALIASES = [("num_experts", 4), ("num_local_experts", 4), ("head_dim", 16), ("moe_layer_freq", 2)]
PLAIN = {"rope_type": "default", "rope_theta": 50.0}
V4_ONLY = [
    ("layer_types", [HEAVY, SLIDING, SPARSE]),
    ("compress_rates", {SPARSE: 2, HEAVY: 5}),
    ("compress_rate_csa", 2),
    ("hc_eps", 0.1),
    ("hc_sinkhorn_iters", 1),
    ("num_hash_layers", 0),
    ("swiglu_limit", 0.0),
    ("rope_parameters", PLAIN | {"partial_rotary_factor": 0.125}),
    ("rope_parameters", {"compress": PLAIN}),
    ("rope_parameters", {"main": PLAIN}),
    ("rope_parameters", {"main": PLAIN, "compress": PLAIN}),
    (
        "rope_parameters",
        {"main": PLAIN | {"partial_rotary_factor": 0.5}, "compress": YARN | {"partial_rotary_factor": 1.0}},
    ),
]


def values_of(family):
    return FAMILIES[family] | {"model_type": family}


@pytest.mark.sweep
@pytest.mark.parametrize("family", FAMILIES)
def test_each_key_of_a_family(family, tmp_path):
    values = values_of(family)
    trial = Trial(tmp_path, values)
    chosen = ROUTING + ALIASES + (V4_ONLY if family == "deepseek_v4" else [])
    for key, value in changes(key_probe.keys_read(values)) + chosen:
        trial.attempt(values | {key: value}, key, value)
    assert not trial.faults, "\n".join(trial.faults)
    assert {"rope_theta", "rms_norm_eps", "routed_scaling_factor"} <= trial.effective


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4"])
def test_each_key_of_yarn_and_each_other_rope(family, tmp_path):
    yarn = ROPES["yarn"] | {"rope_type": "yarn"}
    values = values_of(family) | {"rope_scaling": yarn}
    trial = Trial(tmp_path, values)
    for key, value in changes({key: yarn.get(key) for key in key_probe.rope_keys_read()}):
        trial.attempt(values | {"rope_scaling": yarn | {key: value}}, key, value)
    for key in ("original_max_position_embeddings", "max_position_embeddings", "rope_theta"):
        trial.attempt(values | {key: 40}, key, 40)
    for kind, settings in ROPES.items():
        rope = {"rope_type": kind, "factor": 4.0, "mscale_all_dim": 2.0} | settings
        trial.attempt(values | {"rope_scaling": rope}, "rope_type", kind)
    assert not trial.faults, "\n".join(trial.faults)
    assert {"rope_type", "beta_slow", "attention_factor"} <= trial.effective


def test_each_key_in_kimis_text_config_and_beside_it(tmp_path):
    text = values_of("deepseek_v3")
    values = {"model_type": "kimi_k25", "text_config": text, "vision_config": TOWER, "projection_hidden_size": 16}
    trial = Trial(tmp_path, values)
    for key, value in [*changes(key_probe.keys_read(values)), ("model_type", "deepseek_v2")]:
        trial.attempt(values | {"text_config": text | {key: value}}, key, value)
        if key in trial.effective and key not in text:
            trial.attempt(values | {key: value}, key, value)
    assert not trial.faults, "\n".join(trial.faults)
    assert {"model_type", "rope_theta", "rms_norm_eps"} <= trial.effective
