"""What only the reference back end runs: the fields that no family's case reaches, and what is claimed for the rest."""

import copy

import numpy as np
import pytest
import torch
from models import attention_cases, deepseek_cases, hybrid_cases, major_cases, tail_cases
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import steelyard
from steelyard.blocks.mlp import FeedForward
from steelyard.planner.support import support
from support import tiny, twins, zoo
from support.headers import edit_config, edit_tensors
from support.oracle import BOUNDS, QUANTIZED_BOUND
from support.quantize import quantize
from support.rig import Rig


def test_the_families_listed_for_a_fast_back_end_are_those_that_its_tests_run():
    """tests/engine/test_families.py runs the zoo; files in this folder run the rest."""
    rows = list(support())
    tested = {*zoo.FAMILIES, "qwen2_5_vl_text", "mistral3", "qwen3_vl_text"}
    tested |= {*major_cases.FAMILIES, "granite", "granitemoe", "ministral3", "qwen3_vl_moe_text"}
    tested |= {"bert", "xlm-roberta"}  # which the tests of retrieval run
    tested |= set(tail_cases.FAMILIES)
    tested |= {"qwen4_exp_text", "qwen4_moe_text", "qwen4_text", "inkling2_loop_text"}
    assert {row.family for row in rows if "cpu" in row.runs_on} == tested
    assert {row.family for row in rows if "cuda" in row.runs_on} == tested


def test_auto_refuses_a_model_and_does_not_fall_to_the_reference(tmp_path):
    deepseek_cases.tiny_model("v4", hc_mult=17).save_pretrained(tmp_path)
    assert steelyard.plan(tmp_path, device="reference", context=64).runnable
    with pytest.raises(steelyard.Refused, match=r"stream_count = 17|cuda back end has no kernel"):
        steelyard.load(tmp_path, device="auto", context=64)


def test_such_a_model_is_not_quantized(tmp_path):
    deepseek_cases.tiny_model("v4", hc_mult=17).save_pretrained(tmp_path / "source")
    with pytest.raises(steelyard.Refused, match="cannot be quantized"):
        quantize(tmp_path / "source", tmp_path / "out", "R8")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_recurrent_state_in_16_bits(dtype, tmp_path):
    model = hybrid_cases.tiny_model("nemotron-dense")
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, mamba_ssm_cache_dtype=dtype)
    ids = tiny.tokens(60, vocabulary=100)
    with steelyard.load(tmp_path, device="reference", context=64, kv_dtype="f32") as engine:
        assert 1e-11 < tiny.mean_kl(tiny.logits(model, ids), engine.logits(ids)) <= BOUNDS["reference"]


@pytest.mark.usefixtures("lasting_ranks")
@pytest.mark.parametrize("tp", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_gpt_oss_in_mxfp4_as_it_is_released(tp, tmp_path):
    """Its 96 expert channels are three blocks, so the second of two ranks holds one block of padding."""
    model = copy.deepcopy(attention_cases.tiny_model("gpt-oss"))
    state = model.state_dict()
    generator = torch.Generator().manual_seed(0)

    def pack(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            shape = (experts, outputs, inputs // 32)
            blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=generator)
            scales = torch.randint(121, 124, shape, dtype=torch.uint8, generator=generator)
            tensors[f"{name}_blocks"] = blocks
            tensors[f"{name}_scales"] = scales
            state[name].copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))

    model.save_pretrained(tmp_path)
    edit_tensors(tmp_path, pack)
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    ids = tiny.tokens(40, vocabulary=100)
    with steelyard.load(tmp_path, device="reference", context=64, kv_dtype="f32", tp=tp) as engine:
        assert tiny.mean_kl(tiny.logits(model, ids), engine.logits(ids)) <= BOUNDS["reference"]
    with steelyard.load(tmp_path, device="cpu", context=64, tp=tp) as engine:
        assert tiny.mean_kl(tiny.logits(model, ids), engine.logits(ids)) <= QUANTIZED_BOUND


def test_a_fused_gate_and_up_keeps_its_limit():
    rig = Rig()
    x = rig.noise(32)
    fused = rig.linear(64, 32, "F32")
    down = rig.linear(32, 32, "F32")
    out = FeedForward((fused,), down, limit=0.5).activate(rig.record, x)
    (projected,) = rig.record.project(x, fused)
    ((projected, actual),) = twins.twin_results(rig, (projected, out), [twins.step_of(8)])
    gate, up = torch.from_numpy(projected).chunk(2, -1)
    expected = torch.nn.functional.silu(gate.clamp(max=0.5)) * up.clamp(-0.5, 0.5)
    np.testing.assert_allclose(actual, expected, atol=1e-6)
