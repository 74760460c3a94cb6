"""Builds the CPU kernels: the same sources, once for each level of instruction set.

The results are plain shared libraries for ctypes. They use nothing of Python's, so one wheel serves every version.
"""

import copy
import os
import platform
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

SOURCES = Path("src")
KERNELS = SOURCES / "steelyard/backends/cpu"

# Without contraction the compiler cannot round one path of a kernel differently from another.
FLAGS = [
    "-std=gnu11",
    "-O3",
    "-g0",
    "-Wall",
    "-Wextra",
    "-Wno-unused-parameter",  # tasks and decoders share their signatures
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-wrapv",
    "-fvisibility=hidden",
    "-pthread",
]

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512BW = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
AVX512VNNI = [*AVX512BW, "-mavx512vnni"]


class Level(NamedTuple):
    architecture: str
    flags: list[str]
    probe: str  # C that uses the level's newest instruction, and none of our code


def x86(flags: list[str], vector: str, expression: str) -> Level:
    return Level("x86_64", flags, f"#include <immintrin.h>\n{vector} probe({vector} x) {{ return {expression}; }}\n")


# Besides `portable`, which every compiler must build.
LEVELS = {
    "avx2": x86(AVX2, "__m256", "_mm256_fmadd_ps(x, x, x)"),
    "avx512bw": x86(AVX512BW, "__m512i", "_mm512_maddubs_epi16(x, x)"),
    "avx512vnni": x86(AVX512VNNI, "__m512i", "_mm512_dpbusd_epi32(x, x, x)"),
    "avx512": x86(
        [*AVX512VNNI, "-mavx512bf16"],
        "__m512",
        '({ __asm__("tilerelease"); _mm512_dpbf16_ps(x, (__m512bh)x, (__m512bh)x); })',  # the assembler must know AMX
    ),
    "neon": Level(
        "arm64",
        ["-march=armv8.2-a+dotprod"],
        "#include <arm_neon.h>\nint32x4_t probe(int32x4_t sum, int8x16_t x) { return vdotq_s32(sum, x, x); }\n",
    ),
}


class Library(Extension):
    """One level's kernels. `target` goes to the linker as well as to the compiler."""

    def __init__(self, level: str, flags: Sequence[str] = (), target: Sequence[str] = (), probe: str = "") -> None:
        super().__init__(
            f"steelyard.backends.cpu._{level}",
            sources=sorted(map(os.fspath, KERNELS.glob("*/*.c"))),
            depends=["setup.py", *sorted(map(os.fspath, KERNELS.glob("*/*.h")))],
            include_dirs=[os.fspath(KERNELS)],
            define_macros=[(f"LEVEL_{level.upper()}", None)],
            extra_compile_args=[*FLAGS, *flags, *target],
            extra_link_args=["-pthread", *target],
            libraries=["m"],
            py_limited_api=True,
        )
        self.level = level
        self.probe = probe


def libraries() -> Iterator[Library]:
    """A universal2 Python compiles for two architectures at once, unless it is given one. A level suits one."""
    yield Library("portable")
    universal = sysconfig.get_platform().endswith("universal2")
    machine = platform.machine().replace("aarch64", "arm64")
    for name, level in LEVELS.items():
        if universal:
            yield Library(name, level.flags, ["-arch", level.architecture], level.probe)
        elif level.architecture == machine:
            yield Library(name, level.flags, probe=level.probe)


def wanted_levels() -> list[str]:
    """All of them, unless a developer names a few for a quicker build."""
    names = os.environ.get("STEELYARD_BUILD_LEVELS", "").split() or list(LEVELS)
    if unknown := [name for name in names if name not in LEVELS]:
        sys.exit(f"STEELYARD_BUILD_LEVELS names {', '.join(unknown)}; it may name {', '.join(LEVELS)}")
    return names


def write_headers(folder: Path) -> list[Path]:
    """Generate the headers from the structs in Python. An unchanged one keeps its date, which spares a rebuild."""
    sys.path.insert(0, os.fspath(SOURCES.resolve()))
    from steelyard.backends.cpu.header import headers  # it needs only the standard library

    folder.mkdir(parents=True, exist_ok=True)
    paths = []
    for name, text in headers().items():
        path = folder / name
        if not path.exists() or path.read_text() != text:
            path.write_text(text)
        paths.append(path)
    return paths


class BuildLevels(build_ext):
    """Leaves out a level whose probe does not compile. An error in the kernels themselves fails the build."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or True

    def run(self) -> None:
        self.left_out: list[Library] = []
        super().run()
        self.remove_stale()  # in the source tree, for a build in place

    def build_extensions(self) -> None:
        wanted = wanted_levels()
        for ext in self.extensions:
            if ext.probe and ext.level not in wanted:
                self.left_out.append(ext)
            elif ext.probe and not self.compiles_probe(ext):
                self.warn(f"leaving out {ext.name}: this compiler lacks its instructions")
                self.left_out.append(ext)
        for ext in self.left_out:
            self.extensions.remove(ext)
        self.remove_stale()
        generated = Path(self.build_temp, "generated").resolve()
        headers = write_headers(generated)
        for ext in self.extensions:
            ext.include_dirs.append(os.fspath(generated))
            ext.depends += map(os.fspath, headers)
        super().build_extensions()

    def remove_stale(self) -> None:
        """What another compiler built of a level that is left out may be of older sources, and would be loaded."""
        for ext in self.left_out:
            Path(self.get_ext_fullpath(ext.name)).unlink(missing_ok=True)

    def compiles_probe(self, ext: Library) -> bool:
        with TemporaryDirectory() as folder:
            source = Path(folder, "instructions.c")
            source.write_text(ext.probe)
            # An older compiler would take an intrinsic that it does not know for a function.
            flags = [*ext.extra_compile_args, "-Werror=implicit-function-declaration"]
            try:
                self.compiler.compile([os.fspath(source)], output_dir=folder, extra_postargs=flags)
            except CompileError:
                return False
        return True

    def build_extension(self, ext: Extension) -> None:
        """Build one level, with a folder of its own for its objects."""
        command = copy.copy(self)
        command.build_temp = str(Path(self.build_temp, ext.name))
        build_ext.build_extension(command, ext)


setup(
    ext_modules=list(libraries()),
    cmdclass={"build_ext": BuildLevels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
