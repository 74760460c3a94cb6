"""GPTQ in activation order, made into plain GPTQ at load.

Sorted by their groups, a matrix's columns have one scale for each run, and its activations must then be put in the same
order. The matrices that read one buffer share those, so they must all have one order, as they do where one calibration
made them. The groups must also be whole, which they are not in a rank's share of the columns. Any other matrix is left
as it is stored, and each of its columns looks up its group.

An index is each column's group, as [expert, column].
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from steelyard.backends.matrices import Stack

_WIDEST = 1 << 16  # a column's number has 16 bits


def can_be_sorted(stacks: Sequence[Stack], indices: Sequence[NDArray[np.uint32]]) -> bool:
    """Whether the matrices that read one buffer can be."""
    one_order = all(np.array_equal(index, indices[0]) for index in indices)
    return one_order and all(map(_has_whole_groups, stacks, indices))


def _has_whole_groups(stack: Stack, index: NDArray[np.uint32]) -> bool:
    assert stack.tables
    in_order = np.arange(stack.width) >> stack.tables.column_shift
    return stack.width <= _WIDEST and all(np.array_equal(np.sort(groups), in_order) for groups in index)


def write_order(index: NDArray[np.uint32]) -> None:
    """Entry i gets the stored column that comes i-th in its low half, and the place of column i in its high half."""
    for groups in index:
        columns = np.argsort(groups.astype(np.uint16), kind="stable")  # which NumPy does by radix in 16 bits
        groups[:] = columns
        groups[columns] |= np.arange(len(groups), dtype=np.uint32) << 16
