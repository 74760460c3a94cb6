"""A back end's arenas, and the host's way into and out of them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from steelyard.backends.layout import Key, Layout, Region
from steelyard.backends.vulkan.arena import Arena
from steelyard.backends.vulkan.device import Place
from steelyard.backends.vulkan.session import Session

_WINDOW_BYTES = 4 << 20


class Memory:
    """Reads and writes pass through a window of host memory, after whatever is queued, and are waited for."""

    def __init__(self, session: Session, layout: Layout) -> None:
        self._session = session
        self._layout = layout
        self.arenas = {space: Arena(session, layout, space) for space, nbytes in layout.arenas.items() if nbytes}
        self._window = session.device.allocate(_WINDOW_BYTES, on_host=True)

    def address(self, region: Region) -> int:
        return self.arenas[region.space].place(region.offset).address if region.nbytes else 0

    def place(self, key: Key, offset: int = 0) -> Place:
        region = self._layout.regions[key]
        return self.arenas[region.space].place(region.offset + offset)

    def fill(self, region: Region, word: int) -> None:
        for place, nbytes in self.arenas[region.space].runs(region):
            self._session.run(partial(self._session.fill, place, nbytes - nbytes % 4, word))

    def read(self, region: Region, into: NDArray[np.uint8]) -> None:
        """Fill an array from the start of a region."""

        def move(place: Place, part: NDArray[np.uint8]) -> None:
            self._session.run(partial(self._session.copy, self._window.at(), place, len(part)))
            part[:] = self._window.array[: len(part)]

        self._in_parts(region, into, move)

    def write(self, region: Region, data: NDArray[np.uint8]) -> None:
        def move(place: Place, part: NDArray[np.uint8]) -> None:
            self._window.array[: len(part)] = part
            self._session.run(partial(self._session.copy, place, self._window.at(), len(part)))

        self._in_parts(region, data, move)

    def _in_parts(
        self, region: Region, data: NDArray[np.uint8], move: Callable[[Place, NDArray[np.uint8]], None]
    ) -> None:
        for place, nbytes in self.arenas[region.space].runs(replace(region, nbytes=len(data))):
            for start in range(0, nbytes, _WINDOW_BYTES):
                move(place.allocation.at(place.offset + start), data[start : min(start + _WINDOW_BYTES, nbytes)])
            data = data[nbytes:]
