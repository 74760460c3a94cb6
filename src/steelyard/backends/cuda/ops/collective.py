"""The exchanges between ranks. Each is a `Collective`, which goes on the stream, and into graphs, as a kernel does.

Sums travel in BF16, but the residual never does: it is set aside while the ranks add up their shares of what a block
adds to it. The embeddings, a pipeline's rows and the logits stay float32, since they travel once in a step.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import count

from steelyard.backends.abi import I32, Struct
from steelyard.backends.collective import Collective, Kind
from steelyard.backends.cuda.common.structs import ConstFloatPtr, ConstHalfPtr, ConstIntPtr, FloatPtr, HalfPtr
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import Call, Launch, Params, ceil_div
from steelyard.backends.cuda.ops import elementwise
from steelyard.backends.kernel import Scratch, kernel
from steelyard.backends.supports import ANY, Each, Fields, Rows
from steelyard.spec import ops
from steelyard.spec.formats import F16, F32
from steelyard.spec.ops import Buffer
from steelyard.spec.ops.collective import LINK_FORMAT
from steelyard.spec.program import Program

FLOAT32_SUM_ROWS = 1  # so few rows are summed as they are: converting them takes longer than sending twice the bytes

_IN_TRANSIT = "rows in transit"
_THREADS = 256
_RUN = 8  # values that a thread converts


class Extent(Struct):
    """The values of a buffer that a kernel converts."""

    live_rows: ConstIntPtr
    width: I32


def _extent(ctx: Context, x: Buffer) -> Extent:
    return Extent(live_rows=ctx.live_rows(x), width=x.width)


def _converting(params: Params, x: Buffer) -> Launch:
    return Launch(params, grid=lambda shape: (ceil_div(shape.rows * x.width, _RUN * _THREADS),), threads=_THREADS)


def _needs_float32_sums(program: Program) -> bool:
    """Whether BF16 would be the coarsest rounding in a model that routes, and tip near ties among its experts."""
    trace = program.trace
    return bool(trace.routed) and all(program.formats[matrix] in (F32, F16) for matrix in trace.matrices)


@lru_cache(maxsize=1)  # it reads the whole trace, and is asked for each op
def _narrowed(program: Program) -> dict[ops.Op, str | None]:
    """The ops of the sums that travel in BF16, each with the scratch where x's earlier values wait, if it had any."""
    narrowed: dict[ops.Op, str | None] = {}
    if _needs_float32_sums(program):
        return narrowed
    embedded = set()
    asides: dict[Buffer, str] = {}
    for op in program.trace.ops:
        match op:
            case ops.Embed():
                embedded.add(op.out)
            case ops.ClearUnlessLeader() if op.x.width % _RUN == 0:
                names = (f"set aside {index}" for index in count())  # sums may overlap
                asides[op.x] = next(name for name in names if name not in asides.values())
                narrowed[op] = asides[op.x]
            case ops.AllReduce() if op.x in asides:
                narrowed[op] = asides.pop(op.x)
            case ops.AllReduce() if op.x in embedded:
                embedded.remove(op.x)
            case ops.AllReduce() if op.x.width % _RUN == 0:  # unlike a norm's sum of squares
                narrowed[op] = None
    return narrowed


class SetAsideParams(Params):
    function = "set_aside"
    all: Extent
    x: FloatPtr
    aside: FloatPtr


def _aside_scratch(program: Program, op: ops.ClearUnlessLeader) -> Iterator[Scratch]:
    if aside := _narrowed(program).get(op):
        yield Scratch(aside, F32.nbytes(program.capacity(op.rows) * op.x.width))


@kernel(ops.ClearUnlessLeader, Fields(x=Rows(), ranks=ANY), _aside_scratch)
def clear_unless_leader(ctx: Context, op: ops.ClearUnlessLeader, bucket: int) -> Iterator[Call]:
    aside = _narrowed(ctx.program).get(op)
    if aside and bucket > FLOAT32_SUM_ROWS:  # every rank has the same x, and each adds its own copy to the sum
        params = SetAsideParams(all=_extent(ctx, op.x), x=ctx.address(op.x), aside=ctx.address(aside))
        yield _converting(params, op.x)
    elif not ctx.program.shard.leads(op.ranks):
        yield from elementwise.elementwise.lower(ctx, ops.Elementwise(scale=0.0, out=op.x), bucket)


class NarrowShareParams(Params):
    function = "narrow_share"
    all: Extent
    x: ConstFloatPtr
    share: HalfPtr


class WidenSumParams(Params):
    function = "widen_sum"
    all: Extent
    sum: ConstHalfPtr
    aside: ConstFloatPtr
    x: FloatPtr


def _sum_scratch(program: Program, op: ops.AllReduce) -> Iterator[Scratch]:
    if op in _narrowed(program):
        yield Scratch(_IN_TRANSIT, LINK_FORMAT.nbytes(program.capacity(op.rows) * op.x.width))


@kernel(ops.AllReduce, Fields(x=Rows(), ranks=ANY), _sum_scratch)
def all_reduce(ctx: Context, op: ops.AllReduce, bucket: int) -> Iterator[Call]:
    x = ctx.address(op.x)
    narrowed = _narrowed(ctx.program)
    if op not in narrowed or bucket <= FLOAT32_SUM_ROWS:
        yield Collective(Kind.ALL_REDUCE, x, op.x.width, F32, op.ranks)
        return
    extent = _extent(ctx, op.x)
    in_transit = ctx.address(_IN_TRANSIT)
    aside = narrowed[op]
    yield _converting(NarrowShareParams(all=extent, x=x, share=in_transit), op.x)
    yield Collective(Kind.ALL_REDUCE, in_transit, op.x.width, LINK_FORMAT, op.ranks)
    yield _converting(WidenSumParams(all=extent, sum=in_transit, aside=ctx.address(aside) if aside else 0, x=x), op.x)


class JoinShardsParams(Params):
    function = "join_shards"
    all: Extent
    shards: ConstFloatPtr
    shard_width: I32
    out: FloatPtr


def _shards_scratch(program: Program, op: ops.AllGather) -> Iterator[Scratch]:
    yield Scratch(_IN_TRANSIT, F32.nbytes(op.x.axis.ranks * program.capacity(op.rows) * op.x.width))


@kernel(ops.AllGather, Fields(x=Rows(), out=Rows()), _shards_scratch)
def all_gather(ctx: Context, op: ops.AllGather, bucket: int) -> Iterator[Call]:
    shards = ctx.address(_IN_TRANSIT)
    yield Collective(Kind.ALL_GATHER, ctx.address(op.x), op.x.width, F32, op.x.axis.ranks, gathered=shards)
    params = JoinShardsParams(all=_extent(ctx, op.out), shards=shards, shard_width=op.x.width, out=ctx.address(op.out))
    yield Launch(params, grid=lambda shape: (shape.rows, ceil_div(op.out.width, _RUN * _THREADS)), threads=_THREADS)


@kernel(ops.Send, Fields(x=Each(Rows())))
def send(ctx: Context, op: ops.Send, bucket: int) -> Iterator[Call]:
    return (Collective(Kind.SEND, ctx.address(buffer), buffer.width, F32) for buffer in op.x)


@kernel(ops.Receive, Fields(outs=Each(Rows())))
def receive(ctx: Context, op: ops.Receive, bucket: int) -> Iterator[Call]:
    return (Collective(Kind.RECEIVE, ctx.address(buffer), buffer.width, F32) for buffer in op.outs)
