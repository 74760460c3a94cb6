"""The paged KV cache as shaders take it. kv_cache.slang has its layout."""

from steelyard.backends.supports import ANY, Cache, Maybe, Range
from steelyard.backends.vulkan.context import Context
from steelyard.spec.formats import BF16, CACHE_INT8, F16, FP8
from steelyard.spec.state import PagedCache

OCTET = 8  # channels, which a thread moves at once

_TYPES = {F16: "CACHE_F16", BF16: "CACHE_BF16", CACHE_INT8: "CACHE_INT8", FP8: "CACHE_FP8"}

HEAD_SIZE = Range(most=512, step=OCTET)
KV_CACHE = Cache(_TYPES, head_size=HEAD_SIZE, window=ANY, narrow_values=Maybe(HEAD_SIZE))


def defines(ctx: Context, cache: PagedCache) -> dict[str, int]:
    return {
        _TYPES[cache.held_in(ctx.program.cache_format)]: 1,
        "KEY_SIZE": cache.head_size,
        "VALUE_SIZE": cache.value_size,
    }
