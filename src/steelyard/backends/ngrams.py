"""The constants of an n-gram hash, as the kernels of both fast back ends take them."""

from collections.abc import Callable
from itertools import accumulate
from typing import Annotated

from steelyard.backends.abi import I32, U64, Length, Pointer, Struct
from steelyard.backends.layout import Key
from steelyard.backends.supports import ANY, Fields, Maybe, OneOf, Range, Stored
from steelyard.spec import ops
from steelyard.spec.formats import F32

MAX_NGRAM = 8
MAX_NGRAM_HEADS = 64

NGRAM_HASH = Fields(
    stored_multipliers=Maybe(Stored(("I64",))),
    multipliers=ANY,
    sizes=ANY,
    boundary=ANY,
    history=Fields(name=ANY, axes=ANY, format=OneOf(F32)),
    length=Range(2, MAX_NGRAM),
    heads=Range(most=MAX_NGRAM_HEADS),
)


class NgramHash(Struct):
    stored_multipliers: Annotated[int, Pointer("const unsigned long long")]  # or null, for those below
    multipliers: Annotated[tuple[U64, ...], Length(MAX_NGRAM)]
    starts: Annotated[tuple[I32, ...], Length(MAX_NGRAM_HEADS + 1)]  # each head's first row, and then their end
    length: I32
    heads: I32
    boundary: I32
    history: Annotated[int, Pointer("float")]  # [slot][earlier token]


def ngram_hash(rule: ops.NgramHash, address: Callable[[Key], int]) -> NgramHash:
    return NgramHash(
        stored_multipliers=address(rule.stored_multipliers) if rule.stored_multipliers else 0,
        multipliers=rule.multipliers,
        starts=tuple(accumulate(rule.sizes, initial=0)),
        length=rule.length,
        heads=rule.heads,
        boundary=rule.boundary,
        history=address(rule.history),
    )
