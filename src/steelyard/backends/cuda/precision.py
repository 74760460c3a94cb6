"""The 16-bit type and scale in which CUDA's kernels hold each activation, chosen at load so that none can overflow.

F16 has three more bits than BF16, and quantized weights decode to it for less, but it ends at 65,504. So a tensor is
F16 only where its bound from `backends/bounds.py` proves that it fits, and BF16 otherwise. Both take two bytes, so
the choice changes no line of the plan.
"""

import math
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from steelyard.backends.offload import streaming
from steelyard.spec import ops
from steelyard.spec.formats import BF16, F16, F32, Format
from steelyard.spec.ops import Buffer, FusedMoe
from steelyard.spec.program import Program
from steelyard.spec.state import FixedState, PagedCache

if TYPE_CHECKING:  # a plan imports this module, and should not wait for NumPy
    from steelyard.backends.bounds import ActivationBounds

_LARGEST = 61_440  # F16's largest value, less room for the rounding of the factors
# Under these, most of a tensor would be subnormal in F16. A bound is far above the usual value, and a peak is not.
_SMALLEST_BOUND = 2.0**-4
_SMALLEST_PEAK = 2.0**-10
# A gate's bound is the product of two, and so much looser than the others. Dividing by a scale makes F16's finest
# step that much coarser, so past this one the operand is BF16, whatever the values turn out to be.
_LARGEST_SCALE = 2.0**8


@lru_cache(maxsize=1)  # it reads the whole trace, and is asked for each op
def operand_format(program: Program) -> Format:
    """A program's usual operand type: BF16 for a BF16 model, even if its routers are F32, and otherwise F16."""
    formats = {program.formats[matrix] for op in program.trace.ops for matrix in op.matrices}
    return BF16 if formats - {F32} == {BF16} else F16


class Operand(NamedTuple):
    """How a buffer that is multiplied is stored: its values divided by `scale`, a power of two."""

    format: Format
    scale: float = 1.0


@dataclass(frozen=True)
class Precision:
    """The type and scale of each tensor. One that is not listed takes the program's usual type, unscaled."""

    program: Program
    operands: dict[Buffer, Operand] = field(default_factory=dict)
    caches: dict[PagedCache, Format] = field(default_factory=dict)
    state_scales: dict[FixedState, float] = field(default_factory=dict)  # by which chunked kernels divide, in F16

    def operand(self, buffer: Buffer) -> Operand:
        return self.operands.get(buffer) or Operand(operand_format(self.program))

    def cache(self, cache: PagedCache) -> Format:
        return self.caches.get(cache, cache.held_in(self.program.cache_format))

    def state_scale(self, state: FixedState) -> float:
        return self.state_scales.get(state, 1.0)


def choose_precision(program: Program, bounds: "ActivationBounds") -> Precision:
    precision = Precision(program)
    if operand_format(program) == F16:
        precision.operands.update(_operands(program, bounds))
    for cache in program.trace.caches:
        if cache.held_in(program.cache_format) == F16 and cache not in streaming.places(program):  # the CPU reads those
            fits = all(_fits(bound, _SMALLEST_BOUND) for bound in bounds.caches.get(cache, [math.inf]))
            precision.caches[cache] = F16 if fits else BF16
        for op in program.trace.ops:
            if isinstance(op, ops.PagedLatentAttention):  # `kv_b` is rounded to the cache's type
                peaks = (bounds.magnitude(op.q, matrix).peak for matrix in op.matrices)
                if not all(_fits(peak, _SMALLEST_PEAK) for peak in peaks):
                    precision.caches[op.cache] = BF16
    for state, bound in bounds.states.items():
        precision.state_scales[state] = _scale_to_fit(bound)
    return precision


def _operands(program: Program, bounds: "ActivationBounds") -> dict[Buffer, Operand]:
    gated: set[Buffer] = set()  # the kernels that write these can scale them
    wide: set[Buffer] = set()  # these need BF16 whatever their own bounds
    for op in program.trace.ops:
        if isinstance(op, ops.GatedLinear | ops.Activate):
            gated.add(op.out)
        elif isinstance(op, FusedMoe):
            gated.add(op.activated)
        for x, matrices in op.products.items():  # weights are rounded to their operand's type
            if not all(_fits(bounds.magnitude(x, matrix).peak, _SMALLEST_PEAK) for matrix in matrices):
                wide.add(x)
            if x.rows is ops.Rows.OUTPUT and {program.formats[matrix] for matrix in matrices} == {BF16}:
                wide.add(x)  # a quantized model's BF16 head, which is then multiplied as it is stored
        if isinstance(op, ops.GatedLinear):  # cuBLAS writes both factors in their operand's type
            factors = (bounds.product(op.x, linear) for linear in (op.gate, op.up))
            if not all(_fits(bound, _SMALLEST_BOUND) for bound in factors):
                wide.add(op.x)

    def operand(buffer: Buffer) -> Operand:
        bound = bounds.buffers[buffer] * math.sqrt(program.rotation(buffer) or 1)  # a rotation keeps a run's length
        scale = min(_scale_to_fit(bound), _LARGEST_SCALE) if buffer in gated else 1.0
        if buffer in wide or not _fits(bound / scale, _SMALLEST_BOUND):
            return Operand(BF16)
        return Operand(F16, scale)

    return {buffer: operand(buffer) for buffer in program.trace.lifetimes if buffer.operand}


def _fits(bound: float, smallest: float) -> bool:
    return bound == 0 or smallest <= bound <= _LARGEST


def _scale_to_fit(bound: float) -> float:
    """The least power of two that brings a bound within F16, and that float32 can hold with its inverse."""
    if not 0 < bound < math.inf:
        return 1.0
    exponent = math.ceil(math.log2(bound / _LARGEST))
    return 2.0 ** max(-100, min(exponent, 100))
