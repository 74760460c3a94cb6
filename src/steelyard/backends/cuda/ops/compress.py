"""The compressor, which pools each run of tokens into one entry of its cache."""

from collections.abc import Iterator

from steelyard.backends.abi import Struct
from steelyard.backends.cuda.common import entry_cache, entry_writing
from steelyard.backends.cuda.common.accepts import FP32_STATE, NORM, STEP_ROWS, VECTOR
from steelyard.backends.cuda.common.entry_writing import EntryRecipe
from steelyard.backends.cuda.common.structs import ConstFloatPtr, FloatPtr, StepView, Vector
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import Call, Launch, Params, block_per_row
from steelyard.backends.gpu.rope import ROPE
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import Fields, Maybe
from steelyard.spec import ops

_BLOCKS_PER_SPAN = 8  # at most, that share out the tokens of a run as they keep them


class Runs(Struct):
    """The step's tokens, and the state that holds earlier ones."""

    kv: ConstFloatPtr
    gate: ConstFloatPtr
    position_bias: Vector  # [token of the run][channel]
    pending: FloatPtr
    overlap: FloatPtr


class PoolRunsParams(Params):
    function = "pool_runs"
    step: StepView
    runs: Runs
    recipe: EntryRecipe


class KeepRunsParams(Params):
    function = "keep_runs"
    step: StepView
    runs: Runs


@kernel(
    ops.Compress,
    Fields(
        kv=STEP_ROWS,
        gate=STEP_ROWS,
        position_bias=VECTOR,
        norm=Maybe(NORM),
        rope=Maybe(ROPE),
        pending=FP32_STATE,
        overlap=Maybe(FP32_STATE),
        cache=entry_cache.ANY_ENTRIES,
    ),
)
def compress(ctx: Context, op: ops.Compress, bucket: int) -> Iterator[Call]:
    cache = op.cache
    overlaps = op.overlap is not None
    threads = entry_writing.writer_threads(cache)
    runs = Runs(
        kv=ctx.address(op.kv),
        gate=ctx.address(op.gate),
        position_bias=ctx.vector(op.position_bias),
        pending=ctx.address(op.pending),
        overlap=ctx.address(op.overlap) if op.overlap else 0,
    )
    yield Launch(
        PoolRunsParams(step=ctx.step, runs=runs, recipe=entry_writing.recipe(ctx, cache, op.norm, op.rope)),
        template=(entry_cache.cache_type(ctx, cache), overlaps),
        grid=block_per_row,
        threads=threads,
    )
    yield Launch(
        KeepRunsParams(step=ctx.step, runs=runs),
        template=(cache.head_size, cache.ratio, overlaps),
        grid=lambda shape: (shape.spans, min(cache.ratio, _BLOCKS_PER_SPAN)),
        threads=threads,
    )
