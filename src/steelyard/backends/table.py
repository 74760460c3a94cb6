"""What a back end can run, and what it needs besides the program. Tables import without torch."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from steelyard.spec.formats import FLOATS, Format
from steelyard.spec.ops import Op
from steelyard.spec.program import Program

MIB = 1 << 20


class KernelTable(ABC):
    name: str
    on_host: bool = True  # so that its budget must hold the tokenizer too
    chunk: int  # the rows of a full step
    shared_chunk: int = 64  # the rows of prompts in a step that a reply is waiting on
    serving_batch: int = 16  # beyond which more sequences add little
    operand_bytes: int  # of one element of an operand buffer

    # A back end dispatches on these same collections, so admission cannot drift from it.
    ops: frozenset[type[Op]]
    matrix_formats: frozenset[str]
    cache_formats: frozenset[str]
    variants: frozenset[str] = frozenset()  # see spec.tree.variant

    def missing(self, program: Program) -> list[str]:
        """A sentence for each kernel that the program needs and this back end lacks."""
        return [f"the {self.name} back end has no kernel for {what}" for what in dict.fromkeys(self._lacks(program))]

    def _lacks(self, program: Program) -> Iterator[str]:
        trace = program.trace
        yield from (f"the op {type(op).__name__}" for op in trace.ops if type(op) not in self.ops)
        yield from (what for what in trace.variants if what not in self.variants)
        matrices = set(trace.matrices)
        unsupported: dict[str, str] = {}
        for weight in trace.weights:
            format = program.formats[weight].name
            if format not in (self.matrix_formats if weight in matrices else FLOATS):
                unsupported.setdefault(format, weight.name)
        yield from (f"the format {format} (first in {name})" for format, name in unsupported.items())
        if program.cache_format.name not in self.cache_formats:
            yield f"a cache in {program.cache_format.name}"
        for cache in trace.caches:
            if cache.window is not None and cache.window < program.limits.context:
                yield f"a context longer than the model's sliding_window of {cache.window:,} tokens"
        yield from self.unsupported_shapes(program)

    def unsupported_shapes(self, program: Program) -> Iterator[str]:
        """Noun phrases, such as 'a head size of 20 (multiples of 8 run)'."""
        yield from ()

    @abstractmethod
    def scratch(self, program: Program) -> dict[str, int]:
        """Bytes of each named region that kernels or the loader use. None keeps anything between steps."""

    @abstractmethod
    def runtime_bytes(self, program: Program) -> int:
        """The measured allowance for what the process holds on the device outside the arena."""

    @abstractmethod
    def arithmetic(self, format: Format) -> str:
        """Which of a device's peaks bounds a product with this format: 'f32', 'bf16' or 'int8'."""


def host_runtime_bytes(program: Program) -> int:
    """The interpreter with its libraries, and the sampler's temporaries. The planner adds the tokenizer."""
    return 108 * MIB + 64 * program.vocabulary
