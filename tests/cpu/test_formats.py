"""The rarer formats on `cpu`, against the reference decoders, which tests/formats checks."""

import functools
from dataclasses import replace

import numpy as np
import pytest

from steelyard.backends.cpu.registry import CpuRegistry
from steelyard.backends.reference.decode import unpack
from steelyard.backends.step import Span, Step
from steelyard.spec.formats import DTYPES, F16, FP8, packings
from steelyard.spec.program import Program
from steelyard.spec.state import Limits, pages_for
from steelyard.spec.weights import Axis, Linear
from support.packed import RARER_KINDS
from support.rig import Rig
from support.tiers import slow_unless
from support.twins import TOLERANCE, assert_twins, error, random_scores, record_experts
from support.weights import RARER_GGUF_FORMATS, format_named, random_stored, values_of

FORMATS = [*RARER_GGUF_FORMATS, *RARER_KINDS]


def run(backend, out, tokens):
    backend.run(Step(0, [Span(tokens, 0, range(pages_for(len(tokens))))], []))
    return backend.read(out, len(tokens))


def opened(rig, out, rows):
    return rig.open("cpu", [out], Limits(rows, 1, rows, 1), threads=1)


@functools.cache
def random_matrix(format, rows):
    """Neighbouring blocks differ sixteenfold."""
    rng = np.random.default_rng(0)
    block = format_named(format)
    width = 512 + block.block
    blocks = random_stored(rng, (rows, width), format).reshape(-1, block.block_bytes)
    blocks[::2] = random_stored(rng, (rows, width), format, 16).reshape(blocks.shape)[::2]
    if format == "NVFP4":  # it has a scale for each run, and any byte is one
        blocks[:, :4] = rng.integers(0, 256, (len(blocks), 4))
    data = blocks.reshape(rows, -1)
    return data, values_of(data, format)


@pytest.mark.parametrize("format", RARER_GGUF_FORMATS)
def test_an_embedding_gives_every_stored_value_exactly(level, format):
    rows = 301  # enough to meet every entry of the largest grid
    data, values = random_matrix(format, rows)
    rig = Rig()
    out = rig.record.embed(rig.weight(values.shape, format, data))
    with opened(rig, out, rows) as backend:
        np.testing.assert_array_equal(run(backend, out, range(rows)), values)


@pytest.mark.parametrize("kind", ["FP8", *(kind for kind in RARER_KINDS if not kind.startswith("GPTQ"))])
def test_a_packed_embedding_gives_its_values(kind):
    rig = Rig()
    table = rig.matrix([75, 320], kind)
    values = unpack(rig.data[table], table, rig.formats[table])
    out = rig.record.embed(table)
    with opened(rig, out, 75) as backend:
        np.testing.assert_allclose(run(backend, out, range(75)), values, atol=1e-6 * abs(values).max())


@pytest.mark.parametrize("format", FORMATS)
def test_a_matmul_reads_each_weight_and_a_rows_bits_do_not_depend_on_its_batch(level, format):
    """Rows of the identity give single weights, so a neighbour's scale or code cannot hide in a sum."""
    rig = Rig()
    if format in RARER_KINDS:
        matrix = rig.matrix([72 if format.startswith("GPTQ") else 75, 320], format)
        values = unpack(rig.data[matrix], matrix, rig.formats[matrix])
    else:
        data, values = random_matrix(format, 75)
        matrix = rig.weight(values.shape, format, data)
    width = values.shape[1]
    dense = np.concatenate([rig.rng.normal(0, 1, (5, width)), np.ones((1, width))])
    (out,) = rig.record.project(rig.input(np.concatenate([dense, np.eye(width)])), Linear(matrix))
    with opened(rig, out, len(dense) + width) as backend:
        found = run(backend, out, range(len(dense) + width)).copy()
        for row in range(len(dense)):
            np.testing.assert_array_equal(run(backend, out, [row])[0], found[row])
    assert error(found[: len(dense)], dense @ values.T) < TOLERANCE
    np.testing.assert_allclose(found[len(dense) :], values.T, rtol=1e-4, atol=1e-5 * abs(values).max())


def test_a_grids_tall_tiles_give_the_bits_of_short_ones(level):
    """The first matrix decides the tiles, so the others, in any format, get tall ones too."""
    rig = Rig()
    x = rig.input(rig.rng.normal(0, 1, (300, 256)))
    outs = rig.record.project(x, *(rig.linear(72, 256, format) for format in ("IQ2_S", "Q4_K", "BF16")))
    outs = [*outs, rig.record.gated_linear(x, rig.linear(136, 256, "IQ3_S"), rig.linear(136, 256, "FP8"))]
    with rig.open("cpu", outs, Limits(300, 1, 300, 1), threads=1) as backend:
        for out in outs:
            short = [run(backend, out, range(first, first + 60)).copy() for first in range(0, 300, 60)]
            np.testing.assert_array_equal(run(backend, out, range(300)), np.concatenate(short))


@pytest.mark.parametrize("format", ["IQ3_XXS", "IQ2_S", "IQ3_S", "MXFP4"])
@pytest.mark.parametrize("byte", [0x00, 0xFF])
def test_the_largest_codes_do_not_overflow_16_bit_sums(level, format, byte):
    block = format_named(format)
    data = random_stored(np.random.default_rng(0), (32, block.block), format)
    data[:, 2:] = byte if format != "MXFP4" else byte & 0x77
    rig = Rig()
    x = np.array([[1], [-1]]).repeat(block.block, 1)
    (out,) = rig.record.project(rig.input(x), Linear(rig.weight([32, block.block], format, data)))
    with opened(rig, out, 2) as backend:
        assert error(run(backend, out, [0, 1]), x @ values_of(data, format).T) < 1e-3


@pytest.mark.parametrize("format", slow_unless(lambda format: "FP4" in format, FORMATS))
def test_experts_equal_the_twin(format):
    rig = Rig()
    out = record_experts(rig, format, Axis("experts", 3), random_scores(rig, 3), 2, fused=len(format) % 2 == 0)
    assert_twins(rig, "cpu", [out], [1, 7])


@pytest.mark.parametrize("kind", ["INT4-zeros", "NVFP4-packed"])
def test_scales_follow_a_matrix_that_is_loaded_in_several_pieces(kind):
    rig = Rig()
    matrix = rig.matrix([1100, 1024], kind)
    (out,) = rig.record.project(rig.input(rig.rng.normal(0, 1, (513, 1024))), Linear(matrix))
    assert_twins(rig, "cpu", [out], [3])


def test_gpt_oss_blocks_are_the_same_bytes_as_compressed_tensors():
    rig = Rig()
    out = record_experts(rig, "MXFP4-packed", Axis("experts", 3), random_scores(rig, 3), 2, 96, 160, fused=True)
    rig.formats |= {weight: packings.mxfp4_blocks() for weight in rig.formats if len(weight.axes) == 3}
    assert_twins(rig, "cpu", [out], [1, 7])


def _with_codes(packing, name):
    return replace(packing, parts=(replace(packing.codes, formats=(DTYPES[name],)), *packing.parts[1:]))


@pytest.mark.parametrize(
    ("packing", "cause"),
    [
        (packings.packed_integers(3, 32), "INT3"),
        (packings.packed_integers(4, 16), "columns_per_scale"),
        (packings.packed_integers(4, 32, act_order=True), "act_order"),
        (packings.packed_integers(8, 32, zeros=True), "zeros"),
        (packings.eight_bit(packings.I8, (32, 32), None), "rows_per_scale"),
        (packings.eight_bit(packings.I8, (1, 32), None, scales=packings.U8), "scale_format"),
        (packings.nvfp4(32), "columns_per_scale"),
        (packings.gptq(2, 32, False), "bits"),
        (_with_codes(packings.eight_bit(FP8, (1, None), None), "F8_E5M2"), "code_format"),
    ],
)
def test_a_layout_without_a_kernel_is_refused_by_name(packing, cause):
    rig = Rig()
    linear = rig.linear(32, 64, "F32")
    (out,) = rig.record.project(rig.input(np.eye(64)), linear)
    program = Program(rig.finish(out), rig.formats | {linear.matrix: packing}, F16, Limits(1, 1, 1, 1))
    assert cause in str(CpuRegistry().missing(program))
