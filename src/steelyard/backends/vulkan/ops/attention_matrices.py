"""Attention for prefill, on cooperative matrices. See attention_matrices.slang."""

from typing import NamedTuple

from steelyard.backends.vulkan.common import attention
from steelyard.backends.vulkan.common.attention import Attention, Tile, query_heads
from steelyard.backends.vulkan.context import Context
from steelyard.backends.vulkan.features import MatrixShape
from steelyard.backends.vulkan.launch import Launch, Params, ceil_div
from steelyard.spec import ops
from steelyard.spec.formats import BF16

_MATRIX_SHAPES = ((16, 16, 16), (8, 16, 16), (16, 8, 16), (8, 8, 16), (8, 8, 8))  # the best first
_MOST_VALUES = 128  # channels whose sums a subgroup holds; more are shared among workgroups
_MOST_SCORES = 2  # matrices that it holds of those
_CHANNELS_STEP = 16


class AttendOnMatricesParams(Params):
    function = "attend_on_matrices"
    op: Attention


class Tiling(NamedTuple):
    subgroups: int
    keys: int  # that are multiplied at a time


TILINGS = (Tiling(8, 32), Tiling(4, 32), Tiling(4, 16))  # the largest first


def _padded(channels: int) -> int:
    return ceil_div(channels, _CHANNELS_STEP) * _CHANNELS_STEP


def _shared_bytes(tiling: Tiling, matrix: MatrixShape, key_size: int, value_size: int) -> int:
    """Each line has 16 bytes of padding."""
    keys_and_values = tiling.keys * (2 * key_size + 16 + 2 * value_size + 16)
    of_a_query = 4 * tiling.keys + 16 + 2 * tiling.keys + 16 + 8
    return keys_and_values + tiling.subgroups * matrix[0] * of_a_query


def launch(ctx: Context, op: ops.PagedAttention, bucket: int) -> Launch | None:
    """None where the device lacks the matrices or the shared memory, or halves lack the cache's range."""
    features = ctx.features
    offered = features.cooperative_matrices & features.half_matrices
    matrix = next((each for each in _MATRIX_SHAPES if each in offered and each[0] <= features.subgroup_size), None)
    if not matrix or op.cache.held_in(ctx.program.cache_format) == BF16:
        return None
    parts = ceil_div(op.cache.value_size, _MOST_VALUES)
    key_size = _padded(op.cache.head_size)
    value_size = _padded(ceil_div(op.cache.value_size, parts))
    fitting = [each for each in TILINGS if _shared_bytes(each, matrix, key_size, value_size) <= features.shared_bytes]
    fitting = [each for each in fitting if each.keys <= _MOST_SCORES * matrix[1]]
    if not fitting:
        return None
    # The largest, unless that leaves a part of the device without work.
    queries = min(bucket, ctx.program.limits.rows) * query_heads(op) * parts
    tiling = fitting[0]
    if queries < features.compute_units * tiling.subgroups * matrix[0]:
        tiling = min(fitting, key=lambda each: each.subgroups)

    tile = Tile(op, tiling.subgroups * matrix[0])
    defines = tile.defines(ctx) | dict(zip(("MATRIX_M", "MATRIX_N", "MATRIX_K"), matrix, strict=True))
    return Launch(
        AttendOnMatricesParams(op=attention.view(ctx, op)),
        grid=tile.prefill_grid(parts),
        threads=tiling.subgroups * features.subgroup_size,
        defines=defines | {"KEYS": tiling.keys, "PADDED_KEY_SIZE": key_size, "OWN_VALUE_SIZE": value_size},
    )
