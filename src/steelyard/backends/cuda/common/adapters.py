"""What the kernels of LoRA adapters share. Factors stay row-major, and each row takes its own adapter's."""

from collections.abc import Iterator, Sequence
from typing import Annotated

from steelyard.backends.abi import I32, Float, Length, Struct
from steelyard.backends.cuda.buckets import HOPPER_SMALL_M_ROWS
from steelyard.backends.cuda.common.structs import (
    ACTIVATIONS,
    FloatPtr,
    FloatType,
    VoidPtr,
    WordPtr,
)
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.formats import FLOAT_TYPES
from steelyard.backends.cuda.launch import Launch, Params, ceil_div
from steelyard.backends.kernel import Scratch
from steelyard.spec import ops
from steelyard.spec.formats import F32
from steelyard.spec.ops import Buffer
from steelyard.spec.program import Program
from steelyard.spec.weights import MAX_ADAPTERS, LowRank

FUSED_SHRUNK = "a small step's rows times adapters' first factors"  # each op has a part of its own

ADAPTER_PLACES = 1 + MAX_ADAPTERS  # the first is the base's, and stays empty
ADAPTER_THREADS = 256
MOST_OUTS = 3
MIXED = "Mixed"  # see `factor_type`

CONSTANTS = {"ADAPTER_PLACES": ADAPTER_PLACES, "ADAPTER_THREADS": ADAPTER_THREADS, "MOST_OUTS": MOST_OUTS}

_RANK_STEP = 8  # values that a thread loads at once
TILE_ROWS = 8  # of more, that share their reads of a factor
TILE_RANKS = 4  # that share their reads of the rows
FUSED_ROWS = HOPPER_SMALL_M_ROWS


class Update(Struct):
    """A `LowRank`. An absent one has a rank of 0."""

    a: VoidPtr
    b: VoidPtr
    a_type: FloatType
    b_type: FloatType
    rank: I32
    scale: Float


class Updates(Struct):
    """All the updates of one op."""

    shrunk: FloatPtr  # scratch, [row][out][pitch], with zeros past an adapter's rank
    outs: I32
    pitch: I32
    turns: I32  # the blocks that share out the adapters of a tile of rows
    each: Annotated[tuple[Update, ...], Length(MOST_OUTS * ADAPTER_PLACES)]  # [adapter][out]


def pitch(rank: int) -> int:
    return ceil_div(rank, _RANK_STEP) * _RANK_STEP


def lower_updates(ctx: Context, op: ops.AddLowRank, outs: Sequence[Buffer], shrunk: int, turns: int = 1) -> Updates:
    """`outs` are the op's, and may have others among them."""
    each = [Update() for _ in range(ADAPTER_PLACES * MOST_OUTS)]
    for out, of_out in zip(op.outs, op.updates, strict=True):
        for update in of_out:
            a = ctx.vector(update.a)
            b = ctx.vector(update.b)
            each[update.adapter * MOST_OUTS + outs.index(out)] = Update(
                a=a.data, b=b.data, a_type=a.type, b_type=b.type, rank=update.rank, scale=update.scale
            )
    return Updates(shrunk=shrunk, outs=len(outs), pitch=pitch(op.largest_rank), turns=turns, each=tuple(each))


def count_shrinkers(updates: Updates, ranks: int) -> int:
    """The blocks that shrink one tile of rows."""
    return updates.pitch // ranks * updates.outs * updates.turns


class MarkNotShrunkParams(Params):
    function = "mark_not_shrunk"
    values: WordPtr
    count: I32


def _fused_values(program: Program) -> int:
    """The size of each op's part of `FUSED_SHRUNK`."""
    return FUSED_ROWS * MOST_OUTS * pitch(max(update.rank for update in program.trace.updates))


def mark_once(ctx: Context, op: ops.AddLowRank, bucket: int) -> Iterator[Launch]:
    """A small step's first update, fused or not, begins by marking what the fused ones will wait for."""
    every = ctx.program.trace.low_rank_ops
    if bucket <= FUSED_ROWS and op is every[0]:
        count = _fused_values(ctx.program) * len(every)
        grid = (ceil_div(count, 4 * ADAPTER_THREADS),)
        params = MarkNotShrunkParams(values=ctx.address(FUSED_SHRUNK), count=count)
        yield Launch(params, grid=lambda _: grid, threads=ADAPTER_THREADS)


def factor_type(ctx: Context, op: ops.AddLowRank) -> str:
    """The C++ type of all an op's factors, if they have one and their rows are whole loads."""
    updates = op.find(LowRank)
    format, *others = {ctx.program.formats[factor] for update in updates for factor in (update.a, update.b)}
    return MIXED if others or any(update.rank % _RANK_STEP for update in updates) else FLOAT_TYPES[format.name]


def results_of(base: ops.Op) -> tuple[Buffer, ...]:
    """The buffers of an adapted matmul's linears, in their order."""
    assert isinstance(base, ops.Project | ops.LinearAdd)
    return base.outs if isinstance(base, ops.Project) else (base.residual,)


def gate_after(ctx: Context, base: ops.Op, later: Sequence[ops.Op]) -> ops.Activate | None:
    """The activation that alone reads a gate's two projections. Some blocks write its result while others read x."""
    match base, later:
        case ops.Project(x=x, outs=outs), [ops.Activate() as op, *_] if outs == (op.x, op.up):
            alone = all(ctx.ends_in(out, [op]) for out in outs)
            return op if alone and op.activation in ACTIVATIONS and ctx.are_apart([x, op.out]) else None
    return None


def fused_scratch(program: Program) -> Scratch:
    return Scratch(FUSED_SHRUNK, F32.nbytes(_fused_values(program) * len(program.trace.low_rank_ops)))


def fused_updates(ctx: Context, op: ops.AddLowRank, outs: Sequence[Buffer], turns: int = 1) -> Updates:
    """For a launch that does the base's matmul too."""
    place = ctx.program.trace.low_rank_ops.index(op)
    shrunk = ctx.address(FUSED_SHRUNK) + F32.nbytes(_fused_values(ctx.program) * place)
    return lower_updates(ctx, op, outs, shrunk, turns)
