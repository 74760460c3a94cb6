"""The row counts at which CUDA's kernels change. Each is one of the buckets of `gpu/buckets.py`."""

from steelyard.backends.gpu.buckets import BUCKETS, LARGEST_BOUNDED, UNBOUNDED, bucket_of, buckets_up_to  # noqa: F401

SMALL_M_ROWS = 64  # up to this many, our matmul reads the stored weights directly; more go to cuBLAS
HOPPER_SMALL_M_ROWS = 16  # the same on Hopper, where more go to our wgmma matmul, unless it cannot take them
DECODE_ATTENTION_ROWS = 64  # up to this many, each row attends alone; more take the prefill kernel
RECURRENT_ROWS = 64  # up to this many, recurrences run token by token; with more, long spans run in chunks
