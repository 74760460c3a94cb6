"""Attention for prefill, on cooperative matrices. See attention_matrices.slang."""

from steelyard.backends.vulkan.common import attention
from steelyard.backends.vulkan.common.attention import Attention, Tile
from steelyard.backends.vulkan.context import Context
from steelyard.backends.vulkan.features import MatrixShape
from steelyard.backends.vulkan.launch import Launch, Params, ceil_div
from steelyard.spec import ops
from steelyard.spec.formats import BF16

_MATRIX_SHAPES = ((16, 16, 16), (8, 16, 16), (16, 8, 16), (8, 8, 16), (8, 8, 8))  # the best first
_MOST_VALUES = 128  # channels whose sums a subgroup holds; more are shared among workgroups
_SUBGROUPS = 4
_CHANNELS_STEP = 16


class AttendOnMatricesParams(Params):
    function = "attend_on_matrices"
    op: Attention


def _padded(channels: int) -> int:
    return ceil_div(channels, _CHANNELS_STEP) * _CHANNELS_STEP


def _shared_bytes(keys: int, matrix: MatrixShape, key_size: int, value_size: int) -> int:
    """Each line has 16 bytes of padding."""
    keys_and_values = keys * (2 * key_size + 16 + 2 * value_size + 16)
    of_a_query = 4 * keys + 16 + 2 * keys + 16 + 8
    return keys_and_values + _SUBGROUPS * matrix[0] * of_a_query


def launch(ctx: Context, op: ops.PagedAttention) -> Launch | None:
    """None where the device lacks the matrices or the shared memory, or halves lack the cache's range."""
    features = ctx.features
    offered = features.cooperative_matrices & features.half_matrices
    matrix = next((each for each in _MATRIX_SHAPES if each in offered and each[0] <= features.subgroup_size), None)
    if not matrix or op.cache.held_in(ctx.program.cache_format) == BF16:
        return None
    parts = ceil_div(op.cache.value_size, _MOST_VALUES)
    key_size = _padded(op.cache.head_size)
    value_size = _padded(ceil_div(op.cache.value_size, parts))
    # Keys are taken two matrices at a time, or else one.
    choices = [max(count * matrix[1], _CHANNELS_STEP) for count in (2, 1)]
    fitting = [keys for keys in choices if _shared_bytes(keys, matrix, key_size, value_size) <= features.shared_bytes]
    if not fitting:
        return None

    tile = Tile(op, _SUBGROUPS * matrix[0])
    defines = tile.defines(ctx) | dict(zip(("MATRIX_M", "MATRIX_N", "MATRIX_K"), matrix, strict=True))
    return Launch(
        AttendOnMatricesParams(op=attention.view(ctx, op)),
        grid=tile.prefill_grid(parts),
        threads=_SUBGROUPS * features.subgroup_size,
        defines=defines | {"KEYS": fitting[0], "PADDED_KEY_SIZE": key_size, "OWN_VALUE_SIZE": value_size},
    )
