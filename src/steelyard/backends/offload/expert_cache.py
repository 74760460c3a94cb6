"""The expert cache of a running model: what is in each slot, and what must cross the link for a step.

Kernels find an expert by its *place*. Below a layer's count of slots, that is its slot. The experts that are not cached
follow in their own order, which is the order in which a large step streams them.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import cycle, groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steelyard.backends.layout import Holds, Layout
from steelyard.backends.offload import expert_views, experts
from steelyard.backends.offload.expert_policy import ExpertPolicy, Swap
from steelyard.backends.offload.expert_views import View
from steelyard.backends.offload.experts import SECTION_ALIGNMENT, Section
from steelyard.backends.offload.host_experts import HostExperts
from steelyard.spec.ops import FusedMoe
from steelyard.spec.program import Program
from steelyard.spec.weights import Weight


class Copy(NamedTuple):
    """Bytes that cross the link."""

    stage: int  # an address in one
    host: int
    nbytes: int


class Move(NamedTuple):
    """One expert's section, on its way from a stage, where it is in the CPU's layout, to a view."""

    section: Section
    source: int
    target: int


class ExpertCache(ABC):
    """The part that needs no device. A back end supplies `_transfer`, and runs each layer's ops."""

    hits = 0  # pairs whose expert was cached, in the steps that were not streamed
    misses = 0
    swaps = 0  # experts that have been brought into a slot

    def __init__(self, program: Program, layout: Layout, base: int, host: HostExperts) -> None:
        self.host = host
        self.cpu_rows = experts.cpu_rows(program)
        self._base = base
        self._batch = experts.batch_of(program)
        layers = experts.layers_of(program.trace).values()
        self._layer_of = {weight: layer for layer, op in enumerate(layers) for weight in op.find(Weight)}
        self._sections = [
            [each for weight in op.find(Weight) for each in experts.sections(program, weight)] for op in layers
        ]
        self._slots = [expert_views.of_slots(program, layout, op) for op in layers]
        self._transit = [expert_views.of_transit(program, layout, op) for op in layers]
        self._sizes = [op.experts.size for op in layers]
        self._slot_counts = np.array([[view.capacity] for view in self._slots])
        self._policy = ExpertPolicy(self._sizes, program.offload.expert_slots or 0)
        self.places = np.zeros_like(self._policy.slot_of)

        # So many stages that the link can bring a whole layer while the device works on the one before.
        (cache,) = layout.spans(Holds.EXPERT_CACHE)
        size = self._batch.nbytes
        transit = layout.regions[experts.UNBORROWED].offset
        borrowed = range(transit + size, cache.slice.stop - size + 1, size)[: max(self._sizes) // self._batch.experts]
        self.stages = [base + offset for offset in (layout.regions[experts.STAGE].offset, *borrowed)]
        self._next_stage = cycle(self.stages)
        end = transit + size * len(self.stages)
        self._lenders = sorted({self._layer_of[each] for each in self._layer_of if layout.regions[each].offset < end})

    @abstractmethod
    def _transfer(self, stage: int, copies: Sequence[Copy], moves: Sequence[Move]) -> None:
        """Make the copies once the stage is free, and then the moves, in their turn among the step's work."""

    def layer_of(self, op: FusedMoe) -> int:
        return self._layer_of[op.down.matrix]

    def streams(self, rows: int) -> bool:
        return rows > self.cpu_rows

    def reset(self) -> None:
        """Forget every step, and fill every slot anew. Loading ends with this."""
        self._policy.forget()
        while self._adapt():
            pass
        self._update_places()
        self.hits = self.misses = self.swaps = 0

    def prepare(self, rows: int) -> None:
        """Settle the `places` for a step."""
        if self.streams(rows):
            self._policy.empty(self._lenders)
        else:
            self._adapt()
        self._update_places()

    def observe(self, counts: NDArray[np.int32], places: NDArray[np.int32], rows: int) -> None:
        """Take in how many of a step's rows chose each expert, with the places that the step had."""
        self._policy.observe(counts, rows)
        if not self.streams(rows):
            hits = int(counts[places < self._slot_counts].sum())
            self.hits += hits
            self.misses += int(counts.sum()) - hits

    def stream(self, op: FusedMoe) -> Iterator[int]:
        """Bring each batch of the experts that are not cached into the transit area, and give its first place."""
        layer = self.layer_of(op)
        slots = self._slots[layer].capacity
        missing = np.flatnonzero(self.places[layer, : self._sizes[layer]] >= slots).tolist()
        for first in range(0, len(missing), self._batch.experts):
            self._to_transit(next(self._next_stage), layer, self._sections[layer], missing[first:])
            yield slots + first

    def pass_through(self, matrix: Weight) -> Iterator[tuple[View, int]]:
        """Before `reset`, bring each batch of one matrix into the transit area. Gives that view and its count."""
        layer = self._layer_of[matrix]
        sections = [section for section in self._sections[layer] if section.weight is matrix]
        every = range(self._sizes[layer])
        for first in every[:: self._batch.experts]:
            self._to_transit(next(self._next_stage), layer, sections, every[first:])
            yield self._transit[layer], min(self._batch.experts, len(every) - first)

    def _to_transit(self, stage: int, layer: int, sections: Sequence[Section], waiting: Sequence[int]) -> None:
        swaps = [Swap(layer, expert, index) for index, expert in enumerate(waiting[: self._batch.experts])]
        self._send(stage, [(section, self._transit[layer], swaps) for section in sections])

    def _adapt(self) -> bool:
        """Bring in one batch of the experts that the policy wants. Returns whether there were any."""
        try:
            swaps = sorted(self._policy.swap(self._batch.experts))
            by_layer = [(layer, list(group)) for layer, group in groupby(swaps, lambda swap: swap.layer)]
            loads = [(each, self._slots[layer], group) for layer, group in by_layer for each in self._sections[layer]]
            if loads:
                self._send(self.stages[0], loads)
        except BaseException:
            self._policy.empty(range(len(self._sizes)))  # a slot may now hold either of two experts
            raise
        self.swaps += len(swaps)
        return bool(swaps)

    def _send(self, stage: int, loads: Sequence[tuple[Section, View, Sequence[Swap]]]) -> None:
        """Transfer one batch. Experts that are neighbours in host memory cross in one copy."""
        copies: list[Copy] = []
        moves: list[Move] = []
        cursor = stage
        for section, view, swaps in loads:
            host = self.host.context.address(section.weight)
            region = self._base + view.layout.regions[section.weight].offset
            cursor += -cursor % SECTION_ALIGNMENT
            following = -1
            for layer, expert, slot in swaps:
                if expert == following:
                    copies[-1] = copies[-1]._replace(nbytes=copies[-1].nbytes + section.nbytes)
                else:
                    copies.append(Copy(cursor, host + section.offset(expert, self._sizes[layer]), section.nbytes))
                moves.append(Move(section, cursor, region + section.offset(slot, view.capacity)))
                cursor += section.nbytes
                following = expert + 1
        assert cursor <= stage + self._batch.nbytes
        self._transfer(stage, copies, moves)

    def _update_places(self) -> None:
        slot_of = self._policy.slot_of
        missing = slot_of < 0
        self.places[:] = np.where(missing, self._slot_counts + missing.cumsum(axis=1) - 1, slot_of)
