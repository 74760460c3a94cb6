"""The scratch that a matmul needs, whether cuBLAS or our own kernel computes it. A plan does not know which will."""

from steelyard.backends.kernel import MIB, Scratch

WORKSPACE = Scratch("matmul workspace", 32 * MIB)  # what cuBLAS's manual advises from Hopper on
CONVERTED = "converted"  # dequantized weights for cuBLAS, or the operand in the form that wgmma reads
