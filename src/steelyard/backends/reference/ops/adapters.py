"""LoRA adapters."""

from steelyard.backends.kernel import kernel
from steelyard.backends.reference.context import Context
from steelyard.backends.reference.supports import FLOAT_WEIGHT, ROWS
from steelyard.backends.supports import ANY, Each, Fields
from steelyard.spec import ops

_UPDATE = Fields(adapter=ANY, a=FLOAT_WEIGHT, b=FLOAT_WEIGHT, scale=ANY)


@kernel(ops.AddLowRank, Fields(x=ROWS, updates=Each(Each(_UPDATE)), outs=Each(ROWS)))
def add_low_rank(ctx: Context, op: ops.AddLowRank) -> None:
    for span, rows, _ in ctx.spans():
        x = ctx.rows(op.x)[rows]
        for updates, out in zip(op.updates, op.outs, strict=True):
            for update in updates:
                if update.adapter == span.adapter:
                    ctx.rows(out)[rows] += update.scale * (x @ ctx.weight(update.a).T) @ ctx.weight(update.b).T
