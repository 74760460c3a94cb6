"""The experts of a mixture, as grouped matmuls. A pair is one row with one of its experts."""

import ctypes
import math
from collections.abc import Iterator
from typing import Annotated

from steelyard.backends.abi import I32, Bool, Float, Length, Pointer, Struct
from steelyard.backends.cpu import structs
from steelyard.backends.cpu.context import LoweringContext
from steelyard.backends.cpu.ops.matmul import OperandScratch, lower_operand_scratch, operand_scratch
from steelyard.backends.cpu.structs import Activation, FloatPointer, OpArgs
from steelyard.backends.cpu.supports import GATED_ACTIVATION, MATRIX, OFFSET_SWIGLU, TOKEN_ROWS, VECTOR
from steelyard.backends.kernel import Scratch, kernel
from steelyard.backends.supports import ANY, Each, Fields, Maybe, Range, Stored
from steelyard.spec import ops
from steelyard.spec.formats import F32
from steelyard.spec.program import Program
from steelyard.spec.weights import Linear

GATHERED = "experts' rows"
INNER = "experts' gate and up"
CURSORS = "experts' cursors"
PLACES = "experts' places"
SORTED = "experts' sorted pairs"
TILES = "experts' tiles"


class SortedPair(Struct):
    row: I32
    tile: I32
    weight: Float


class ExpertTile(Struct):
    """Consecutive sorted pairs of one expert, which meet its panels together."""

    expert: I32
    first: I32
    count: I32


class ExpertLinear(Struct):
    matrices: structs.Weight
    biases: structs.Weight  # a row for each expert; without bytes for none


class FusedMoeArgs(OpArgs):
    function = "op_fused_moe"
    x: structs.Buffer
    routes: structs.Buffer
    activated: structs.Buffer
    out: structs.Buffer
    inner: Annotated[tuple[ExpertLinear, ...], Length(2)]  # gate and up; the second is absent where there is one
    down: ExpertLinear
    activation: Activation  # unless `offset_swiglu`
    offset_swiglu: Bool
    limit: Float  # infinite for none
    soft_caps: Annotated[tuple[Float, ...], Length(2)]  # of the gate and of up; zeros for none
    gated: Bool
    weighs_input: Bool
    interleaved: Bool
    first_expert: I32  # this rank's first
    experts: I32  # and how many it has

    # Scratch.
    operands: OperandScratch
    gathered: FloatPointer  # the rows of x in sorted order, and then the results of `down`
    gate_up: FloatPointer  # for each sorted pair, the gate's results and then up's
    cursors: Annotated[int, Pointer("int32_t")]  # a counter for each expert, for the sort
    places: Annotated[int, Pointer("int32_t")]  # of each pair among the sorted ones, or -1 for another rank's expert
    sorted: Annotated[int, Pointer("SortedPair")]
    tiles: Annotated[int, Pointer("ExpertTile")]


def scratch(program: Program, op: ops.FusedMoe) -> Iterator[Scratch]:
    pairs = program.limits.rows * op.top_k
    local_pairs = program.limits.rows * op.activated.axis.parts  # the most that can go to this rank's experts
    yield from operand_scratch(program, local_pairs, op.matrices)
    yield Scratch(GATHERED, F32.nbytes(local_pairs * max(op.x.width, op.out.width)))
    yield Scratch(INNER, F32.nbytes(local_pairs * 2 * op.down.inputs.size))
    yield Scratch(CURSORS, op.experts.size * ctypes.sizeof(ctypes.c_int32))
    yield Scratch(PLACES, pairs * ctypes.sizeof(ctypes.c_int32))
    yield Scratch(SORTED, pairs * ctypes.sizeof(SortedPair))
    yield Scratch(TILES, pairs * ctypes.sizeof(ExpertTile))


EXPERTS = Fields(
    matrix=Stored(MATRIX.formats, MATRIX.packed, transposed=ANY, transposed_in_fp8=ANY), bias=Maybe(VECTOR)
)


def lower_linear(ctx: LoweringContext, linear: Linear) -> ExpertLinear:
    return ExpertLinear(matrices=ctx.weight(linear.matrix), biases=ctx.weight(ctx.program.shard.bias(linear)))


@kernel(
    ops.FusedMoe,
    Fields(
        x=TOKEN_ROWS,
        routes=TOKEN_ROWS,
        inner=Each(EXPERTS, count=Range(1, 2)),
        down=EXPERTS,
        activation=GATED_ACTIVATION,
        limit=ANY,
        soft_caps=ANY,
        gated=ANY,
        interleaved=ANY,
        weighs_input=ANY,
        top_k=ANY,
        activated=TOKEN_ROWS,
        out=TOKEN_ROWS,
    ),
    scratch,
)
def fused_moe(ctx: LoweringContext, op: ops.FusedMoe) -> FusedMoeArgs:
    offset_swiglu = op.activation == OFFSET_SWIGLU
    return FusedMoeArgs(
        x=ctx.buffer(op.x),
        routes=ctx.buffer(op.routes),
        activated=ctx.buffer(op.activated),
        out=ctx.buffer(op.out),
        inner=tuple(lower_linear(ctx, linear) for linear in op.inner),
        down=lower_linear(ctx, op.down),
        activation=Activation.SILU if offset_swiglu else Activation.named(op.activation),
        offset_swiglu=offset_swiglu,
        limit=math.inf if op.limit is None else op.limit,
        soft_caps=op.soft_caps or (),
        gated=op.gated,
        weighs_input=op.weighs_input,
        interleaved=op.interleaved,
        first_expert=ctx.program.shard.first(op.experts),
        experts=op.experts.size,
        operands=lower_operand_scratch(ctx),
        gathered=ctx.address(GATHERED),
        gate_up=ctx.address(INNER),
        cursors=ctx.address(CURSORS),
        places=ctx.address(PLACES),
        sorted=ctx.address(SORTED),
        tiles=ctx.address(TILES),
    )
