"""Reads a vision tower's weights, of which some are stored otherwise than the tower takes them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from steelyard.backends.backend import Read
from steelyard.checkpoint.vision import Vision
from steelyard.engine.weight_loader import weights_of
from steelyard.planner.topology import Topology
from steelyard.spec.weights import Weight


@contextmanager
def tower_weights(vision: Vision, progress: Callable[[int], None]) -> Iterator[Callable[[Weight], Read]]:
    """As `weights_of`. A weight that is rearranged is read whole, in the room that the plan has for a photo."""
    with weights_of(vision.model, Topology(), 0, progress) as stored_reader:

        def reader(weight: Weight) -> Read:
            if weight not in vision.rearranged:
                return stored_reader(weight)
            source, how = vision.rearranged[weight]
            format = vision.model.formats[weight]
            stored = np.empty(format.weight_bytes(source), np.uint8)
            stored_reader(source)(0, stored)
            rows = stored.reshape(*how.axes, -1).transpose(*how.order, -1).reshape(weight.shape[0], -1)
            data = np.pad(rows, ((0, 0), (0, format.weight_bytes(weight) // len(rows) - rows.shape[1]))).reshape(-1)
            return lambda offset, into: np.copyto(into, data[offset : offset + into.size].reshape(into.shape))

        yield reader
