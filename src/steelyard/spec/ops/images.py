"""The ops that images add. The host writes the buffers that they read, before each step."""

from dataclasses import dataclass

from steelyard.spec.ops.base import Buffer, Op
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
