"""The ops that only drafts have."""

from typing import Annotated

from steelyard.backends.abi import I32, Bool, Float, Pointer
from steelyard.backends.cpu import structs
from steelyard.backends.cpu.context import LoweringContext
from steelyard.backends.cpu.structs import OpArgs
from steelyard.backends.cpu.supports import ROWS, TOKEN_ROWS, VECTOR
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import ANY, Fields, Range, Stored
from steelyard.spec import ops

MAX_CANDIDATES = 32

CONSTANTS = {"MAX_CANDIDATES": MAX_CANDIDATES}


class ConvolveBlockArgs(OpArgs):
    function = "op_convolve_block"
    x: structs.Buffer
    taps: structs.Weight
    token_taps: structs.Buffer
    out: structs.Buffer
    first_tap: I32  # of its side
    kernel_size: I32
    groups: I32
    add: Bool


@kernel(ops.ConvolveBlock, Fields(x=TOKEN_ROWS, taps=VECTOR, token_taps=TOKEN_ROWS, side=ANY, add=ANY, out=TOKEN_ROWS))
def convolve_block(ctx: LoweringContext, op: ops.ConvolveBlock) -> ConvolveBlockArgs:
    return ConvolveBlockArgs(
        x=ctx.buffer(op.x),
        taps=ctx.weight(op.taps),
        token_taps=ctx.buffer(op.token_taps),
        out=ctx.buffer(op.out),
        first_tap=op.side * op.kernel_size,
        kernel_size=op.kernel_size,
        groups=op.groups,
        add=op.add,
    )


class SelectPathArgs(OpArgs):
    function = "op_select_path"
    hidden: structs.Buffer
    predecessors: structs.Weight
    successors: structs.Weight
    logits: structs.Buffer
    top_k: I32
    unlisted: Float


@kernel(
    ops.SelectPath,
    Fields(hidden=ROWS, predecessors=VECTOR, successors=VECTOR, top_k=Range(1, MAX_CANDIDATES), logits=ROWS),
)
def select_path(ctx: LoweringContext, op: ops.SelectPath) -> SelectPathArgs:
    return SelectPathArgs(
        hidden=ctx.buffer(op.hidden),
        predecessors=ctx.weight(op.predecessors),
        successors=ctx.weight(op.successors),
        logits=ctx.buffer(op.logits),
        top_k=op.top_k,
        unlisted=ops.UNLISTED_LOGIT,
    )


class MaskClustersArgs(OpArgs):
    function = "op_mask_clusters"
    scores: structs.Buffer
    logits: structs.Buffer
    tokens: Annotated[int, Pointer("const int64_t")]
    top_k: I32
    unlisted: Float


@kernel(ops.MaskClusters, Fields(scores=ROWS, tokens=Stored(("I64",)), top_k=ANY, logits=ROWS))
def mask_clusters(ctx: LoweringContext, op: ops.MaskClusters) -> MaskClustersArgs:
    return MaskClustersArgs(
        scores=ctx.buffer(op.scores),
        logits=ctx.buffer(op.logits),
        tokens=ctx.address(op.tokens),
        top_k=op.top_k,
        unlisted=ops.UNLISTED_LOGIT,
    )
