"""The handover to another back end, which does the work."""

from steelyard.backends.kernel import kernel
from steelyard.backends.reference.context import Context
from steelyard.backends.reference.supports import ROWS
from steelyard.backends.supports import ANY, Each, Fields
from steelyard.spec import ops


@kernel(ops.Handover, Fields(x=Each(ROWS), outs=Each(ROWS), look_up=ANY))
def handover(ctx: Context, op: ops.Handover) -> None:
    ctx.backend.hand_over(op)
