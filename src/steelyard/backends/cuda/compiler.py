"""Compilation of kernels. They are C++ templates: NVRTC instantiates those that a program needs, into a disk cache."""

import hashlib
import importlib
import os
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

from cuda.bindings import nvrtc
from cuda.core import Program, ProgramOptions

from steelyard.backends import abi, host_resources, step_table
from steelyard.backends.cuda.common import structs
from steelyard.backends.cuda.launch import Instantiation, Params
from steelyard.backends.cuda.tensor_map import TensorMap
from steelyard.disk_cache import remembered

_BYTES_A_COMPILE = 256 << 20  # NVRTC takes 150 MiB for a large kernel

SOURCES = Path(__file__).parent  # kernels include one another by their paths from here

_PDL_FROM = 90  # programmatic dependent launch came with Hopper; tests raise this to get the path of older cards
_HOPPER = "sm_90"


class Binary(NamedTuple):
    symbol: bytes
    cubin: bytes
    pdl: bool  # its code waits for the previous kernel, so it is launched before that one has ended


def _has_pdl(arch: str) -> bool:
    return int(arch.removeprefix("sm_")) >= _PDL_FROM


def is_hopper(arch: str) -> bool:
    """Whether kernels may use common/hopper.cuh. No later card has its wgmma."""
    return arch == _HOPPER and _has_pdl(arch)


def source_path(module: str) -> Path:
    """The `.cuh` beside a Python module."""
    return SOURCES.joinpath(*module.removeprefix(f"{__package__}.").split(".")).with_suffix(".cuh")


@cache
def _generated_header(module: str) -> str:
    """Declarations of what all kernels share, and of a module's own structs and `CONSTANTS`."""
    names = vars(importlib.import_module(module))
    classes = [found for found in (*structs.STRUCTS, *names.values()) if isinstance(found, type)]
    declared = [each for each in classes if issubclass(each, abi.Struct) and each is not abi.Struct]
    return abi.header(
        structs=[*step_table.STRUCTS, TensorMap, *(each for each in declared if not issubclass(each, Params))],
        enums=structs.ENUMS,
        constants=structs.CONSTANTS | names.get("CONSTANTS", {}),
        language="cuda",
    )


def _translation_unit(kernel: Instantiation, arch: str) -> str:
    included = source_path(kernel.module).relative_to(SOURCES).as_posix()
    return f'{_generated_header(kernel.module)}#define HAS_PDL {int(_has_pdl(arch))}\n#include "{included}"\n'


def compile_kernel(kernel: Instantiation, arch: str) -> Binary:
    target = f"{arch}a" if is_hopper(arch) else arch  # with the instructions that only this architecture has
    options = ProgramOptions(
        arch=target, std="c++17", include_path=str(SOURCES), device_as_default_execution_space=True
    )
    program = Program(_translation_unit(kernel, arch), "c++", options)
    compiled = program.compile("cubin", name_expressions=[kernel.expression])
    symbol = compiled.symbol_mapping[kernel.expression]
    return Binary(symbol, bytes(compiled.code), _waits(_ptx(program), symbol))


def _ptx(program: Program) -> bytes:
    """The PTX from which a program's cubin was assembled."""
    status, size = nvrtc.nvrtcGetPTXSize(program.handle)
    ptx = b" " * size
    if status or nvrtc.nvrtcGetPTX(program.handle, ptx)[0]:
        raise RuntimeError("NVRTC gave no PTX for a kernel that it compiled")
    return ptx


def _waits(ptx: bytes, symbol: bytes) -> bool:
    """Whether one kernel calls `pdl_wait`, which is always inlined. The PTX may hold its file's other kernels too."""
    start = ptx.index(b".entry " + symbol + b"(")
    body = ptx[start + 1 :].partition(b".entry ")[0]
    return b"griddepcontrol.wait" in body


@cache
def _source_digest(path: Path) -> bytes:
    """A digest of a source file and of all that it includes."""
    text = path.read_text()
    included = (_source_digest(SOURCES / name) for name in re.findall(r'^#include "(.+)"', text, re.MULTILINE))
    return hashlib.sha256(text.encode() + b"".join(included)).digest()


def _cached(kernel: Instantiation, arch: str) -> Binary:
    def make() -> bytes:
        binary = compile_kernel(kernel, arch)
        return b"%d\n%b\n%b" % (binary.pdl, binary.symbol, binary.cubin)

    sources = _source_digest(source_path(kernel.module))
    key = repr((nvrtc.nvrtcVersion(), sources, _translation_unit(kernel, arch), kernel.expression, arch))
    pdl, symbol, cubin = remembered("kernels", key, make).split(b"\n", 2)
    return Binary(symbol, cubin, pdl == b"1")


def binaries(kernels: Iterable[Instantiation], arch: str) -> dict[Instantiation, Binary]:
    """Each distinct kernel's binary, from the cache or compiled in parallel."""
    wanted = list(dict.fromkeys(kernels))
    room = host_resources.available_memory() // _BYTES_A_COMPILE  # little, on a host that is full of offloaded weights
    with ThreadPoolExecutor(max(1, min(16, os.cpu_count() or 1, room))) as pool:
        compiled = dict(zip(wanted, pool.map(lambda kernel: _cached(kernel, arch), wanted), strict=True))
    host_resources.trim_heap()
    return compiled
