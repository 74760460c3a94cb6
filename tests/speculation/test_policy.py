"""How much is drafted, on a device of integers whose clock is made up."""

import random
from types import SimpleNamespace

import pytest

from steelyard.backends.step import Logprobs, SampledToken
from steelyard.engine import step_loop
from steelyard.engine.core import EngineCore
from steelyard.engine.sampling import GenerationConfig
from steelyard.engine.speculation import speculator
from steelyard.planner.draft import Draft
from steelyard.spec.program import DRAFT
from steelyard.spec.state import Limits


class Device:
    """A plain step takes 1. A position's token is a hash of it, which the draft knows `right` of the time."""

    overlaps = False
    stages = 1

    def __init__(self, monkeypatch, row, draft_pass):
        self.now, self.right, self.row, self.draft_pass, self.rng = 0.0, 0.0, row, draft_pass, random.Random(0)
        trace = SimpleNamespace(states=(), pooled=None, updates=(), model=SimpleNamespace(ops=()))
        limits, work = Limits(8192, 1, 512, 16, draft=15), SimpleNamespace(operations={"any": 1})
        self.program = SimpleNamespace(limits=limits, windows=[], trace=trace, vocabulary=99, work=lambda load: work)
        for module in (step_loop, speculator):
            monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: self.now))
        self.core = EngineCore(self, 64, Draft("small", SimpleNamespace(trace=trace)))

    def launch(self, step):
        results = self.run(step)
        return lambda: results

    def run(self, step):
        self.now += (
            (self.draft_pass if step.pass_name == DRAFT else 1)
            * (1 + self.row * (step.rows - 1))
            * self.rng.uniform(0.9, 1.1)
        )
        tokens = (hash((step.spans[0].start + output.row, 1)) % 98 for output in step.outputs)
        tokens = [token + (step.pass_name == DRAFT and self.rng.random() >= self.right) for token in tokens]
        return [
            SampledToken(token, step.number, output.owner, Logprobs(-0.5, []))
            for token, output in zip(tokens, step.outputs, strict=True)
        ]

    def close(self):
        pass

    def speed_up(self, request, right, tokens=600):
        self.right, start, length = right, self.now, len(request.token_ids)
        self.core.wait(request, lambda: len(request.token_ids) >= length + tokens)
        return (len(request.token_ids) - length) / (self.now - start)


def best_fixed_length(right, row, draft_pass):
    return max(sum(right**n for n in range(k + 1)) / (1 + k * (row + draft_pass)) for k in range(16))


@pytest.mark.parametrize(("row", "draft_pass"), [(0.01, 0.05), (0.08, 0.1), (0.3, 0.1), (0.02, 0.5)])
def test_it_follows_acceptance_down_to_nothing_and_back_near_the_best_fixed_length(monkeypatch, row, draft_pass):
    device = Device(monkeypatch, row, draft_pass)
    request = device.core.prepare([1], GenerationConfig(max_tokens=8000))
    with device.core.running(request):
        for right in (0.9, 0.0, 0.95, 0.3, 0.7):
            device.speed_up(request, right, tokens=200)
            proposed, best = request.draft_stats.proposed, best_fixed_length(right, row, draft_pass)
            assert device.speed_up(request, right) > max(0.88 * best, 0.93 if draft_pass > 0.1 else 0.95), right
            assert right or request.draft_stats.proposed - proposed < 20
        assert request.draft_stats.speed_up == pytest.approx(len(request.token_ids) / device.now, rel=0.05)
