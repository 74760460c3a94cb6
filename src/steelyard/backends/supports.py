"""The values that a kernel takes in each field of its op.

A kernel lists the fields that it has heard of. Any other field must be at its default, and one without a default is
refused. So a field that is added to an op, or to a norm, a router or a cache inside it, is refused by name on every
back end until a kernel lists it:

    Fields(x=Rows(), norm=Fields(scale=Stored(FLOATS), eps=ANY), out=Rows(operand=ANY, width=Range(step=8)))
"""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

from steelyard.spec.formats import Format, Packing
from steelyard.spec.program import Program
from steelyard.spec.weights import Axis, Weight


class Unsupported(NamedTuple):
    """A value that a kernel does not take."""

    path: str  # of the field, from the op: "router.scoring"
    found: str | None = None  # its value, where that can be printed
    taken: str | None = None  # what the kernel takes instead, if it has heard of the field
    tensor: str | None = None  # the name of the weight that it belongs to

    def within(self, field: str) -> "Unsupported":
        return self._replace(path=f"{field}.{self.path}" if self.path else field)

    def __str__(self) -> str:
        found = "" if self.found is None else f" = {self.found}"
        taken = "" if self.taken is None else f" (it takes {self.taken})"
        return self.path + found + taken


class Accepts(ABC):
    """A set of values."""

    @abstractmethod
    def check(self, value: Any, program: Program) -> Iterator[Unsupported]:
        """Whatever in the value is outside the set."""


_NOTHING: Iterator[Unsupported] = iter(())  # most fields are ANY, and a generator for each would double a check's time


@cache
def _has_fields(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) and not issubclass(kind, Axis | Format)


class _Any(Accepts):
    def check(self, value: Any, program: Program) -> Iterator[Unsupported]:
        first = value[0] if type(value) is tuple and value else value
        if _has_fields(type(first)):  # type: ignore[arg-type]
            raise TypeError(f"ANY would hide the fields of {type(first).__name__}; list them with Fields")
        return _NOTHING


ANY: Accepts = _Any()  # any number, flag, string or axis


class OneOf(Accepts):
    def __init__(self, *values: object) -> None:
        self.values = values

    def check(self, value: Any, program: Program) -> Iterator[Unsupported]:
        if value not in self.values:
            yield _unsupported(value, ", ".join(map(_shown, self.values)))


class Range(Accepts):
    """The multiples of `step` from `least` to `most`."""

    def __init__(self, least: int = 0, most: float = math.inf, step: int = 1) -> None:
        self.least = least
        self.most = most
        self.step = step

    def check(self, value: Any, program: Program) -> Iterator[Unsupported]:
        if not self.least <= value <= self.most or value % self.step:
            words = [f"multiples of {self.step}"] if self.step > 1 else []
            words += [f"from {self.least:,}"] if self.least else []
            words += [f"up to {self.most:,}"] if self.most < math.inf else []
            yield _unsupported(value, " ".join(words))


class PowerOfTwo(Accepts):
    def __init__(self, least: int = 1) -> None:
        self.least = least

    def check(self, value: Any, program: Program) -> Iterator[Unsupported]:
        if value < self.least or value.bit_count() != 1:
            yield _unsupported(value, f"powers of two from {self.least}")


class Maybe(Accepts):
    """None, or what `inner` accepts."""

    def __init__(self, inner: Accepts) -> None:
        self.inner = inner

    def check(self, value: Any, program: Program) -> Iterator[Unsupported]:
        if value is not None:
            yield from self.inner.check(value, program)


class Each(Accepts):
    """A tuple whose length is in `count`, of what `inner` accepts."""

    def __init__(self, inner: Accepts, count: Accepts = ANY) -> None:
        self.inner = inner
        self.count = count

    def check(self, value: Any, program: Program) -> Iterator[Unsupported]:
        for problem in self.count.check(len(value), program):
            yield problem.within("count")
        for item in value:
            yield from self.inner.check(item, program)


class Fields(Accepts):
    """A dataclass. A keyword names one of its fields, or a property such as a buffer's `width`."""

    def __init__(self, **listed: Accepts) -> None:
        self.listed = listed

    def check(self, value: Any, program: Program) -> Iterator[Unsupported]:
        if value is None:
            yield Unsupported("", "None")
            return
        for name, default in _defaults(type(value)).items():  # type: ignore[arg-type]
            if name not in self.listed and (found := getattr(value, name)) != default:
                yield _unsupported(found).within(name)
        for name, accepts in self.listed.items():
            for problem in accepts.check(getattr(value, name), program):
                yield problem.within(name)


class Rows(Fields):
    """A buffer of float32 rows. A kernel that takes operands, in its back end's type for them, lists `operand`."""

    def __init__(self, **listed: Accepts) -> None:
        super().__init__(**{"name": ANY, "axis": ANY, "rows": ANY} | listed)


class Stored(Fields):
    """A weight in one of `formats`, or in a packed format. The two are apart because names such as MXFP4 are in both.

    `packed` maps each packed format to what its `PackedMatrix` may be. A kernel that decodes every packed format from
    its row, whatever its name, gives one rule for them all.
    """

    def __init__(
        self, formats: Collection[str], packed: Mapping[str, Accepts] | Accepts | None = None, **listed: Accepts
    ) -> None:
        super().__init__(**{"name": ANY, "axes": ANY, "role": ANY, "usual_format": ANY} | listed)
        self.formats = frozenset(formats)
        self.packed = packed or {}

    def check(self, value: Any, program: Program) -> Iterator[Unsupported]:
        for problem in (*super().check(value, program), *self._check_format(value, program)):
            yield problem._replace(tensor=_name_of(value))

    def _check_format(self, weight: Weight | None, program: Program) -> Iterator[Unsupported]:
        if weight is None:
            return
        format = program.formats[weight]
        if not isinstance(format, Packing):
            if format.name not in self.formats:
                yield Unsupported("format", format.name)
        elif not isinstance(self.packed, Mapping):
            yield from self.packed.check(format.matrix(weight), program)
        elif format.name not in self.packed:
            yield Unsupported("format", format.name)
        else:
            for problem in self.packed[format.name].check(format.matrix(weight), program):
                yield problem.within(format.name)


class Cache(Fields):
    """A paged cache in one of `formats`."""

    def __init__(self, formats: Collection[Format], **listed: Accepts) -> None:
        super().__init__(**{"name": ANY, "heads": ANY, "may_roll": ANY, "sensitive": ANY} | listed)
        self.formats = OneOf(*formats)

    def check(self, value: Any, program: Program) -> Iterator[Unsupported]:
        yield from super().check(value, program)
        for problem in self.formats.check(value.held_in(program.cache_format), program):
            yield problem.within("format")


@cache
def _defaults(kind: type) -> dict[str, Any]:
    """Each field's default, or `dataclasses.MISSING`, which no value equals."""
    return {field.name: field.default for field in dataclasses.fields(kind)}


def _unsupported(value: Any, taken: str | None = None) -> Unsupported:
    if isinstance(value, Weight):
        return Unsupported("", None, taken, _name_of(value))
    printable = isinstance(value, Format) or not dataclasses.is_dataclass(value)
    return Unsupported("", _shown(value) if printable else None, taken)


def _shown(value: Any) -> str:
    return value.name if isinstance(value, Format) else f"{value!r:.60}"


def _name_of(weight: Weight | None) -> str | None:
    return weight.name.replace("{}", "0") if weight else None
