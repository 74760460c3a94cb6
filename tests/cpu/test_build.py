"""`setup.py` builds the levels that the compiler can build, and the best of those is used."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from steelyard.backends.cpu import native
from steelyard.errors import BadUsage

ROOT = Path(__file__).parents[2]

# Stands for a compiler and its linker. It fails a command that matches $REFUSED, and writes any other to its output.
COMPILER = """#!/bin/sh
if echo "$*" | grep -Eq -- "$REFUSED"; then echo "error: refused" >&2; exit 1; fi
for word in "$@"; do [ "$last" = -o ] && echo "$*" > "$word"; last=$word; done
exit 0
"""
SETUP = """
import platform, runpy, sys, sysconfig

platform.machine = lambda: "{machine}"
sysconfig.get_platform = lambda: "{system}"
sys.argv = ["setup.py", "build_ext", "--inplace"]
runpy.run_path("setup.py")
"""


@pytest.fixture
def build(tmp_path):
    pytest.importorskip("setuptools")
    package = tmp_path / "steelyard/backends/cpu"
    package.mkdir(parents=True)
    shutil.copytree(ROOT / "src", tmp_path / "src", ignore=shutil.ignore_patterns("*.so", "*.c", "*.egg-info"))
    (tmp_path / "src/steelyard/backends/cpu/ops/ours.c").touch()
    shutil.copy(ROOT / "setup.py", tmp_path)
    (tmp_path / "setup.cfg").write_text("[options]\npackages = steelyard\n")
    (compiler := tmp_path / "cc").write_text(COMPILER)
    compiler.chmod(0o755)

    def run(refused, machine="x86_64", system="linux-x86_64"):
        """Each library's link command, by its level; None if the build failed."""
        environment = os.environ | {"CC": str(compiler), "LDSHARED": str(compiler), "REFUSED": refused}
        script = SETUP.format(machine=machine, system=system)
        result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True)
        if result.returncode:
            assert b"error: refused" in result.stderr, result.stderr
            return None
        return {path.name[1:].partition(".")[0]: path.read_text() for path in package.glob("*.so")}

    run.package = package
    return run


def test_a_level_that_the_compiler_lacks_is_left_out_and_its_old_library_removed(build):
    (build.package / "_avx512.abi3.so").write_text("of older sources")
    assert build("-mavx512bf16").keys() == {"portable", "avx2", "avx512bw", "avx512vnni"}


def test_a_developer_may_name_the_levels(build, monkeypatch):
    (build.package / "_avx512.abi3.so").write_text("of older sources")
    monkeypatch.setenv("STEELYARD_BUILD_LEVELS", "avx2")
    assert build("matches no command").keys() == {"portable", "avx2"}


@pytest.mark.parametrize("level", ["PORTABLE", "AVX2"])
def test_an_error_in_the_kernels_fails_the_build(build, level):
    assert build(f"LEVEL_{level} .*ours.c") is None


def test_a_universal_python_builds_each_level_for_its_own_architecture(build):
    for_both = "(-mavx|-march=)[^ ]*( -Werror|$)"  # a level's flags with no -arch after them
    built = build(for_both, "arm64", "macosx-10.13-universal2")
    assert built.keys() == set(native.LEVELS) and "-arch" not in built["portable"]
    assert "-arch arm64" in built["neon"] and "-arch x86_64" in built["avx2"]


def test_the_best_level_that_was_built_is_used(monkeypatch):
    monkeypatch.delenv(native.LEVEL_VARIABLE, raising=False)
    *slower, best = native.supported_levels()
    if not slower:
        pytest.skip("this CPU runs one level")
    find_spec = native.find_spec
    monkeypatch.setattr(native, "find_spec", lambda name: None if name.endswith(f"._{best}") else find_spec(name))
    assert native.chosen_level() == slower[-1]
    monkeypatch.setenv(native.LEVEL_VARIABLE, best)
    with pytest.raises(BadUsage, match="could not build it"):
        native.chosen_level()
