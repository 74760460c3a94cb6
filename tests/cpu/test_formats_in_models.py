"""Whole models in the rarer formats, against `transformers` and their twins in float32."""

import pytest
import transformers

import steelyard
from support import tiny
from support.oracle import QUANTIZED_BOUND
from support.packed_folder import pack_folder
from support.requantize import requantize
from support.weights import RARER_GGUF_FORMATS


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["MXFP4-packed", "NVFP4-modelopt", "INT4-zeros", "INT8", "FP8-MX", "GPTQ-8"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_whole_model_matches_transformers_on_the_dequantized_weights(saved, device, kind, tmp_path):
    pack_folder(saved["qwen3_moe"], kind, tmp_path / "model", tmp_path / "twin")
    twin = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "twin", attn_implementation="eager")
    tokens = tiny.tokens(40)
    with steelyard.load(tmp_path / "model", device=device, context=64) as engine:
        assert tiny.mean_kl(tiny.logits(twin, tokens), engine.logits(tokens)) <= QUANTIZED_BOUND


@pytest.mark.cuda
@pytest.mark.usefixtures("lasting_ranks")
@pytest.mark.parametrize("kind", ["NVFP4-modelopt", "INT4-zeros"])
def test_ranks_on_a_gpu_match_it_too(saved, kind, tmp_path):
    pack_folder(saved["mixtral"], kind, tmp_path / "model", tmp_path / "twin")
    twin = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "twin", attn_implementation="eager")
    tokens = tiny.tokens(8)
    with steelyard.load(tmp_path / "model", device="cuda", context=8, tp=2) as engine:
        assert tiny.mean_kl(tiny.logits(twin, tokens), engine.logits(tokens)) <= QUANTIZED_BOUND


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_gguf_that_mixes_them_matches_its_twin_in_float32(converted, device, tmp_path):
    """tests/engine/test_families.py holds such a twin against `transformers`."""
    requantize(converted["qwen3_moe"], RARER_GGUF_FORMATS, tmp_path / "model.gguf", tmp_path / "twin.gguf")
    tokens = tiny.tokens(40)
    with steelyard.load(tmp_path / "twin.gguf", device="reference", context=64, kv_dtype="f32") as twin:
        expected = twin.logits(tokens)
    with steelyard.load(tmp_path / "model.gguf", device=device, context=64) as engine:
        assert tiny.mean_kl(expected, engine.logits(tokens)) <= QUANTIZED_BOUND
