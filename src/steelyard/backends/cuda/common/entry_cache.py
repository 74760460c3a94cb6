"""Caches of one vector an entry, which every head reads: latents, an indexer's keys, or a compressed past."""

from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.formats import CACHE_TYPES
from steelyard.backends.supports import ANY, Cache, OneOf, Range
from steelyard.spec.state import PagedCache

MAX_ENTRY = 576  # channels: two tiles of such entries fill the shared memory of the smallest card

_WIDTH = Range(most=MAX_ENTRY)
_ATTENDED_WIDTH = Range(most=MAX_ENTRY, step=8)

ANY_ENTRIES = Cache(CACHE_TYPES, planes=OneOf(1), head_size=_WIDTH, window=ANY, ratio=ANY)
INDEX_KEYS = Cache(CACHE_TYPES, planes=OneOf(1), head_size=Range(most=256), ratio=ANY)
WINDOW = Cache(CACHE_TYPES, planes=OneOf(1), head_size=_ATTENDED_WIDTH, window=ANY)
PAST = Cache(CACHE_TYPES, planes=OneOf(1), head_size=_ATTENDED_WIDTH, ratio=ANY)


def cache_type(ctx: Context, cache: PagedCache) -> str:
    """The C++ type through which kernels read and write the cache."""
    return f"EntryCache<{ctx.cache_type(cache)}, {cache.head_size}, {cache.ratio}>"


def factor_type(ctx: Context, cache: PagedCache) -> str:
    """The 16-bit type in which its entries are multiplied."""
    return "Bf16" if ctx.cache_type(cache) == "Bf16" else "Fp16"
