"""What the lowerings of attention's kernels share. See attention.slang."""

from collections.abc import Callable

from steelyard.backends.abi import Float, Struct
from steelyard.backends.gpu.structs import FloatPtr, KvCacheView, StepView, Vector
from steelyard.backends.vulkan.common import kv_cache
from steelyard.backends.vulkan.context import Context
from steelyard.backends.vulkan.launch import Shape, ceil_div
from steelyard.spec import ops


class Attention(Struct):
    step: StepView
    q: FloatPtr
    out: FloatPtr
    cache: KvCacheView
    sinks: Vector
    scale: Float
    soft_cap: Float


def view(ctx: Context, op: ops.PagedAttention) -> Attention:
    return Attention(
        step=ctx.step,
        q=ctx.address(op.q),
        out=ctx.address(op.out),
        cache=ctx.kv_cache(op.cache),
        sinks=ctx.vector(op.sinks),
        scale=op.scale,
        soft_cap=op.soft_cap or 0,
    )


def query_heads(op: ops.PagedAttention) -> int:
    return op.q.width // op.cache.head_size


class Tile:
    """The rows and heads of a workgroup that has room for some queries. A larger group is shared out evenly."""

    def __init__(self, op: ops.PagedAttention, queries: int, one_row: bool = False) -> None:
        self._op = op
        self._group = query_heads(op) // op.cache.heads.parts
        parts = ceil_div(self._group, queries)
        self.heads = ceil_div(self._group, parts)
        self.rows = 1 if one_row else queries // self.heads
        self.across = parts * op.cache.heads.parts  # the tiles of a row's heads

    def defines(self, ctx: Context) -> dict[str, int]:
        op = self._op
        shape = {"GROUP": self._group, "TILE_ROWS": self.rows, "TILE_HEADS": self.heads}
        return kv_cache.defines(ctx, op.cache) | shape | {"SOFT_CAP": bool(op.soft_cap), "CHUNKED": op.chunked}

    def prefill_grid(self, parts: int) -> Callable[[Shape], tuple[int, int, int]]:
        """As span_tiles.slang needs it. Each tile has several workgroups where they take `parts` of its values."""
        return lambda shape: (parts, self.across, shape.rows // self.rows + shape.spans if shape.prefill_spans else 0)
