"""Reads the rows of a table that stays on disk, by positioned reads. No file is mapped, so none becomes resident."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steelyard.backends.backend import Gather
from steelyard.checkpoint.files import reading
from steelyard.checkpoint.join import Model
from steelyard.engine.slicing import slices_of
from steelyard.planner.topology import Topology
from steelyard.spec.weights import Weight

_TAKES_ADVICE = hasattr(os, "posix_fadvise")  # macOS does not


class _Run(NamedTuple):
    """Whole rows that follow one another in a file. Padding has no position."""

    file: str
    position: int | None
    nbytes: int


@contextmanager
def table_of(model: Model, topology: Topology, rank: int, table: Weight) -> Iterator[Gather]:
    """What gathers from a rank's share of a table. It raises `Changed` rather than give bytes of a newer file."""
    files = model.checkpoint.files
    whole = next(weight for weight in model.stored if weight.name == table.name)
    pieces = slices_of(model, whole, table, topology, rank)
    runs = [_Run(piece.tensor.file, *run) for piece in pieces for run in piece.runs(0, piece.nbytes)]
    starts = np.array([0, *accumulate(run.nbytes for run in runs)])
    with ExitStack() as stack:
        descriptors = {file: stack.enter_context(files.open(file)) for file in {run.file for run in runs}}

        def gather(offsets: NDArray[np.int64], nbytes: int) -> NDArray[np.uint8]:
            indices = starts.searchsorted(offsets, "right") - 1
            places = [
                (run.file, None if run.position is None else run.position + within)
                for run, within in zip(
                    map(runs.__getitem__, indices), (offsets - starts[indices]).tolist(), strict=True
                )
            ]
            with reading(files.origin):
                # The disk then fetches all the rows at once, and nothing around them.
                for file, position in places:
                    if _TAKES_ADVICE and position is not None:
                        os.posix_fadvise(descriptors[file], position, nbytes, os.POSIX_FADV_WILLNEED)
                rows = [bytes(nbytes) if at is None else os.pread(descriptors[file], nbytes, at) for file, at in places]
            for file in {file for file, _ in places}:  # a row that was cut short is caught here too
                files.refuse_if_changed(file, descriptors[file])
            return np.frombuffer(bytearray().join(rows), np.uint8).reshape(len(offsets), nbytes)

        yield gather
