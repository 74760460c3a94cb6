"""A planned arena, in as many allocations as the driver's limit on one needs."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import pairwise

from steelyard.backends.layout import Layout, Region
from steelyard.backends.vulkan.device import Place
from steelyard.backends.vulkan.session import Session
from steelyard.spec.program import Space

# Small enough to go wherever a heap has room, and for a driver to place quickly. Only a larger region gets more.
_USUAL_BYTES = 1 << 30


def cuts(regions: Iterable[Region], nbytes: int, usual: int) -> list[int]:
    """The offsets at which an arena's allocations start, and then its size. No region is parted."""
    allowed = []
    end = 0
    for region in sorted(regions, key=lambda region: region.offset):
        if region.offset >= end and region.nbytes:
            allowed.append(region.offset)
        end = max(end, region.slice.stop)
    starts = [0]
    for offset, following in pairwise([*allowed, nbytes]):
        if following - starts[-1] > usual and offset > starts[-1]:
            starts.append(offset)
    return [*starts, nbytes]


class Arena:
    """The zeroed memory of one space of a layout."""

    def __init__(self, session: Session, layout: Layout, space: Space) -> None:
        regions = [region for region in layout.regions.values() if region.space is space]
        usual = min(_USUAL_BYTES, session.device.physical.largest_allocation)
        self._cuts = cuts(regions, layout.arenas[space], usual)
        self.allocations = [
            session.device.allocate(end - start, on_host=space is Space.HOST) for start, end in pairwise(self._cuts)
        ]
        for allocation in self.allocations:
            session.run(partial(session.fill, allocation.at(), allocation.nbytes, 0))

    def place(self, offset: int) -> Place:
        index = min(bisect_right(self._cuts, offset), len(self.allocations)) - 1
        return self.allocations[index].at(offset - self._cuts[index])

    def runs(self, region: Region) -> Iterator[tuple[Place, int]]:
        """Each piece of a stretch that may cross allocations, with its size."""
        inner = (cut for cut in self._cuts if region.offset < cut < region.slice.stop)
        for start, end in pairwise([region.offset, *inner, region.slice.stop]):
            if start < end:
                yield self.place(start), end - start
