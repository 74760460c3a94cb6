"""Times a round of drafting and verifying beside a plain step, through the engine, with random weights.

python benchmarks/draft_round.py MODEL FORMAT [DEVICE] [DRAFT]

MODEL needs only its headers. Every draft token is verified, and a round costs the same however many are accepted.
"""

import statistics
import sys
import time
from itertools import pairwise
from unittest import mock

from steelyard.api.engine import Engine
from steelyard.bench.random_weights import random_reader
from steelyard.engine.load import prepare
from steelyard.engine.speculation.speculator import Speculator
from steelyard.engine.step_loop import StepLoop
from steelyard.planner.options import Options

PROMPT = list(range(1000, 1512))
STEPS, TURNS = 48, 3
TEMPERATURE = 0.0


def load(model, format, device, draft):
    options = Options.read(device=device, format=format, context=1024, draft=draft, images=False)
    return Engine(prepare(model, options, "plan", stand_in=random_reader).load())


def seconds_a_step(engine):
    """The median time between the ends of a reply's steps, which leaves out its prompt and its last, shorter drafts."""
    ends = []
    commit = StepLoop.commit_step
    with mock.patch.object(StepLoop, "commit_step", lambda loop: (commit(loop), ends.append(time.perf_counter()))):
        engine.generate(PROMPT, max_tokens=STEPS, temperature=TEMPERATURE, seed=1)
    return statistics.median(after - before for before, after in pairwise(ends))


def compare(plain, drafted):
    turns = [(seconds_a_step(plain), seconds_a_step(drafted)) for _ in range(TURNS)]
    step, round = map(statistics.median, zip(*turns, strict=True))
    print(f"a plain step {1000 * step:.3f} ms, a round {1000 * round:.3f} ms: {round / step:.2f} steps")
    print(drafted.core.stats().draft)


def main(model, format, device="cuda", draft="mtp"):
    Speculator.verifies_all = True
    with load(model, format, device, "off") as plain, load(model, format, device, draft) as drafted:
        for engine in (plain, drafted):
            engine.generate(PROMPT, max_tokens=8)  # so that the prompt is cached
        compare(plain, drafted)


if __name__ == "__main__":
    main(*sys.argv[1:])
