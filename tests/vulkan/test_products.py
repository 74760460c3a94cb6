"""The embedding and the matmuls against their reference twins, in every format and on both paths."""

from dataclasses import replace

import numpy as np
import pytest

from steelyard.backends.vulkan.formats import WEIGHT_FORMATS, repack
from steelyard.backends.vulkan.products import matmul, matvec
from steelyard.spec.ops import Rows
from steelyard.spec.weights import Linear
from support.rig import Rig
from support.tiers import slow_unless
from support.twins import step_of
from support.vulkan_products import assert_products, limits_for, only_buckets_of
from support.weights import ROTATED

pytestmark = pytest.mark.vulkan

FORMATS = [*WEIGHT_FORMATS, "MXFP4-packed"]


def normed(rig, width, rows=Rows.STEP):
    norm = replace(rig.norm(width, "BF16"), offset=0.5)
    return rig.record.normalize(rig.input(rig.rng.normal(0, 3, (513, width))), norm, rows)


def every_matmul(rig, format, width):
    """No size fills a block of rows, and later ops read what the first one's fused norm wrote."""
    x = normed(rig, width)
    linears = [rig.linear(35, width, format, "F32"), rig.linear(64, width, format), rig.linear(9, width, format, "F16")]
    projected = rig.record.project(x, *linears)
    gated = rig.record.gated_linear(x, rig.linear(40, width, format, "BF16"), rig.linear(40, width, format, "F32"))
    residual = rig.input(rig.rng.normal(0, 1, (513, 24)))
    rig.record.linear_add(residual, x, rig.linear(24, width, format))
    return [*projected, gated, residual]


@pytest.mark.parametrize("rows", [1, pytest.param(17, marks=[pytest.mark.slow, pytest.mark.nightly])])
@pytest.mark.sweep
@pytest.mark.parametrize("format", slow_unless(lambda format: format == "Q6_K", FORMATS))
def test_each_format_is_decoded(format, rows, monkeypatch):
    monkeypatch.setattr(repack, "PIECE_BYTES", 30_000)
    rig = Rig()
    table = rig.matrix([513, 512], format)
    x = rig.record.normalize(rig.record.embed(table) if format not in ROTATED else rig.noise(512), rig.norm(512))
    assert_products(rig, rig.record.project(x, Linear(table)), [rows])


def test_every_matmul():
    rig = Rig()
    assert_products(rig, every_matmul(rig, "Q4_K", 256), [3])


@pytest.mark.slow
@pytest.mark.nightly
@pytest.mark.parametrize("plain", ["", "1"])
@pytest.mark.parametrize(
    ("format", "width"),
    [
        ("F32", 72),
        ("BF16", 9000),
        ("Q8_0", 96),
        ("Q5_K", 4864),
        ("IQ4_NL", 24_608),
        ("R4", 96),
        ("R4", 4800),
        ("R8", 384),
    ],
)
def test_every_matmul_at_awkward_widths(format, width, plain, monkeypatch):
    monkeypatch.setenv("STEELYARD_VULKAN_PLAIN", plain)
    rig = Rig()
    assert_products(rig, every_matmul(rig, format, width), [1, 2, 11, 70])


@pytest.mark.parametrize("plain", [pytest.param("", marks=[pytest.mark.slow, pytest.mark.nightly]), "1"])
def test_a_rotated_gate_on_both_paths(plain, monkeypatch):
    monkeypatch.setenv("STEELYARD_VULKAN_PLAIN", plain)
    rig = Rig()
    gated = rig.record.gated_linear(normed(rig, 160), rig.linear(72, 160, "R4"), rig.linear(72, 160, "R4"))
    assert_products(rig, [gated], [1, 40])


@pytest.mark.slow
@pytest.mark.nightly
@pytest.mark.parametrize("place", range(len(matmul.WIDE_TILINGS)))
def test_each_tiling_that_the_device_takes(place, monkeypatch):
    def tiling_at_place(ctx, *_):
        tilings = matmul.tilings_for(ctx.features)
        return tilings[place] if place < len(tilings) else pytest.skip("the device takes fewer tilings")

    monkeypatch.setattr(matmul, "choose_tiling", tiling_at_place)
    rig = Rig()
    assert_products(rig, every_matmul(rig, "Q8_0", 160), [150])


@pytest.mark.slow
@pytest.mark.nightly
def test_a_workgroup_makes_several_passes(monkeypatch):
    monkeypatch.setattr(matvec, "choose_sharing", lambda *_: matvec.Sharing(64, lanes=16, passes=3))
    rig = Rig()
    assert_products(rig, rig.record.project(normed(rig, 1280), rig.linear(50, 1280, "Q4_K")), [1])


@pytest.mark.slow
@pytest.mark.nightly
@pytest.mark.parametrize("formats", [("Q4_K", "Q6_K", "Q4_K"), ("BF16", "Q8_0", "F32")])
def test_formats_mix_within_one_op(formats):
    rig = Rig()
    x = normed(rig, 256)
    projected = rig.record.project(x, *(rig.linear(24, 256, format) for format in formats))
    gated = rig.record.gated_linear(x, *(rig.linear(24, 256, format, "F32") for format in formats[:2]))
    assert_products(rig, [*projected, gated], [1, 4, 17])


@pytest.mark.slow
@pytest.mark.nightly
def test_the_head_takes_the_output_rows():
    rig = Rig()
    logits = rig.record.project(normed(rig, 64, Rows.OUTPUT), rig.linear(515, 64, "Q8_0"))
    assert_products(rig, logits, [1, 5, 20])


@pytest.mark.slow
@pytest.mark.nightly
def test_inputs_of_any_size_keep_their_precision_and_nan_spoils_its_own_row():
    rig = Rig()
    values = rig.rng.normal(0, 1, (513, 64)) * 10.0 ** rig.rng.integers(-15, 15, (513, 1))
    x = rig.input(values)
    (out,) = rig.record.project(x, rig.linear(16, 64, "Q8_0"))
    assert_products(rig, [out], [1, 4, 20])

    rig = Rig()
    for rows in (4, 20):
        values[step_of(rows).spans[0].tokens[2], 5] = np.nan
    (out,) = rig.record.project(rig.input(values), rig.linear(16, 64, "Q8_0"))
    with only_buckets_of([4, 20]), rig.open("vulkan", [out], limits_for([4, 20])) as backend:
        for rows in (4, 20):
            backend.run(step_of(rows))
            spoilt = np.isnan(values[step_of(rows).spans[0].tokens]).any(1)
            np.testing.assert_array_equal(np.isnan(backend.read(out, rows)).all(1), spoilt)
