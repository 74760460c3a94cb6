"""The sizes of step that ops are lowered for.

An op is lowered once for each bucket that its rows may fall in. A bucket is named by the most rows that it takes.
Its launches serve every graph of that many rows or fewer, down to the bucket below: see `graph_shapes.py`.
"""

from bisect import bisect_left

LARGEST_BOUNDED = 2048
UNBOUNDED = 1 << 30  # the last bucket, which takes any number of rows

BUCKETS = (*(1 << exponent for exponent in range(LARGEST_BOUNDED.bit_length())), UNBOUNDED)


def bucket_of(rows: int) -> int:
    return BUCKETS[bisect_left(BUCKETS, rows)]


def buckets_up_to(rows: int) -> tuple[int, ...]:
    """The buckets that a step of at most this many rows may fall in."""
    return BUCKETS[: BUCKETS.index(bucket_of(rows)) + 1]
