"""Ops that change or move each value by itself."""

from dataclasses import dataclass, field

from steelyard.spec.ops.base import Buffer, Op
from steelyard.spec.weights import Weight


@dataclass(frozen=True, eq=False, kw_only=True)
class Elementwise(Op):
    """out = scale * factor * activation(x) * other, where whatever is left out counts as 1.

    `factor` is one learnt number. `other` may be several times as wide as out, and `piece` says which part of it is
    meant. x may be out itself. With a scale of 0 and nothing else, this clears a buffer for ops that add to it.
    """

    scale: float = 1.0
    factor: Weight | None = None
    activation: str | None = None
    x: Buffer | None = None
    other: Buffer | None = None
    piece: int = 0
    out: Buffer


@dataclass(frozen=True, eq=False)
class SoftCap(Op):
    """x = cap * tanh(x / cap)"""

    cap: float
    x: Buffer


@dataclass(frozen=True, eq=False)
class Activate(Op):
    """out = activation(x), for an MLP without a gate.

    Where x is twice as wide as out, its halves are gate and up, and they combine as in `GatedLinear`. So do x and
    `up`, where that is given.
    """

    x: Buffer
    activation: str
    up: Buffer | None = field(default=None, kw_only=True)
    out: Buffer
    limit: float | None = None

    @property
    def gated(self) -> bool:
        return self.up is not None or self.x.width > self.out.width


@dataclass(frozen=True, eq=False)
class MulGate(Op):
    """x *= activation(gate), in place. Each channel of a narrower gate applies to a run of x's, such as a head."""

    gate: Buffer
    activation: str
    x: Buffer


@dataclass(frozen=True, eq=False)
class Split(Op):
    """Take apart the result of a projection that is stored fused."""

    x: Buffer
    outs: tuple[Buffer, ...]
    by_head: bool = False  # the pieces alternate head by head, and do not follow one another

    @property
    def turns(self) -> int:
        """How often each piece comes in a row of x."""
        return self.x.axis.parts if self.by_head else 1


@dataclass(frozen=True, eq=False)
class Capture(Op):
    """Piece number `index` of out = x"""

    x: Buffer
    index: int
    out: Buffer


@dataclass(frozen=True, eq=False)
class TakeOutputRows(Op):
    """out = the rows of x that need logits, for a head without a norm."""

    x: Buffer
    out: Buffer
