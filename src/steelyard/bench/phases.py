"""Times prefill and decode through the scheduler, sampler and read-back that `run` uses."""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from steelyard.engine.core import EngineCore
from steelyard.engine.sampling import GenerationConfig

_GREEDY_PROMPT = 8
_GREEDY_REPLY = 16


@dataclass(frozen=True)
class Stopwatch:
    """Each phase gives the seconds of `repeats` runs over the whole batch, after one run to warm up."""

    core: EngineCore
    batch: int
    config: GenerationConfig
    depth: int
    repeats: int
    tick: Callable[[], None] = lambda: None

    def prefill(self, tokens: int) -> list[float]:
        return [self._seconds(seed, [tokens] * self.batch, 1) for seed in range(1 + self.repeats)][1:]

    def decode(self, tokens: int) -> list[float]:
        return [self._seconds(seed, [1] * self.batch, tokens) for seed in range(1 + self.repeats)][1:]

    def mixed(self, prompt_lengths: Sequence[int], generate: int) -> list[float]:
        """Requests that are all offered at once. A run is long, so a single request warms up."""
        self._seconds(0, prompt_lengths[:1], generate)
        return [self._seconds(1 + seed, prompt_lengths, generate) for seed in range(self.repeats)]

    def greedy_tokens(self) -> list[int]:
        """A short reply to a fixed prompt, by which two arms can be compared; shorter where the context is."""
        prompt = self._tokens(random.Random(0), min(_GREEDY_PROMPT, self.core.limits.context - 1))
        generation = self.core.prepare(prompt, GenerationConfig(max_tokens=_GREEDY_REPLY))
        with self.core.running(generation):
            self.core.wait(generation)
        return generation.token_ids

    def _tokens(self, rng: random.Random, count: int) -> list[int]:
        return rng.choices(range(self.core.program.vocabulary), k=count)

    def _seconds(self, seed: int, reads: Sequence[int], generate: int) -> float:
        """Cache `depth` random tokens of each sequence, then time the rest. No end-of-text token stops it."""
        core = self.core
        rng = random.Random(seed)
        config = self.config.with_options({"max_tokens": generate})
        generations = [core.prepare(self._tokens(rng, self.depth + read), config) for read in reads]
        for generation in generations:
            core.pause_at(generation, self.depth)
        core.reset_prefix_cache()
        with core.running(*generations):
            core.wait(generations[-1], until=lambda: all(generation.paused for generation in generations))
            for generation in generations:
                core.pause_at(generation, None)
            start = time.perf_counter()
            for generation in generations:
                core.wait(generation)
            seconds = time.perf_counter() - start
        self.tick()
        return seconds
