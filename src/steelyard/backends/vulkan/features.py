"""What a device offers to kernels, as plain data. Lowerings choose their shaders by it."""

from dataclasses import dataclass

PARAMETER_BYTES = 256  # of push constants, which a device must have
MAX_THREADS = 1024  # of a workgroup, likewise
MAX_GRID = 65535  # workgroups along any dimension, which every device has

MatrixShape = tuple[int, int, int]  # M, N and K of a product of cooperative matrices


@dataclass(frozen=True)
class Features:
    """The defaults are those of the plain path."""

    subgroup_size: int = 32  # every pipeline is held to it, with full subgroups
    max_subgroups: int = 32  # in a workgroup
    shared_bytes: int = 32 << 10
    compute_units: int = 32  # a guess, unless the maker's extension tells
    integer_dot: bool = False  # of four packed bytes
    cooperative_matrices: frozenset[MatrixShape] = frozenset()  # of a subgroup: F16 times F16, added to F32
    half_matrices: frozenset[MatrixShape] = frozenset()  # the same, added to F16
    int8_matrices: frozenset[MatrixShape] = frozenset()  # the same for signed bytes, added to 32 bits

    @property
    def max_threads(self) -> int:
        return min(MAX_THREADS, self.subgroup_size * self.max_subgroups)
