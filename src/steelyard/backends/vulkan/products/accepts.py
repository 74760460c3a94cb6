"""The sets of values that recur in the `supports` of the ops that have matrices."""

from steelyard.backends.supports import ANY, Fields, Maybe, Range, Rows, Stored
from steelyard.backends.vulkan.common.accepts import VECTOR
from steelyard.backends.vulkan.formats import FLOAT_GROUP, PACKED_FORMATS, WEIGHT_FORMATS

VECTORIZED = Range(step=FLOAT_GROUP)
OPERAND = Rows(operand=ANY, width=VECTORIZED)
MATRIX = Stored(WEIGHT_FORMATS, PACKED_FORMATS, width=VECTORIZED)
LINEAR = Fields(matrix=MATRIX, bias=Maybe(VECTOR))
