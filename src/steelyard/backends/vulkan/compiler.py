"""Compilation of shaders from Slang to SPIR-V, into a disk cache.

The compiler is the library in the `slangpy` wheel. That package itself is never imported: it would bring a renderer,
and it gives out no SPIR-V.
"""

import ctypes
import hashlib
import importlib
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from steelyard.backends import abi, host_resources, step_table
from steelyard.backends.gpu.launch import Params
from steelyard.backends.vulkan.common import structs
from steelyard.backends.vulkan.features import PARAMETER_BYTES
from steelyard.backends.vulkan.launch import Shader
from steelyard.disk_cache import keep, recall

SOURCES = Path(__file__).parent  # shaders include one another by their paths from here

# Structs are laid out as C's are, and so as `ctypes` writes them. Optimizing is left to the driver.
_OPTIONS = ("-target", "spirv", "-O0", "-fvk-use-c-layout", "-capability", "spirv_1_6+vk_mem_model")
_SLANG_LANGUAGE = 1
_COMPUTE_STAGE = 6
_FOLDER = "shaders"

# A session of the compiler serves one thread, and starting it takes as long as a few shaders do.
_MOST_SESSIONS = 4
_SHADERS_A_SESSION = 6
_SESSION_BYTES = 512 << 20

_SLANG_TYPES = {
    "unsigned": "uint",
    "unsigned long long": "uint64_t",
    "unsigned short": "uint16_t",
    "unsigned char": "uint8_t",
    "void": "uint8_t",
}


@cache
def _library_path() -> Path:
    """Its name holds the compiler's version."""
    package = find_spec("slangpy")
    assert package and package.submodule_search_locations, "discovery has found the extra"
    return max(Path(package.submodule_search_locations[0]).glob("libslang-compiler.so*"))


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(_library_path()))
    library.spCreateSession.restype = ctypes.c_void_p
    library.spCreateCompileRequest.restype = ctypes.c_void_p
    library.spGetCompileRequestCode.restype = ctypes.c_void_p
    library.spGetDiagnosticOutput.restype = ctypes.c_char_p
    return library


def _slang_type(c_type: str) -> str:
    name = c_type.removeprefix("const ").rstrip("*")
    return _SLANG_TYPES.get(name, name) + "*" * c_type.count("*")


@cache
def _generated_header(params: type[Params]) -> str:
    """Declarations of what all shaders share, of a module's own structs and `CONSTANTS`, and of `p`."""
    assert ctypes.sizeof(params) <= PARAMETER_BYTES, f"{params.__name__} takes {ctypes.sizeof(params)} bytes"
    names = vars(importlib.import_module(params.__module__))
    classes = [found for found in names.values() if isinstance(found, type) and issubclass(found, abi.Struct)]
    declared = [each for each in classes if each is not abi.Struct and not issubclass(each, Params)]
    constants = structs.CONSTANTS | names.get("CONSTANTS", {})
    constants |= {member.name: member.value for enum in structs.ENUMS for member in enum}
    lines = [f"#define {name} {value}" for name, value in constants.items()]
    for struct in abi.in_order([*step_table.STRUCTS, *structs.STRUCTS, *declared, params]):
        fields = (f"{_slang_type(kind.name)} {field}{kind.suffix};" for field, kind in struct.c_types.items())
        lines.append(f"struct {struct.__name__} {{ {' '.join(fields)} }};")
    lines.append(f"[[vk::push_constant]] ConstantBuffer<{params.__name__}> p;")
    return "\n".join(lines)


def _source_path(params: type[Params]) -> Path:
    """The `.slang` beside the Python module that declares some parameters."""
    return Path(importlib.import_module(params.__module__).__file__ or "").with_suffix(".slang")


@cache
def _source_digest(path: Path) -> bytes:
    """A digest of a source file and of all that it includes."""
    text = path.read_text()
    included = (_source_digest(SOURCES / name) for name in re.findall(r'^#include "(.+)"', text, re.MULTILINE))
    return hashlib.sha256(text.encode() + b"".join(included)).digest()


def _preamble(shader: Shader, subgroup_size: int) -> str:
    defines = [(f"KERNEL_{shader.params.function}", 1), ("SUBGROUP", subgroup_size), *shader.defines]
    return "\n".join([_generated_header(shader.params), *(f"#define {name} {value}" for name, value in defines)])


@contextmanager
def _session() -> Iterator[ctypes.c_void_p]:
    session = ctypes.c_void_p(_library().spCreateSession(None))
    try:
        yield session
    finally:
        _library().spDestroySession(session)
        host_resources.trim_heap()


def _compile(session: ctypes.c_void_p, shader: Shader, preamble: str) -> bytes:
    slang = _library()
    request = ctypes.c_void_p(slang.spCreateCompileRequest(session))
    try:
        options = [option.encode() for option in (*_OPTIONS, "-I", str(SOURCES))]
        slang.spProcessCommandLineArguments(request, (ctypes.c_char_p * len(options))(*options), len(options))
        unit = slang.spAddTranslationUnit(request, _SLANG_LANGUAGE, b"shader")
        source = f'{preamble}\n#include "{_source_path(shader.params)}"\n'
        slang.spAddTranslationUnitSourceString(request, unit, b"generated.slang", source.encode())
        slang.spAddEntryPoint(request, unit, shader.params.function.encode(), _COMPUTE_STAGE)
        if slang.spCompile(request):
            messages = slang.spGetDiagnosticOutput(request).decode()
            raise RuntimeError(f"{shader.params.function} with {dict(shader.defines)} does not compile:\n{messages}")
        size = ctypes.c_size_t()
        code = slang.spGetCompileRequestCode(request, ctypes.byref(size))
        return ctypes.string_at(code, size.value)
    finally:
        slang.spDestroyCompileRequest(request)


def binaries(shaders: Iterable[Shader], subgroup_size: int) -> dict[Shader, bytes]:
    """Each distinct shader's SPIR-V, from the cache or compiled in parallel."""
    preambles = {shader: _preamble(shader, subgroup_size) for shader in dict.fromkeys(shaders)}
    keys = {
        shader: repr((_library_path().name, _OPTIONS, _source_digest(_source_path(shader.params)), preamble))
        for shader, preamble in preambles.items()
    }
    found = {shader: code for shader, key in keys.items() if (code := recall(_FOLDER, key))}
    missing = [shader for shader in keys if shader not in found]

    def compile_share(share: list[Shader]) -> None:
        with _session() as session:
            for shader in share:
                found[shader] = _compile(session, shader, preambles[shader])
                keep(_FOLDER, keys[shader], found[shader])

    if missing:
        wanted = min(_MOST_SESSIONS, -(-len(missing) // _SHADERS_A_SESSION), host_resources.available_threads())
        sessions = max(1, min(wanted, host_resources.available_memory() // _SESSION_BYTES))
        with ThreadPoolExecutor(sessions) as pool:
            list(pool.map(compile_share, (missing[first::sessions] for first in range(sessions))))
    return found
