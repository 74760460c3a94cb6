"""What an op is lowered to: kernel launches, cuBLAS calls and collectives, as plain data that needs no GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from steelyard.backends.collective import Collective
from steelyard.backends.gpu.launch import Params, Shape, block_per_row, ceil_div  # noqa: F401 (for lowerings)
from steelyard.spec.formats import Format
from steelyard.spec.ops import FusedMoe

WARP_SIZE = 32


class Instantiation(NamedTuple):
    """A `__global__` function with its template arguments: the unit that is compiled, cached and loaded."""

    module: str  # the Python module that declares its parameters
    expression: str  # in C++


@dataclass(frozen=True)
class Launch:
    params: Params
    grid: Callable[[Shape], tuple[int, ...]]  # where it has a 0, the launch is left out
    threads: int
    template: tuple[str | int | Enum, ...] = ()  # a string is a C++ type
    shared_bytes: int = 0
    cluster: int = 1  # on Hopper, this many neighbours along the grid's first dimension form a cluster
    # If given, an SM keeps shared memory for just so many blocks, and the rest is L1. Otherwise a kernel that is
    # launched early keeps the division of the one before it.
    blocks_per_sm: int = 0
    blocks_meet: bool = False  # they wait for one another, so all must be running at once

    @property
    def kernel(self) -> Instantiation:
        return Instantiation(type(self.params).__module__, instantiated(self.params.function, self.template))


def instantiated(name: str, template: tuple[str | int | Enum, ...]) -> str:
    """A C++ name with its template arguments, if it has any."""
    return f"{name}<{', '.join(map(_in_cpp, template))}>" if template else name


def _in_cpp(argument: str | int | Enum) -> str:
    if isinstance(argument, Enum):
        return argument.name
    return str(argument).lower() if isinstance(argument, bool) else str(argument)


@dataclass(frozen=True)
class Gemm:
    """out[:rows, :outputs] (+)= scale * x[:rows] @ weights.T, at device addresses. A row of `out` is `pitch` long."""

    x: int
    weights: int
    out: int
    outputs: int
    width: int
    pitch: int
    capacity: int  # rows of x and out
    operand: Format
    scale: float
    result: Format
    accumulate: bool


@dataclass(frozen=True)
class EachBatch:
    """Launches that run once for each batch of an op's experts, as they stream from host memory. No graph has them."""

    op: FusedMoe
    launches: tuple[Launch, ...]


@dataclass(frozen=True)
class FetchGuests:
    """Starts reading some of an op's experts from host memory, beside the calls that follow. See expert_guests.py."""

    op: FusedMoe


@dataclass(frozen=True)
class AdmitGuests:
    """Waits for those experts, and gives them the device's layout."""

    op: FusedMoe


ForExpertCache = EachBatch | FetchGuests | AdmitGuests
Call = Launch | Gemm | Collective | ForExpertCache
