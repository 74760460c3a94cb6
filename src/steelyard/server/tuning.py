"""Settings of the whole process that keep one request's work from being felt by the others."""

import ctypes
import gc
import platform
import sys

from steelyard.backends.host_resources import trim_heap

_SWITCH_S = 0.001
_YOUNG_OBJECTS = 20_000

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def tune_for_serving() -> None:
    """Call it after the imports and before a model is read."""
    sys.setswitchinterval(_SWITCH_S)  # so that preparing a request cannot keep the next step waiting for long
    gc.freeze()  # a collection stops every thread, and need never look at the modules again
    gc.set_threshold(_YOUNG_OBJECTS)  # requests leave cycles
    if platform.libc_ver()[0] == "glibc":
        # Left alone, it raises both as large blocks are freed, and each thread then keeps the most that it ever held.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 4 << 20)


def release_freed_memory() -> None:
    """Give the system what an unloaded model has left in the heap: its tokenizer, headers and programs."""
    gc.collect()
    trim_heap()
