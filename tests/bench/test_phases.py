"""What `bench` has between its two readings of the clock."""

import pytest

import steelyard
from steelyard.bench import phases
from steelyard.engine.sampling import GenerationConfig


@pytest.mark.parametrize("depth", [0, 50])
def test_each_phase_times_exactly_its_tokens(depth, tiny_folder, monkeypatch):
    with steelyard.load(tiny_folder, device="reference", context=80, batch=3) as engine:
        backend, positions = engine.core.local_backend, []
        run = backend.run

        def counted(step):
            positions.extend(span.start + index for span in step.spans for index in range(len(span.tokens)))
            return run(step)

        monkeypatch.setattr(backend, "run", counted)
        monkeypatch.setattr(phases.time, "perf_counter", lambda: len(positions))  # a second for each row
        stopwatch = phases.Stopwatch(engine.core, 3, GenerationConfig(), depth, repeats=1)
        for phase, tokens in ((stopwatch.prefill, 20), (stopwatch.decode, 7)):
            assert phase(tokens) == [3 * tokens]
            assert sorted(positions[-3 * tokens :]) == sorted([*range(depth, depth + tokens)] * 3)
        if not depth:  # more requests than run at once; the last token of each is never computed
            assert stopwatch.mixed([5, 30, 9, 12], 4) == [5 + 30 + 9 + 12 + 4 * 3]
