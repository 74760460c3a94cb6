"""Every registered family gives the logits of `transformers` on the reference back end, through the whole engine.

A family's first case is in the quick tier. A family without a case fails. Those of tail_cases.py have a quicker test
in test_long_tail.py, and come here only with STEELYARD_TEST_EVERY_CASE=1.
"""

import json

import numpy as np
import pytest
from models import (
    attention_cases,
    deepseek_cases,
    dense_cases,
    hybrid_cases,
    inkling_cases,
    major_cases,
    qwen4_cases,
    relative_cases,
    tail_cases,
)

import steelyard
from steelyard.backends.reference.backend import ReferenceBackend
from steelyard.backends.registry import REGISTRIES
from steelyard.models import families
from steelyard.spec import ops
from steelyard.spec.state import PAGE
from support import converter, tiers, tiny
from support.families import skip_unless_transformers_has, transformers_has
from support.headers import edit_config
from support.oracle import BOUNDS

BOUND = BOUNDS["reference"]
EXACT = {"device": "reference", "kv_dtype": "f32"}  # rounded keys can tip a near tie between experts
VOCABULARY = 100  # every case has at least this many tokens, in every table
MODULES = {
    case: module
    for module in (dense_cases, attention_cases, hybrid_cases, deepseek_cases, relative_cases, tail_cases)
    for case in module.CASES
}
MODULES |= {case: module for module in (qwen4_cases, inkling_cases) for case in module.CASES}


def cases_of(family):
    names = (family.model_type, *family.also, *family.wrapped_in)
    return [case for case, module in MODULES.items() if module.CASES[case][0] in names]


def every_case():
    for family in families():
        if family.is_encoder:  # it has no logits, and is in tests/retrieval
            continue
        first, *others = cases_of(family) or [None]
        if first in tail_cases.CASES and not tiers.EVERY_CASE:
            continue
        yield pytest.param(first, id=family.model_type)
        yield from (pytest.param(case, id=f"{family.model_type}:{case}", marks=pytest.mark.slow) for case in others)


EVERY_CASE = list(every_case())


def saved(case, folder, **options):
    assert case, "this family has no tiny model in tests/models/*_cases.py"
    model = MODULES[case].tiny_model(case)
    model.save_pretrained(folder, **options)
    return model


def assert_logits(engine, model, count, bound=BOUND):
    ids = tiny.tokens(count, vocabulary=VOCABULARY)
    expected = tiny.logits(model, ids)
    actual = engine.logits(ids)
    assert tiny.mean_kl(expected, actual) <= bound
    assert tiny.mean_kl(expected[-20:], actual[-20:]) <= bound  # or the first chunk could hide a fault in the second


@pytest.mark.sweep
@pytest.mark.parametrize("case", EVERY_CASE)
def test_a_sequence_longer_than_a_window_and_a_chunk(case, tmp_path):
    model = saved(case, tmp_path)
    with steelyard.load(tmp_path, context=1024, **EXACT) as engine:
        assert_logits(engine, model, REGISTRIES["reference"].chunk + 45)


@pytest.mark.sweep
@pytest.mark.parametrize("case", EVERY_CASE)
def test_a_batch_that_decodes_from_a_cached_prefix(case, tmp_path, monkeypatch):
    """From the other form in which `transformers` saves, which stacks the experts."""
    model = saved(case, tmp_path, save_original_format=False)
    shared = tiny.tokens(2 * PAGE + 5, vocabulary=VOCABULARY)
    prompts = [shared + tiny.tokens(count, seed=count, vocabulary=VOCABULARY) for count in (3, 9)]
    prompts.append(tiny.tokens(PAGE + 9, seed=1, vocabulary=VOCABULARY))
    steps = []
    logits = []
    run = ReferenceBackend.run

    def recorded_run(backend, step):
        sampled = run(backend, step)
        steps.append([span.start for span in step.spans])
        logits.extend(backend.read(backend.program.trace.model.outputs["logits"], len(step.outputs)))
        return sampled

    with steelyard.load(tmp_path, context=1024, batch=3, **EXACT) as engine:
        engine.generate(shared, max_tokens=1)
        monkeypatch.setattr(ReferenceBackend, "run", recorded_run)
        text = model.config.get_text_config()
        banned = dict.fromkeys(range(VOCABULARY, getattr(text, "unpadded_vocab_size", None) or text.vocab_size), -100)
        replies = engine.generate(prompts, max_tokens=6, temperature=0, logit_bias=banned)

    assert sorted(steps[0]) == [0, 2 * PAGE, 2 * PAGE]
    for prompt, reply in zip(prompts, replies, strict=True):
        for expected in tiny.logits(model, prompt + reply.token_ids)[len(prompt) - 1 : -1]:
            nearest = min(logits, key=lambda row: np.abs(row - expected).max())
            assert tiny.mean_kl(expected, nearest) <= BOUND


# The other families' files are in tests/engine/test_families.py. The converter knows Gemma 4's unified model only
# inside its multimodal wrapper.
CONVERTIBLE = (
    "gemma4",
    "gemma4-small",
    "gemma4-experts",
    "gpt-oss",
    "glm",
    "glm-groups",
    "minimax-partial",
    "nemotron-dense",
    "nemotron-experts",
    "nemotron-latent",
    "qwen2-vl-no-window",
    "flash-next",
    "inkling",
    "inkling-odd",
    *(case for case in relative_cases.CASES if case != "ministral"),  # which the converter does not know
    *(tail_cases.CONVERTIBLE if tiers.EVERY_CASE else ("olmo3", "llama4-wrapped", "cohere2", "granite4", "lfm2-moe")),
)


@pytest.fixture(scope="module")
def ggufs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("converted")
    cases = [case for case in CONVERTIBLE if transformers_has(MODULES[case].CASES[case][0])]
    for case in cases:
        save = relative_cases.save_as_released if case in relative_cases.CASES else saved
        save(case, folder / case)
    # The converter takes any Nemotron that has num_experts_per_tok for a MoE, and knows dense layers by letter only.
    path = folder / "nemotron-dense" / "config.json"
    config = json.loads(path.read_text()) | {"hybrid_override_pattern": "M-*-", "num_hidden_layers": 4}
    config["model_type"] = "unknown"  # so that it reads the file as it is, and not through `transformers`
    del config["num_experts_per_tok"], config["layers_block_type"]
    path.write_text(json.dumps(config))
    for case in {"granite4", "granite4-dense"}.intersection(CONVERTIBLE):  # likewise, with the released names of layers
        edit_config(folder / case, model_type="unknown", layer_types=["mamba", "attention"])
    for case, keys in tail_cases.RELEASED_KEYS.items():
        if case in cases:
            edit_config(folder / case, **keys)
    for case in {"flash-next"}.intersection(cases):
        edit_config(folder / case, model_type="unknown", layer_types=["linear_attention"] * 3 + ["full_attention"])
    converter.convert([folder / case for case in cases])
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("case", CONVERTIBLE)
def test_a_gguf_from_llama_cpps_converter(case, ggufs):
    with steelyard.load(ggufs / f"{case}.gguf", context=128, **EXACT) as engine:
        assert_logits(engine, MODULES[case].tiny_model(case), 90)
    if case in major_cases.MODULES or case in relative_cases.CASES | tail_cases.CASES | inkling_cases.CASES:
        with steelyard.load(ggufs / f"{case}.gguf", context=128, device="cpu") as engine:
            assert_logits(engine, MODULES[case].tiny_model(case), 90, BOUNDS["cpu"])


@pytest.mark.cuda
@pytest.mark.parametrize("case", CONVERTIBLE)
def test_a_gguf_on_a_gpu(case, ggufs):
    skip_unless_transformers_has(MODULES[case].CASES[case][0])
    with steelyard.load(ggufs / f"{case}.gguf", context=128, device="cuda") as engine:
        assert_logits(engine, MODULES[case].tiny_model(case), 90, BOUNDS["cuda"])


@pytest.mark.slow
@pytest.mark.usefixtures("lasting_ranks")
@pytest.mark.filterwarnings("ignore:.*share each GPU")
@pytest.mark.parametrize(
    ("case", "layout"),
    [
        ("gemma4-small", {"tp": 2}),
        ("gemma4-few-inputs", {"pp": 2}),
        ("gemma4-experts", {"tp": 2}),
        ("gemma4-experts", {"ep": 2}),
        ("gpt-oss", {"tp": 2}),  # which cuts matrices that are stored transposed
        ("gpt-oss", {"ep": 2}),
        ("glm-groups", {"tp": 2}),
        ("glm", {"pp": 2}),
        ("minimax", {"tp": 2}),  # whose norms on q and k span the ranks
        ("minimax", {"tp": 4}),  # and two ranks hold each KV head
        ("nemotron-biases", {"tp": 2}),
        ("nemotron-latent", {"tp": 2}),  # whose one Mamba group spans the ranks
        ("nemotron-groups", {"tp": 4}),
        ("nemotron", {"pp": 2}),
        ("v3", {"tp": 2}),
        ("v32-biases", {"tp": 2}),  # in "v32", the 16-bit cache tips a near tie between entries
        ("v4-odd-ratios", {"tp": 2}),
        ("v4", {"pp": 2}),  # whose stages hand over every stream
        ("granite-moe", {"tp": 2}),
        ("ministral3", {"tp": 2}),
        ("flash-next", {"tp": 2}),
        ("flash-next-odd", {"pp": 2}),  # whose stages hand over a block's result beside the streams
        ("inkling", {"tp": 2}),  # which cuts experts whose rows are interleaved, and a padded head
        ("inkling-odd", {"pp": 3}),
    ],
    ids=str,
)
def test_several_ranks(case, layout, fast_device, tmp_path):
    skip_unless_transformers_has(MODULES[case].CASES[case][0])
    model = saved(case, tmp_path)
    if fast_device == "cpu":
        with steelyard.load(tmp_path, context=64, **EXACT, **layout) as engine:
            assert_logits(engine, model, 50)
    with steelyard.load(tmp_path, context=64, device=fast_device, **layout) as engine:
        assert_logits(engine, model, 50, BOUNDS[fast_device])


@pytest.mark.slow
@pytest.mark.usefixtures("lasting_ranks")
def test_a_rank_has_room_for_tokens_whose_table_names_its_one_expert_twice(tmp_path):
    model = deepseek_cases.tiny_model("v4", n_routed_experts=2, num_experts_per_tok=2)
    model.model.layers[0].mlp.gate.tid2eid[:] = 1
    model.save_pretrained(tmp_path)
    with steelyard.load(tmp_path, context=64, device="cpu", ep=2) as engine:
        assert_logits(engine, model, 60, BOUNDS["cpu"])


def test_the_reference_has_a_kernel_for_every_op():
    defined = {kind for kind in vars(ops).values() if isinstance(kind, type) and issubclass(kind, ops.Op)}
    assert set(REGISTRIES["reference"].kernels) == defined - {ops.Op}
