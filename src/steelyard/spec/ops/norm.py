"""RMS norms and layer norms."""

from dataclasses import dataclass

from steelyard.spec.ops.base import Buffer, Op
from steelyard.spec.weights import LayerNorm, RmsNorm


@dataclass(frozen=True, eq=False)
class Normalize(Op):
    """out = norm(x). Where `out` has output rows, it takes only those rows of x."""

    x: Buffer
    norm: RmsNorm
    out: Buffer


@dataclass(frozen=True, eq=False)
class LayerNormalize(Op):
    """out = norm(x). Where `out` has output rows, it takes only those rows of x. Otherwise it may be x itself."""

    x: Buffer
    norm: LayerNorm
    out: Buffer


@dataclass(frozen=True, eq=False)
class NormalizeInPlace(Op):
    """x = norm(x). Where ranks share out x's channels, `squares` holds the result of `SumSquares`."""

    norm: RmsNorm
    squares: Buffer | None
    x: Buffer


@dataclass(frozen=True, eq=False)
class SumSquares(Op):
    """out = sum(x²), over the channels of x that all ranks hold."""

    x: Buffer
    out: Buffer

    def partial_sums(self) -> dict[Buffer, int]:
        return {self.out: self.x.axis.ranks}


@dataclass(frozen=True, eq=False)
class NormalizeAdd(Op):
    """residual += norm(x), where the norm applies to each of `groups` runs of channels."""

    x: Buffer
    norm: RmsNorm
    residual: Buffer
    groups: int = 1

    @property
    def group_width(self) -> int:
        return self.x.width // self.groups
