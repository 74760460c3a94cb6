"""Dropping rows before the last layer's MLP.

Once the last attention has run, a row matters only if it gets logits, and few of a prompt's rows do. So where a large
step allows it, a kernel moves those rows to the front and makes them the step's only ones.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import takewhile

from steelyard.backends.abi import I32
from steelyard.backends.cuda.common.structs import FloatPtr, StepView
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import Launch, Params
from steelyard.spec import ops
from steelyard.spec.program import Pass

_FEW_ROWS = 256  # up to so many, reading the weights takes longer than multiplying by them


class KeepOutputRowsParams(Params):
    function = "keep_output_rows"
    step: StepView
    residual: FloatPtr
    width: I32


def _takes_rows_singly(op: ops.Op) -> bool:
    """Whether each row of an op's result depends on nothing but that row of its inputs."""
    if isinstance(op, ops.Route):
        return op.router.by_token is None
    if isinstance(op, ops.FusedMoe):
        return op.sharing == 1
    dense = ops.Normalize | ops.NormalizeAdd | ops.Project | ops.Activate | ops.GatedLinear | ops.LinearAdd
    return isinstance(op, dense | ops.Elementwise | ops.MulGate)


@lru_cache(maxsize=1)
def _first_op_on_outputs(model: Pass) -> ops.Op | None:
    """The earliest op from which on each takes its rows singly, and nothing but the residual comes from before."""
    layers = list(takewhile(lambda op: op.rows is ops.Rows.STEP, model.ops))
    if any(op.rows is ops.Rows.STEP for op in model.ops[len(layers) :]):
        return None
    first = None
    for index in reversed(range(len(layers))):
        if not _takes_rows_singly(layers[index]):
            break
        if _buffers(model.ops[:index]) & _buffers(model.ops[index:]) == {model.outputs.get("residual")}:
            first = layers[index]
    return first


def _buffers(some: Sequence[ops.Op]) -> set[ops.Buffer]:
    return {buffer for op in some for buffer in op.buffers}


def keep_output_rows(ctx: Context, residual: ops.Buffer) -> Launch:
    params = KeepOutputRowsParams(step=ctx.step, residual=ctx.address(residual), width=residual.width)
    return Launch(params, grid=lambda _: (1,), threads=1024)


def before(ctx: Context, op: ops.Op, bucket: int) -> Iterator[Launch]:
    """The launch that comes before an op, if any. Offloading has none, since the host keeps its own count of rows."""
    model = ctx.program.trace.model
    if bucket > _FEW_ROWS and not ctx.program.offload.kinds and op is _first_op_on_outputs(model):
        yield keep_output_rows(ctx, model.outputs["residual"])
