"""How large the weights on the device are, measured once at load for `backends/bounds.py`."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from steelyard.backends.bounds import Magnitude
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.driver import Session
from steelyard.backends.cuda.launch import Launch, Shape
from steelyard.backends.cuda.weights import MAGNITUDE, measure_magnitude
from steelyard.backends.reference.decode import decode
from steelyard.spec.weights import RmsNorm, Weight


class DeviceWeights:
    """The `LoadedWeights` of a CUDA back end."""

    def __init__(self, session: Session, ctx: Context) -> None:
        self._session = session
        self._ctx = ctx
        self.fetch: Callable[[Weight], Iterable[Launch]] = lambda matrix: ()  # what brings a streamed one to the device
        self._measured: dict[tuple[Weight, RmsNorm | None], Magnitude] = {}
        session.load(measure_magnitude(ctx, matrix).kernel for matrix in ctx.stacks)

    def vector(self, weight: Weight) -> NDArray[np.float32]:
        return decode(self._stored(weight), self._ctx.program.formats[weight])

    def _stored(self, weight: Weight) -> NDArray[np.uint8]:
        return self._download(self._ctx.address(weight), self._ctx.program.weight_bytes(weight))

    def magnitude(self, matrix: Weight, norm: RmsNorm | None) -> Magnitude:
        if (matrix, norm) not in self._measured:
            result = self._ctx.address(MAGNITUDE.name)
            self._session.fill(result, MAGNITUDE.nbytes, 0)
            for launch in self._measures(matrix, norm):
                self._session.bind(launch)(Shape(0))
            row_norm, peak = self._download(result, MAGNITUDE.nbytes).view(np.float32).tolist()
            self._measured[matrix, norm] = Magnitude(row_norm, peak)
        return self._measured[matrix, norm]

    def _measures(self, matrix: Weight, norm: RmsNorm | None) -> Iterator[Launch]:
        yield from self.fetch(matrix)
        yield measure_magnitude(self._ctx, matrix, norm)

    def _download(self, address: int, nbytes: int) -> NDArray[np.uint8]:
        data = np.empty(nbytes, np.uint8)
        self._session.download(data.ctypes.data, address, nbytes)
        self._session.wait()
        return data
