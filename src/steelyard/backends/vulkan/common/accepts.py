"""The sets of values that recur in the `supports` of Vulkan's kernels. An operand is float32, as any buffer is."""

from steelyard.backends.gpu.structs import ACTIVATIONS, GATED_ACTIVATIONS
from steelyard.backends.supports import ANY, Fields, OneOf, Rows, Stored
from steelyard.spec import ops
from steelyard.spec.formats import BF16, F16, F32

STEP = OneOf(ops.Rows.STEP)  # for a kernel that takes its live rows from the step's tokens, never from its outputs

ROWS = Rows(operand=ANY)
STEP_ROWS = Rows(operand=ANY, rows=STEP)

ACTIVATION = OneOf(*ACTIVATIONS)
GATED_ACTIVATION = OneOf(*GATED_ACTIVATIONS)
VECTOR = Stored([F32.name, F16.name, BF16.name])
NORM = Fields(scale=VECTOR, eps=ANY, offset=ANY)
FP32_STATE = Fields(name=ANY, axes=ANY, format=OneOf(F32))
