"""Which experts the device caches: in each layer, those that were chosen most often of late.

An expert's score is a moving average of the share of rows that choose it. Bringing an expert in reads as much host
memory as a miss does, so a newcomer must beat the expert that it replaces by a margin. benchmarks/expert_cache.py
compares this with other policies.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

HALF_LIFE = 16  # steps of one row
MARGIN = 3.0  # in uses by the latest such step

_EMPTY = -1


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
        self._held = np.full((len(experts), self._slots), _EMPTY)  # the expert in each slot
        self.slot_of = np.full(self._real.shape, _EMPTY, np.int32)

    def observe(self, counts: NDArray[np.int32], rows: int) -> None:
        """Take in how many of a step's rows chose each expert. A layer that did not run keeps its scores.

        A step of many rows says more than a step of one, but not in proportion: a batch's sequences all go on.
        """
        share = (1 - self._decay ** np.sqrt(rows)) * counts.any(axis=1, keepdims=True).astype(np.float32)
        self._scores += share * (counts.astype(np.float32) / rows - self._scores)

    def forget(self) -> None:
        self._scores[:] = 0
        self.empty(range(len(self._scores)))

    def empty(self, layers: Sequence[int]) -> None:
        self._held[layers] = _EMPTY
        self.slot_of[layers] = _EMPTY

    def swap(self, most: int) -> list[Swap]:
        """Give slots to the experts that gain the most by it. Empty slots are filled first."""
        if not self._slots:
            return []
        cached = self.slot_of != _EMPTY
        merit = np.where(self._real, self._scores + np.float32(self._margin) * cached, np.float32(-1))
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

    def _apply(self, swap: Swap) -> None:
        layer, expert, slot = swap
        if (leaving := self._held[layer, slot]) != _EMPTY:
            self.slot_of[layer, leaving] = _EMPTY
        self._held[layer, slot] = expert
        self.slot_of[layer, expert] = slot
