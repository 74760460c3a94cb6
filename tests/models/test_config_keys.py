"""Each key that `transformers` reads is changed in turn. We must give its logits, or refuse and name the key."""

import json

import pytest
import safetensors.torch
from models import inkling_cases, key_probe, qwen4_cases, tail_cases

import steelyard
from steelyard.models import describe
from steelyard.models.config import Config
from steelyard.planner.support import support
from support import tiny
from support.families import TINY
from support.oracle import BOUNDS
from support.tiers import EVERY_CASE, slow_unless

TOKENS = tiny.tokens(24, vocabulary=40)
SMALL = {
    "vocab_size": 40,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
WINDOW = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
GEMMA = {"sliding_window": 8, "query_pre_attn_scalar": 8, "sliding_window_pattern": 2}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 16}
DELTA_NET = {
    "head_dim": 16,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
QWEN4 = DELTA_NET | qwen4_cases.INDEXER | {"hc_lowrank": 8, "indexer_budget": 8, "indexer_compress_ratio": 4}
NGRAMS = qwen4_cases.NGRAMS | {"ple_layer_ids": [1]}
INKLING = {key: value for key, value in inkling_cases.INKLING.items() if key not in TINY} | {
    "num_hidden_layers": 3,
    "layer_types": ["hybrid_sliding", "hybrid", "hybrid_sliding"],
    "vocab_size": 96,
    "unpadded_vocab_size": 80,
    "loop_config": {"core_start": 1, "num_passes": 2},
    "loop_layer_index_end": 2,
}
GEMMA4 = {
    "sliding_window": 8,
    "global_head_dim": 16,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 1,
}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
LAYER_INPUTS = {"vocab_size_per_layer_input": 40, "hidden_size_per_layer_input": 8}
GROUPED_EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_group": 2}
MAMBA = {"mamba_num_heads": 6, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 8, "chunk_size": 8}
GEMMA_TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 0, "num_attention_heads": 1}
QWEN_TOWER = {"depth": 0, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32}
PIXTRAL = GEMMA_TOWER | {"head_dim": 8}
QWEN3_TOWER = QWEN_TOWER | {"deepstack_visual_indexes": [], "num_position_embeddings": 4}
QUERY_SCALE = {"rope_theta": 100.0, "original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.5}

FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 8},
    "mixtral": {"sliding_window": 8, "num_local_experts": 6},
    "qwen2": WINDOW,
    "qwen3": WINDOW,
    "qwen3_moe": WINDOW | EXPERTS,
    "smollm3": WINDOW | {"no_rope_layer_interval": 2},
    "phi3": {"sliding_window": 8},
    "gemma2": GEMMA,
    "gemma3_text": GEMMA,
    "qwen3_next": DELTA_NET | SHARED_EXPERT,
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | SHARED_EXPERT,
    "qwen4_exp_text": QWEN4 | SHARED_EXPERT | NGRAMS,
    "qwen4_moe_text": QWEN4 | SHARED_EXPERT,
    "qwen4_text": QWEN4,
    "inkling2_loop_text": INKLING,
    "gemma4_text": GEMMA4 | LAYER_INPUTS | GEMMA4_EXPERTS,
    "gemma4_unified_text": GEMMA4,
    "gpt_oss": {"sliding_window": 8, "num_local_experts": 6, "num_experts_per_tok": 2},
    "glm4_moe": GROUPED_EXPERTS,
    "minimax_m2": {"num_local_experts": 6, "num_experts_per_tok": 2},
    "granite": {"residual_multiplier": 0.5},
    "granitemoe": {"residual_multiplier": 0.5, "num_local_experts": 6},
    "ministral3": {"sliding_window": 8, "rope_parameters": QUERY_SCALE | {"rope_type": "default"}},
    "nemotron_h": MAMBA | GROUPED_EXPERTS | {"moe_shared_expert_intermediate_size": 16},
}
# Keys that the probe must find to change the logits, or else it has gone blind.
USUALLY_EFFECTIVE = {"is_causal", "rope_theta", "rms_norm_eps"}
MULTIPLIERS = {"embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"}
EFFECTIVE = {
    "glm5_next": {"rms_norm_eps", "index_kpool", "swiglu_limit"},
    "llama4": {"rope_theta", "rms_norm_eps", "attention_chunk_size"},
    "qwen4_exp_text": {"rope_theta", "hc_count", "indexer_budget", "ple_conv_kernel_size", "seed", "eos_token_id"},
    "qwen4_moe_text": {"rope_theta", "rms_norm_eps", "indexer_compress_ratio", "norm_topk_prob"},
    "qwen4_text": {"rope_theta", "rms_norm_eps", "indexer_budget"},
    "inkling2_loop_text": {"rms_norm_eps", "log_scaling_alpha", "rel_extent", "mlp_up_softcap", "loop_gate_rank"},
    "granite": USUALLY_EFFECTIVE | MULTIPLIERS,
    "granitemoe": USUALLY_EFFECTIVE | MULTIPLIERS,
    "ministral3": {"is_causal", "rms_norm_eps", "sliding_window"},
    "gemma4_text": {"is_causal", "rms_norm_eps", "num_kv_shared_layers", "top_k_experts"},
    "gemma4_unified_text": {"is_causal", "rms_norm_eps", "attention_k_eq_v"},
    "nemotron_h": {"is_causal", "layer_norm_epsilon", "n_groups", "routed_scaling_factor"},
}
WRAPPERS = {
    "gemma3": (GEMMA, GEMMA_TOWER | {"image_size": 32}),
    "qwen2_5_vl": (WINDOW | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}, QWEN_TOWER),
    "mistral3": ({"sliding_window": 8}, PIXTRAL),
    "qwen3_vl": ({}, QWEN3_TOWER),
    "qwen3_vl_moe": (EXPERTS, QWEN3_TOWER),
}
# With longer runs and no tail the first rows see nothing, and eager attention in `transformers` then sees the future.
ONE_TOKEN_RUNS = {"index_kpool": 1, "index_topk": 8}
if EVERY_CASE:
    WRAPPERS["llama4"] = ({"intermediate_size_mlp": 16, "attention_chunk_size": 8}, tail_cases.TOWERS["llama4"])
    WRAPPERS["muse_glimmer"] = ({"sliding_window": 8}, tail_cases.TOWERS["muse_glimmer"])
    WRAPPERS["glm5_next"] = (tail_cases.CASES["glm5-next"][1] | ONE_TOKEN_RUNS, tail_cases.TOWERS["glm5_next"])
TAIL = [case for case, (family, _) in tail_cases.CASES.items() if family not in tail_cases.TOWERS]

TRAINED = {"original_max_position_embeddings": 16}
ROPES = {
    "default": {},
    "linear": {"factor": 4.0},
    "proportional": {"factor": 4.0, "partial_rotary_factor": 0.5},
    "llama3": TRAINED | {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": TRAINED | {"factor": 4.0, "mscale": 4.0, "mscale_all_dim": 0.5, "beta_fast": 2.0, "beta_slow": 0.1},
    "longrope": TRAINED | {"short_factor": [1.0, 1.2, 1.5, 2.0], "long_factor": [2.0, 3.0, 5.0, 9.0]},
}


class Trial:
    """Compares us with `transformers` on one config after another, and collects what is wrong."""

    def __init__(self, folder, values):
        self.folder, self.faults, self.effective, self._logits = folder, [], set(), {}
        model = key_probe.build(values)
        self.unchanged = tiny.logits(model, TOKENS)
        assert tiny.mean_kl(self.unchanged, self._ours(values, model)) <= BOUNDS["reference"]

    def _ours(self, values, model):
        """Most keys leave the description as it was, and then the engine need not run again."""
        decoder, _ = describe(Config(values, "config.json"))
        tensors = key_probe.saved_tensors(model)
        integers = [tensor.tolist() for tensor in tensors.values() if not tensor.is_floating_point()]
        same = repr((decoder.trace.ops, [(name, tensor.shape) for name, tensor in tensors.items()], integers))
        if same not in self._logits:
            safetensors.torch.save_file(tensors, self.folder / "model.safetensors")
            (self.folder / "config.json").write_text(json.dumps(values))
            with steelyard.load(self.folder, device="reference", context=len(TOKENS), kv_dtype="f32") as engine:
                self._logits[same] = engine.logits(TOKENS)
        return self._logits[same]

    def attempt(self, values, key, value):
        try:
            model = key_probe.build(values)
            expected = tiny.logits(model, TOKENS)
        except Exception:  # a config that `transformers` cannot run has no right answer
            return
        if expected.shape != self.unchanged.shape or tiny.mean_kl(self.unchanged, expected) > BOUNDS["reference"]:
            self.effective.add(key)
        try:
            divergence = tiny.mean_kl(expected, self._ours(values, model))
        except steelyard.Refused as refusal:
            if key not in str(refusal):
                self.faults.append(f"{key} = {value} is refused without its name: {refusal}")
        else:
            if divergence > BOUNDS["reference"]:
                self.faults.append(f"{key} = {value} gives a KL divergence of {divergence:.2g}")


def test_every_family_that_runs_is_tried():
    running = {row.family for row in support() if row.runs_on}
    in_test_deepseek_keys = {"deepseek_v2", "deepseek_v3", "deepseek_v32", "deepseek_v4", "kimi_k25"}
    only_wrapped = {"qwen2_5_vl_text", "mistral3", "qwen3_vl_text", "qwen3_vl_moe_text"}
    in_tests_of_retrieval = {"bert", "xlm-roberta"}
    assert running == {*FAMILIES, *tail_cases.FAMILIES, *only_wrapped, *in_test_deepseek_keys, *in_tests_of_retrieval}


def changes(keys):
    return [(key, other) for key, value in keys.items() for other in key_probe.others(key, value)]


@pytest.mark.sweep
@pytest.mark.parametrize("family", slow_unless(lambda family: family in ("llama", "qwen3_moe"), FAMILIES))
def test_each_key_of_a_family(family, tmp_path):
    values = SMALL | FAMILIES[family] | {"model_type": family}
    trial = Trial(tmp_path, values)
    for key, value in changes(key_probe.keys_read(values)):
        trial.attempt(values | {key: value}, key, value)
    assert not trial.faults, "\n".join(trial.faults)
    assert EFFECTIVE.get(family, USUALLY_EFFECTIVE) <= trial.effective


@pytest.mark.slow
@pytest.mark.parametrize("case", TAIL if EVERY_CASE else ["lfm2"])
def test_each_key_of_a_family_of_the_long_tail(case, tmp_path):
    family, options = tail_cases.CASES[case]
    values = TINY | options | {"model_type": family}
    trial = Trial(tmp_path, values)
    for key, value in changes(key_probe.keys_read(values)):
        trial.attempt(values | {key: value}, key, value)
    assert not trial.faults, "\n".join(trial.faults)
    assert trial.effective & {"rms_norm_eps", "norm_eps", "layer_norm_eps"}


@pytest.mark.sweep
@pytest.mark.slow
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_each_key_in_a_text_config_and_beside_it(wrapper, tmp_path):
    text, tower = SMALL | WRAPPERS[wrapper][0], WRAPPERS[wrapper][1]
    values = {"model_type": wrapper, "text_config": text, "vision_config": tower, "tie_word_embeddings": True}
    values |= tail_cases.ADAPTERS.get(wrapper, {})
    trial = Trial(tmp_path, values)
    for key, value in changes(key_probe.keys_read(values)):
        trial.attempt(values | {"text_config": text | {key: value}}, key, value)
        if key in trial.effective and key not in text:
            trial.attempt(values | {key: value}, key, value)
    assert not trial.faults, "\n".join(trial.faults)
    assert trial.effective >= EFFECTIVE.get(wrapper, USUALLY_EFFECTIVE)


@pytest.mark.parametrize(("family", "kind"), [*(("llama", kind) for kind in ROPES), ("gemma3_text", "yarn")])
def test_each_key_of_a_rope(family, kind, tmp_path):
    rope = ROPES[kind] | {"rope_type": kind, "rope_theta": 100.0}
    values = SMALL | FAMILIES[family] | {"model_type": family, "rope_scaling": rope}
    trial = Trial(tmp_path, values)
    for key, value in changes({key: rope.get(key) for key in key_probe.rope_keys_read()}):
        trial.attempt(values | {"rope_scaling": rope | {key: value}}, key, value)
    for key in ("original_max_position_embeddings", "max_position_embeddings", "rope_theta"):
        trial.attempt(values | {key: 40}, key, 40)
    assert not trial.faults, "\n".join(trial.faults)
    assert "rope_theta" in trial.effective


@pytest.mark.parametrize("rope", [{"rope_type": "default"}, {"rope_type": "yarn", "factor": 4.0}], ids=str)
def test_each_key_of_the_scale_on_queries(rope, tmp_path):
    values = SMALL | {"model_type": "ministral3", "rope_parameters": QUERY_SCALE | rope}
    trial = Trial(tmp_path, values)
    for key, value in [*changes(QUERY_SCALE), ("llama_4_scaling_beta", 0)]:
        trial.attempt(values | {"rope_parameters": QUERY_SCALE | rope | {key: value}}, key, value)
    trial.attempt(values | {"original_max_position_embeddings": 4}, "original_max_position_embeddings", 4)
    assert not trial.faults, "\n".join(trial.faults)
    assert trial.effective == {*QUERY_SCALE}


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        *((model_type, "is_causal", False) for model_type in ("gemma3", "deepseek_v4", "gpt_oss", "nemotron_h")),
        *((model_type, "sliding_window", 8) for model_type in ("llama", "deepseek_v3", "glm4_moe", "minimax_m2")),
        ("llama", "attention_chunk_size", 8),
        ("llama", "configuration_files", ["config.4.0.0.json"]),
        ("glm4_moe", "per_layer_config", {"1": {"num_key_value_heads": 1}}),
        ("gpt_oss", "swiglu_alpha", 1.0),
    ],
)
def test_keys_that_a_prompts_logits_cannot_show_are_refused(model_type, key, value):
    """They act on the cache, on which file is read, or in code that is not `transformers`'."""
    with pytest.raises(steelyard.Refused, match=key):
        describe(Config({"model_type": model_type, key: value}, "config.json"))


@pytest.mark.parametrize("leftover", [{"sliding_window": 64}, {"sliding_window": 8, "use_sliding_window": False}])
def test_a_window_that_is_switched_off_or_cannot_fill_is_no_obstacle(leftover):
    decoder, _ = describe(Config(SMALL | leftover | {"model_type": "llama"}, "config.json"))
    assert {cache.window for cache in decoder.trace.caches} == {None}


def test_a_null_norm_topk_prob_is_false():
    for given, renormalize in (({}, True), ({"norm_topk_prob": None}, False)):
        decoder, _ = describe(Config({"model_type": "deepseek_v3", "num_hidden_layers": 4} | given, "config.json"))
        assert decoder.layers[-1][1].router.renormalize is renormalize
