"""Foreseeing a layer's misses, and fetching some of them over the link, in steps of one token."""

import numpy as np
import pytest

from steelyard.backends.cpu.ops.fused_moe_worker import Mailbox
from steelyard.backends.layout import Holds
from steelyard.backends.offload import experts
from steelyard.backends.step import Span, Step
from steelyard.spec.ops import FusedMoe
from steelyard.spec.program import Offload
from steelyard.spec.weights import Axis
from support.cuda_experts import record_moe
from support.rig import Rig
from support.twins import LIMITS, TOLERANCE, error, random_scores, record_route, twin_results

EXPERTS = 16
TOP_K = 4


@pytest.mark.cuda
def test_a_forecast_is_the_routers_choice_for_the_row_before_and_changes_no_result():
    """A router's scores are its input here, and the layers' rows are unrelated, so most forecasts are wrong."""
    rig = Rig()
    routes = [record_route(rig, random_scores(rig, EXPERTS), TOP_K) for _ in range(4)]
    outs = [record_moe(rig, each, Axis("experts", EXPERTS), "F16", EXPERTS, 32, bias="F16") for each in routes]
    *_, before_last, _ = (op for op in rig.finish().ops if isinstance(op, FusedMoe))
    results = [*outs, before_last.x]
    steps = [Step(token, [Span([token], 0, [0])], []) for token in range(1, 25)]
    expected = twin_results(rig, results, steps)
    with rig.open("cuda", results, LIMITS, offload=Offload(expert_slots=0)) as backend:
        backend.expert_cache.link_share = 0.5
        forecast = Mailbox.from_address(backend.expert_cache._ctx.address(experts.MAILBOX)).forecast
        for step, wanted in zip(steps, expected, strict=True):
            backend.fill(*backend.layout.spans(Holds.SCRATCH), 0xFFFFFFFF)
            backend.run(step)
            for out, row in zip(results, wanted, strict=True):
                assert error(backend.read(out, 1), row) < TOLERANCE
            best = np.argsort(-backend.read(before_last.x, 1)[0], kind="stable")[:TOP_K].tolist()
            assert (forecast.op, forecast.experts[:TOP_K]) == (3, [-1, -1, *best[2:]])  # the best two are guests
