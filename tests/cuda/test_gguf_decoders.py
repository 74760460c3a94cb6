"""Every GGUF block format on a GPU, weight by weight, against the reference decoders, which tests/formats checks."""

import numpy as np
import pytest

from steelyard.backends.reference.decode import GGUF_BLOCKS
from steelyard.backends.step import Span, Step
from steelyard.spec.formats import BF16, F16, packings
from steelyard.spec.state import Limits, pages_for
from steelyard.spec.weights import Axis, Linear, RmsNorm
from support.rig import Rig
from support.twins import assert_twins, error, random_scores, record_experts
from support.weights import RARER_GGUF_FORMATS, format_named, random_stored, stored, values_of

pytestmark = pytest.mark.cuda

ROWS = 301  # enough to meet every entry of the largest grid, and not whole groups of rows
# The width decides how many blocks of the FP4 formats a cell joins.
CASES = [(name, 512 + format_named(name).block) for name in GGUF_BLOCKS] + [("MXFP4", 576), ("MXFP4", 768)]
CASES += [("Q8_0", 640), ("IQ4_NL", 768), ("SCALED_NVFP4", 640), ("SCALED_NVFP4", 768)]
WIDE_CASES = [("MXFP4", 576), ("SCALED_NVFP4", 768), ("IQ2_XS", 768), ("TQ2_0", 768)]


def scale_whole(rig, weight, scales):
    """Puts each NVFP4 matrix of a weight under a float32 scale."""
    rig.formats[weight] = packings.scaled_nvfp4()
    rig.data[weight] = np.concatenate([rig.data[weight], stored(scales, "F32")])


def random_matrix(rig, name, width):
    """A matrix and its values. Neighbouring blocks differ sixteenfold, and so do NVFP4's runs."""
    blocks_name = name.removeprefix("SCALED_")
    shape = (ROWS, width)
    blocks = random_stored(rig.rng, shape, blocks_name).reshape(-1, format_named(blocks_name).block_bytes)
    blocks[::2] = random_stored(rig.rng, shape, blocks_name, 16).reshape(blocks.shape)[::2]
    if blocks_name == "NVFP4":  # any byte is a scale
        blocks[:, :4] = rig.rng.integers(0, 256, (len(blocks), 4))
    matrix = rig.weight(shape, blocks_name, blocks)
    values = values_of(blocks.reshape(ROWS, -1), blocks_name)
    if name != blocks_name:
        scale_whole(rig, matrix, [0.37])
        values *= 0.37
    return matrix, values


def run(backend, out, tokens):
    backend.run(Step(0, [Span(tokens, 0, range(pages_for(len(tokens))))], []))
    return backend.read(out, len(tokens))


def assert_weights(found, values, rounding):
    """Each weight is right but for roundings, which where a minimum is subtracted are those of larger numbers."""
    runs = values.reshape(len(values), -1, 16)
    assert (abs(found.reshape(runs.shape) - runs) <= rounding * abs(runs).max(2, keepdims=True)).all()


@pytest.mark.parametrize(
    ("name", "width", "operand"),
    [*((*case, F16) for case in CASES), *((*case, BF16) for case in WIDE_CASES)],
    ids=lambda value: getattr(value, "name", None),
)
def test_the_embedding_and_each_matmul_read_every_weight(name, width, operand):
    """Rows of the identity give single weights, so a neighbour's scale or code cannot hide in a sum."""
    rig = Rig()
    matrix, values = random_matrix(rig, name, width)
    embedded = rig.record.embed(matrix)
    gain = 1 if operand == F16 else 2**20
    norm = RmsNorm(rig.weight([width], "F32", stored(np.full(width, gain * width**-0.5), "F32")), 0)
    x = rig.record.normalize(rig.input(np.concatenate([np.eye(width), rig.rng.normal(0, 1, (1, width))])), norm)
    (out,) = rig.record.project(x, Linear(matrix))
    rounding = 2**-8 if operand == F16 else 2**-6
    with rig.open("cuda", [embedded, x, out], Limits(width, 1, width, 1)) as backend:
        assert backend.precision.operand(x).format == operand
        assert_weights(run(backend, embedded, range(ROWS)), values, 2**-8)
        for rows in (1, 8, 32, width):
            found = [run(backend, out, range(first, first + rows)) for first in range(0, width, rows)]
            assert_weights(np.concatenate(found).T / gain, values, rounding)
        assert error(run(backend, out, [width]), backend.read(x, 1) @ values.T) < rounding


@pytest.mark.parametrize("name", [*RARER_GGUF_FORMATS, "SCALED_NVFP4"])
def test_experts_equal_the_twin(name):
    rig = Rig()
    blocks_name = name.removeprefix("SCALED_")
    width = 320 if "FP4" in name else 256
    scores = random_scores(rig, 3)
    out = record_experts(rig, blocks_name, Axis("experts", 3), scores, 2, width, fused=len(name) % 2 == 0)
    if name != blocks_name:
        for stack in [weight for weight in rig.formats if len(weight.axes) == 3]:
            scale_whole(rig, stack, [0.3, 1.0, 2.5])
    assert_twins(rig, "cuda", [out], [1, 7, 64, 513])


def test_formats_with_different_grids_mix_within_one_op():
    rig = Rig()
    x = rig.record.normalize(rig.input(rig.rng.normal(0, 1, (513, 4864))), rig.norm(4864))
    projected = rig.record.project(x, *(rig.linear(72, 4864, name) for name in ("IQ1_S", "IQ2_S", "IQ3_S")))
    gated = rig.record.gated_linear(x, *(rig.linear(136, 4864, name) for name in ("IQ2_XS", "IQ3_XXS")))
    assert_twins(rig, "cuda", [*projected, gated], [1, 17, 65])
