"""Which bytes of a checkpoint's tensors make up one rank's share of a weight."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from steelyard.checkpoint.join import Model
from steelyard.checkpoint.stored import Stored
from steelyard.planner.placement import owned
from steelyard.planner.topology import Topology
from steelyard.spec.formats import Extent, Format, Packing
from steelyard.spec.weights import Weight


class _Cut(NamedTuple):
    """A rank's share of one axis of a stored tensor. Where its ranges come to less than `held`, zeros follow them."""

    stored: int  # the size of the whole axis
    ranges: Sequence[range]
    held: int

    def scaled(self, count: int, per: int) -> "_Cut":
        """The same share of an axis that has `count` entries for each `per` of this one's."""

        def rounded_up(size: int) -> int:
            return -(-size * count // per)

        ranges = [range(each.start * count // per, rounded_up(each.stop)) for each in self.ranges if each]
        return _Cut(rounded_up(self.stored), ranges, rounded_up(self.held))

    @property
    def is_whole(self) -> bool:
        return self.held == self.stored == sum(map(len, self.ranges))


def _whole(size: int) -> _Cut:
    return _Cut(size, [range(size)], size)


class Slice:
    """A rank's share of one stored tensor, given a cut for each axis, the last in bytes.

    It is read in lines. A line is the innermost axis that is cut, with everything inside that axis.
    """

    def __init__(self, tensor: Stored, cuts: Sequence[_Cut]) -> None:
        *outer, line = cuts
        while outer and line.is_whole:
            line = outer.pop().scaled(line.stored, 1)
        self.tensor = tensor
        self.nbytes = line.held * math.prod(cut.held for cut in outer)
        self._line = line
        self._outer = [(cut.stored, [index for each in cut.ranges for index in each]) for cut in reversed(outer)]

    def runs(self, start: int, end: int) -> Iterator[tuple[int | None, int]]:
        """The file position and length of each run of its bytes from `start` to `end`. Padding has no position."""
        held = self._line.held
        for line in range(start // held, -(-end // held)):
            position = self._position_of(line)
            at = line * held
            for each in self._line.ranges:
                count = min(end, at + len(each)) - max(start, at)
                if count > 0:
                    yield position + each.start + max(0, start - at), count
                at += len(each)
            padding = min(end, (line + 1) * held) - max(start, at)
            if padding > 0:
                yield None, padding

    def _position_of(self, line: int) -> int:
        """Where the stored line begins in the file, of which this rank's line is a share."""
        position = self.tensor.offset
        stride = self._line.stored
        for stored, indices in self._outer:
            line, index = divmod(line, len(indices))
            position += indices[index] * stride
            stride *= stored
        return position


def whole_slice(tensor: Stored) -> Slice:
    return Slice(tensor, [_whole(tensor.nbytes)])


def slices_of(model: Model, whole: Weight, share: Weight, topology: Topology, rank: int) -> Iterator[Slice]:
    """The slices that make up a rank's `share` of a weight, in the order in which its region holds them."""
    axes = []
    for axis, shard in zip(whole.axes, share.axes, strict=True):
        cut = _whole(axis.size) if shard.ranks == 1 else _Cut(axis.size, owned(axis, topology, rank), shard.size)
        axes.append(_whole(axis.size) if cut.is_whole else cut)
    parts = list(_parts(whole, model.formats[whole], axes))
    per_part = len(model.stored[whole]) // len(parts)
    for index, cuts in enumerate(parts):
        tensors = model.stored[whole][index * per_part : (index + 1) * per_part]
        if per_part > 1:  # a tensor for each expert
            for experts in cuts[0].ranges:
                yield from (Slice(tensors[expert], cuts[1:]) for expert in experts)
        else:
            yield Slice(tensors[0], cuts)


def _parts(weight: Weight, format: Format, axes: list[_Cut]) -> Iterator[list[_Cut]]:
    """The cuts of each part that stores a weight, from those of its logical axes."""

    def along(extent: Extent) -> _Cut:
        if extent.axis is None or extent.replicated:
            return _whole(extent.size(weight))
        return axes[extent.axis].scaled(extent.count, extent.per)

    if isinstance(format, Packing):
        for part in format.parts:
            cuts = [along(extent) for extent in part.extents] or [_whole(1)]
            yield _ending_in_bytes([*axes[:-2], *cuts], part.format)
    elif weight.transposed and not format.quantized:
        yield _ending_in_bytes([*axes[:-2], axes[-1], axes[-2]], format)
    else:
        yield _ending_in_bytes(axes, format)


def _ending_in_bytes(cuts: list[_Cut], format: Format) -> list[_Cut]:
    return [*cuts[:-1], cuts[-1].scaled(format.block_bytes, format.block)]
