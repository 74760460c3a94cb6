"""Builds the CPU kernels: the same sources, once for each level of instruction set.

The results are plain shared libraries for ctypes. They use nothing of Python's, so one wheel serves every version.
"""

import copy
import os
import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

KERNELS = Path("src/steelyard/backends/cpu/kernels")

# Without contraction the compiler cannot round one path of a kernel differently from another.
FLAGS = [
    "-std=gnu11",
    "-O3",
    "-g0",
    "-Wall",
    "-Wextra",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-wrapv",
    "-fvisibility=hidden",
    "-pthread",
]

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512BW = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
AVX512VNNI = [*AVX512BW, "-mavx512vnni"]
LEVELS: dict[str, list[str]] = {"portable": []}
if platform.machine() == "x86_64":
    LEVELS |= {"avx2": AVX2, "avx512bw": AVX512BW, "avx512vnni": AVX512VNNI, "avx512": [*AVX512VNNI, "-mavx512bf16"]}
elif platform.machine() in ("aarch64", "arm64"):
    LEVELS |= {"neon": ["-march=armv8.2-a+dotprod"]}


class BuildLevels(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or True

    def build_extension(self, ext: Extension) -> None:
        """Each level needs a folder of its own for its objects."""
        own = copy.copy(self)
        own.build_temp = str(Path(self.build_temp, ext.name))
        build_ext.build_extension(own, ext)


def library(level: str, flags: list[str]) -> Extension:
    return Extension(
        f"steelyard.backends.cpu._{level}",
        sources=sorted(map(os.fspath, KERNELS.glob("*.c"))),
        depends=["setup.py", *sorted(map(os.fspath, KERNELS.glob("*.h")))],
        define_macros=[(f"LEVEL_{level.upper()}", None)],
        extra_compile_args=FLAGS + flags,
        extra_link_args=["-pthread"],
        libraries=["m"],
        py_limited_api=True,
    )


setup(
    ext_modules=[library(level, flags) for level, flags in LEVELS.items()],
    cmdclass={"build_ext": BuildLevels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
