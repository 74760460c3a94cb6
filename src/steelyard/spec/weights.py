"""Logical weights, and the axes that they share with caches and activations. Placement belongs to axes."""

import math
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from steelyard.spec.formats import Format

MAX_COUNT = 1 << 30  # kernels index positions and channels in 32 bits
MAX_ADAPTERS = 32  # of one model


class Sharding(Enum):
    """Whether an axis is cut across ranks, and what happens where their count does not divide its parts."""

    REPLICATE = "replicate"  # never cut
    REFUSE = "refuse"
    CO_OWN = "co-own"  # with a whole multiple of the parts in ranks, neighbours hold the same part
    PAD = "pad"


class Across(Enum):
    """Which ranks an axis is cut across."""

    TENSOR = "tensor"
    EXPERTS = "experts"
    ONE_EXPERT = "one expert"  # the tensor-parallel ranks that expert parallelism leaves with the same experts


@dataclass(frozen=True)
class Axis:
    """One axis of a tensor: `parts` indivisible pieces (heads, say) of `width` elements. `split` says how to shard."""

    name: str
    parts: int
    width: int = 1
    split: Sharding | None = None
    across: Across = Across.TENSOR
    pieces: tuple["Axis", ...] = ()  # of a fused axis, in order; each is placed by its own rule
    whole: "Axis | None" = field(default=None, compare=False)  # on a rank, the axis of which this is a shard
    ranks: int = field(default=1, compare=False)  # and the number of its shards

    @classmethod
    def replicated(cls, name: str, size: int) -> "Axis":
        return cls(name, size, 1, Sharding.REPLICATE)

    @classmethod
    def fused(cls, name: str, *pieces: "Axis") -> "Axis":
        return cls(name, 1, sum(piece.size for piece in pieces), pieces=pieces)

    def widened(self, width: int) -> "Axis":
        """The same parts, placed alike, with another width: the values of the same heads, say."""
        return Axis(self.name, self.parts, width, self.split, self.across, ranks=self.ranks)

    @property
    def size(self) -> int:
        return self.parts * self.width


class Role(Enum):
    """What quantizers do with a weight."""

    LINEAR = "linear"  # packed unless the quantization config excludes it
    SENSITIVE = "sensitive"  # routers and small gates: by custom left as they are, though a config allows packing
    TABLE = "table"  # the embedding and the head: as SENSITIVE, but GGUF does quantize them
    OTHER = "other"  # never packed


@dataclass(frozen=True, eq=False)
class Weight:
    """One logical tensor, named as `transformers` saves it. A tied table is one object used twice.

    Where the name holds `{}`, the first axis is stored one index at a time: that is how most experts are.
    """

    name: str
    axes: tuple[Axis, ...]  # outermost first; a matrix ends with (outputs, inputs)
    role: Role = Role.OTHER
    usual_format: "Format | None" = None  # where not the config's dtype; used only when there are no headers
    transposed: bool = False  # its last two axes, unless quantized
    transposed_in_fp8: bool = False  # they are in FP8 too, and so are the scales of its blocks

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def width(self) -> int:
        """The size of the innermost axis."""
        return self.shape[-1]

    @cached_property
    def elements(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class LowRank:
    """What one LoRA adapter adds to a linear's result: scale * x @ a.T @ b.T."""

    adapter: int  # its number, from 1
    a: Weight
    b: Weight
    scale: float

    @property
    def rank(self) -> int:
        return self.a.shape[0]


@dataclass(frozen=True)
class Linear:
    """y = x @ matrix.T + bias. An expert's has the experts as a first axis."""

    matrix: Weight
    bias: Weight | None = None
    updates: tuple[LowRank, ...] = ()  # of adapters; the recorder makes them an op of their own

    @classmethod
    def named(cls, name: str, *axes: Axis, bias: bool = False, role: Role = Role.LINEAR) -> "Linear":
        return cls(Weight(f"{name}.weight", axes, role), Weight(f"{name}.bias", axes[:-1]) if bias else None)

    @property
    def outputs(self) -> Axis:
        return self.matrix.axes[-2]

    @property
    def inputs(self) -> Axis:
        return self.matrix.axes[-1]


@dataclass(frozen=True)
class RmsNorm:
    """y = (offset + scale) * x / sqrt(mean(x²) + eps)"""

    scale: Weight
    eps: float
    offset: float = 0.0

    @classmethod
    def named(cls, name: str, axis: Axis, eps: float, offset: float = 0.0) -> "RmsNorm":
        return cls(Weight(f"{name}.weight", (axis,)), eps, offset)


@dataclass(frozen=True)
class LayerNorm:
    """y = scale * (x - mean(x)) / sqrt(variance(x) + eps) + bias. Without a scale or a bias, they are 1 and 0."""

    scale: Weight | None
    bias: Weight | None
    eps: float
    centered: bool = True  # otherwise the mean counts as 0, which gives an RMS norm that needs no weight

    @classmethod
    def named(cls, name: str, axis: Axis, eps: float, bias: bool = True) -> "LayerNorm":
        return cls(Weight(f"{name}.weight", (axis,)), Weight(f"{name}.bias", (axis,)) if bias else None, eps)


Norm = RmsNorm | LayerNorm
