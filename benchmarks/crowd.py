"""Times a large batch with each draft and without one, taking turns. Weights are random, so configs are enough.

python benchmarks/crowd.py MODEL DEVICE BATCH DRAFT...
"""

import sys
from contextlib import closing

from steelyard.bench.phases import Stopwatch
from steelyard.bench.random_weights import random_reader
from steelyard.bench.ratio import ratio_of
from steelyard.engine.load import prepare
from steelyard.engine.sampling import GenerationConfig
from steelyard.planner.options import Options

PROMPT, REPLY, ROUNDS = 128, 48, 3
RUNS = 3  # in an arm's turn. The quickest counts, since one stall of the host outweighs any difference between arms


def loaded(model, device, batch, draft=None):
    options = Options.read(device=device, context=PROMPT + REPLY, batch=batch, draft=draft)
    return closing(prepare(model, options, stand_in=random_reader).load().core)


def rate(core, batch):
    """Of whole requests, which start a few steps apart and so end a few steps apart."""
    seconds = Stopwatch(core, batch, GenerationConfig(), depth=0, repeats=RUNS).mixed([PROMPT] * batch, REPLY)
    return batch * REPLY / min(seconds)


def main(model, device, batch, *drafts):
    batch = int(batch)
    with loaded(model, device, batch) as plain:
        for draft in drafts:
            with loaded(model, device, batch, draft) as drafted:
                rates = {plain: [], drafted: []}
                for core in (plain, drafted, drafted, plain) * ROUNDS:
                    rates[core].append(rate(core, batch))
            found = ratio_of(rates[drafted], rates[plain])
            low, high = found.interval
            print(f"{draft}: {found.ratio:.3f} ({low:.3f} to {high:.3f}) of {found.b_tok_s:,.0f} tokens/s", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
