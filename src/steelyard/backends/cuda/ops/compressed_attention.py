"""Attention over a sliding window and a compressed past, and the block-diagonal matmul that follows it."""

from collections.abc import Iterator

from steelyard.backends.cuda.common import entry_attention, entry_cache
from steelyard.backends.cuda.common.accepts import DECODABLE, STEP_OPERAND, STEP_ROWS, VECTOR
from steelyard.backends.cuda.common.entry_attention import Attend
from steelyard.backends.cuda.common.project_heads import PerHead, project_heads
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import Call
from steelyard.backends.cuda.ops.entry_rope import turn_back
from steelyard.backends.gpu.rope import ROPE
from steelyard.backends.kernel import Scratch, kernel
from steelyard.backends.supports import ANY, Fields, Maybe, Range
from steelyard.spec import ops
from steelyard.spec.program import Program


def _scratch(program: Program, op: ops.PagedCompressedAttention) -> Iterator[Scratch]:
    return entry_attention.scratch(program, op.window.head_size)


@kernel(
    ops.PagedCompressedAttention,
    Fields(
        q=STEP_ROWS,
        window=entry_cache.WINDOW,
        compressed=Maybe(entry_cache.PAST),
        topk_indices=Maybe(STEP_ROWS),
        sinks=VECTOR,
        rope=ROPE,
        scale=ANY,
        out=STEP_OPERAND,
    ),
    _scratch,
)
def paged_compressed_attention(ctx: Context, op: ops.PagedCompressedAttention, bucket: int) -> Iterator[Call]:
    attend = Attend(
        op.q, op.out, ctx.operand_type(op.out), op.scale, op.window, op.compressed, op.topk_indices, op.sinks
    )
    yield from entry_attention.launches(ctx, attend, bucket)
    yield turn_back(ctx, op.out, op.rope)


@kernel(
    ops.ProjectGroups,
    Fields(x=STEP_OPERAND, linear=Fields(matrix=DECODABLE), group_outputs=Range(step=4), out=STEP_OPERAND),
)
def project_groups(ctx: Context, op: ops.ProjectGroups, bucket: int) -> Iterator[Call]:
    part = PerHead(op.linear.matrix, op.linear.outputs.parts, range(op.group_outputs))
    yield project_heads(ctx, part, op.x, op.out, (ctx.operand_type(op.x), ctx.operand_type(op.out)), bucket)
