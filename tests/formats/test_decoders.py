"""Each format's row, and the reference decoder that reads it, against the format's own library."""

import json
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch

import steelyard
from steelyard.backends.reference.decode import GGUF_BLOCKS, decode, unpack
from steelyard.backends.supports import Stored
from steelyard.bench.random_weights import random_reader
from steelyard.checkpoint.expected import Matcher
from steelyard.checkpoint.locate import locate
from steelyard.checkpoint.quantization import read_quantization
from steelyard.models.config import Config
from steelyard.spec.formats import F16, Packing, packings
from steelyard.spec.formats.gguf import BLOCK_FORMATS, BY_TYPE_ID
from steelyard.spec.ops import Buffer, Rows
from steelyard.spec.program import Program
from steelyard.spec.recorder import Recorder
from steelyard.spec.state import Limits
from steelyard.spec.weights import Axis, Linear, Role, Weight
from support import tiny
from support.oracle import BOUNDS
from support.packed import ALL_KINDS, declaring, random_packed
from support.packed_folder import to_torch

COMPRESSED = Path(__file__).with_name("compressed-tensors.safetensors")
with safetensors.safe_open(COMPRESSED, "np") as file:
    COMPRESSED_CASES = json.loads(file.metadata()["cases"])


def decoded(folder, settings, tensors, shape):
    """The values of one weight, from a checkpoint that holds only its tensors."""
    config = declaring(settings)
    (folder / "config.json").write_text(json.dumps(config))
    named = {f"matrix.{name}": tensor for name, tensor in tensors.items()}
    safetensors.torch.save_file(named, folder / "model.safetensors")
    checkpoint = locate(folder)
    weight = Weight("matrix.weight", tuple(Axis("axis", size) for size in shape), Role.LINEAR)
    described = Config({"model_type": "llama"} | config, "config.json")
    declared = read_quantization(described, checkpoint).choose(weight, ["matrix"])
    matcher = Matcher(checkpoint)
    packing = matcher.packed(weight, weight.name, declared)
    assert not (matcher.missing or matcher.mismatched or matcher.unclaimed)
    data = b"".join(checkpoint.files.read(each.file, each.offset, each.nbytes) for each in matcher.stored[weight])
    stored = np.frombuffer(data, np.uint8)
    experts = range(np.prod(shape[:-2], dtype=int))
    return np.stack([unpack(stored, weight, packing, expert) for expert in experts]).reshape(shape)


def compressed_case(case):
    layout, weights = COMPRESSED_CASES[case]
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    settings = {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}
    everything = safetensors.torch.load_file(COMPRESSED)
    tensors = {name.partition("/")[2]: tensor for name, tensor in everything.items() if name.startswith(f"{case}/")}
    return settings, tensors, tensors.pop("values").numpy()


def test_the_gguf_rows_are_the_librarys():
    ours = {type_id: (format.name, format.block, format.block_bytes) for type_id, format in BY_TYPE_ID.items()}
    assert ours == {kind.value: (kind.name, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}


def test_q1_0_is_a_sign_for_each_weight():
    """The `gguf` package has no decoder for it. Weight j is bit j % 8 of byte j // 8, as in ggml."""
    block = np.zeros(18, np.uint8)
    block[:2] = np.array([0.25], np.float16).view(np.uint8)
    block[2 + 1] = 0b101
    expected = np.full(128, -0.25)
    expected[[8, 10]] = 0.25
    np.testing.assert_array_equal(decode(block, BLOCK_FORMATS["Q1_0"]), expected)


@pytest.mark.parametrize("case", COMPRESSED_CASES)
def test_compressed_tensors_decode_as_in_their_library(case, tmp_path):
    settings, tensors, expected = compressed_case(case)
    rounding = 2**-7 if case == "NVFP4" else 0  # the library's result is in BF16
    np.testing.assert_allclose(decoded(tmp_path, settings, tensors, expected.shape), expected, rtol=rounding)


def test_modelopt_stores_the_reciprocal_of_the_global_scale(tmp_path):
    _, tensors, expected = compressed_case("NVFP4")
    tensors["weight"] = tensors.pop("weight_packed")
    tensors["weight_scale_2"] = 1 / tensors.pop("weight_global_scale")
    settings = {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}
    np.testing.assert_allclose(decoded(tmp_path, settings, tensors, expected.shape), expected, rtol=2**-7)


def test_gpt_oss_experts_decode_as_in_transformers(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    generator = torch.Generator().manual_seed(0)
    blocks = torch.randint(0, 256, (3, 10, 2, 16), generator=generator, dtype=torch.uint8)
    scales = torch.randint(118, 132, (3, 10, 2), generator=generator, dtype=torch.uint8)
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).transpose(1, 2).numpy()
    tensors = {"weight_blocks": blocks, "weight_scales": scales}
    np.testing.assert_array_equal(decoded(tmp_path, {"quant_method": "mxfp4"}, tensors, expected.shape), expected)


def test_gpt_oss_in_mxfp4_matches_transformers(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = tiny.build("gpt_oss", head_dim=16, num_local_experts=4, num_experts_per_tok=2, sliding_window=16)
    generator = torch.Generator().manual_seed(0)
    tensors = dict(model.state_dict())
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors[name].shape
        blocks = torch.randint(0, 256, (experts, outputs, inputs // 32, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], generator=generator, dtype=torch.uint8)
        tensors.pop(name).copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    config = model.config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tokens = tiny.tokens(40)
    with steelyard.load(tmp_path, device="reference", context=64, kv_dtype="f32") as engine:
        assert tiny.mean_kl(tiny.logits(model, tokens), engine.logits(tokens)) <= BOUNDS["reference"]


def test_listing_a_gguf_type_does_not_admit_the_packed_format_of_its_name():
    weight = Weight("matrix", (Axis("outputs", 8), Axis("inputs", 64)))
    for format, admitted in ((BLOCK_FORMATS["MXFP4"], True), (packings.USUAL["MXFP4"], False)):
        program = Program(Recorder().finish(), {weight: format}, F16, Limits(1, 1, 1, 1))
        assert (not list(Stored(["MXFP4"]).check(weight, program))) == admitted


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_packed_formats_decode_to_the_values_that_were_packed(kind, tmp_path):
    arrays, expected = random_packed(np.random.default_rng(0), (136, 256), kind)
    tensors = {name: to_torch(array) for name, array in arrays.items()}
    rounding = 2**-21 if kind == "NVFP4-packed" else 0  # it stores a reciprocal
    np.testing.assert_allclose(decoded(tmp_path, ALL_KINDS[kind][0], tensors, expected.shape), expected, rtol=rounding)


@pytest.mark.parametrize(
    "format", [*(BLOCK_FORMATS[name] for name in GGUF_BLOCKS), *packings.USUAL.values()], ids=lambda format: format.name
)
def test_random_weights_are_of_a_plausible_size_in_every_format(format):
    linear = Linear.named("matrix", Axis("outputs", 128), Axis("inputs", 512))
    rec = Recorder()
    rec.project(Buffer("x", linear.inputs, Rows.STEP), linear)
    program = Program(rec.finish(), {linear.matrix: format}, F16, Limits(1, 1, 1, 1))
    stored = np.zeros(program.weight_bytes(linear.matrix), np.uint8)
    read = random_reader(program)(linear.matrix)
    for start in range(0, len(stored), 1001):
        read(start, stored[start : start + 1001])
    values = unpack(stored, linear.matrix, format) if isinstance(format, Packing) else decode(stored, format)
    assert 0.015 < values.std() < 0.025
