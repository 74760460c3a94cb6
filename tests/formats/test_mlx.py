"""MLX's formats and mlx-lm's checkpoints, against what those libraries compute. make_mlx.py recorded that."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import steelyard
from steelyard.backends.reference.decode import unpack
from steelyard.checkpoint.join import join
from steelyard.checkpoint.locate import locate
from steelyard.spec.formats import BF16, F16, F32, packings
from steelyard.spec.weights import Axis, Weight
from support import tiny
from support.oracle import BOUNDS, QUANTIZED_BOUND

RECORDED = Path(__file__).with_name("mlx.safetensors")
with safetensors.safe_open(RECORDED, "pt") as file:
    CONFIGS = json.loads(file.metadata()["configs"])
FAMILIES = [case for case in CONFIGS if not case.startswith("MLX")]


def tensors_of(case):
    everything = safetensors.torch.load_file(RECORDED)
    return {name.partition("/")[2]: tensor for name, tensor in everything.items() if name.startswith(f"{case}/")}


def write(folder, family, change=lambda config, tensors: None):
    """Saves a checkpoint, and returns tokens with mlx-lm's logits for them."""
    config = json.loads(json.dumps(CONFIGS[family]))
    tensors = tensors_of(family)
    expected = tensors.pop("tokens").tolist(), tensors.pop("logits").numpy()
    change(config, tensors)
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "mlx"})
    return expected


def divergence(folder, tokens, expected, **options):
    with steelyard.load(folder, context=32, **options) as engine:
        return tiny.mean_kl(expected, engine.logits(tokens))


@pytest.mark.parametrize("bits", packings.MLX_BITS)
def test_a_matrix_decodes_as_in_mlx(bits):
    tensors = tensors_of(f"MLX{bits}")
    expected = tensors["values"].numpy()
    scales = {torch.float16: F16, torch.bfloat16: BF16, torch.float32: F32}[tensors["scales"].dtype]
    packing = packings.mlx_affine(bits, CONFIGS[f"MLX{bits}"]["quantization"]["group_size"], scales)
    parts = [tensors[name].flatten().view(torch.uint8).numpy() for name in ("weight", "scales", "biases")]
    weight = Weight("matrix", tuple(Axis("axis", size) for size in expected.shape))
    np.testing.assert_allclose(unpack(np.concatenate(parts), weight, packing), expected, atol=2e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_checkpoint_gives_the_logits_of_mlx_lm(family, tmp_path):
    recorded = write(tmp_path, family)
    assert divergence(tmp_path, *recorded, device="reference", kv_dtype="f32") <= BOUNDS["reference"]
    assert divergence(tmp_path, *recorded, device="cpu") <= QUANTIZED_BOUND


@pytest.mark.cuda
def test_a_checkpoint_gives_them_on_a_gpu_too(tmp_path):
    assert divergence(tmp_path, *write(tmp_path, "mixtral"), device="cuda") <= QUANTIZED_BOUND


def test_modules_that_the_config_does_not_list_are_read_by_their_shapes(tmp_path):
    def forget(config, tensors):
        config["quantization"] = config["quantization_config"] = {"bits": 4, "group_size": 64}

    assert divergence(tmp_path, *write(tmp_path, "mixtral", forget), device="cpu") <= QUANTIZED_BOUND


@pytest.mark.parametrize("factor", [1, 2])
def test_a_stored_head_is_the_embedding_only_if_its_scales_are_too(factor, tmp_path):
    def store_head(config, tensors):
        for part in ("weight", "scales", "biases"):
            tensors[f"lm_head.{part}"] = tensors[f"model.embed_tokens.{part}"].clone()
        tensors["lm_head.scales"] *= factor

    write(tmp_path, "granitemoe", store_head)
    check, model = join(locate(tmp_path))
    assert check.ok
    assert model.decoder.tied == (factor == 1)


def _set(**values):
    return lambda config, tensors: config["quantization"].update(values)


def _untranspose(config, tensors):
    """mlx-lm takes this shape to mean that the norms are not shifted either."""
    name = next(name for name in tensors if name.endswith("conv1d.weight"))
    tensors[name] = tensors[name].transpose(1, 2).contiguous()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (_set(mode="nvfp4"), "nvfp4"),
        (_set(bits=7), "bits is 7"),
        (_set(group_size=48), "group_size is 48"),
        (lambda config, tensors: config.update(rope_traditional=True), "rope_traditional"),
        (lambda config, tensors: tensors.pop("language_model.lm_head.biases"), "lm_head.biases"),
        (_untranspose, "conv1d.weight"),
    ],
)
def test_what_is_not_read_is_refused_by_name(change, cause, tmp_path):
    write(tmp_path, "qwen3_5_moe_text", change)
    check, _ = join(locate(tmp_path))
    assert cause in check.reasons[0]
