"""The source's weights as float32, a piece at a time."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from steelyard.backends.backend import Read
from steelyard.backends.reference.decode import decode, unpack
from steelyard.backends.reference.functions import Floats
from steelyard.checkpoint.join import Model
from steelyard.errors import Refused
from steelyard.spec.formats import Packing
from steelyard.spec.weights import Weight

_ROWS_AT_ONCE = 1024


class Source:
    def __init__(self, model: Model, reader: Callable[[Weight], Read]) -> None:
        self.model, self.reader = model, lru_cache(4)(reader)
        self._packed = lru_cache(1)(lambda weight: self._bytes(weight, 0, model.formats[weight].weight_bytes(weight)))
        self._unpacked = lru_cache(1)(lambda weight, format, one: unpack(self._packed(weight), weight, format, one))

    def _bytes(self, weight: Weight, offset: int, nbytes: int) -> NDArray[np.uint8]:
        self.reader(weight)(offset, stored := np.empty(nbytes, np.uint8))
        return stored

    def rows(self, weight: Weight, first: int, count: int) -> Floats:
        """Rows are numbered through all the experts, and a vector is one row."""
        format, width = self.model.formats[weight], weight.shape[-1]
        expert, within = divmod(first, weight.shape[-2]) if len(weight.axes) > 1 else (0, 0)
        if isinstance(format, Packing):
            values = self._unpacked(weight, format, expert)[within : within + count]
        else:
            pitch = format.nbytes(width)
            values = decode(self._bytes(weight, first * pitch, count * pitch).reshape(count, pitch), format)
        if not np.isfinite(values).all():
            stored, what = self.model.stored[weight], "NaN" if np.isnan(values).any() else "an infinity"
            name = stored[expert if "{}" in weight.name and len(stored) > 1 else 0].name
            raise Refused(f"{self.model.checkpoint.name}: the tensor {name} holds {what}, so it cannot be quantised")
        return values

    def matrix(self, weight: Weight, expert: int = 0) -> Floats:
        return self.rows(weight, expert * weight.shape[-2], weight.shape[-2])

    def refuse_damage(self) -> None:
        """Reads everything, so that the last tensor's NaN is named before the work and not after it."""
        for weight in self.model.formats:
            height = weight.shape[-2] if len(weight.axes) > 1 else 1
            for start in range(0, weight.elements // weight.shape[-1], height):
                for first in range(0, height, _ROWS_AT_ONCE):
                    self.rows(weight, start + first, min(_ROWS_AT_ONCE, height - first))
