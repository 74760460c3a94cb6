"""What the kernels of attention to entries are told. entry_lists.cuh describes lists, tiles and splits."""

from typing import Annotated

from steelyard.backends.abi import I32, Float, Pointer, Struct
from steelyard.backends.cuda.common.structs import ConstFloatPtr, ConstIntPtr, FloatPtr, HalfPtr, KvCacheView, Vector

ENTRY_THREADS = 256
MAX_ENTRY_SPLITS = 128
ROW_SPLITS_BYTES = 16

CONSTANTS = {"ENTRY_THREADS": ENTRY_THREADS, "MAX_ENTRY_SPLITS": MAX_ENTRY_SPLITS, "ROW_SPLITS_BYTES": ROW_SPLITS_BYTES}


class EntryAttention(Struct):
    q: ConstFloatPtr
    out: HalfPtr
    heads: I32
    scale: Float  # of a product, to a score in base 2
    sinks: Vector
    window: KvCacheView  # which has no data where there is none
    past: KvCacheView
    chosen: ConstIntPtr  # [row][most_past], or null where a row sees its whole past
    most_past: I32  # runs
    tail: I32  # a list ends with the entries that make no whole run yet
    wave: I32  # the number of tiles of rows that fill the GPU once
    partials: HalfPtr  # [block][query][channel]
    log_weights: FloatPtr  # [block][query]: the logarithm of the sum of its weights
    row_splits: Annotated[int, Pointer("void")]  # a `RowSplits` for each row
