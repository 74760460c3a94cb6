"""Rows that get no logits stop before the last layer's MLP."""

import pytest

from steelyard.backends.cuda.ops import last_layer
from steelyard.backends.step import Output, SamplingParams, Span, Step
from steelyard.spec import ops
from steelyard.spec.formats import F16
from steelyard.spec.program import Program
from steelyard.spec.state import Limits
from steelyard.spec.weights import Axis
from support.cuda_programs import context_of
from support.rig import Rig
from support.twins import error, random_scores, record_experts, twin_results, with_updates

LIMITS = Limits(context=1280, sequences=1, rows=1280, outputs=64)


class HeadRig(Rig):
    def finish(self, logits, residual):
        return self.record.finish(logits=logits, residual=residual)


def record(rig, format, last):
    """`last` names the last layer's feed-forward block."""
    rec = rig.record
    if last == "experts":
        residual = record_experts(rig, format, Axis("experts", 4), random_scores(rig, 4), top_k=2, width=512)
    else:
        residual = rig.input(rig.rng.normal(0, 1, (513, 512)))
        rec.linear_add(residual, rec.normalize(rig.noise(256), rig.norm(256)), rig.linear(512, 256, format))
    normed = rec.normalize(residual, rig.norm(512))
    gated = rec.gated_linear(normed, rig.linear(768, 512, format), rig.linear(768, 512, format))
    down = rig.linear(512, 768, format)
    rec.linear_add(residual, gated, with_updates(rig, down, {1: (8, "F32")}) if last == "adapted" else down)
    (logits,) = rec.project(rec.output_rows(residual, rig.norm(512)), rig.linear(64, 512, format))
    rec.sample(logits)
    return logits, residual


@pytest.mark.parametrize(
    ("last", "bucket", "drops"), [("mlp", 512, True), ("mlp", 256, False), ("adapted", 512, False)]
)
def test_rows_are_dropped_in_a_large_step_once_no_op_asks_whose_they_are(last, bucket, drops):
    rig = HeadRig()
    program = Program(rig.finish(*record(rig, "F16", last)), rig.formats, F16, LIMITS)
    ctx = context_of(program)
    found = [op for op in program.trace.ops if list(last_layer.before(ctx, op, bucket))]
    gate = next(index for index, op in enumerate(program.trace.ops) if isinstance(op, ops.GatedLinear))
    assert found == [program.trace.ops[gate - 1]] * drops


def step_of(rows, outputs, outputs_only):
    span = Span([7 * row % 513 for row in range(rows)], 0, range(40))
    return Step(1, [span], [Output(row, 1, SamplingParams()) for row in outputs], outputs_only=outputs_only)


@pytest.mark.cuda
@pytest.mark.parametrize(("format", "last"), [("F16", "mlp"), ("Q4_K", "mlp"), ("F16", "experts")])
def test_outputs_get_their_own_logits_and_other_steps_keep_every_row(format, last):
    rig = HeadRig()
    results = record(rig, format, last)
    dropping = [(300, [299]), (1200, []), (1200, [*range(20), *range(21, 60, 2), 700, 1199]), (600, range(64))]
    steps = [*(step_of(*each, outputs_only=True) for each in dropping), step_of(600, [5, 2], outputs_only=False)]
    expected = twin_results(rig, results, steps, LIMITS)
    with rig.open("cuda", results, LIMITS) as backend:
        for step, (logits, residual) in zip(steps, expected, strict=True):
            backend.run(step)
            if step.outputs:
                assert error(backend.read(results[0], len(logits)), logits) < 0.005
            last_row = backend.read(results[1], step.rows)[-1:]
            assert (error(last_row, residual[-1:]) > 0.1) == step.outputs_only
