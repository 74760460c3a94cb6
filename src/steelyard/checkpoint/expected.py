"""Each described weight, expanded into the tensors that should store it and matched with those that do."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import repeat
from operator import attrgetter
from typing import Any

from steelyard.checkpoint.stored import Checkpoint, Stored
from steelyard.spec.formats import DTYPES, F32, Format, Packing, Part
from steelyard.spec.weights import Weight

_KIND = attrgetter("shape", "format.name")


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _first(name: str) -> str:
    """The name of a weight's first tensor, if it is stored one expert at a time."""
    return name.replace("{}", "0")


def _ending(name: str) -> str:
    return name.rpartition(".")[2]


def _spellings(name: str, part: Part) -> list[str]:
    return [each.replace("{name}", name).replace("{module}", name.removesuffix(".weight")) for each in part.names]


@dataclass
class Matcher:
    """Claims the stored tensors of each weight, and lists those that are missing or differ.

    Stored names only ever choose among the spellings of one expected tensor.
    """

    checkpoint: Checkpoint
    channels_last: bool = False  # as in MLX: a convolution is [channels, taps, 1], which changes no byte
    missing: list[str] = field(default_factory=list)
    mismatched: dict[str, str] = field(default_factory=dict)  # with how
    stored: dict[Weight, list[Stored]] = field(default_factory=dict)
    divisors: dict[Weight, Stored] = field(default_factory=dict)  # see Part.divisor

    @cached_property
    def unclaimed(self) -> dict[str, Any]:
        return dict(self.checkpoint.names)

    def stores(self, name: str) -> bool:
        return _first(name) in self.checkpoint.names

    def stores_packed(self, name: str, packing: Packing) -> bool:
        """Whether a matrix shows any sign of a packing. A part that it lacks is then reported by name."""
        if any(each != name and self.stores(each) for part in packing.parts for each in _spellings(name, part)):
            return True
        tensor = self.checkpoint.table.tensors.get(_first(name))
        return tensor is not None and tensor.format in packing.codes.formats

    def plain(self, weight: Weight, name: str, shape: tuple[int, ...] | None = None) -> Format | None:
        """Claim a weight that is one tensor, perhaps of another `shape`. Returns its format where headers show it."""
        shape = shape or weight.shape
        swapped = self.channels_last and name.endswith(".conv1d.weight")
        if swapped or (weight.transposed and not self.checkpoint.gguf):
            shape = (*shape[:-2], shape[-1], shape[-2])
        return self._match(weight, name, shape, (), loose=self.checkpoint.gguf or shape == (1,))

    def blocks(self, weight: Weight, name: str, format: Format) -> Format:
        """Claim a weight in a block format. Safetensors has no type for those, so its rows are stored as bytes."""
        self._match(weight, name, (*weight.shape[:-1], format.nbytes(weight.shape[-1])), (DTYPES["U8"],), loose=False)
        return format

    def packed(self, weight: Weight, name: str, packing: Packing) -> Packing:
        """Claim a packed weight, and return its packing with the parts and dtypes that are there, or the usual."""
        parts = []
        for part in packing.parts:
            spelt = self._spelt(name, part)
            if part.optional and not self.stores(spelt) and (self.checkpoint.names or not part.extents):
                continue
            may_drop_axes = not part.extents or part.extents[-1].axis is None
            found = self._match(weight, spelt, part.shape(weight), part.formats, loose=may_drop_axes)
            parts.append(replace(part, formats=(found or part.format,)))
            if part.divisor and self._match(weight, part.divisor.replace("{name}", name), (1,), (F32,), loose=True):
                self.divisors[weight] = self.stored[weight].pop()
        return replace(packing, parts=tuple(parts))

    def _spelt(self, name: str, part: Part) -> str:
        spellings = _spellings(name, part)
        # One that is missing is reported as its neighbours are spelt.
        usual = (each for each in spellings if _ending(each) in self._endings)
        return next(filter(self.stores, spellings), None) or next(usual, spellings[0])

    @cached_property
    def _endings(self) -> set[str]:
        return set(map(_ending, self.checkpoint.names))

    def _match(
        self, weight: Weight, name: str, shape: tuple[int, ...], allowed: tuple[Format, ...], loose: bool
    ) -> Format | None:
        """Claim one tensor, or one for each expert. `loose` overlooks axes of one, in which savers differ."""
        if not self.checkpoint.names and not self.checkpoint.anchored:
            return None
        names = [name]
        if "{}" in name:
            before, after = name.split("{}")
            names = [f"{before}{index}{after}" for index in range(shape[0])]
            shape = shape[1:]
        found = list(map(self.unclaimed.pop, names, repeat(None)))
        tensors: list[Stored] = [each for each in found if each is not None]
        if len(tensors) < len(names):
            self.missing += [name for name, each in zip(names, found, strict=True) if each is None]
        if not (tensors and self.checkpoint.anchored):
            return None

        self.stored.setdefault(weight, []).extend(tensors)
        format = tensors[0].format if not allowed or tensors[0].format in allowed else allowed[0]
        if set(map(_KIND, tensors)) == {(shape, format.name)}:  # at once, since there may be hundreds of experts
            return format
        for tensor in tensors:
            if tensor.shape != shape and not (loose and _squeezed(tensor.shape) == _squeezed(shape)):
                self.mismatched[tensor.name] = f"is {list(tensor.shape)}, not {list(shape)}"
            elif tensor.format is not format and tensor.format != format:
                self.mismatched[tensor.name] = f"is {tensor.format.name}, not {format.name}"
        return format
