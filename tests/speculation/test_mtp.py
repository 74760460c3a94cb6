"""A checkpoint's own prediction layer as its draft."""

import functools
import itertools
import re
import shutil

import pytest
import torch

import steelyard
from steelyard.backends.cpu.registry import CpuRegistry
from steelyard.backends.reference.context import Context
from steelyard.backends.reference.ops.hidden_states import _places
from steelyard.backends.registry import REGISTRIES
from steelyard.checkpoint.join import join
from steelyard.checkpoint.locate import locate
from steelyard.planner.deployment import deployment_for
from steelyard.planner.options import Options
from steelyard.planner.planner import plan_deployment
from steelyard.planner.serving import serving_options
from steelyard.spec import ops
from steelyard.spec.program import DRAFT, Offload
from support import command, converter, mtp, stream_mtp
from support.headers import edit_config, edit_tensors, hollow, needs_shared
from support.inside import make_lag
from support.next_token import FEW, PROMPT, assert_drafts_match
from support.tiers import slow_unless


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    @functools.cache
    def model(family):
        made = mtp.randomised(family)
        return made, made.save(tmp_path_factory.mktemp(family) / "model")

    return model


@pytest.mark.usefixtures("insisting", "biased_drafts")
@pytest.mark.parametrize("family", slow_unless(lambda family: family == "qwen3_5_text", mtp.FAMILIES))
def test_its_guesses_are_those_of_a_plain_implementation(models, family, fast_device, monkeypatch):
    assert_drafts_match(*models(family), fast_device, monkeypatch)


@pytest.mark.usefixtures("insisting", "biased_drafts")
def test_so_are_the_references(models, monkeypatch):
    assert_drafts_match(*models("glm4_moe"), "reference", monkeypatch)


@pytest.mark.slow
@pytest.mark.usefixtures("insisting", "biased_drafts")
def test_so_are_those_of_a_gguf(models, monkeypatch):
    """With the layer in the model's file, or in one of its own."""
    made = [models(family) for family in ("qwen3_5_moe_text", "glm4_moe", "glm4_moe_lite", "nemotron_h")]
    streams = stream_mtp.FlashNext()
    made.append((streams, streams.save(made[0][1].with_name("streams"))))
    # So that the converter reads the released names of layers, which `transformers` would change.
    edit_config(made[-1][1], model_type="unknown", layer_types=["linear_attention"] * 3 + ["full_attention"])
    apart = [shutil.copytree(folder, folder.with_name("its-mtp")) for _, folder in made[:2]]
    converter.convert([*(folder for _, folder in made), *apart])
    for model, folder in made:
        assert_drafts_match(model, folder.with_suffix(".gguf"), "cpu", monkeypatch)
    qwen, glm = (folder.with_suffix(".gguf") for folder in apart)
    assert_drafts_match(made[0][0], made[0][1].with_suffix(".gguf"), "cpu", monkeypatch, qwen)
    assert_drafts_match(*made[1], "cpu", monkeypatch, glm)
    assert "for another target" in steelyard.plan(made[3][1], device="cpu", draft=qwen).reasons[0]
    assert steelyard.plan(made[1][1], device="cpu", draft="auto").draft == str(glm)


@pytest.mark.usefixtures("insisting", "biased_drafts")
@pytest.mark.parametrize("overlapped", [False, True])
def test_replies_are_the_plain_ones(models, overlapped, monkeypatch):
    monkeypatch.setattr(CpuRegistry, "chunk", 32)
    _, path = models("qwen3_5_text")
    prompts = [PROMPT, PROMPT[:9], [5]]
    asked = {"device": "cpu", "context": 128, "batch": 3, "threads": 1}
    choices = {"max_tokens": 40, "logit_bias": FEW, "temperature": 4.0, "seed": 2}
    with steelyard.load(path, draft="off", **asked) as plain, steelyard.load(path, draft="mtp", **asked) as engine:
        expected = plain.generate(prompts, **choices)
        alone = engine.generate(prompts[1], **choices)
        device = make_lag(engine) if overlapped else None
        replies = engine.generate(prompts, **choices)
    assert replies == expected
    assert replies[1].draft.accepted == alone.draft.accepted > 10
    assert not device or device.carried > 40


@pytest.mark.usefixtures("insisting", "biased_drafts")
def test_a_round_is_launched_whole_before_the_host_waits_and_no_token_runs_twice(models, fast_device, monkeypatch):
    _, path = models("qwen3_5_text")
    events = []
    starts = []
    with steelyard.load(path, device=fast_device, context=128, draft="mtp", threads=1) as engine:
        device = engine.core.local_backend if fast_device != "cpu" else make_lag(engine)
        launch = device.launch

        def watched(step):
            events.append("d" if step.pass_name == DRAFT else "V")
            starts.extend(span.start for span in step.spans if step.pass_name != DRAFT)
            wait = launch(step)
            return lambda: events.append(".") or wait()

        monkeypatch.setattr(device, "launch", watched)
        reply = engine.generate(PROMPT[:9], max_tokens=70, logit_bias=FEW, temperature=4.0, seed=2)
    assert re.fullmatch(r"V\.(dddV\.{4})+(d{,2}V\.+)*", "".join(events))
    gains = [after - before for before, after in itertools.pairwise(starts[1:])]
    assert set(gains) == {1, 2, 3, 4} and len(starts) == 70 - reply.draft.accepted


def test_a_lone_replys_steps_do_not_depend_on_the_clock_or_on_earlier_replies(models, biased_drafts, monkeypatch):
    _, path = models("qwen3_5_text")
    counts = set()
    with steelyard.load(path, device="cpu", context=128, draft="mtp", threads=1) as engine:
        run = engine.core.local_backend.run
        now = [0.0]
        monkeypatch.setattr("time.perf_counter", lambda: now[0])
        for row_cost in (0.0, 5.0, 0.1):

            def timed(step, row_cost=row_cost):
                now[0] += 1 + row_cost * step.rows
                return run(step)

            monkeypatch.setattr(engine.core.local_backend, "run", timed)
            reply = engine.generate(PROMPT[:9], max_tokens=60, logit_bias=FEW, temperature=4.0, seed=3)
            counts.add((reply.draft.proposed, reply.draft.accepted))
    ((proposed, accepted),) = counts
    assert proposed > accepted > 10


LETTERS = 7


def sentence(first, second, length):
    """A language of period 48, in which the last two letters decide the next, and neither hints at it alone."""
    letters = [first, second]
    while len(letters) < length:
        letters.append((4 * letters[-2] + 6 * letters[-1]) % LETTERS)
    return letters


def trained():
    torch.manual_seed(0)
    model = mtp.Predicting("qwen3_5_text", num_hidden_layers=1, layer_types=["full_attention"], vocab_size=LETTERS + 1)
    # In so simple a language, attention could find whatever a wrong hidden state lacks.
    model.inner.base_model.layers[0].self_attn.o_proj.requires_grad_(False).weight.zero_()
    texts = torch.tensor([sentence(*start, 13) for start in itertools.product(range(LETTERS), repeat=2)])
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(150):
        batch = texts[torch.randperm(len(texts))[:16]]
        ids, wanted = batch[:, :-1], batch[:, 2:]
        states = [model.states(ids)]
        for _ in range(2):  # from the model's states, and then from its own
            states.append(model.predict(ids, states[-1][:, :-1]))
        logits = model.target.lm_head(torch.cat(states)[:, 1:])
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits.transpose(1, 2), wanted.repeat(len(states), 1)).backward()
        optimizer.step()
    return model.requires_grad_(False)


@pytest.fixture(scope="module")
def trained_path(tmp_path_factory):
    return trained().save(tmp_path_factory.mktemp("trained") / "model")


def acceptance(path, device):
    texts = [sentence(first, 1, 13) for first in range(LETTERS)]
    with steelyard.load(path, device=device, context=32, batch=8, draft="mtp", threads=1) as engine:
        replies = engine.generate([text[:3] for text in texts], max_tokens=10)
        totals = engine.core.stats().draft
    assert [reply.token_ids for reply in replies] == [text[3:] for text in texts]
    return totals.accepted / totals.proposed


@pytest.mark.slow
@pytest.mark.usefixtures("insisting")
def test_a_trained_layer_is_accepted(trained_path, device):
    assert acceptance(trained_path, device) > 0.8


@pytest.mark.slow
@pytest.mark.usefixtures("insisting")
def test_a_miswired_one_is_not(trained_path, tmp_path, monkeypatch):
    def swap_inputs(tensors):
        tensors["mtp.fc.weight"] = tensors["mtp.fc.weight"].roll(64, 1)

    def one_position_early(ctx, cache, span, positions, read_cache=Context.read_cache):
        return read_cache(ctx, cache, span, _places(cache, span.start - 2) if cache.planes == 1 else positions)

    monkeypatch.setattr(Context, "read_cache", one_position_early)
    assert acceptance(trained_path, "reference") < 0.3
    swapped = shutil.copytree(trained_path, tmp_path / "swapped")
    edit_tensors(swapped, swap_inputs)
    assert acceptance(swapped, "cpu") < 0.3


def test_it_is_the_default_unless_the_plan_would_lose_by_it(models, monkeypatch):
    _, path = models("glm4_moe")
    plan = functools.partial(steelyard.plan, path, device="cpu", threads=1)
    plain, drafted = plan(draft="off"), plan()
    assert (plain.draft, drafted.draft, plan(draft="auto").draft) == (None, "mtp", "mtp")
    assert drafted.ranks == plan(draft="mtp").ranks

    tight = drafted.ranks[0].total - 1
    assert plan(memory=tight, draft="mtp").context < plain.context
    for asked in ({"memory": tight}, {"memory": tight, "context": plain.context}, {"pp": 2}):
        found = plan(**asked)
        assert found.admitted and (found.draft, found.context) == (None, plain.context)

    monkeypatch.delitem(REGISTRIES["cpu"].kernels, ops.KeepRecent)
    assert plan().admitted and not plan().draft


def test_a_server_takes_its_room_from_a_cache_that_can_spare_it(models):
    def served(draft, memory):
        options = Options.read(device="cpu", threads=1, batch=4, draft=draft, memory=memory)
        deployment = deployment_for(path, options)
        return plan_deployment(deployment, serving_options(deployment, options)[0]).plan

    path = models("glm4_moe")[0].save(models("glm4_moe")[1].with_name("long"))
    edit_config(path, max_position_embeddings=4096)
    whole = served("off", "1GB").ranks[0].total
    plain, drafted = served("off", whole), served(None, whole)
    assert (drafted.draft, drafted.context) == ("mtp", 4096) and 4096 <= drafted.cache_tokens < plain.cache_tokens
    least = whole - 3 * 4096 * plain.ranks[0].kv_bytes_per_token
    assert served(None, least).ranks == served("off", least).ranks


@pytest.mark.usefixtures("insisting", "biased_drafts")
@pytest.mark.parametrize("layout", [{"offload": Offload(layers=1)}, pytest.param({"tp": 2}, marks=pytest.mark.slow)])
def test_a_model_that_is_split_drafts_as_a_whole_one_does(models, layout):
    _, path = models("qwen3_5_text")
    replies = []
    for asked in ({}, layout):
        with steelyard.load(path, device="cpu", context=64, draft="mtp", threads=1, **asked) as engine:
            replies.append(engine.generate(PROMPT[:9], max_tokens=30, logit_bias=FEW, temperature=1.0, seed=1))
    assert replies[0] == replies[1] and replies[0].draft.accepted == replies[1].draft.accepted > 0


@pytest.mark.slow
@pytest.mark.alone
def test_the_audit_is_clean(models, fast_device):
    arguments = "--device", fast_device, "--context", 256, "--batch", 3, "--json"
    report = command.steelyard("audit", models("qwen3_5_text")[1], *arguments).json
    assert report["ok"] and "drafted blocks" in report["exercised"]


def test_a_checkpoint_without_one_or_with_part_of_one_is_refused(models, tiny_folder, tmp_path):
    assert "stores no prediction layer" in steelyard.plan(tiny_folder, device="cpu", draft="mtp").reasons[0]
    path = models("glm4_moe")[0].save(tmp_path / "model")
    assert "its prediction layer is whole" in steelyard.check(path).notes[-1]
    edit_tensors(path, lambda tensors: tensors.pop("model.layers.2.hnorm.weight"))
    assert "cannot draft" in steelyard.check(path).notes[-1]
    assert steelyard.plan(path, device="cpu").admitted
    assert "1 missing tensor: model.layers.2.hnorm" in steelyard.plan(path, device="cpu", draft="mtp").reasons[0]


@needs_shared
@pytest.mark.sweep
@pytest.mark.parametrize(
    "source",
    slow_unless(
        lambda source: source.endswith("27B"),
        [
            *(f"safetensors/Qwen--{name}" for name in ("Qwen3.8-27B", "Qwen3.5-35B-A3B")),
            *(f"safetensors/deepseek-ai--DeepSeek-{name}" for name in ("V3", "V3.2")),
            "safetensors/deepseek-ai--DeepSeek-V4-Flash",
            "safetensors/zai-org--GLM-4.5-Air",
            *(f"newer/{name}" for name in ("zai-org--GLM-5.3", "zai-org--GLM-5.3-Flash", "Qwen--Qwen3.8-Flash-Next")),
        ],
    ),
)
def test_a_released_layer_is_planned_to_the_byte(source, tmp_path):
    path, _ = hollow(source, tmp_path)
    checkpoint = locate(path)
    left_out = (
        "visual",
        "ngram_heads",
        "embed_tokens",
        "shared_head.head",
    )  # the layer's tables are copies of the model's
    names = [name for name in join(checkpoint)[0].unused if not any(word in name for word in left_out)]
    plan = steelyard.plan(path, device="cpu", memory="2TB", context=4096, draft="mtp")
    assert plan.admitted, plan.reasons
    assert plan.ranks[0].draft_lines["weights"] == sum(checkpoint.table.tensors[name].nbytes for name in names) > 0
