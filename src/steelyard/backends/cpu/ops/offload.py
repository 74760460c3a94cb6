"""The handover to another back end. It has no native work: `CpuBackend.run` does it between two native calls."""

from steelyard.backends.cpu.context import LoweringContext
from steelyard.backends.cpu.supports import ROWS
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import ANY, Each, Fields
from steelyard.spec import ops


@kernel(ops.Handover, Fields(x=Each(ROWS), outs=Each(ROWS), look_up=ANY))
def handover(ctx: LoweringContext, op: ops.Handover) -> None:
    return None
