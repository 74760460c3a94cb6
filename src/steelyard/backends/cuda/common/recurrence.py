"""How a recurrence shares a step's spans between its kernel that goes token by token and its chunked one."""

from steelyard.backends.abi import I32, Float, Struct
from steelyard.backends.cuda.buckets import RECURRENT_ROWS, UNBOUNDED
from steelyard.backends.cuda.common.accepts import VECTOR
from steelyard.backends.cuda.common.structs import Vector
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import Shape
from steelyard.backends.step_table import DECODE_SPAN_ROWS
from steelyard.backends.supports import ANY, Fields
from steelyard.spec import ops

CHUNK = 16  # tokens: the side of a square of tensor-core fragments
SHORT_SPAN = 16  # in a step that has chunks, a span of up to this many rows still goes token by token
assert SHORT_SPAN >= DECODE_SPAN_ROWS  # so that only prefill spans are long

CONSTANTS = {"CHUNK": CHUNK, "SHORT_SPAN": SHORT_SPAN}

DECAY = Fields(rate=VECTOR, bias=VECTOR, exponentiated=ANY, least_step=ANY)


class Decay(Struct):
    rate: Vector
    bias: Vector
    exponentiated: I32
    least_step: Float
    floor: Float  # 0 for none


def decay(ctx: Context, rule: ops.Decay) -> Decay:
    return Decay(
        rate=ctx.vector(rule.rate),
        bias=ctx.vector(rule.bias),
        exponentiated=rule.exponentiated,
        least_step=rule.least_step,
        floor=rule.floor or 0,
    )


def has_chunks(rows: int) -> bool:
    return rows > RECURRENT_ROWS


def longest_recurrent_span(bucket: int) -> int:
    return SHORT_SPAN if has_chunks(bucket) else UNBOUNDED


def most_long_spans(shape: Shape) -> int:
    return min(shape.prefill_spans, shape.rows // (SHORT_SPAN + 1))


def most_chunks(shape: Shape) -> int:
    """The places that a step's chunks may take. A span's first and last chunks may be partly filled."""
    spans = most_long_spans(shape)
    return shape.rows // CHUNK + 2 * spans if spans else 0
