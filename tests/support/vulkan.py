"""Tests on a Vulkan device: when they run, and that the validation layers watch them.

This is a plugin that conftest.py also imports, so: PYTEST_DONT_REWRITE
"""

import functools
import os

import pytest

from steelyard.planner.devices import find_device
from steelyard.planner.options import Options

VULKAN = pytest.param("vulkan", marks=pytest.mark.vulkan)
# The tests that every back end shares are too large for a software device, so they take Vulkan only when asked.
IN_SHARED_TESTS = [VULKAN] if os.environ.get("STEELYARD_TEST_VULKAN") else []

os.environ.setdefault("VK_LOADER_LAYERS_ENABLE", "*validation")


@functools.cache
def why_no_vulkan():
    return "; ".join(find_device(Options(device="vulkan")).obstacles)


def pytest_runtest_setup(item):
    if item.get_closest_marker("vulkan") and why_no_vulkan():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(why_no_vulkan())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except Exception as error:
        is_shared = IN_SHARED_TESTS and item.path.parent.name != "vulkan"
        if is_shared and "the vulkan back end has no kernel" in str(error):
            pytest.skip(str(error).partition("\n")[0])
        raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """The layers write to standard output."""
    report = yield
    if report.when == "call" and report.passed and "Validation Error" in report.capstdout:
        report.outcome = "failed"
        report.longrepr = "the Vulkan validation layers found an error; see the output"
    return report
