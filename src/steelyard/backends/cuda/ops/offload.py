"""The handover to the host. It launches nothing: the back end does it between two graphs."""

from collections.abc import Iterable

from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import Call
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import ANY, Each, Fields, Rows
from steelyard.spec import ops


@kernel(ops.Handover, Fields(x=Each(Rows()), outs=Each(Rows()), look_up=ANY))
def handover(ctx: Context, op: ops.Handover, bucket: int) -> Iterable[Call]:
    return ()
