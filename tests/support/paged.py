"""Steps whose sequences lie on scattered pages, and give up those that leave their window."""

import numpy as np

from steelyard.backends.step import Span, Step
from steelyard.scheduler.request import Request
from steelyard.scheduler.windows import SlidingWindowManager
from steelyard.spec.state import pages_for


def ragged_steps(rng, limits, window, rows):
    """`rows` has each step's rows of each of three sequences."""
    block_tables = rng.permutation(limits.pages).reshape(3, -1).tolist()
    windows = SlidingWindowManager(limits, window or 1)
    requests = [Request([sequence] * limits.context, 0) for sequence in range(3)]
    lengths = [0, 0, 0]
    for number, counts in enumerate(rows):
        spans = {}
        for sequence in np.flatnonzero(counts):
            start = lengths[sequence]
            lengths[sequence] += counts[sequence]
            tokens = rng.integers(0, 300, counts[sequence]).tolist()
            spans[sequence] = Span(tokens, start, block_tables[sequence][: pages_for(lengths[sequence])])
            windows.allocate(requests[sequence], spans[sequence])
        for sequence, span in spans.items():
            windows.commit(requests[sequence], span, lengths[sequence])
        yield Step(number, list(spans.values()), [])
