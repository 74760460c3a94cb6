"""A draft is admitted, counted and freed like everything else."""

import json
import os
import shutil
from collections import defaultdict
from pathlib import Path

import psutil
import pytest

import steelyard
from steelyard.backends.cpu.backend import CpuBackend
from steelyard.engine import opening, step_loop
from steelyard.engine.speculation.speculator import Speculator
from steelyard.planner import draft_search
from steelyard.spec.program import DRAFT
from support import command, dflash, tiny
from support.inside import executor_of, scheduler_of

PROMPT = tiny.tokens(10) * 3


def with_tokens(folder, tokens):
    vocabulary = {token: index for index, token in enumerate(tokens)}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": tokens[0]}
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", "added_tokens": [], "model": model}))
    return folder


WORDS = [f"w{index}" for index in range(290)]
SMALL = {"hidden_size": 48, "intermediate_size": 16, "num_hidden_layers": 1}


@pytest.mark.parametrize(
    ("family", "draft", "lines"),
    [
        ("qwen3", "ngram", {"workspace"}),
        ("qwen3", "model", {"weights", "kv_cache", "workspace"}),
        ("qwen3_5_moe_text", "block", {"weights", "kv_cache", "hidden_states", "rollback_state", "workspace"}),
    ],
)
def test_a_budget_that_fits_the_target_alone_is_refused_with_the_draft_itemised(pairs, family, draft, lines):
    pair, asked = pairs(family), {"device": "cpu", "context": 512}
    alone = steelyard.plan(pair.path, **asked).ranks[0]
    plan = steelyard.plan(pair.path, draft=pair.drafts[draft], memory=alone.total, **asked)
    (rank,) = plan.ranks
    assert {name for name, nbytes in rank.draft_lines.items() if nbytes} == lines
    assert rank.total - alone.total == rank.draft == sum(rank.draft_lines.values())
    assert not plan.admitted and all(f"{name} {rank.draft_lines[name]:,}" in plan.reasons[0] for name in lines)
    with steelyard.load(pair.path, draft=pair.drafts[draft], memory=rank.total, **asked) as engine:
        assert engine.core.local_backend.layout.nbytes == rank.total - rank.runtime
    if draft == "block":  # it has no table of its own
        assert rank.draft_lines["weights"] == sum(each.nbytes for each in pair.weights.values())


@pytest.mark.sweep
@pytest.mark.slow
@pytest.mark.alone
@pytest.mark.parametrize(("family", "draft"), [("gemma2", "ngram"), ("qwen3_5_moe_text", "model"), ("qwen3", "block")])
def test_the_audit_is_clean(fast_device, pairs, family, draft):
    arguments = (
        "--device",
        fast_device,
        "--context",
        900,
        "--batch",
        3,
        "--draft",
        pairs(family).drafts[draft],
        "--json",
    )
    report = command.steelyard("audit", pairs(family).path, *arguments).json
    assert report["ok"] and "drafted blocks" in report["exercised"]


def test_run_reports_what_was_proposed_and_accepted(pairs):
    arguments = "run", pairs("qwen3").path, "--device", "cpu", "--context", 99, "--prompt-ids", "1,2", "--json"
    plain, drafted = (command.steelyard(*arguments, *more).json for more in ((), ("--draft", pairs("qwen3").path)))
    draft = drafted.pop("draft")
    assert drafted == plain and draft["accepted"] == draft["proposed"] > 0 and draft["speed_up"] > 0


@pytest.mark.usefixtures("insisting")
@pytest.mark.parametrize("rows", [290, 400])
def test_tables_may_be_padded_to_other_lengths(folder, rows, tmp_path):
    draft = with_tokens(tiny.save(tiny.build(vocab_size=rows, **SMALL), tmp_path / "draft"), WORDS)
    choices = {"max_tokens": 60, "temperature": 3.0, "seed": 0}
    with steelyard.load(with_tokens(folder, WORDS), device="cpu", context=99) as plain:
        expected = plain.generate([300, 1], **choices)
    with steelyard.load(folder, device="cpu", context=99, draft=draft) as engine:
        assert (reply := engine.generate([300, 1], **choices)) == expected and reply.draft.proposed


def test_another_tokenizer_is_refused_naming_the_difference(folder, tmp_path):
    draft = with_tokens(shutil.copytree(folder, tmp_path / "draft"), [*WORDS[:7], "seven", *WORDS[8:]])
    with pytest.raises(steelyard.Refused, match="the first is 7, which is 'seven' in the draft and 'w7' in the target"):
        steelyard.load(with_tokens(folder, WORDS), device="cpu", draft=draft)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_size": 128}, "another target: its hidden_size is 128, and the target has 96"),
        ({"num_target_layers": 36}, "another target: its num_target_layers is 36"),
        ({"vocab_size": 999}, "another target: its vocab_size is 999"),
        ({"dflash_config": {"mask_token_id": 1, "target_layer_ids": [0, 9]}}, "target_layer_ids"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"num_hidden_layers": 3}, "missing tensors: layers.2"),
    ],
)
def test_a_block_draft_for_another_target_is_refused(pairs, changes, cause, tmp_path):
    dflash.save(tmp_path / "block", pairs("qwen3").model, **changes)
    plan = steelyard.plan(pairs("qwen3").path, device="cpu", draft=tmp_path / "block")
    assert not plan.admitted and cause in plan.reasons[0]


@pytest.mark.slow
@pytest.mark.usefixtures("insisting", "lasting_ranks")
@pytest.mark.filterwarnings("ignore:.*share each GPU")
@pytest.mark.parametrize(
    ("draft", "layout"), [("ngram", "pp"), ("model", "pp"), ("model", "tp"), ("block", "tp"), ("block", "dp")]
)
def test_on_several_ranks_a_draft_proposes_what_it_does_on_one(pairs, draft, layout, fast_device, monkeypatch):
    guesses, propose = defaultdict(list), Speculator.propose

    def noting(speculator, *arguments):
        chosen = propose(speculator, *arguments)
        guesses[speculator] += chosen.values()
        return chosen

    monkeypatch.setattr(Speculator, "propose", noting)
    sharded_on_gpu = (fast_device, layout) == ("cuda", "tp")
    pair = pairs("qwen3" if sharded_on_gpu else "qwen3_5_moe_text")  # half of its experts' width is no multiple of 8
    asked = {"device": fast_device, "context": 99, "draft": pair.drafts[draft]}
    choices = {"max_tokens": 40, "logit_bias": dict.fromkeys(range(4), 12) if draft == "ngram" else {}}
    with steelyard.load(pair.path, **asked) as one, steelyard.load(pair.path, **asked, **{layout: 2}) as several:
        expected, reply = (engine.generate(PROMPT, **choices) for engine in (one, several))
        on_one, on_several = guesses.values()
        assert reply == expected and any(on_one)
        differences = sum(ours != theirs for ours, theirs in zip(on_several, on_one, strict=True))
        assert differences <= (len(on_one) // 10 if sharded_on_gpu else 0)  # sums in BF16 tip near ties
        assert reply.draft.accepted or draft == "block"
        own = one.plan.ranks[0].draft_lines["weights"]
        held = [rank.draft_lines["weights"] for rank in several.plan.ranks]
        assert held == [0 if layout == "pp" else own, own]
        assert executor_of(several).bytes_read == [r.weights + r.draft_lines["weights"] for r in several.plan.ranks]


def test_a_block_draft_is_refused_in_a_pipeline(pairs):
    plan = steelyard.plan(pairs("qwen3").path, device="cpu", draft=pairs("qwen3").drafts["block"], pp=2)
    assert "which --pp would part" in plan.reasons[0]


def test_auto_takes_the_best_that_is_here_and_says_why(tmp_path, monkeypatch):
    model, cached = tiny.build(num_hidden_layers=4), tmp_path / "hub/models--org--small/snapshots/abc"
    target = with_tokens(tiny.save(model, tmp_path / "models/target"), WORDS)
    monkeypatch.setattr(draft_search, "HF_HUB_CACHE", tmp_path / "hub")

    def chosen(**asked):
        plan = steelyard.plan(target, device="cpu", context=64, draft="auto", **asked)
        assert plan.admitted and any(note.startswith(f"the draft is {plan.draft}: ") for note in plan.notes)
        return plan.draft

    with_tokens(tiny.save(tiny.build(**SMALL), tmp_path / "models/stranger"), WORDS[::-1])
    with_tokens(tiny.save(model, tmp_path / "models/as-large"), WORDS)
    (tiny.save(tiny.build(**SMALL), tmp_path / "models/broken") / "config.json").write_text("{")
    assert chosen() == "ngram"
    with_tokens(tiny.save(tiny.build(**SMALL), cached), WORDS)
    assert chosen() == str(cached)
    dflash.save(tmp_path / "models/block", model)
    assert chosen() == str(tmp_path / "models/block")
    assert chosen(memory=steelyard.plan(target, device="cpu", context=64, draft="ngram").ranks[0].total) == "ngram"


class Fault(Exception):
    pass


def failing(real, when=lambda *arguments: True, error=Fault):
    def once(*arguments, **options):
        if not once.failed and when(*arguments):
            once.failed = True
            raise error
        return real(*arguments, **options)

    once.failed = False
    return once


@pytest.mark.parametrize("stage", ["its files", "its weights", "its speculator"])
def test_a_failure_while_building_a_draft_frees_everything(pairs, stage, monkeypatch, tmp_path):
    pair, process, closed = pairs("qwen3"), psutil.Process(), []
    draft = shutil.copytree(pair.drafts["model"], tmp_path / "draft")
    before, close = (process.num_fds(), process.num_threads()), CpuBackend.close
    monkeypatch.setattr(CpuBackend, "close", lambda backend: (close(backend), closed.append(backend._arena)))
    if stage == "its files":
        monkeypatch.setattr(
            opening, "weights_of", failing(opening.weights_of, lambda model, *_: model.checkpoint.name == str(draft))
        )
    elif stage == "its weights":
        monkeypatch.setattr(
            os,
            "preadv",
            failing(os.preadv, lambda file, *_: draft in Path(f"/proc/self/fd/{file}").resolve().parents),
        )
    else:
        monkeypatch.setattr(step_loop, "Speculator", failing(Speculator))
    with pytest.raises(Fault):
        steelyard.load(pair.path, device="cpu", context=64, threads=1, draft=draft)
    assert closed == [None]
    assert process.num_fds() <= before[0] and process.num_threads() <= before[1] + 1  # a loader may still be exiting
    with steelyard.load(pair.path, device="cpu", context=64, draft=draft) as engine:
        assert len(engine.generate(PROMPT, max_tokens=5).token_ids) == 5


STAGES = {
    "following the prompt": lambda step: step.pass_name == DRAFT and not step.outputs,
    "the first guess": lambda step: step.pass_name == DRAFT and step.outputs,
    "a later guess": lambda step: step.pass_name == DRAFT and step.outputs and step.spans[0].start > len(PROMPT) + 10,
    "verifying": lambda step: step.spans and step.spans[0].num_draft_tokens and step.pass_name != DRAFT,
    "drawing again": lambda step: not step.spans,
}


@pytest.mark.usefixtures("insisting")
@pytest.mark.parametrize("error", [Fault, KeyboardInterrupt])
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("family", ["gemma2", "qwen3_5_moe_text"])
def test_after_a_failure_in_a_step_nothing_is_held_and_the_next_request_is_right(
    pairs, family, stage, error, monkeypatch
):
    path, choices = pairs(family).path, {"max_tokens": 40, "presence_penalty": 1e-6}
    with steelyard.load(path, device="cpu", context=99, threads=1, draft=path) as engine:
        expected, scheduler = engine.generate(PROMPT, **choices), scheduler_of(engine)
        scheduler.cache.forget_prefixes()
        monkeypatch.setattr(
            engine.core.local_backend, "run", failing(engine.core.local_backend.run, STAGES[stage], error)
        )
        with pytest.raises(error):
            engine.generate(PROMPT, **choices)
        assert not scheduler.running and not any(pool.holders for pool in scheduler.cache.pools)
        assert (reply := engine.generate(PROMPT, **choices)) == expected
        assert reply.draft.accepted == reply.draft.proposed
