"""The hidden states that a prediction layer carries from one position to the next."""

from steelyard.backends.abi import I32
from steelyard.backends.cpu import structs
from steelyard.backends.cpu.context import LoweringContext
from steelyard.backends.cpu.structs import OpArgs
from steelyard.backends.cpu.supports import TOKEN_ROWS
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import ANY, Cache, Fields, Maybe
from steelyard.spec import ops
from steelyard.spec.formats import BF16, F16

CONSTANTS = {"RECENT": ops.RECENT}

_RECENT = Cache((F16, BF16), planes=ANY, ratio=ANY)


class KeepRecentArgs(OpArgs):
    function = "op_keep_recent"
    recent: structs.Cache
    x: structs.Buffer


@kernel(ops.KeepRecent, Fields(recent=_RECENT, x=TOKEN_ROWS))
def keep_recent(ctx: LoweringContext, op: ops.KeepRecent) -> KeepRecentArgs:
    return KeepRecentArgs(recent=ctx.cache(op.recent), x=ctx.buffer(op.x))


class RecallPreviousArgs(OpArgs):
    function = "op_recall_previous"
    recent: structs.Cache
    x: structs.Buffer
    out: structs.Buffer
    lag: I32


@kernel(ops.RecallPrevious, Fields(recent=_RECENT, lag=ANY, x=Maybe(TOKEN_ROWS), out=TOKEN_ROWS))
def recall_previous(ctx: LoweringContext, op: ops.RecallPrevious) -> RecallPreviousArgs:
    return RecallPreviousArgs(recent=ctx.cache(op.recent), x=ctx.buffer(op.x), out=ctx.buffer(op.out), lag=op.lag)
