"""Granite, Mistral 3, Ministral and Qwen3-VL: on the fast back ends, and as they were released."""

import numpy as np
import pytest
import torch
from models.relative_cases import CASES, save_as_released, tiny_model

import steelyard
from steelyard.backends.cpu import loader
from steelyard.models import describe, translate_gguf
from steelyard.models.config import Config
from steelyard.spec import ops
from support import tiny
from support.families import assert_joins, assert_same_defaults
from support.headers import SHARED, config_only, edit_config, edit_tensors, hollow, needs_shared
from support.oracle import BOUNDS, assert_matches
from support.packed import ALL_KINDS, random_packed
from support.packed_folder import to_torch
from support.quantize import quantize
from support.rig import Rig
from support.twins import assert_twins

PROMPT = tiny.tokens(70, vocabulary=100)


@pytest.mark.parametrize("case", CASES)
def test_tensors_and_logits(case, fast_device, tmp_path):
    model = tiny_model(case)
    assert_joins(model, tmp_path, unused=("visual", "vision_tower", "multi_modal_projector"))
    assert_matches(tmp_path / "True", model, fast_device, BOUNDS[fast_device], PROMPT, generate=4)


@pytest.mark.parametrize("model_type", sorted({model_type for model_type, _ in CASES.values()}))
def test_defaults(model_type):
    assert_same_defaults(model_type)


def test_experts_that_are_stored_transposed(tmp_path):
    model = tiny_model("qwen3-vl-moe")
    folder = save_as_released("qwen3-vl-moe", tmp_path / "source")
    assert_matches(folder, model, "reference", BOUNDS["reference"], PROMPT, generate=2, kv_dtype="f32")
    assert_matches(folder, model, "cpu", BOUNDS["cpu"], PROMPT, generate=2)
    with pytest.raises(steelyard.Refused, match="stored transposed"):  # the quantizer reads a matrix by rows
        quantize(folder, tmp_path / "out", "R8")


@pytest.mark.usefixtures("lasting_ranks")
@pytest.mark.parametrize(
    ("kind", "tp"),
    [("FP8-small-blocks", 1), ("FP8-per-tensor", 1), pytest.param("FP8-small-blocks", 2, marks=pytest.mark.slow)],
)
def test_experts_that_are_stored_transposed_in_fp8(kind, tp, fast_device, tmp_path, monkeypatch):
    """As Qwen released them: stacked, with the scales of their blocks transposed too. One of the two is square."""
    monkeypatch.setattr(loader, "PIECE_BYTES", 1024)  # so that a matrix arrives in several pieces
    options = CASES["qwen3-vl-moe"][1] | {"hidden_size": 64, "moe_intermediate_size": 64, "num_experts_per_tok": 6}
    monkeypatch.setitem(CASES, "wide", ("qwen3_vl_moe", options))
    model = tiny_model.__wrapped__("wide")
    state = model.state_dict()
    rng = np.random.default_rng(0)

    def pack(tensors):
        for name in [name for name in tensors if ".layers." in name and name.endswith(("_proj", "_proj.weight"))]:
            shape = tuple(state[name].shape)
            drawn = [random_packed(rng, shape[-2:], kind, shape[-1] ** -0.5) for _ in np.ndindex(shape[:-2])]
            state[name].copy_(torch.from_numpy(np.stack([values for _, values in drawn]).reshape(shape)))
            for suffix in drawn[0][0]:
                part = torch.stack([to_torch(parts[suffix]) for parts, _ in drawn])
                if len(shape) == 2:
                    part = part[0]
                elif part.ndim == 3:
                    part = part.mT.contiguous()
                tensors[name + suffix.removeprefix("weight")] = part

    model.save_pretrained(tmp_path)
    edit_tensors(tmp_path, pack)
    edit_config(tmp_path, quantization_config=ALL_KINDS[kind][0])
    assert_matches(tmp_path, model, "reference", BOUNDS["reference"], PROMPT, generate=2, kv_dtype="f32", tp=tp)
    assert_matches(tmp_path, model, fast_device, BOUNDS[fast_device], PROMPT, generate=2, tp=tp)


def test_the_scale_on_queries_equals_its_twin():
    rig = Rig()
    q = rig.noise(72)
    rig.record.add(ops.ScaleQueries(ops.QueryScale(beta=0.4, period=7), q))
    assert_twins(rig, "cpu", [q], [1, 130])


def test_a_text_model_that_is_not_known_is_refused(tmp_path):
    check = steelyard.check(config_only(tmp_path, "mistral3", text_config={"model_type": "mistral4"}))
    assert "text_config: model_type is 'mistral4'" in check.reasons[0]


@pytest.mark.parametrize(
    ("architecture", "key", "value"),
    [
        ("granite", "rope.scaling.finetuned", False),
        ("granite", "logit_scale", None),
        ("mistral3", "expert_count", 4),
    ],
)
def test_gguf_keys_that_make_another_model_are_refused(architecture, key, value):
    keys = {
        "block_count": 1,
        "context_length": 64,
        "vocab_size": 32,
        "embedding_length": 32,
        "feed_forward_length": 32,
        "attention.head_count": 2,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "logit_scale": 2.0,
        "expert_count": 4 * (architecture == "granitemoe"),
        "expert_used_count": 2,
    }

    def described(keys):
        metadata = {f"{architecture}.{name}": each for name, each in keys.items()}
        return describe(translate_gguf(Config(metadata | {"general.architecture": architecture}, "m.gguf"), None)[0])

    described(keys)
    with pytest.raises(steelyard.Refused, match=key):
        described(keys | {key: value})


@needs_shared
@pytest.mark.slow
def test_the_real_table_of_qwen3_vl_joins_to_the_byte(tmp_path):
    path, stored_bytes = hollow("newer/Qwen--Qwen3-VL-235B-A22B-Instruct", tmp_path)
    check = steelyard.check(path)
    assert (check.ok, check.stored_bytes) == (True, stored_bytes), check.reasons
    assert all(name.startswith("model.visual.") for name in check.unused)
    ranks = steelyard.plan(path, device="h200", pp=4, context=4096).ranks
    assert sum(rank.weights for rank in ranks) == stored_bytes - check.unused_bytes


@needs_shared
@pytest.mark.parametrize("name", ["ibm-granite--granite-3.3-8b-instruct", "mistralai--Devstral-Small-2-24B-Instruct"])
def test_a_real_config_is_runnable_on_a_cpu(name):
    plan = steelyard.plan(SHARED / "checkpoints/newer" / name, device="cpu", memory="1TiB", context=4096)
    assert plan.runnable, plan.reasons
