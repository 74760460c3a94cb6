"""RoPE as the kernels of every GPU take it."""

from steelyard.backends.abi import I32, Float, Struct
from steelyard.backends.gpu.context import GpuContext
from steelyard.backends.gpu.structs import ConstFloatPtr, Vector
from steelyard.backends.supports import ANY, Fields, Maybe, Stored
from steelyard.spec import rope as spec
from steelyard.spec.formats import F32, FLOATS

_DIVISORS = Maybe(Stored(FLOATS))

ROPE = Fields(
    frequencies=ANY,
    magnitude=ANY,
    interleaved=ANY,
    divisors=_DIVISORS,
    unturned=ANY,
    long=Maybe(Fields(trained_context=ANY, frequencies=ANY, divisors=_DIVISORS)),
)


class RopeFactors(Struct):
    frequencies: ConstFloatPtr
    divisors: Vector


class Rope(Struct):
    factors: RopeFactors
    long_factors: RopeFactors  # which has no frequencies without LongRoPE
    magnitude: Float
    interleaved: I32
    pairs: I32  # of channels that are rotated; the rest of a head stays as it is


def lower_rope(ctx: GpuContext, rope: spec.Rope) -> Rope:
    pairs = len(rope.frequencies)
    factors = RopeFactors(frequencies=ctx.address(rope), divisors=ctx.vector(rope.divisors))
    struct = Rope(factors=factors, magnitude=rope.magnitude, interleaved=rope.interleaved, pairs=pairs)
    if rope.long:
        frequencies = ctx.address(rope) + F32.nbytes(pairs)  # as in `all_frequencies`
        struct.long_factors = RopeFactors(frequencies=frequencies, divisors=ctx.vector(rope.long.divisors))
    return struct
