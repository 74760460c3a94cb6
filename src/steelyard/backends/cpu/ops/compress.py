"""The compressor, which pools each run of tokens into one entry of its cache."""

from collections.abc import Iterator

from steelyard.backends.cpu import structs
from steelyard.backends.cpu.context import LoweringContext
from steelyard.backends.cpu.ops.rope import ROPE, Rope, lower_rope
from steelyard.backends.cpu.structs import FloatPointer, OpArgs
from steelyard.backends.cpu.supports import COMPRESSED_CACHE, F32_STATE, NORM, TOKEN_ROWS, VECTOR
from steelyard.backends.kernel import Scratch, kernel
from steelyard.backends.supports import Fields, Maybe
from steelyard.spec import ops
from steelyard.spec.formats import F32
from steelyard.spec.program import Program

POOLED = "pooled runs"


class CompressArgs(OpArgs):
    function = "op_compress"
    kv: structs.Buffer
    gate: structs.Buffer
    position_bias: structs.Weight  # [token of the run][channel]
    norm: structs.RmsNorm
    rope: Rope
    cache: structs.Cache
    pending: FloatPointer  # [slot][half][token of the run][kv, gate][channel of an entry]
    overlap: FloatPointer  # likewise, with one half; null where runs do not overlap, and `pending` has one too
    pooled: structs.Buffer  # scratch: an entry for each row that finishes a run


def scratch(program: Program, op: ops.Compress) -> Iterator[Scratch]:
    yield Scratch(POOLED, F32.nbytes(program.limits.rows * op.cache.head_size))


@kernel(
    ops.Compress,
    Fields(
        kv=TOKEN_ROWS,
        gate=TOKEN_ROWS,
        position_bias=VECTOR,
        norm=Maybe(NORM),
        rope=Maybe(ROPE),
        pending=F32_STATE,
        overlap=Maybe(F32_STATE),
        cache=COMPRESSED_CACHE,
    ),
    scratch,
)
def compress(ctx: LoweringContext, op: ops.Compress) -> CompressArgs:
    return CompressArgs(
        kv=ctx.buffer(op.kv),
        gate=ctx.buffer(op.gate),
        position_bias=ctx.weight(op.position_bias),
        norm=ctx.norm(op.norm),
        rope=lower_rope(ctx, op.rope),
        cache=ctx.cache(op.cache),
        pending=ctx.address(op.pending),
        overlap=ctx.address(op.overlap) if op.overlap else 0,
        pooled=structs.Buffer(values=ctx.address(POOLED), width=op.cache.head_size),
    )
