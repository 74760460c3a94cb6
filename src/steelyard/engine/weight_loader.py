"""Reads a rank's share of each weight by positioned reads: no other byte is read, and no file is mapped."""

import os
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from steelyard.backends.backend import Read
from steelyard.checkpoint.files import reading
from steelyard.checkpoint.join import Model
from steelyard.engine.slicing import Slice, slices_of, whole_slice
from steelyard.errors import Unreadable
from steelyard.planner.topology import Topology
from steelyard.spec.formats import Format, Packing
from steelyard.spec.weights import Weight


@contextmanager
def weights_of(
    model: Model, topology: Topology, rank: int, progress: Callable[[int], None]
) -> Iterator[Callable[[Weight], Read]]:
    """A reader for each weight. It raises `Changed` rather than give bytes of a file that is newer than its header.

    `progress` is told the size of each piece as it is read, from any thread.
    """
    files = model.checkpoint.files
    wholes = {weight.name: weight for weight in model.stored}
    with ExitStack() as stack:

        @cache
        def descriptor(file: str) -> int:
            """A file is opened, and on another machine fetched, only if this rank has a share of it."""
            return stack.enter_context(files.open(file))

        def read_slice(piece: Slice, start: int, view: memoryview) -> None:
            file = piece.tensor.file
            with reading(files.label(file)):
                for position, count in piece.runs(start, start + len(view)):
                    if position is None:
                        view[:count] = bytes(count)
                    elif not _read_fully(descriptor(file), position, view[:count]):
                        raise Unreadable(f"{files.label(file)} was cut short while {piece.tensor.name} was loading")
                    view = view[count:]
            files.refuse_if_changed(file, descriptor(file))

        def reader(weight: Weight) -> Read:
            whole = wholes[weight.name]
            slices = list(slices_of(model, whole, weight, topology, rank))
            for file in {piece.tensor.file for piece in slices}:
                descriptor(file)  # here, and not in the threads that read
            starts = [0, *accumulate(piece.nbytes for piece in slices)]
            assert starts[-1] == model.formats[whole].weight_bytes(weight), weight.name

            def read(offset: int, into: NDArray[np.uint8]) -> None:
                view = into.data.cast("B") if into.size else memoryview(b"")
                while view:
                    index = bisect_right(starts, offset) - 1
                    count = min(len(view), starts[index + 1] - offset)
                    read_slice(slices[index], offset - starts[index], view[:count])
                    view = view[count:]
                    offset += count
                progress(into.nbytes)

            if stored := model.divisors.get(whole):
                divisor = np.empty(1, np.float32)
                read_slice(whole_slice(stored), 0, divisor.data.cast("B"))
                return _dividing(read, model.formats[whole], weight, divisor)
            return read

        yield reader


def _dividing(read: Read, format: Format, weight: Weight, divisor: NDArray[np.float32]) -> Read:
    """A reader that gives a packed weight with the part that has a divisor already divided."""
    assert isinstance(format, Packing)
    part = format.byte_ranges(weight)[next(part.role for part in format.parts if part.divisor)]

    def read_divided(offset: int, into: NDArray[np.uint8]) -> None:
        read(offset, into)
        start = max(offset, part.start)
        end = min(offset + into.nbytes, part.stop)
        if start < end:  # the part is a float for each expert, which back ends read whole
            into.reshape(-1)[start - offset : end - offset].view(np.float32)[:] /= divisor

    return read_divided


def _read_fully(descriptor: int, position: int, view: memoryview) -> bool:
    """Fill `view` from a position in a file. False if the file ends first."""
    while view:
        count = os.preadv(descriptor, [view], position)
        if not count:
            return False
        view = view[count:]
        position += count
    return True
