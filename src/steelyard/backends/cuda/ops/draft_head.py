"""A draft's logits from a large Q6_K head: estimates choose the likely tokens, and only those get logits.

The head is most of what a prediction layer's pass reads. A draft's logits only choose guesses, so no reply changes.
"""

from collections.abc import Sequence

from steelyard.backends.abi import Float
from steelyard.backends.cuda.common import small_m
from steelyard.backends.cuda.common.structs import ConstIntPtr, FloatPtr, Matrix, Operand
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import WARP_SIZE, Launch, Params, ceil_div
from steelyard.backends.gpu.fusion import Fusion, Rule, WideRule
from steelyard.spec import ops
from steelyard.spec.formats import F16
from steelyard.spec.program import DRAFT
from steelyard.spec.weights import Linear, Role, Weight

CLASS_TOKENS = 256  # of which the best 16 get true logits

CONSTANTS = {"CLASS_TOKENS": CLASS_TOKENS}

_LEAST_TOKENS = 32768  # of a head for which the second launch pays


class EstimateLogitsParams(Params):
    function = "estimate_logits"
    x: Operand
    live_rows: ConstIntPtr
    w: Matrix
    logits: FloatPtr


class CorrectBestLogitsParams(Params):
    function = "correct_best_logits"
    x: Operand
    live_rows: ConstIntPtr
    w: Matrix
    logits: FloatPtr
    unlisted: Float


def _head_of_draft(ctx: Context, following: Sequence[ops.Op], bucket: int = 1) -> Fusion | None:
    match following[0]:
        case ops.Project(linears=(Linear(matrix=Weight(role=Role.TABLE) as table, bias=None),)) as op:
            is_drafts = any(each.name == DRAFT and op in each.ops for each in ctx.program.trace.passes)
            is_large = ctx.program.formats[table].name == "Q6_K" and table.shape[0] >= _LEAST_TOKENS
            if is_drafts and is_large and bucket <= small_m.TILE_TOKENS and ctx.precision.operand(op.x).format == F16:
                return Fusion(1, [*launches(ctx, op, table)])
    return None


head_of_one_draft_token = Rule(_head_of_draft)
head_of_several_draft_tokens = WideRule(_head_of_draft)


def launches(ctx: Context, op: ops.Project, table: Weight) -> tuple[Launch, Launch]:
    fields = {
        "x": ctx.operand(op.x),
        "live_rows": ctx.live_rows(op.x),
        "w": ctx.matrix(table),
        "logits": ctx.address(op.outs[0]),
    }
    operand = ctx.operand_type(op.x)
    blocks = ceil_div(table.shape[0], small_m.BLOCK_OUTPUTS)
    warps = small_m.warps_per_block(blocks, ctx.num_sms, tiles=1)
    estimate = Launch(
        EstimateLogitsParams(**fields),
        template=(operand, 1, warps),
        grid=lambda _: (blocks,),
        threads=WARP_SIZE * warps,
    )
    correct = Launch(
        CorrectBestLogitsParams(**fields, unlisted=ops.UNLISTED_LOGIT),
        template=(operand,),
        grid=lambda shape: (shape.rows, ceil_div(table.shape[0], CLASS_TOKENS)),
        threads=CLASS_TOKENS,
    )
    return estimate, correct
