"""Splitting one test's cases between the tiers."""

import math
import os
import zlib
from collections import defaultdict

import pytest

EVERY_CASE = bool(os.environ.get("STEELYARD_TEST_EVERY_CASE"))  # run the sweeps that are too wide for CI


def slow_unless(is_fast, cases):
    """`cases` for `parametrize`, with those that `is_fast` rejects marked slow. A case of several values is a tuple."""
    marked = []
    for case in cases:
        values = case if isinstance(case, tuple) else (case,)
        marks = [] if is_fast(*values) else [pytest.mark.slow]
        marked.append(pytest.param(*values, marks=marks))
    return marked


def thinned_out(items):
    """The nightly tests, and three quarters of each sweep's slow cases that need no GPU, the same in every run."""
    sweeps = defaultdict(list)
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        if marks >= {"sweep", "slow"} and "cuda" not in marks:
            sweeps[item.function].append(item)
    left_out = {item for item in items if item.get_closest_marker("nightly")}
    for cases in sweeps.values():
        cases.sort(key=lambda item: zlib.crc32(item.name.encode()))  # so that no value of a parameter is favoured
        left_out.update(cases[math.ceil(len(cases) / 4) :])
    return left_out
