"""The long tail. CI runs each family once, and the rest for those with ops of their own.

STEELYARD_TEST_EVERY_CASE=1 runs everything for every case, here, in test_every_family.py and in test_config_keys.py.
"""

from pathlib import Path

import pytest
import torch
import transformers
from models.tail_cases import CASES, FAMILIES, tiny_model

import steelyard
from steelyard.backends.cpu.registry import CpuRegistry
from steelyard.models import describe
from steelyard.models.config import Config
from steelyard.spec.program import Offload, Space
from support import command, tiny
from support.families import (
    assert_joins,
    assert_keeps_keys_and_values,
    assert_same_defaults,
    run_for_cache,
    state_elements,
)
from support.headers import SHARED, hollow, needs_shared
from support.invariance import assert_no_bit_changes
from support.oracle import BOUNDS, QUANTIZED_BOUND
from support.quantize import quantize
from support.tiers import EVERY_CASE

IDS = tiny.tokens(90, vocabulary=100)
# Between them they have every op and field that only the long tail uses.
RICHEST = ["llama4", "lfm2-moe", "cohere2", "flex-olmo", "glm5-next", "minimax-m3-text"]


def only(in_ci, every=CASES):
    return list(every if EVERY_CASE else in_ci)


@pytest.fixture
def short_chunks(monkeypatch):
    """So that a short sequence takes several steps, and windows roll."""
    monkeypatch.setattr(CpuRegistry, "chunk", 64)


def assert_logits(path, case, device, bound=None, **options):
    expected = tiny.logits(tiny_model(case), IDS)
    exact = {"kv_dtype": "f32"} if device == "reference" else {}  # rounded keys can tip a near tie between experts
    with steelyard.load(path, device=device, context=256, **exact, **options) as engine:
        actual = engine.logits(IDS)
    assert tiny.mean_kl(expected, actual) <= (bound or BOUNDS[device])
    assert tiny.mean_kl(expected[-20:], actual[-20:]) <= (bound or BOUNDS[device])


@pytest.mark.usefixtures("short_chunks")
@pytest.mark.parametrize("case", only(sorted(FAMILIES.values())))
def test_logits_are_those_of_transformers(case, tmp_path):
    tiny_model(case).save_pretrained(tmp_path)
    assert_logits(tmp_path, case, "cpu")
    if case in only(RICHEST):
        assert_logits(tmp_path, case, "reference")


@pytest.mark.parametrize("family", only(["lfm2"], FAMILIES))
def test_defaults(family):
    given = {
        "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},  # it has none for these
        "lfm2_moe": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    }
    assert_same_defaults(family, **given.get(family, {}))


@pytest.mark.parametrize("case", only(["llama4-wrapped", "mimo"]))
def test_tensors_and_caches(case, tmp_path):
    model = tiny_model(case)
    ours = assert_joins(
        model,
        tmp_path,
        unused=("vision_model", "multi_modal_projector", "model.vision_", "visual", "vision_tower", "merge_mlp"),
    )
    assert_keeps_keys_and_values(model, ours)


@pytest.mark.parametrize("case", only(["glm5-next"], ["glm5-next", "glm5-next-unusual", "minimax-m3-text"]))
def test_states_and_an_indexers_keys_are_those_that_transformers_keeps(case, tmp_path):
    """There a convolution keeps its newest input too."""
    model = tiny_model(case)
    ours = assert_joins(model, tmp_path, unused=("visual",)).trace
    states = []
    index_keys = []
    for layer in run_for_cache(model, 24).layers:
        if hasattr(layer, "recurrent_states"):
            states += [layer.conv_states[0][..., 1:].numel() // 3] * 3 + [layer.recurrent_states[0].numel()]
        else:
            states += [tail.numel() for tail in layer.compression_tails.values()]
            index_keys += [keys.numel() for keys in layer.compressed_states.values()]
    assert states == [state_elements(state) for state in ours.states]
    assert index_keys == [24 // cache.ratio * cache.head_size for cache in ours.caches if cache.sensitive]


def test_a_short_convolution_keeps_all_but_the_newest_of_its_inputs(tmp_path):
    model = tiny_model("lfm2")
    (history,) = assert_joins(model, tmp_path).trace.states
    kept = run_for_cache(model, 8).layers[0].conv_states[0]
    assert state_elements(history) == kept[..., 1:].numel()


@pytest.mark.usefixtures("short_chunks")
@pytest.mark.parametrize("case", only(RICHEST[:2], [*FAMILIES.values()]))
def test_chunks_batches_the_prefix_cache_and_a_draft_change_no_bit(case, tmp_path, monkeypatch):
    tiny_model(case).save_pretrained(tmp_path)
    assert_no_bit_changes(tmp_path, monkeypatch)


@pytest.mark.slow
@pytest.mark.usefixtures("lasting_ranks")
@pytest.mark.parametrize("layout", only([{"tp": 2}], [{"tp": 2}, {"pp": 2}]), ids=str)
@pytest.mark.parametrize("case", only(RICHEST))
def test_several_ranks(case, layout, tmp_path):
    tiny_model(case).save_pretrained(tmp_path)
    assert_logits(tmp_path, case, "cpu", **layout)


@pytest.mark.slow
@pytest.mark.usefixtures("lasting_ranks")
def test_an_indexers_choice_passes_from_stage_to_stage(fast_device, tmp_path):
    tiny_model("glm5-one-indexer").save_pretrained(tmp_path)
    assert_logits(tmp_path, "glm5-one-indexer", fast_device, pp=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "offload", [Offload(layers=1, tables=Space.HOST), Offload(expert_slots=3)], ids=["layer", "experts"]
)
@pytest.mark.parametrize("case", only(["glm5-next"], ["glm5-next", "mimo", "minimax-m3"]))
def test_offloaded(case, offload, tmp_path):
    """Between the CPU's layer and the device's, GLM hands over every stream."""
    tiny_model(case).save_pretrained(tmp_path)
    assert_logits(tmp_path, case, "cpu", offload=offload)


@pytest.mark.slow
@pytest.mark.alone
@pytest.mark.skipif(not EVERY_CASE, reason="only with STEELYARD_TEST_EVERY_CASE=1")
@pytest.mark.parametrize("case", [*RICHEST, "olmo3", "granite4"])
def test_the_audit_is_clean(case, tmp_path):
    tiny_model(case).save_pretrained(tmp_path)
    audit = command.steelyard("audit", tmp_path, "--device", "cpu", "--context", "600", "--batch", "2", "--json")
    assert audit.json["ok"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", only(["olmo3"], ["olmo3", "flex-olmo", "cohere2", "lfm2-moe", "granite4-dense", "qwen2-moe"])
)
def test_quantizing(case, tmp_path):
    tiny_model(case).save_pretrained(tmp_path / "source")
    assert_logits(quantize(tmp_path / "source", tmp_path / "out", "R8"), case, "cpu", QUANTIZED_BOUND)


def test_experts_whose_inputs_are_weighted_are_not_quantized(tmp_path):
    tiny_model("llama4").save_pretrained(tmp_path / "source")
    with pytest.raises(steelyard.Refused, match="inputs are weighted"):
        quantize(tmp_path / "source", tmp_path / "out", "R8")


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        ("olmo3", "rope_theta", 1e4),
        ("olmo3", "rope_parameters", {"rope_type": "linear", "factor": 2.0}),
        ("iquestcoder", "clip_qkv", 8.0),
        ("cohere", "use_qk_norm", True),
        ("laguna", "moe_router_logit_softcapping", 30.0),
        ("glm_moe_dsa", "indexer_types", ["shared"] * 78),
        ("glm5_next", "indexer_types", ["full"] * 3 + ["shared"] * 42),
        ("glm5_next", "linear_lower_bound", 1.0),
        ("minimax_m3_vl_text", "sparse_attention_config", {"sparse_init_block": 1}),
        ("mimo_v2_flash", "hybrid_layer_pattern", [1] * 48),
        ("mimo_v2_flash", "swa_rope_theta", 5e4),
        ("mimo_v2_flash", "add_full_attention_sink_bias", True),
    ],
)
def test_keys_that_transformers_would_misread_or_that_no_op_honours_are_refused(model_type, key, value):
    with pytest.raises(steelyard.Refused, match=key):
        describe(Config({"model_type": model_type, key: value}, "config.json"))


@needs_shared
def test_the_released_lfm2_has_its_published_size():
    plan = steelyard.plan(SHARED / "checkpoints/newer/LiquidAI--LFM2-350M", device="cpu", context=1024)
    assert plan.runnable
    assert plan.ranks[0].weights == 2 * 354_483_968


@needs_shared
def test_the_released_laguna_is_runnable():
    assert steelyard.plan(SHARED / "checkpoints/newer/poolside--Laguna-XS.2-FP8", device="h200", context=1024).runnable


@needs_shared
def test_the_released_mimo_is_runnable_and_its_cache_grows_by_nine_layers():
    plan = steelyard.plan(SHARED / "checkpoints/newer/XiaomiMiMo--MiMo-V2-Flash", device="h200", pp=4, context=4096)
    assert plan.runnable, plan.reasons
    assert sum(rank.kv_bytes_per_token for rank in plan.ranks) == 9 * 4 * (192 + 128) * 2


@needs_shared
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "unused"), [("GLM-5.3", ("layers.78.",)), ("GLM-5.3-Flash", ("layers.45.", "visual."))]
)
def test_the_real_table_of_glm_5_joins_to_the_byte(name, unused, tmp_path):
    """In the first, only one layer in four stores an indexer."""
    path, stored_bytes = hollow(f"newer/zai-org--{name}", tmp_path)
    check = steelyard.check(path)
    assert (check.ok, check.stored_bytes) == (True, stored_bytes), check.reasons
    assert all(any(word in tensor for word in unused) for tensor in check.unused)
    plan = steelyard.plan(path, device="h200", pp=8, context=4096)
    assert plan.runnable, plan.reasons
    assert sum(rank.weights for rank in plan.ranks) == stored_bytes - check.unused_bytes


@pytest.mark.slow
@pytest.mark.skipif(not EVERY_CASE, reason="only with STEELYARD_TEST_EVERY_CASE=1: it downloads 3 GB")
def test_trained_olmo_2():
    name = "allenai/OLMo-2-0425-1B-Instruct"
    text = (Path(__file__).parents[2] / "LICENSE").read_text()
    ids = transformers.AutoTokenizer.from_pretrained(name)(text).input_ids[:256]
    expected = tiny.logits(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), ids)
    with steelyard.load(name, device="cpu", context=256) as engine:
        divergence = tiny.mean_kl(expected, engine.logits(ids))
    print(f"mean KL divergence: {divergence:.1e}")
    assert divergence <= BOUNDS["cpu"]
