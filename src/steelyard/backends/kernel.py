"""Kernels, and the registry of one back end's kernels. Admission, the plan, dispatch and `steelyard models` read it.

A kernel is a function under `@kernel` in a module of its back end's `ops` package. Nothing else lists it.
"""

import importlib
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any, Generic, NamedTuple, TypeVar

from steelyard.backends.supports import Fields
from steelyard.spec.formats import Format
from steelyard.spec.ops import Op
from steelyard.spec.program import Program, Space

MIB = 1 << 20

Lower = TypeVar("Lower", bound=Callable[..., Any])


class Scratch(NamedTuple):
    """A region that holds nothing between ops. Ops run one at a time, so it is as large as the largest need."""

    name: str
    nbytes: int
    space: Space | None = None  # where that is not the back end's own


def _no_scratch(program: Program, op: Any) -> Iterable[Scratch]:
    return ()


@dataclass(frozen=True)
class Kernel(Generic[Lower]):
    """How one back end runs one kind of op."""

    op: type[Op]
    supports: Fields
    scratch: Callable[[Program, Any], Iterable[Scratch]]
    lower: Lower  # takes its back end's context and the op; what it returns is the back end's business


def kernel(
    op: type[Op], supports: Fields, scratch: Callable[[Program, Any], Iterable[Scratch]] = _no_scratch
) -> Callable[[Lower], Kernel[Lower]]:
    """Declare the decorated function as the lowering of `op`."""
    return lambda lower: Kernel(op, supports, scratch, lower)


class KernelRegistry(ABC):
    """One back end, as far as a plan needs to know it. For a fast back end, that imports neither NumPy nor CUDA."""

    name: str
    package: str  # whose modules hold its kernels
    space: Space = Space.HOST  # where its weights and caches are
    chunk: int  # the rows of a full step
    sparse_chunk: int = 0  # the same, if it is more, for a model whose experts each see few of the rows
    streaming_chunk: int = 0  # and for one whose experts are in host memory, and cross the link for each step
    offloads: frozenset[str] = frozenset()  # the fields of `Offload` that it runs
    moves_experts: bool = True  # if not, its expert cache keeps the experts that it was loaded with, and needs no stage
    runtime_basis: str = "measured"  # of `runtime_bytes`
    runs_ranks: bool = True  # several of them
    streams_layers: bool = False  # in a large step it runs the CPU's layers itself
    shared_chunk: int = 64  # the rows of prompts in a step that a reply is waiting on, at least
    shared_seconds: float = 0.0  # they are more if the device's rated peak would do them in this time
    serving_batch: int = 16  # a server's, unless its plan chooses
    largest_serving_batch: int = 0  # up to which a plan may choose; beyond it more sequences add little
    operand_bytes: int  # of one element of an operand buffer

    @property
    def on_host(self) -> bool:
        """Whether its budget must hold the tokenizer too."""
        return self.space is Space.HOST

    @cached_property
    def modules(self) -> list[ModuleType]:
        found = pkgutil.iter_modules(importlib.import_module(self.package).__path__, f"{self.package}.")
        return [importlib.import_module(module.name) for module in found]

    @cached_property
    def kernels(self) -> dict[type[Op], Kernel[Any]]:
        kernels: dict[type[Op], Kernel[Any]] = {}
        for module in self.modules:
            for found in vars(module).values():
                if isinstance(found, Kernel) and kernels.setdefault(found.op, found) is not found:
                    raise TypeError(f"the {self.name} back end has two kernels for {found.op.__name__}")
        return kernels

    def missing(self, program: Program) -> list[str]:
        """A sentence for each thing that the program needs and this back end lacks."""
        first_tensors: dict[str, str | None] = {}
        for op in program.trace.ops:
            for what, tensor in self._unsupported(program, op):
                first_tensors.setdefault(what, tensor)
        first_tensors |= dict.fromkeys(_unsupported_as_a_whole(program))
        return [
            f"the {self.name} back end has no kernel for {what}" + (f", first in {tensor}" if tensor else "")
            for what, tensor in first_tensors.items()
        ]

    def _unsupported(self, program: Program, op: Op) -> Iterator[tuple[str, str | None]]:
        name = type(op).__name__
        if type(op) not in self.kernels:
            yield f"the op {name}", None
            return
        for problem in self.kernels[type(op)].supports.check(op, program):
            if problem.tensor and problem.path.endswith(".format"):  # every product would repeat it
                yield f"the format {problem.found}", problem.tensor
            else:
                yield f"{name} with {problem}", problem.tensor

    def scratch(self, program: Program) -> list[Scratch]:
        """Each scratch region that the loader or a kernel needs. An op without a kernel needs none."""
        needs = list(self.common_scratch(program))
        for op in program.trace.ops:
            if found := self.kernels.get(type(op)):
                needs += found.scratch(program, op)
        largest: dict[str, Scratch] = {}
        for need in needs:
            if need.name not in largest or need.nbytes > largest[need.name].nbytes:
                largest[need.name] = need
        return list(largest.values())

    def common_scratch(self, program: Program) -> Iterable[Scratch]:
        """What the back end itself needs, to load weights and to launch steps."""
        return ()

    @abstractmethod
    def runtime_bytes(self, program: Program) -> int:
        """The measured allowance for what the process holds on the device outside the arena."""

    def runtime_bytes_beside(self, program: Program, first: Program) -> int:
        """What a program adds to `runtime_bytes`, in a process that runs another already."""
        return 0

    def host_runtime_bytes(self, program: Program) -> int:
        """The same allowance on the host of a device that has its own memory. The planner adds the tokenizer."""
        return 0

    @abstractmethod
    def arithmetic(self, format: Format) -> str:
        """Which of a device's peaks bounds a product with this format: 'f32', 'bf16' or 'int8'."""


def _unsupported_as_a_whole(program: Program) -> Iterator[str]:
    """What no single op shows: a span has one window table, and a buffer has one Hadamard rotation."""
    if len(program.windows) > 1:
        yield "sliding windows of several widths"
    for buffer, readers in program.trace.readers.items():
        if len({program.formats[matrix].rotation for matrix in readers}) > 1:
            yield f"{buffer.name} values that are read both rotated and not (first by {readers[0].name})"
            break


def host_runtime_bytes(program: Program) -> int:
    """The interpreter with its libraries, and the sampler's temporaries. The planner adds the tokenizer."""
    return 108 * MIB + 64 * program.vocabulary
