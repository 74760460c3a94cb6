"""The native libraries, one for each level of instruction set, and the choice between them."""

import ctypes
import errno
import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_double, c_int, c_size_t, c_void_p
from importlib.util import find_spec
from typing import Any

from steelyard.errors import BadUsage, Refused

LEVELS = ("portable", "neon", "avx2", "avx512bw", "avx512vnni", "avx512")  # slowest first
LEVEL_VARIABLE = "STEELYARD_CPU_LEVEL"

# Result, then arguments.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "runs_level": (c_bool, c_char_p),
    "pool_open": (c_void_p, c_int),
    "pool_close": (None, c_void_p),
    "find_format": (c_void_p, c_char_p),
    "repack": (None, c_void_p, c_int, c_int, c_int, c_int, c_void_p, c_size_t),
    "run_step": (c_int, c_void_p, c_void_p, c_int, c_int),
    "probe_reading": (c_double, c_void_p, c_void_p, c_size_t, c_int, c_int),
    "probe_arithmetic": (c_double, c_void_p, c_int, c_int),
}


@functools.cache
def library(level: str) -> ctypes.CDLL:
    """Calls into it release the GIL. It has no state of its own, so any number of back ends can share it."""
    spec = find_spec(f"{__package__}._{level}")
    if spec is None or spec.origin is None:
        raise Refused(
            f"the cpu back end's {level} kernels are not built: install steelyard with pip, "
            "or run `python setup.py build_ext --inplace` in a checkout"
        )
    loaded = ctypes.CDLL(spec.origin, use_errno=True)
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


def supported_levels() -> list[str]:
    """The levels that this CPU runs, slowest first."""
    return [level for level in LEVELS if library("portable").runs_level(level.encode())]


def chosen_level() -> str:
    """The fastest level, unless the environment forces one."""
    supported = supported_levels()
    level = os.environ.get(LEVEL_VARIABLE) or supported[-1]
    if level not in supported:
        problem = "this CPU lacks those instructions" if level in LEVELS else "there is no such level"
        raise BadUsage(f"{LEVEL_VARIABLE} is {level!r}, but {problem}; it runs {', '.join(supported)}")
    return level


@contextmanager
def thread_pool(kernels: ctypes.CDLL, threads: int) -> Iterator[int]:
    """The address of a pool of `threads` threads, counting the one that calls into it."""
    if threads < 1:
        raise BadUsage(f"the cpu back end needs at least one thread, not {threads}")
    pool = kernels.pool_open(threads)
    if not pool:
        raise Refused(f"cannot start {threads} threads: {os.strerror(ctypes.get_errno() or errno.ENOMEM)}")
    try:
        yield pool
    finally:
        kernels.pool_close(pool)
