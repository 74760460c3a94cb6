"""NVFP4 GGUFs as llama.cpp's converter writes them from ModelOpt's safetensors."""

import numpy as np
import pytest
import transformers

import steelyard
from steelyard.backends.cuda.registry import CudaRegistry
from steelyard.backends.reference.decode import unpack
from steelyard.bench.random_weights import random_reader
from steelyard.checkpoint.join import join
from steelyard.checkpoint.locate import locate
from steelyard.spec.formats import F16
from steelyard.spec.program import Program
from steelyard.spec.state import Limits
from support import converter, tiny
from support.oracle import BOUNDS, QUANTIZED_BOUND
from support.packed_folder import pack_folder

pytestmark = pytest.mark.slow

TOKENS = tiny.tokens(40)


@pytest.fixture(scope="module")
def made(saved, tmp_path_factory):
    """The GGUF, in which each matrix and each expert has a scale of its own, and the logits of `transformers`."""
    folder = tmp_path_factory.mktemp("nvfp4")
    pack_folder(saved["qwen3_moe"], "NVFP4-modelopt", folder / "model", folder / "twin")
    converter.convert([folder / "model"])
    twin = transformers.AutoModelForCausalLM.from_pretrained(folder / "twin", attn_implementation="eager")
    return folder / "model.gguf", tiny.logits(twin, TOKENS)


@pytest.mark.parametrize(
    ("options", "bound"),
    [
        ({"device": "reference", "kv_dtype": "f32"}, BOUNDS["reference"]),
        ({"device": "cpu"}, QUANTIZED_BOUND),
        pytest.param({"device": "cuda"}, QUANTIZED_BOUND, marks=pytest.mark.cuda),
    ],
)
def test_it_matches_transformers_on_the_dequantized_weights(made, options, bound):
    path, expected = made
    with steelyard.load(path, context=64, **options) as engine:
        assert tiny.mean_kl(expected, engine.logits(TOKENS)) <= bound


def test_every_byte_is_planned_and_cuda_admits_it(made):
    check, model = join(locate(made[0]))
    program = Program(model.trace, model.formats, F16, Limits(32, 1, 1, 1))
    assert sum(map(program.weight_bytes, model.trace.weights)) == check.stored_bytes - check.unused_bytes
    assert CudaRegistry().missing(program) == []


def test_random_weights_in_its_shapes_are_of_a_plausible_size(made):
    _, model = join(locate(made[0]))
    program = Program(model.trace, model.formats, F16, Limits(32, 1, 1, 1))
    weight = next(weight for weight in model.trace.weights if len(weight.axes) == 3)
    stored = np.zeros(program.weight_bytes(weight), np.uint8)
    random_reader(program)(weight)(0, stored)
    assert 0.015 < unpack(stored, weight, model.formats[weight], 1).std() < 0.025
