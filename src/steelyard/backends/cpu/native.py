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

from steelyard.backends.cpu import header
from steelyard.errors import BadUsage, Refused

LEVELS = ("portable", "neon", "avx2", "avx512bw", "avx512vnni", "avx512")  # slowest first
LEVEL_VARIABLE = "STEELYARD_CPU_LEVEL"

_HOW_TO_BUILD = "install steelyard with pip, or run `python setup.py build_ext --inplace` in a checkout"

# The exported functions other than ops: the type of the result, then those of the arguments.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "runs_level": (c_bool, c_char_p),
    "pool_open": (c_void_p, c_int),
    "pool_close": (None, c_void_p),
    "find_format": (c_void_p, c_char_p),
    "repack": (None, c_void_p, c_int, c_int, c_int, c_int, c_void_p, c_size_t),
    "plane_bytes_of": (c_size_t, c_void_p),
    "decode_stored": (None, c_void_p, c_void_p, c_int, c_void_p),
    "run_step": (c_int, c_void_p, c_void_p, c_int, c_int),
    "moe_worker_open": (c_void_p, c_void_p),
    "moe_worker_wake": (None, c_void_p),
    "moe_worker_close": (None, c_void_p),
    "recurrence_strip": (c_int,),
    "probe_reading": (c_double, c_void_p, c_void_p, c_size_t, c_int, c_int),
    "probe_arithmetic": (c_double, c_void_p, c_int, c_int),
}


def _built(level: str) -> str | None:
    """The path of a level's library. `setup.py` leaves out a level that the compiler does not know."""
    spec = find_spec(f"{__package__}._{level}")
    return spec.origin if spec else None


@functools.cache
def library(level: str) -> ctypes.CDLL:
    """One level's kernels. Calls release the GIL, and the library has no state, so back ends can share it."""
    path = _built(level)
    if path is None:
        raise Refused(f"the cpu back end's {level} kernels are not built: {_HOW_TO_BUILD}")
    loaded = ctypes.CDLL(path, use_errno=True)
    if _digest_of(loaded) != header.digest():
        raise Refused(f"the cpu back end's kernels in {path} were built from other sources than these: {_HOW_TO_BUILD}")
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype = result
        function.argtypes = arguments
    return loaded


def _digest_of(loaded: ctypes.CDLL) -> str | None:
    """The digest of the structs that a library was built with, if it reports one."""
    if not hasattr(loaded, "abi_digest"):
        return None
    loaded.abi_digest.restype = c_char_p
    return loaded.abi_digest().decode()


def _runs(level: str) -> bool:
    return library("portable").runs_level(level.encode())


def supported_levels() -> list[str]:
    """The levels that this CPU runs and that were built, slowest first."""
    return [level for level in LEVELS if _runs(level) and _built(level)]


def chosen_level() -> str:
    """The fastest level, unless the environment forces one."""
    supported = supported_levels()
    level = os.environ.get(LEVEL_VARIABLE) or supported[-1]
    if level not in supported:
        if level not in LEVELS:
            problem = "there is no such level"
        elif _runs(level) and not _built(level):
            problem = "the compiler that installed Steelyard could not build it"
        else:
            problem = "this CPU lacks those instructions"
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
