"""The ops that images add. The host writes `taps`, `is_image` and `features` before a step."""

from dataclasses import dataclass

from steelyard.spec.ops.attention import PagedAttention, RopeAndCache
from steelyard.spec.ops.base import Buffer, Op
from steelyard.spec.ops.sparse_attention import PoolIndexKeys
from steelyard.spec.weights import Weight


@dataclass(frozen=True, eq=False)
class AddTableRows(Op):
    """x += the sum, over a row's `taps`, of weight * table[index]. A tap is an index and then a weight, both floats."""

    taps: Buffer
    table: Weight
    x: Buffer


@dataclass(frozen=True, eq=False)
class PlaceImageRows(Op):
    """In each row whose `is_image` is not 0: x = piece 0 of `features`, or x += a later piece. Others are not read."""

    is_image: Buffer
    features: Buffer
    piece: int
    x: Buffer


@dataclass(frozen=True, eq=False, kw_only=True)
class Calibrate(Op):
    """out = clamp((gain * x - bias) * scale), where whatever is left out changes nothing. x may be out itself."""

    x: Buffer
    gain: float = 1.0
    bias: Weight | None = None
    scale: Weight | None = None
    limits: tuple[Weight, ...] = ()  # one learnt number that is the least, and one that is the greatest
    out: Buffer


def image_inputs(op: Op) -> tuple[Buffer | None, ...]:
    """Those of an op's buffers that matter only in a span with images."""
    match op:
        case PlaceImageRows():
            return op.is_image, op.features
        case RopeAndCache():
            return (op.shifts,)
        case PoolIndexKeys():
            return op.shifts, op.run_shifts
        case PagedAttention():
            return (op.ahead,)
    return ()
