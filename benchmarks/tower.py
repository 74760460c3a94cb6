"""Times a vision tower's largest tile, and a reply to text with and without the tower. Weights are random.

python benchmarks/tower.py MODEL DEVICE
"""

import sys
import time
from contextlib import closing
from dataclasses import replace

from steelyard.bench.phases import Stopwatch
from steelyard.bench.random_weights import random_reader
from steelyard.engine.load import prepare
from steelyard.engine.sampling import GenerationConfig
from steelyard.planner.options import Options

PROMPT, REPLY, RUNS = 16, 200, 3


def loaded(model, device, images):
    options = Options.read(device=device, context=2048, draft="off", images=images)
    return closing(prepare(model, options, stand_in=random_reader).load().core)


def token_seconds(core):
    return min(Stopwatch(core, 1, GenerationConfig(), depth=0, repeats=RUNS).mixed([PROMPT], REPLY)) / REPLY


def tile_seconds(tower, run):
    """From its pixels to its features, both in host memory. A digest of its own keeps it from being reused."""
    tile = replace(tower.blank_tile(), digest=bytes([run]))
    start = time.perf_counter()
    tower.features(tile)
    return time.perf_counter() - start


def main(model, device):
    with loaded(model, device, images=True) as seeing, loaded(model, device, images=False) as plain:
        turns = [(token_seconds(seeing), token_seconds(plain)) for _ in range(2)]
        with_tower, without = (1e6 * min(arm) for arm in zip(*turns, strict=True))
        print(f"a token of text: {with_tower:,.1f} us with the tower, {without:,.1f} us without")
        seconds = min(tile_seconds(seeing.tower, run) for run in range(RUNS))
        print(f"a tile of {len(seeing.tower.kept):,} tokens: {1e3 * seconds:,.1f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
