"""The experts that stay on the device when the rest are in host memory: the first few of each layer."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from steelyard.backends.layout import Holds, Layout
from steelyard.backends.offload import experts
from steelyard.spec.ops import Buffer, FusedMoe, Op
from steelyard.spec.program import Offload, Program, Trace
from steelyard.spec.tree import rebuilt
from steelyard.spec.weights import Weight

if TYPE_CHECKING:  # a plan imports this module, and should not wait for NumPy
    from steelyard.backends.backend import Read


class KeptExperts:
    """`program` is the device's as its kernels see it: an ordinary one, whose layers have fewer experts."""

    def __init__(self, whole: Program) -> None:
        self._whole = whole
        slots = {weight: experts.slots_of(whole, weight) for weight in whole.trace.routed}
        parts = {weight: experts.resized(weight, count) for weight, count in slots.items() if count}
        self._weights = {part: weight for weight, part in parts.items()}
        copies: dict[int, Any] = {}

        def kept(op: Op) -> Op:
            if not isinstance(op, FusedMoe):
                return op
            return rebuilt(op, (Weight, Buffer), lambda leaf: parts.get(leaf, leaf), copies)

        trace = Trace(tuple(replace(each, ops=tuple(map(kept, each.ops))) for each in whole.trace.passes))
        formats = {**whole.formats, **{part: whole.formats[weight] for weight, part in parts.items()}}
        self.program = replace(whole, trace=trace, formats=formats, offload=Offload())

    def layout(self, planned: Layout) -> Layout:
        """The same bytes, with the expert cache as the kept experts' weights."""
        regions = {
            part: replace(planned.regions[weight], holds=Holds.WEIGHTS) for part, weight in self._weights.items()
        }
        return replace(planned, regions=planned.regions | regions, device_program=self.program)

    def reader(self, of_checkpoint: "Callable[[Weight], Read]") -> "Callable[[Weight], Read]":
        def reader(part: Weight) -> "Read":
            weight = self._weights.get(part)
            return (
                of_checkpoint(part)
                if weight is None
                else self._read_first(part.shape[0], weight, of_checkpoint(weight))
            )

        return reader

    def _read_first(self, count: int, weight: Weight, read_all: "Read") -> "Read":
        """Each section of a weight, such as its codes or its scales, is stored for one expert after another."""

        def read(offset: int, into: Any) -> None:
            for section in experts.sections(self._whole, weight):
                first = section.offset(0, count)
                start = max(offset, first)
                end = min(offset + len(into), section.offset(count, count))
                if start < end:
                    read_all(section.offset(0, weight.shape[0]) + start - first, into[start - offset : end - offset])

        return read
