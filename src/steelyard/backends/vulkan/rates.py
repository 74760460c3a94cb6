"""The kernels that measure a device's bandwidth and arithmetic, for probe.py."""

from typing import Annotated

from steelyard.backends.abi import Pointer
from steelyard.backends.gpu.structs import FloatPtr
from steelyard.backends.vulkan.features import Features
from steelyard.backends.vulkan.launch import Launch, Params

READ_BYTES = 1 << 30  # many times any cache, and no more than every driver allocates at once

CONSTANTS = {"PIECES": 8, "ROUNDS": 256, "SUMS": 8}  # of 16 bytes, for a thread; of products, into so many sums

_THREADS = 256
_WORKGROUPS_A_UNIT = 32


class PassOverParams(Params):
    function = "pass_over"
    pieces: Annotated[int, Pointer("uint4")]


def pass_over(address: int, writes: bool) -> Launch:
    """Read all the bytes, or write noise to them, which no device can compress."""
    workgroups = READ_BYTES // (16 * CONSTANTS["PIECES"] * _THREADS)
    return Launch(PassOverParams(pieces=address), lambda _: (workgroups,), _THREADS, {"WRITES": writes})


class MultiplyParams(Params):
    function = "multiply"
    out: FloatPtr


def multiply(address: int, features: Features) -> tuple[Launch, int]:
    """Products of matrices that stay in registers, and how many operations they are."""
    m, n, k = max(features.cooperative_matrices)
    workgroups = _WORKGROUPS_A_UNIT * features.compute_units
    products = workgroups * _THREADS // features.subgroup_size * CONSTANTS["ROUNDS"] * CONSTANTS["SUMS"]
    launch = Launch(MultiplyParams(out=address), lambda _: (workgroups,), _THREADS, {"M": m, "N": n, "K": k})
    return launch, products * 2 * m * n * k
