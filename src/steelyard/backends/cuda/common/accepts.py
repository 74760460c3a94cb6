"""The sets of values that recur in the `supports` of CUDA's kernels."""

from steelyard.backends.cuda.common.structs import ACTIVATIONS
from steelyard.backends.cuda.formats import CACHE_TYPES, FLOAT_TYPES, WEIGHT_FORMATS
from steelyard.backends.matrices import PACKED_FORMATS
from steelyard.backends.supports import ANY, Cache, Fields, Maybe, OneOf, Range, Rows, Stored
from steelyard.spec import ops
from steelyard.spec.formats import F32, rotated

MAX_HEAD_SIZE = 256
_MAX_CACHED_HEAD_SIZE = 512

VECTORIZED = Range(step=8)  # a width of which each lane moves eight values at a time
STEP = OneOf(ops.Rows.STEP)  # for a kernel that takes its live rows from the step's tokens, never from its outputs

STEP_ROWS = Rows(rows=STEP)
OPERAND = Rows(operand=OneOf(True), width=VECTORIZED)
STEP_OPERAND = Rows(operand=OneOf(True), width=VECTORIZED, rows=STEP)
ROWS_OR_OPERAND = Rows(operand=ANY, width=VECTORIZED)

ACTIVATION = OneOf(*ACTIVATIONS)
VECTOR = Stored(FLOAT_TYPES)
NORM = Fields(scale=VECTOR, eps=ANY, offset=ANY)
MATRIX = Stored(WEIGHT_FORMATS, PACKED_FORMATS, width=VECTORIZED)
# The formats whose decoders give a row's own values. A rotated one would give rotated values.
DECODABLE = Stored(MATRIX.formats - rotated.BITS.keys(), MATRIX.packed, width=VECTORIZED)
LINEAR = Fields(matrix=MATRIX, bias=Maybe(VECTOR))
KV_CACHE = Cache(CACHE_TYPES, head_size=Range(most=_MAX_CACHED_HEAD_SIZE, step=8), window=ANY)
ANY_KV_CACHE = Cache(CACHE_TYPES, **KV_CACHE.listed, narrow_values=Maybe(VECTORIZED))
FP32_STATE = Fields(name=ANY, axes=ANY, format=OneOf(F32))
