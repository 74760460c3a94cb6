"""Reads the weights of adapters, in the order of rows that their base model has."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
from numpy.typing import NDArray

from steelyard.backends.backend import Read
from steelyard.checkpoint.adapter import Adapter
from steelyard.engine.weight_loader import weights_of
from steelyard.planner.topology import Topology
from steelyard.spec.weights import Weight

Reader = Callable[[Weight], Read]


@contextmanager
def beside_adapters(
    others: Reader, adapters: Sequence[Adapter], topology: Topology, rank: int, progress: Callable[[int], None]
) -> Iterator[Reader]:
    """A reader of the adapters' weights, which leaves the rest to `others`."""
    owners = {weight.name: (index, weight) for index, each in enumerate(adapters) for weight in each.model.formats}
    with ExitStack() as files:
        readers = [files.enter_context(weights_of(each.model, topology, rank, progress)) for each in adapters]

        def reader(weight: Weight) -> Read:
            if weight.name not in owners:
                return others(weight)
            index, whole = owners[weight.name]
            adapter = adapters[index]
            read = readers[index](weight)
            if weight.name not in adapter.reordered:
                return read
            stored = np.empty(adapter.model.formats[whole].weight_bytes(weight), np.uint8)
            read(0, stored)
            return _read_from(_in_other_order(stored, weight, adapter.model.checkpoint.gguf))

        yield reader


def _in_other_order(stored: NDArray[np.uint8], weight: Weight, interleaved: bool) -> NDArray[np.uint8]:
    """The rows of RoPE's pairs are neighbours if `interleaved`, and otherwise half a head apart."""
    heads = weight.axes[0]
    pairs = heads.width // 2
    shape = (heads.parts, pairs, 2, -1) if interleaved else (heads.parts, 2, pairs, -1)
    return stored.reshape(shape).swapaxes(1, 2).reshape(-1)


def _read_from(data: NDArray[np.uint8]) -> Read:
    def read(offset: int, into: NDArray[np.uint8]) -> None:
        into.reshape(-1)[:] = data[offset : offset + into.size]

    return read
