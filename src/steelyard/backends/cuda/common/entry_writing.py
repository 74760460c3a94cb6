"""What happens to a vector on its way into a cache of entries: a norm, RoPE on some of its channels, and the store."""

from steelyard.backends.abi import I32, Struct
from steelyard.backends.cuda.common.structs import KvCacheView, Norm, Vector
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import WARP_SIZE, ceil_div
from steelyard.backends.gpu.rope import Rope, lower_rope
from steelyard.spec import rope as spec
from steelyard.spec import weights
from steelyard.spec.state import PagedCache


class EntryRecipe(Struct):
    cache: KvCacheView
    norm: Norm
    bias: Vector
    normed: I32  # the norm covers this many channels, from the first
    centers: I32  # it subtracts their mean first
    rope: Rope
    first_turned: I32


def first_turned(rope: spec.Rope, size: int) -> int:
    """The first channel that RoPE turns in a vector: the turned ones come last, but for any `unturned`."""
    return size - rope.unturned - 2 * len(rope.frequencies)


def recipe(ctx: Context, cache: PagedCache, norm: weights.Norm | None, rope: spec.Rope | None) -> EntryRecipe:
    made = EntryRecipe(cache=ctx.kv_cache(cache))
    if rope:
        made.rope = lower_rope(ctx, rope)
        made.first_turned = first_turned(rope, cache.head_size)
    if norm:
        assert norm.scale
        made.normed = norm.scale.elements
    if isinstance(norm, weights.LayerNorm):
        made.norm = Norm(scale=ctx.vector(norm.scale), eps=norm.eps)
        made.bias = ctx.vector(norm.bias)
        made.centers = True
    else:
        made.norm = ctx.norm(norm)
    return made


def writer_threads(cache: PagedCache) -> int:
    """Whole warps, with a thread for each channel of an entry."""
    return WARP_SIZE * ceil_div(cache.head_size, WARP_SIZE)
