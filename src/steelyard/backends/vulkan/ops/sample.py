"""Sampling, the last kernel of a step."""

from collections.abc import Iterator
from typing import Annotated

from steelyard.backends.abi import I32, Pointer
from steelyard.backends.gpu.structs import FloatPtr, StepView
from steelyard.backends.kernel import kernel
from steelyard.backends.layout import RESULTS
from steelyard.backends.supports import Fields, OneOf, Rows
from steelyard.backends.vulkan.context import Context
from steelyard.backends.vulkan.launch import Launch, Params, block_per_row
from steelyard.spec import ops


class SampleParams(Params):
    function = "sample_row"
    step: StepView
    logits: FloatPtr
    count: I32  # of logits in a row
    results: Annotated[int, Pointer("ResultEntry")]


@kernel(ops.Sample, Fields(logits=Rows(rows=OneOf(ops.Rows.OUTPUT))))
def sample(ctx: Context, op: ops.Sample, bucket: int) -> Iterator[Launch]:
    params = SampleParams(
        step=ctx.step, logits=ctx.address(op.logits), count=op.logits.width, results=ctx.address(RESULTS)
    )
    threads = 1 << (ctx.features.max_threads.bit_length() - 1)
    yield Launch(params, grid=block_per_row, threads=threads)
