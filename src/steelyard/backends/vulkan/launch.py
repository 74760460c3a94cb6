"""What an op is lowered to: launches of compute shaders, as plain data that needs no device."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from steelyard.backends.gpu.launch import Params, Shape, block_per_row, ceil_div  # noqa: F401 (for lowerings)


class Shader(NamedTuple):
    """An entry point with its macros: the unit that is compiled, cached and made into a pipeline."""

    params: type[Params]
    defines: tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Launch:
    """One dispatch. The shader is in the `.slang` beside the module of `params`, and sees those as `p`."""

    params: Params
    grid: Callable[[Shape], tuple[int, ...]]  # of workgroups; where it has a 0, the launch is left out
    threads: int  # a multiple of the subgroup's size
    defines: Mapping[str, str | int | Enum] = field(default_factory=dict)  # macros, beside THREADS and SUBGROUP
    overlaps: bool = False  # no barrier comes before it: it is independent of every launch since the last barrier

    @property
    def shader(self) -> Shader:
        defines = {"THREADS": self.threads, **self.defines}
        return Shader(type(self.params), tuple((name, _as_macro(value)) for name, value in defines.items()))


def _as_macro(value: str | int | Enum) -> str:
    """An enum's member becomes its number, so that `#if` can compare it."""
    value = value.value if isinstance(value, Enum) else value
    return str(int(value) if isinstance(value, bool) else value)
