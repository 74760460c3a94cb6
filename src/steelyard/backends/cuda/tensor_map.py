"""Tensor maps, which tell Hopper's copy engine (TMA) how to cut boxes out of an array."""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import Annotated

from steelyard.backends.abi import U32, U64, Length, Struct

_MAX_RANK = 5


class TensorMap(Struct):
    """A lowering's description of a map. `Session.bind` replaces it with the driver's encoding, of the same size.

    A kernel's maps are its first parameters, since only there does `ctypes` align them as C++ does.
    """

    alignment = 64

    address: U64
    strides: Annotated[tuple[U64, ...], Length(_MAX_RANK - 1)]
    shape: Annotated[tuple[U64, ...], Length(_MAX_RANK)]
    box: Annotated[tuple[U32, ...], Length(_MAX_RANK)]
    rank: U32
    item_bytes: U32
    swizzle: U32
    padding: Annotated[tuple[U32, ...], Length(4)]


def tensor_map(
    address: int,
    item_bytes: int,
    shape: Sequence[int],
    box: Sequence[int],
    strides: Sequence[int] | None = None,
    swizzle: int = 0,
) -> TensorMap:
    """A map of an array whose `shape` and `box` count items, innermost dimension first.

    `strides` are the bytes of a step along each dimension but the first; without them the array is dense.
    `swizzle` is 0, or the 32, 64 or 128 bytes of a box's row, whose pieces are then shuffled as wgmma expects.
    """
    if strides is None:
        strides = [item_bytes * items for items in accumulate(shape[:-1], mul)]
    row_bytes = item_bytes * box[0]
    assert len(shape) == len(box) == len(strides) + 1
    assert all(nbytes % 16 == 0 for nbytes in (address, row_bytes, *strides)), "TMA moves pieces of 16 bytes"
    assert max(box) <= 256 and row_bytes <= (swizzle or row_bytes)
    return TensorMap(
        address=address,
        strides=tuple(strides),
        shape=tuple(shape),
        box=tuple(box),
        rank=len(shape),
        item_bytes=item_bytes,
        swizzle=swizzle,
    )
