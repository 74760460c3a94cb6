"""GPTQ in activation order, made into plain GPTQ at load, as `backends/act_order.py` describes.

A sorted matrix takes the integer kernels, and its activations are quantized in its order. Any other is dequantized to
floats.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from steelyard.backends.act_order import can_be_sorted, write_order
from steelyard.backends.matrices import REORDERED, Stack
from steelyard.spec.program import Trace
from steelyard.spec.weights import Weight


def sort_columns(
    trace: Trace, stacks: Mapping[Weight, Stack], bytes_of: Callable[[Weight], NDArray[np.uint8]]
) -> Iterator[tuple[Weight, Stack]]:
    """Each matrix that can be sorted, as it will then be. Its group index, which must be loaded, becomes its order."""
    for op in trace.ops:
        for matrices in op.products.values():
            if not all(matrix in stacks and stacks[matrix].coding.endswith(REORDERED) for matrix in matrices):
                continue
            indices = [_group_index(stacks[matrix], bytes_of(matrix)) for matrix in matrices]
            if not can_be_sorted([stacks[matrix] for matrix in matrices], indices):
                continue
            for matrix, index in zip(matrices, indices, strict=True):
                write_order(index)
                stack = stacks[matrix]
                yield matrix, replace(stack, coding=stack.coding.removesuffix(REORDERED))


def _group_index(stack: Stack, region: NDArray[np.uint8]) -> NDArray[np.uint32]:
    """A view of each column's group, as [expert, column]."""
    assert stack.tables and stack.tables.groups
    offset, stride = stack.tables.groups
    return region[offset : offset + stack.count * stride].view(np.uint32).reshape(stack.count, stack.width)
