"""The parameters of a kernel, and the counts that size its grid."""

import ctypes
from typing import Any, NamedTuple

from steelyard.backends.abi import Struct


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


class Shape(NamedTuple):
    """The counts that size an op's grids. In a graph they are upper bounds, and kernels read the live ones."""

    rows: int
    spans: int = 0
    longest_span: int = 0
    decode_rows: int = 0  # of the leading spans, as in `SpanKinds`
    prefill_spans: int = 0  # those after them
    is_short: bool = False  # see `short_shapes`


def block_per_row(shape: Shape) -> tuple[int]:
    return (shape.rows,)


class Params(Struct):
    """The parameters of one kernel, with the names, types and order that it declares.

    A subclass sets `function` to the function's name, which is defined in the source beside the subclass's module.
    """

    function = ""

    def __init__(self, **arguments: Any) -> None:
        if missing := self.c_types.keys() - arguments.keys():
            raise TypeError(f"{self.function} was not given {', '.join(sorted(missing))}")
        super().__init__(**arguments)

    def addresses(self) -> list[int]:
        """The host address of each argument, for as long as this object lives."""
        return [ctypes.addressof(self) + getattr(type(self), name).offset for name in self.c_types]
