"""Where the CPU's layout keeps each stored bit, so that a GPU can take matrices that the CPU holds.

`repack` only moves a block's bits, flips them, and XORs some together. That is an affine map, so it is found by
repacking one bit at a time, and is then inverted. No format's recoding is written a second time, backwards.
"""

import ctypes
from collections import defaultdict
from functools import cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steelyard.backends.cpu.structs import PLANES, Weight

SIDE = PLANES  # as the number of a plane
_WORD_BITS = 32
_TRIALS = 16  # random rows, among which each byte is sure to change


class Field(NamedTuple):
    """Bytes of a unit that stay together when a panel's rows are interleaved. See common/formats.h."""

    plane: int
    offset: int  # among the unit's bytes in that plane
    nbytes: int


class Term(NamedTuple):
    """rotate_left(field ^ flipped, rotation) & mask"""

    field: Field
    flipped: int
    rotation: int
    mask: int


class StoredBits(NamedTuple):
    """A unit is the run of a row's stored bytes after which the layout repeats."""

    nbytes: int
    plane_bytes: int  # of each plane; the rest are in the side
    words: tuple[tuple[Term, ...], ...]  # each stored word is the XOR of its terms; the last may be short


def in_one_field(nbytes: int) -> StoredBits:
    """For a table's entries, which are only interleaved."""
    return StoredBits(nbytes, 0, ((Term(Field(SIDE, 0, nbytes), 0, 0, (1 << 8 * nbytes) - 1),),))


@cache
def stored_bits(library: ctypes.CDLL, coding: str, columns: int, nbytes: int) -> StoredBits:
    """For a coding that is stored by rows, in units of so many columns and bytes."""
    unit = Weight(format=library.find_format(coding.encode()), rows=1, width=columns, row_bytes=nbytes)
    plane_bytes = library.plane_bytes_of(ctypes.byref(unit))

    def repacked(stored: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Of [matrix, row, byte], as [matrix, byte]."""
        count, rows, _ = stored.shape
        out = np.zeros((count, rows * nbytes), np.uint8)
        stack = Weight(bytes=out.ctypes.data, format=unit.format, rows=rows, width=columns, row_bytes=nbytes)
        library.repack(ctypes.byref(stack), 0, count, 0, rows, stored.ctypes.data, nbytes)
        return out

    # Of two interleaved rows only the second varies. So the runs of bytes that do not are the first's fields.
    pairs = np.random.default_rng(0).integers(0, 256, (_TRIALS, 2, nbytes), np.uint8)
    pairs[:, 0] = 0
    varies = np.ptp(repacked(pairs), axis=0) > 0
    sizes = [len(list(run)) for of_second, run in groupby(varies) if not of_second]

    # The image of zero, and then of each bit alone.
    images = repacked(np.packbits(np.eye(8 * nbytes + 1, 8 * nbytes, -1, np.uint8), axis=1, bitorder="little")[:, None])
    depends_on = np.unpackbits(images[1:] ^ images[0], axis=1, bitorder="little").T
    sources = _inverse([_number(np.packbits(row, bitorder="little")) for row in depends_on])

    # Of each repacked bit: its field, that field's value for a unit of zeros, and its bit there.
    places: list[tuple[Field, int, int]] = []
    for size in sizes:
        start = len(places) // 8
        plane = start // plane_bytes if start < PLANES * plane_bytes else SIDE
        field = Field(plane, start - plane * plane_bytes, size)
        places += [(field, _number(images[0, start : start + size]), bit) for bit in range(8 * size)]
    words = (_terms(sources[first : first + _WORD_BITS], places) for first in range(0, len(sources), _WORD_BITS))
    return StoredBits(nbytes, plane_bytes, tuple(words))


def _number(data: NDArray[np.uint8]) -> int:
    return int.from_bytes(data.tobytes(), "little")


def _bits_of(number: int) -> list[int]:
    bits = []
    while number:
        bits.append(number.bit_length() - 1)
        number ^= 1 << bits[-1]
    return bits


def _inverse(rows: list[int]) -> list[int]:
    """The inverse of a square matrix of bits, whose rows are numbers. A bit that `repack` drops comes back as 0."""
    pivots: dict[int, tuple[int, int]] = {}  # by their highest bit: a reduced row, and the rows whose XOR it is
    for index, row in enumerate(rows):
        combined = 1 << index
        while (highest := row.bit_length() - 1) in pivots:
            row ^= pivots[highest][0]
            combined ^= pivots[highest][1]
        if row:
            pivots[highest] = (row, combined)
    inverse = [0] * len(rows)
    for highest, (row, combined) in sorted(pivots.items()):
        for lower in _bits_of(row)[1:]:
            combined ^= inverse[lower]
        inverse[highest] = combined
    return inverse


def _terms(sources: list[int], places: list[tuple[Field, int, int]]) -> tuple[Term, ...]:
    """One word's terms. The bits that one rotation of one field brings home share a term."""
    masks: dict[tuple[Field, int, int], int] = defaultdict(int)
    for bit, source in enumerate(sources):
        for field, flipped, held_at in (places[index] for index in _bits_of(source)):
            masks[field, flipped, (bit - held_at) % _WORD_BITS] |= 1 << bit
    return tuple(Term(*key, mask) for key, mask in masks.items())
