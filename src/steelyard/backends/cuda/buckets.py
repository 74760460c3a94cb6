"""The sizes of step that ops are lowered for, and the row counts at which kernels change.

An op is lowered once for each bucket that its rows may fall in. A bucket is named by the most rows that it takes.
Its launches serve every graph of that many rows or fewer, down to the bucket below: see `graph_shapes.py`.
"""

from bisect import bisect_left

SMALL_M_ROWS = 64  # up to this many, our matmul reads the stored weights directly; more go to cuBLAS
HOPPER_SMALL_M_ROWS = 16  # the same on Hopper, where more go to our wgmma matmul, unless it cannot take them
DECODE_ATTENTION_ROWS = 64  # up to this many, each row attends alone; more take the prefill kernel
RECURRENT_ROWS = 64  # up to this many, recurrences run token by token; with more, long spans run in chunks

LARGEST_BOUNDED = 2048
UNBOUNDED = 1 << 30  # the last bucket, which takes any number of rows

_THRESHOLDS = {LARGEST_BOUNDED, SMALL_M_ROWS, HOPPER_SMALL_M_ROWS, DECODE_ATTENTION_ROWS, RECURRENT_ROWS}
_POWERS_OF_TWO = {1 << exponent for exponent in range(max(_THRESHOLDS).bit_length())}
BUCKETS = (*sorted(_POWERS_OF_TWO | _THRESHOLDS), UNBOUNDED)


def bucket_of(rows: int) -> int:
    return BUCKETS[bisect_left(BUCKETS, rows)]


def buckets_up_to(rows: int) -> tuple[int, ...]:
    """The buckets that a step of at most this many rows may fall in."""
    return BUCKETS[: BUCKETS.index(bucket_of(rows)) + 1]
