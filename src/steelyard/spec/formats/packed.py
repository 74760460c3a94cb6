"""The terms in which a packed format is described: several stored tensors for each matrix, each with a role.

Every such format decodes by one equation, in which a part that it lacks drops out:

    weight[row, column] = (code - zero point) * scale * global scale / global divisor + offset
"""

import math
from dataclasses import dataclass, field, replace
from enum import Enum

from steelyard.spec.formats.base import Format
from steelyard.spec.weights import Weight

OUTPUTS = -2  # a matrix's axes
INPUTS = -1


@dataclass(frozen=True)
class Extent:
    """One axis of a stored tensor. It follows an axis of the matrix, with `count` entries for each `per` values.

    With no `axis`, it is `count` long on every rank. Where `replicated`, each rank holds all of it.
    """

    axis: int | None
    per: int = 1
    count: int = 1
    replicated: bool = False

    def size(self, weight: Weight) -> int:
        if self.axis is None:
            return self.count
        axis = weight.axes[self.axis]
        if self.replicated and axis.whole:
            axis = axis.whole
        return -(-axis.size * self.count // self.per)


class PartRole(Enum):
    """What one of a packed matrix's stored tensors holds."""

    CODES = "codes"
    SCALES = "scales"  # floats, or in U8 an exponent alone
    ZEROS = "zero points"  # one for each scale
    OFFSETS = "offsets"  # one for each scale
    GROUP_INDEX = "group index"  # each column's group
    GLOBAL_SCALE = "global scale"  # multiplies every scale
    GLOBAL_DIVISOR = "global divisor"  # divides every scale
    INPUT_SCALE = "input scale"  # of activations, where they are quantized too
    INPUT_ZERO = "input zero point"
    SHAPE = "shape"


class Encoding(Enum):
    """Which number the bits of a field stand for."""

    UNSIGNED = "unsigned"
    BIASED = "biased"  # the unsigned number less half of its range
    E2M1 = "E2M1"  # a 4-bit float


@dataclass(frozen=True)
class BitFields:
    """Numbers that share a tensor's elements. They run along one axis of the matrix, lowest bits first, unpadded."""

    bits: int
    axis: int
    encoding: Encoding = Encoding.UNSIGNED
    order: tuple[int, ...] = (0,)  # in each run of this many fields, number i is in field order[i]


@dataclass(frozen=True)
class Part:
    """One of a packed matrix's stored tensors."""

    role: PartRole
    names: tuple[str, ...]  # spellings, from the weight's `{name}` or its `{module}`
    formats: tuple[Format, ...]  # the element types that are allowed, the usual one first
    extents: tuple[Extent, ...]  # none for a scalar
    optional: bool = False
    fields: BitFields | None = None  # where an element is not one number
    divisor: str | None = None  # the spelling of one more number, by which the loader divides this part; both are F32

    @property
    def format(self) -> Format:
        """The stored element type, or without headers the usual one."""
        return self.formats[0]

    @property
    def inputs_first(self) -> bool:
        """Whether it is stored as [inputs, outputs], the transpose of the matrix."""
        return bool(self.extents) and self.extents[0].axis != OUTPUTS

    def along(self, axis: int) -> Extent:
        """Its extent along an axis of the matrix. One with no `axis` is a single entry for all of it."""
        return next((extent for extent in self.extents if extent.axis == axis), Extent(None))

    def shape(self, weight: Weight) -> tuple[int, ...]:
        return (*weight.shape[:-2], *(extent.size(weight) for extent in self.extents))

    def nbytes(self, weight: Weight) -> int:
        return self.format.nbytes(math.prod(self.shape(weight)))


@dataclass(frozen=True)
class PackedMatrix:
    """Everything about one packed matrix that decides how it is decoded. Kernels say which of these they take."""

    rows: int
    width: int
    code_format: str
    scale_format: str
    rows_per_scale: int | None  # None is the whole axis
    columns_per_scale: int | None
    bits: int | None = None  # of a code that is a bit field
    zeros: bool = False
    zero_offset: int = 0
    offset_format: str | None = None
    act_order: bool = False  # a column's group is its entry in the group index
    global_scale: bool = False
    global_divisor: bool = False


@dataclass(frozen=True)
class Packing(Format):
    """A format that stores a matrix as several tensors. In memory they follow one another, each for every expert."""

    block: int = field(default=1, compare=False)
    block_bytes: int = field(default=0, compare=False)
    parts: tuple[Part, ...] = ()
    activations: str | None = None  # the type to which the checkpoint asks for inputs to be quantized
    zero_offset: int = 0  # by which a stored zero point is too low, modulo the codes' range

    def __post_init__(self) -> None:
        if self.parts[0].role is not PartRole.CODES:  # back ends repack the start of a region, and copy the rest
            raise TypeError(f"the codes of {self.name} must be its first part")

    def part(self, role: PartRole) -> Part | None:
        return next((part for part in self.parts if part.role is role), None)

    @property
    def codes(self) -> Part:
        return self.parts[0]

    @property
    def scales(self) -> Part:
        scales = self.part(PartRole.SCALES)
        assert scales
        return scales

    @property
    def bits(self) -> int | None:
        """The width of a code that is a bit field."""
        return self.codes.fields.bits if self.codes.fields else None

    @property
    def act_order(self) -> bool:
        """Whether a column's group is its entry in the group index, and not its position."""
        return self.scales.along(INPUTS).replicated

    def transposed(self) -> "Packing":
        """The same, stored as [inputs, outputs]. A part with one entry for each row, or one in all, stays as it is."""
        parts = [replace(part, extents=part.extents[::-1]) if part.along(INPUTS).axis else part for part in self.parts]
        return replace(self, parts=tuple(parts))

    def nbytes(self, elements: int) -> int:
        raise TypeError(f"{self.name} sizes whole matrices only")

    def weight_bytes(self, weight: Weight) -> int:
        return sum(part.nbytes(weight) for part in self.parts)

    def byte_ranges(self, weight: Weight) -> dict[PartRole, range]:
        """Where each part is among a weight's bytes."""
        ranges = {}
        start = 0
        for part in self.parts:
            ranges[part.role] = range(start, start + part.nbytes(weight))
            start = ranges[part.role].stop
        return ranges

    def matrix(self, weight: Weight) -> PackedMatrix:
        per_scale = {extent.axis: extent.per for extent in self.scales.extents}
        offsets = self.part(PartRole.OFFSETS)
        return PackedMatrix(
            rows=weight.shape[OUTPUTS],
            width=weight.shape[INPUTS],
            code_format=self.codes.format.name,
            scale_format=self.scales.format.name,
            rows_per_scale=per_scale.get(OUTPUTS),
            columns_per_scale=per_scale.get(INPUTS),
            bits=self.bits,
            zeros=self.part(PartRole.ZEROS) is not None,
            zero_offset=self.zero_offset,
            offset_format=offsets.format.name if offsets else None,
            act_order=self.act_order,
            global_scale=self.part(PartRole.GLOBAL_SCALE) is not None,
            global_divisor=self.part(PartRole.GLOBAL_DIVISOR) is not None,
        )

    def granule(self, axis: int) -> int:
        extents = [part.along(axis) for part in self.parts]
        sharded = [extent for extent in extents if not extent.replicated]
        runs = [extent.per // math.gcd(extent.per, extent.count) for extent in sharded]
        return math.lcm(self.codes.format.granule(axis), *runs)

    @property
    def quantized(self) -> bool:
        return True

    @property
    def arithmetic(self) -> str | None:
        return self.activations
