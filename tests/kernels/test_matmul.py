"""Embedding, norm and matmul kernels against their reference twins."""

import numpy as np
import pytest

from steelyard.backends.cpu.supports import MATRIX
from steelyard.backends.step import Span, Step
from steelyard.spec.ops import Rows
from steelyard.spec.weights import Linear, RmsNorm
from support.packed import ALL_KINDS, KINDS, random_packed
from support.rig import Rig
from support.tiers import slow_unless
from support.twins import LIMITS, TOLERANCE, assert_twins, error, step_of
from support.weights import (
    GGUF_FORMATS,
    RARER_GGUF_FORMATS,
    ROTATED,
    SCALES,
    format_named,
    random_stored,
    stored,
    values_of,
)


def test_these_tests_cover_every_format_that_the_cpu_runs():
    """With tests/cpu/test_formats.py, which has the rarer ones."""
    assert {*GGUF_FORMATS, *RARER_GGUF_FORMATS, *ROTATED} == MATRIX.formats
    only_in_gguf = {"SCALED_NVFP4"}  # tests/formats/test_nvfp4_gguf.py
    assert {kind.partition("-")[0] for kind in ALL_KINDS} | only_in_gguf == MATRIX.packed.keys()


def widths(format):
    if format in KINDS:
        return [448]
    return [256, 1280] if format_named(format).block == 256 else [96, 576, 960]


MATMUL_CASES = [(format, width) for format in [*GGUF_FORMATS, *KINDS] for width in widths(format)]


@pytest.mark.sweep
@pytest.mark.parametrize(("format", "width"), slow_unless(lambda format, width: width < 500, MATMUL_CASES))
def test_every_matmul_equals_its_twin(kernels, format, width):
    rig = Rig()
    record = rig.record
    x = record.normalize(rig.input(rig.rng.normal(0, 3, (513, width))), rig.norm(width))
    linears = [
        rig.linear(136 if format in KINDS else 131, width, format, "F32"),
        rig.linear(64, width, format),
        rig.linear(40, width, format, "BF16"),
    ]
    projected = record.project(x, *linears)
    gated = record.gated_linear(x, rig.linear(200, width, format, "F16"), rig.linear(200, width, format, "F32"))
    residual = rig.input(rig.rng.normal(0, 1, (513, 88)))
    record.linear_add(residual, x, rig.linear(88, width, format, "F32"))
    assert_twins(rig, kernels, [x, *projected, gated, residual])


@pytest.mark.parametrize("format", GGUF_FORMATS)
def test_a_tied_table_serves_the_embedding_and_the_head(kernels, format):
    rig = Rig()
    width = widths(format)[-1]
    table = rig.weight([515, width], format, random_stored(rig.rng, (515, width), format, 0.05))
    residual = rig.record.embed(table)
    normed = rig.record.normalize(residual, rig.norm(width, "BF16"), Rows.OUTPUT)
    assert_twins(rig, kernels, [residual, *rig.record.project(normed, Linear(table))])


@pytest.mark.parametrize(
    "formats", [("Q4_K", "Q5_0", "Q6_K"), ("BF16", "Q8_0", "F16"), ("F32", "BF16", "Q5_K"), ("AWQ", "FP8", "IQ4_XS")]
)
def test_formats_mix_within_one_op(kernels, formats):
    rig = Rig()
    x = rig.record.normalize(rig.input(rig.rng.normal(0, 1, (513, 4864))), rig.norm(4864, "F16"))
    projected = rig.record.project(x, *(rig.linear(72, 4864, format) for format in formats))
    gated = rig.record.gated_linear(x, *(rig.linear(136, 4864, format) for format in formats[:2]))
    assert_twins(rig, kernels, [*projected, gated], [1, 8, 17, 65])


@pytest.mark.parametrize("format", sorted(SCALES))
def test_each_group_takes_its_own_scale(kernels, format):
    """Gaussian weights would hide a neighbour's scale; here neighbouring blocks differ a hundredfold."""
    rig = Rig()
    block = format_named(format)
    blocks = random_stored(rig.rng, (64, 1024), format).reshape(64, -1, block.block_bytes)
    large = random_stored(rig.rng, (64, 1024), format, 128).reshape(blocks.shape)
    blocks[0::2, 1::2] = large[0::2, 1::2]
    blocks[1::2, 0::2] = large[1::2, 0::2]
    swapped = blocks.copy()
    for offset in SCALES[format]:
        swapped[:, [0, 1], offset : offset + 2] = blocks[:, [1, 0], offset : offset + 2]

    norm = RmsNorm(rig.weight([1024], "F32", stored(np.ones(1024), "F32")), 1e-5)
    x = rig.record.normalize(rig.input(rig.rng.normal(0, 1, (513, 1024))), norm)
    right, wrong = rig.record.project(x, *(Linear(rig.weight([64, 1024], format, data)) for data in (blocks, swapped)))
    with rig.open(kernels, [x, right, wrong], LIMITS) as backend:
        for rows in (1, 8, 65):
            backend.run(step_of(rows))
            expected = backend.read(x, rows) @ values_of(blocks.reshape(64, -1), format).T
            assert error(backend.read(right, rows), expected) < TOLERANCE
            assert error(backend.read(wrong, rows), expected) > 5 * TOLERANCE


@pytest.mark.cuda
@pytest.mark.parametrize("size", [1e-3, 1, 1e3])
@pytest.mark.parametrize("format", ["Q4_K", "Q5_K"])
def test_gemv_loses_no_precision_to_subnormal_codes(format, size):
    rig = Rig()
    data = random_stored(rig.rng, (72, 4608), format)
    norm = RmsNorm(rig.weight([4608], "F32", stored(size * rig.rng.lognormal(-1, 1, 4608), "F32")), 1e-5)
    x = rig.record.normalize(rig.input(rig.rng.normal(0, 1, (513, 4608))), norm)
    (out,) = rig.record.project(x, Linear(rig.weight([72, 4608], format, data)))
    with rig.open("cuda", [x, out], LIMITS) as backend:
        backend.run(step_of(1))
        assert error(backend.read(out, 1), backend.read(x, 1) @ values_of(data, format).T) < 2e-3


@pytest.mark.parametrize("kind", KINDS)
def test_the_twin_unpacks_what_was_packed(kind):
    rig = Rig()
    tensors, values = random_packed(rig.rng, (264, 320), kind)
    data = np.frombuffer(b"".join(part.tobytes() for part in tensors.values()), np.uint8)
    (out,) = rig.record.project(rig.input(np.eye(320)), Linear(rig.weight([264, 320], kind, data)))
    with rig.open("reference", [out], LIMITS) as twin:
        twin.run(Step(1, [Span(range(320), 0, range(10))], []))
        np.testing.assert_allclose(twin.read(out, 320).T, values, rtol=1e-6)
