"""Arrays that live outside the arena. A meter says how much memory is held; this says by whom."""

import array
import mmap
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from steelyard.auditor.walk import walk
from steelyard.backends.backend import Backend
from steelyard.backends.layout import Holds
from steelyard.checkpoint.join import Model
from steelyard.spec.weights import Weight

SMALLEST = 1024  # bytes
_PIECE = 1 << 18


@dataclass(frozen=True, eq=False)
class Held:
    path: str
    owner: Any  # kept, so that its address is not used again
    nbytes: int
    elements: int

    def pieces(self) -> Iterator[NDArray[np.uint8]]:
        values = self.owner
        if not isinstance(values, np.ndarray):  # a torch tensor
            values = values.detach().cpu().contiguous().view(sys.modules["torch"].uint8).numpy()
        flat = values.ravel("K").view(np.uint8)
        return (flat[start : start + _PIECE] for start in range(0, len(flat), _PIECE))


def _is_array(node: Any) -> bool:
    torch = sys.modules.get("torch")
    kinds = (np.ndarray, bytes, bytearray, mmap.mmap, array.array)
    return issubclass(type(node), (*kinds, torch.Tensor) if torch else kinds)


def census(roots: Mapping[str, Any], arenas: Sequence[range] = (), *, into_classes: bool = False) -> dict[int, Held]:
    """Find the arrays that the roots keep alive outside the arenas. They are keyed by address, so views count once."""
    found: dict[int, Held] = {}
    for path, node in walk(roots, _is_array, into_classes=into_classes):
        while isinstance(node, np.ndarray) and isinstance(node.base, np.ndarray):
            node = node.base
        if hasattr(node, "untyped_storage"):
            address = node.untyped_storage().data_ptr()
            nbytes = node.nbytes
            elements = node.numel()
        elif getattr(node, "closed", False):
            continue
        else:
            node = node if isinstance(node, np.ndarray) else np.frombuffer(node, np.uint8)
            address = node.ctypes.data
            nbytes = node.nbytes
            elements = node.size
        if nbytes >= SMALLEST and not any(address in arena for arena in arenas):
            found.setdefault(address, Held(path, node, nbytes, elements))
    return found


def whole_process() -> dict[int, Held]:
    return census(dict(sys.modules), into_classes=True)


def _histogram(pieces: Iterator[NDArray[np.uint8]]) -> bytes:
    """How often each byte occurs, which no transposition or repacking of whole bytes changes."""
    return sum((np.bincount(piece, minlength=256) for piece in pieces), np.zeros(256, np.int64)).tobytes()


class WeightMatcher:
    """Recognizes a loaded model's matrices in other places."""

    def __init__(self, backend: Backend) -> None:
        self._program = backend.program
        self._holders = {
            matrix: holder
            for holder in backend.arenas
            for matrix in backend.program.trace.matrices
            if (region := holder.layout.regions.get(matrix))
            and region.holds is Holds.WEIGHTS
            and region.space is holder.layout.space
        }
        self._histograms: dict[Weight, bytes] = {}

    def _histogram(self, weight: Weight) -> bytes:
        if weight not in self._histograms:
            holder = self._holders[weight]
            region = holder.layout.regions[weight]
            starts = range(0, region.nbytes, _PIECE)
            parts = (
                replace(region, offset=region.offset + at, nbytes=min(_PIECE, region.nbytes - at)) for at in starts
            )
            self._histograms[weight] = _histogram(map(holder.raw, parts))
        return self._histograms[weight]

    def with_bytes_of(self, held: Held) -> Weight | None:
        same_size = [matrix for matrix in self._holders if self._program.weight_bytes(matrix) == held.nbytes]
        histogram = _histogram(held.pieces()) if same_size else None
        return next((matrix for matrix in same_size if self._histogram(matrix) == histogram), None)

    def with_size(self, nbytes: int, elements: int | None = None, slack: int = 0) -> Weight | None:
        for matrix in self._program.trace.matrices:
            weight_bytes = self._program.weight_bytes(matrix)
            if matrix.elements == elements or (weight_bytes > slack and abs(nbytes - weight_bytes) <= slack):
                return matrix
        return None


def resident_source_bytes(model: Model) -> dict[str, int]:
    """The resident bytes of each of the checkpoint's files that is mapped into this process."""
    files = model.checkpoint.files
    paths = {str(files.path(name).resolve()) for name in model.files if files.is_here(name)}
    return {each.path: each.rss for each in psutil.Process().memory_maps() if each.path in paths and each.rss}
