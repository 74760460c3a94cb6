"""A draft's logits from a large Q6_K head."""

import numpy as np
import pytest

from steelyard.backends.cuda.ops import draft_head
from steelyard.backends.registry import REGISTRIES
from steelyard.backends.step import Output, SamplingParams, Span, Step
from steelyard.spec.ops import UNLISTED_LOGIT, Rows
from steelyard.spec.program import MODEL
from steelyard.spec.state import Limits
from steelyard.spec.weights import Linear, Role, Weight
from support.cuda_programs import context_of, finished
from support.rig import Rig
from support.twins import read_steps, twin_results

LIMITS = Limits(context=8, sequences=1, rows=8, outputs=8)


def record_head(rig, width, tokens=33000):
    matrix = rig.matrix([tokens, width], "Q6_K")
    table = Weight(matrix.name, matrix.axes, Role.TABLE)
    rig.formats[table] = rig.formats.pop(matrix)
    rig.data[table] = rig.data.pop(matrix)
    x = rig.record.normalize(rig.input(rig.rng.normal(0, 1, (8, width))), rig.norm(width), Rows.OUTPUT)
    return rig.record.project(x, Linear(table))


def test_the_models_own_logits_are_never_estimated(monkeypatch):
    def launches():
        rig = Rig()
        program = finished(rig, *record_head(rig, 256))
        calls = REGISTRIES["cuda"].lower(context_of(program), program.trace.ops[-1])
        return [call.params.function for call in calls[1]]

    assert launches() == ["project_small_m"]
    monkeypatch.setattr(draft_head, "DRAFT", MODEL)
    assert launches() == ["estimate_logits", "correct_best_logits"]


@pytest.mark.cuda
def test_the_likely_tokens_get_their_true_logits(monkeypatch):
    monkeypatch.setattr(draft_head, "DRAFT", MODEL)
    rig = Rig()
    results = record_head(rig, 2304)
    steps = [Step(1, [Span(range(8), 0, [0])], [Output(row, 1, SamplingParams()) for row in range(n)]) for n in (1, 7)]
    with rig.open("cuda", results, LIMITS) as backend:
        actual = read_steps(backend, results, steps)
    for (found,), (expected,) in zip(actual, twin_results(rig, results, steps, LIMITS), strict=True):
        listed = found != np.float32(UNLISTED_LOGIT)
        assert (listed.sum(1) == 16 * 129).all()
        assert np.abs(found - expected)[listed].max() < 0.01 * expected.std()
        assert np.take_along_axis(listed, expected.argsort(1)[:, -100:], 1).all()
