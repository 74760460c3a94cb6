"""Drives a loaded engine down each of its paths, with requests of random tokens."""

import random
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from steelyard.backends.backend import Backend
from steelyard.backends.layout import Holds
from steelyard.backends.step import MAX_TOP_LOGPROBS
from steelyard.engine.core import EngineCore
from steelyard.engine.generation import Generation
from steelyard.engine.sampling import GenerationConfig
from steelyard.spec.ops import Embed
from steelyard.spec.state import PAGE

_GREEDY = GenerationConfig()
_EVERY_FILTER = GenerationConfig(
    temperature=1.0, top_k=50, top_p=0.9, min_p=0.01, repetition_penalty=1.1, seed=0, logprobs=MAX_TOP_LOGPROBS
)
_REPLY = 4


class Loaded(NamedTuple):
    core: EngineCore
    owner: object  # of all that was loaded


class Exercise:
    def __init__(self, core: EngineCore) -> None:
        self.core = core
        self.limits = core.limits
        self.pools = core.program.trace.pooled is not None  # the bits of a result then stand in for a reply
        core.verify_every_draft_token()

    @property
    def arenas(self) -> list[Backend]:
        return [*self.core.local_backend.arenas, *([self.core.tower.backend] if self.core.tower else [])]

    def fill(self, holds: Holds, word: int) -> None:
        if holds is Holds.EXPERT_CACHE and not self.core.local_backend.expert_cache:
            return  # its experts never change, and are never copied again
        for backend in self.arenas:
            for region in backend.layout.spans(holds):
                backend.fill(region, word)

    def reset_expert_cache(self) -> None:
        if expert_cache := self.core.local_backend.expert_cache:
            expert_cache.reset()

    def _request(self, prompt: int, reply: int, config: GenerationConfig = _EVERY_FILTER, seed: int = 0) -> Generation:
        """A request of these lengths, shortened to fit the context. The same arguments give the same request."""
        if self.pools:
            vocabulary = next(op.table.shape[0] for op in self.core.program.trace.ops if isinstance(op, Embed))
            length = min(prompt, self.limits.context)
            return self.core.prepare_pooled(random.Random(seed).choices(range(vocabulary), k=length))
        reply = min(reply, self.limits.context - 1)
        length = min(prompt, self.limits.context - reply)
        tokens = random.Random(seed).choices(range(self.core.program.vocabulary), k=length)
        return self.core.prepare(tokens, config.with_options({"max_tokens": reply}))

    def _finish(self, *generations: Generation, before_step: Callable[[], None] = lambda: None) -> list[list[int]]:
        self.core.reset_prefix_cache()  # pages may have been poisoned, and every step is meant to run
        with self.core.running(*generations):
            while not all(generation.finished for generation in generations):
                if not self.core.awaits_head:
                    before_step()
                self.core.step()
        for generation in generations:
            self.core.wait(generation)  # which raises its error, if it failed
        if self.pools:
            return [generation.pooled.view("int32").tolist() for generation in generations]
        return [generation.token_ids for generation in generations]

    def one_step(self, rows: int) -> None:
        self._finish(self._request(rows, 1, _GREEDY))

    def replies(self, before_step: Callable[[], None] = lambda: None) -> list[list[int]]:
        """Reply to a prompt that ends inside a page, with slots idle, and then to one that takes decode kernels."""
        self.reset_expert_cache()  # the CPU and the GPU round differently, so the same experts must be on each
        generations = self._request(2 * PAGE + 7, _REPLY), self._request(5, _REPLY, _GREEDY)
        return [self._finish(generation, before_step=before_step)[0] for generation in generations]

    def chunk_and_remainder(self) -> None:
        self._finish(self._request(self.limits.rows + 37, 1))

    def whole_batch(self) -> None:
        self._finish(*(self._request(1 + seed % 3, _REPLY, seed=seed) for seed in range(self.limits.sequences)))

    def end_of_context(self, longest_run: int) -> int:
        """Decode at the end of the context. Returns how many positions were skipped, whose pages hold zeros."""
        generation = self._request(self.limits.context, _REPLY)
        skipped = max(0, generation.prompt_length - PAGE - 5) if generation.prompt_length > longest_run else 0
        self.fill(Holds.CACHE, 0)
        self.core.skip_prompt(generation, skipped)
        self._finish(generation)
        return skipped

    def drafted_blocks(self) -> None:
        """Run replies that a bias makes repeat one token, which an n-gram draft then proposes."""
        repeating = GenerationConfig(logit_bias={0: 100})
        seeds = range(min(4, self.limits.sequences))
        self._finish(*(self._request(PAGE - 3, 2 * PAGE, repeating, seed) for seed in seeds))

    def largest_tile(self) -> None:
        """Run the vision tower at its planned size, and as many of the rows that it gives as the context holds."""
        tower = self.core.tower
        assert tower
        tile = tower.blank_tile()
        tower.features(tile)
        tile = replace(tile, positions=tile.positions[: self.limits.context - 1])
        config = _GREEDY.with_options({"max_tokens": 1})
        self._finish(self.core.prepare([0] * len(tile.positions), config, images=[tile]))

    def shared_prefix(self) -> None:
        """The second request resumes from the first one's pages, window and snapshot."""
        self._finish(self._request(3 * PAGE + 1, _REPLY, _GREEDY))
        second = self._request(3 * PAGE + 1, _REPLY, _GREEDY)
        with self.core.running(second):
            self.core.wait(second)

    def cancel(self) -> None:
        """Cancel one request in the middle of its prompt, and one in the middle of its reply."""
        prompting = self._request(PAGE + 9, _REPLY)
        self.core.pause_at(prompting, (prompting.prompt_length + 1) // 2)
        for generation in (prompting, self._request(3, 2 * _REPLY)):
            with self.core.running(generation):
                self.core.step()
