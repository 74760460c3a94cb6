"""The ops that only drafts have."""

from collections.abc import Iterator
from typing import Annotated

from steelyard.backends.abi import I32, Float, Pointer
from steelyard.backends.cuda.common.accepts import STEP_ROWS, VECTOR
from steelyard.backends.cuda.common.structs import ConstFloatPtr, FloatPtr, StepView, Vector
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import WARP_SIZE, Call, Launch, Params, block_per_row, ceil_div
from steelyard.backends.cuda.ops import sample
from steelyard.backends.cuda.ops.sample import SAMPLE_THREADS
from steelyard.backends.kernel import Scratch, kernel
from steelyard.backends.supports import ANY, Fields, OneOf, Range, Rows, Stored
from steelyard.spec import ops
from steelyard.spec.program import Program

CONSTANTS = sample.CONSTANTS

_THREADS = 256
_OUTPUT_ROWS = Rows(rows=OneOf(ops.Rows.OUTPUT))
_CANDIDATES = "candidates"
_CANDIDATE_BYTES = 8  # a score and a token


class ConvolveBlockParams(Params):
    function = "convolve_block"
    step: StepView
    x: ConstFloatPtr
    width: I32
    taps: Vector
    token_taps: ConstFloatPtr
    side: I32
    kernel_size: I32
    groups: I32
    add: I32
    out: FloatPtr


@kernel(ops.ConvolveBlock, Fields(x=STEP_ROWS, taps=VECTOR, token_taps=STEP_ROWS, side=ANY, add=ANY, out=STEP_ROWS))
def convolve_block(ctx: Context, op: ops.ConvolveBlock, bucket: int) -> Iterator[Call]:
    params = ConvolveBlockParams(
        step=ctx.step,
        x=ctx.address(op.x),
        width=op.x.width,
        taps=ctx.vector(op.taps),
        token_taps=ctx.address(op.token_taps),
        side=op.side,
        kernel_size=op.kernel_size,
        groups=op.groups,
        add=op.add,
        out=ctx.address(op.out),
    )
    blocks = ceil_div(op.x.width, _THREADS)
    yield Launch(params, grid=lambda shape: (shape.rows, blocks), threads=_THREADS)


class TakeCandidatesParams(Params):
    function = "take_candidates"
    step: StepView
    logits: FloatPtr
    count: I32  # of logits in a row
    top_k: I32
    unlisted: Float
    candidates: Annotated[int, Pointer("int2")]


class SelectPathParams(Params):
    function = "select_path"
    step: StepView
    candidates: Annotated[int, Pointer("const int2")]
    top_k: I32
    hidden: ConstFloatPtr
    rank: I32
    predecessors: Vector
    successors: Vector
    logits: FloatPtr
    count: I32


def _scratch(program: Program, op: ops.SelectPath) -> Iterator[Scratch]:
    yield Scratch(_CANDIDATES, program.limits.outputs * op.top_k * _CANDIDATE_BYTES)


@kernel(
    ops.SelectPath,
    Fields(
        hidden=_OUTPUT_ROWS,
        predecessors=VECTOR,
        successors=VECTOR,
        top_k=Range(1, SAMPLE_THREADS // WARP_SIZE),
        logits=_OUTPUT_ROWS,
    ),
    _scratch,
)
def select_path(ctx: Context, op: ops.SelectPath, bucket: int) -> Iterator[Call]:
    shared = {
        "step": ctx.step,
        "candidates": ctx.address(_CANDIDATES),
        "top_k": op.top_k,
        "logits": ctx.address(op.logits),
        "count": op.logits.width,
    }
    yield Launch(
        TakeCandidatesParams(**shared, unlisted=ops.UNLISTED_LOGIT), grid=block_per_row, threads=SAMPLE_THREADS
    )
    params = SelectPathParams(
        **shared,
        hidden=ctx.address(op.hidden),
        rank=op.hidden.width,
        predecessors=ctx.vector(op.predecessors),
        successors=ctx.vector(op.successors),
    )
    yield Launch(params, grid=block_per_row, threads=SAMPLE_THREADS)


class MaskClustersParams(Params):
    function = "mask_clusters"
    step: StepView
    scores: ConstFloatPtr
    clusters: I32
    tokens: Annotated[int, Pointer("const long long")]
    top_k: I32
    unlisted: Float
    logits: FloatPtr
    count: I32


@kernel(ops.MaskClusters, Fields(scores=_OUTPUT_ROWS, tokens=Stored(("I64",)), top_k=ANY, logits=_OUTPUT_ROWS))
def mask_clusters(ctx: Context, op: ops.MaskClusters, bucket: int) -> Iterator[Call]:
    params = MaskClustersParams(
        step=ctx.step,
        scores=ctx.address(op.scores),
        clusters=op.scores.width,
        tokens=ctx.address(op.tokens),
        top_k=op.top_k,
        unlisted=ops.UNLISTED_LOGIT,
        logits=ctx.address(op.logits),
        count=op.logits.width,
    )
    blocks = ceil_div(op.scores.width, _THREADS // WARP_SIZE)
    yield Launch(params, grid=lambda shape: (shape.rows, blocks), threads=_THREADS)
