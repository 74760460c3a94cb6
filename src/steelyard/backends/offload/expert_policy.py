"""Which experts the device caches: in each layer, those that were chosen most often of late.

An expert's score is a moving average of the share of rows that choose it. Bringing an expert in reads as much host
memory as a miss does, so a newcomer must beat the expert that it replaces by a margin. Where a router spreads
its rows evenly, scores differ only by chance, and no lead counts. benchmarks/expert_cache.py compares other policies.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

HALF_LIFE = 16  # steps of one row
MARGIN = 2.0  # in uses by the latest such step

_EMPTY = -1
_TINY = 1e-6


class Swap(NamedTuple):
    layer: int
    expert: int
    slot: int


class ExpertPolicy:
    """The scores of every layer's experts, and the slots that they have. Arrays are [layer, expert]."""

    def __init__(self, experts: Sequence[int], slots: int, half_life: float = HALF_LIFE, margin: float = MARGIN):
        """A layer may have fewer experts than the others, and even than `slots`."""
        self._real = np.arange(max(experts)) < np.array(experts)[:, None]
        self._slots = min(slots, max(experts))
        self._decay = 0.5 ** (1 / half_life)
        self._margin = margin * (1 - self._decay)
        self._scores = np.zeros(self._real.shape, np.float32)
        self._chance = np.zeros((len(experts), 1), np.float32)  # the variance that chance gives a score, over its mean
        self._held = np.full((len(experts), self._slots), _EMPTY)  # the expert in each slot
        self.slot_of = np.full(self._real.shape, _EMPTY, np.int32)

    def observe(self, counts: NDArray[np.int32], rows: int) -> None:
        """Take in how many of a step's rows chose each expert. A layer that did not run keeps its scores.

        A step of many rows says more than a step of one, but not in proportion: a batch's sequences all go on.
        """
        share = (1 - self._decay ** np.sqrt(rows)) * counts.any(axis=1, keepdims=True).astype(np.float32)
        self._scores += share * (counts.astype(np.float32) / rows - self._scores)
        self._chance = (1 - share) ** 2 * self._chance + share**2 / rows

    def forget(self) -> None:
        self._scores[:] = 0
        self._chance[:] = 0
        self.empty(range(len(self._scores)))

    def empty(self, layers: Sequence[int]) -> None:
        self._held[layers] = _EMPTY
        self.slot_of[layers] = _EMPTY

    def swap(self, most: int) -> list[Swap]:
        """Give slots to the experts that gain the most by it. Empty slots are filled first."""
        if not self._slots:
            return []
        cached = self.slot_of != _EMPTY
        credited = self._reliability() * self._scores
        merit = np.where(self._real, credited + np.float32(self._margin) * cached, np.float32(-1))
        best = np.argpartition(-merit, self._slots - 1, axis=1)[:, : self._slots]
        layers, ranks = np.nonzero(np.take_along_axis(self._real & ~cached, best, axis=1))
        if not len(layers):
            return []
        newcomers = best[layers, ranks]
        held_scores = np.where(self._held == _EMPTY, -1, np.take_along_axis(self._scores, self._held, axis=1))
        gains = self._scores[layers, newcomers] - held_scores.min(axis=1)[layers]
        swaps = []
        for index in np.argsort(-gains, kind="stable")[:most]:
            layer = int(layers[index])
            swap = Swap(layer, int(newcomers[index]), int(held_scores[layer].argmin()))
            held_scores[layer, swap.slot] = np.inf
            self._apply(swap)
            swaps.append(swap)
        return swaps

    def _reliability(self) -> NDArray[np.float32]:
        """For each layer, the share of the variance among its scores that chance does not explain."""
        mean = self._scores.mean(axis=1, keepdims=True, where=self._real)
        variance = self._scores.var(axis=1, keepdims=True, where=self._real)
        return np.clip(1 - self._chance * mean / (variance + _TINY), _TINY, 1)

    def _apply(self, swap: Swap) -> None:
        layer, expert, slot = swap
        if (leaving := self._held[layer, slot]) != _EMPTY:
            self.slot_of[layer, leaving] = _EMPTY
        self._held[layer, slot] = expert
        self.slot_of[layer, expert] = slot
