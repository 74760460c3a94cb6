"""Whole layers on the CPU, and tables in host memory or on disk. On `cpu` the main arena plays the card."""

import os
from functools import partial

import numpy as np
import psutil
import pytest
import torch

import steelyard
from steelyard.backends.cpu.registry import CpuRegistry
from steelyard.backends.cuda.registry import CudaRegistry
from steelyard.backends.offload.layers import cuts
from steelyard.backends.step import Carry, Output, SamplingParams, Span, Step
from steelyard.engine.speculation.speculator import Speculator
from steelyard.errors import Refused, Unreadable
from steelyard.spec.program import Offload, Space
from steelyard.spec.state import Limits
from support import dflash, tiny, zoo
from support.inside import executor_of, scheduler_of
from support.oracle import BOUNDS, QUANTIZED_BOUND, assert_engine_matches, assert_matches, assert_replies
from support.packed_folder import pack_folder
from support.rig import Rig
from support.weights import GGUF_FORMATS, RARER_GGUF_FORMATS, values_of

UNTIED = {"tie_word_embeddings": False}
PROMPTS = [tiny.tokens(70), tiny.tokens(6) * 4, [5]]
GREEDY = {"max_tokens": 50, "temperature": 0, "logprobs": True}
CHOICES = GREEDY | {"logit_bias": dict.fromkeys(range(3), 12)}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 24,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": 100,  # later tokens have no row
}
MAMBA = {
    "hybrid_override_pattern": "M*-M",
    "num_hidden_layers": 4,
    "head_dim": 32,
    "mamba_num_heads": 4,
    "mamba_head_dim": 64,
    "ssm_state_size": 16,
    "n_groups": 2,
}


def build(family, **options):
    if family == "gemma4_text":
        return tiny.build(family, **GEMMA4 | options)
    if family == "nemotron_h":
        return zoo.randomised(tiny.build(family, **options))
    if kinds := zoo.FAMILIES[family].get("layer_types"):
        options["layer_types"] = 2 * kinds
    return zoo.build(family, narrow=True, num_hidden_layers=4, **options)


@pytest.mark.parametrize(
    ("family", "draft"), [("qwen3", "block"), ("qwen3_5_moe_text", "model"), ("gemma4_text", "ngram")]
)
def test_no_bit_changes_with_a_batch_the_prefix_cache_pre_emption_and_a_draft(family, draft, tmp_path, monkeypatch):
    """A tied embedding and a draft that taps the CPU's layers; recurrent state and experts; windows and a table."""
    monkeypatch.setattr(Speculator, "verifies_all", True)
    monkeypatch.setattr(CpuRegistry, "chunk", 64)
    model = build(family)
    folder = tmp_path / "target"
    model.save_pretrained(folder)
    if draft == "block":
        dflash.save(tmp_path / draft, model)
    drafts = {"ngram": "ngram", "model": folder, "block": tmp_path / draft}
    asked = {"device": "cpu", "context": 128, "threads": 1, "batch": 3, "cache_tokens": 160, "draft": drafts[draft]}

    def results(offload):
        with steelyard.load(folder, offload=offload, **asked) as engine:
            replies = [engine.generate(PROMPTS[0], **CHOICES), *engine.generate(PROMPTS, **CHOICES)]
            counts = scheduler_of(engine).counts
            assert counts.reused_tokens and counts.preemptions
            assert engine.core.stats().draft.proposed
            return [reply.logprobs for reply in replies], engine.logits(PROMPTS[0]).tolist()

    assert results(Offload(layers=3, tables=Space.DISK)) == results(False)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("family", "options", "kv_dtype", "streams"),
    [
        ("qwen3", {"head_dim": 64}, "f16", True),
        ("qwen3", {"head_dim": 32}, "fp8", True),
        ("qwen3_5_text", {"head_dim": 64, "linear_value_head_dim": 128}, "f16", True),
        ("nemotron_h", MAMBA, "bf16", True),
        ("gemma4_text", {"head_dim": 32, "vocab_size_per_layer_input": tiny.SHAPE["vocab_size"]}, "f16", True),
        ("qwen3_5_moe_text", {}, "f16", False),
    ],
)
def test_a_card_and_the_cpu_meet_the_bound_together(family, options, kv_dtype, streams, tmp_path, monkeypatch):
    """The prompt's chunks are streamed where they can be. The CPU reads what they left, and they what it left."""
    monkeypatch.setattr(CudaRegistry, "chunk", 96)
    model = build(family, **options)
    model.save_pretrained(tmp_path)
    offload = Offload(layers=3, tables=Space.HOST)
    with steelyard.load(tmp_path, device="cuda", context=512, batch=3, kv_dtype=kv_dtype, offload=offload) as engine:
        assert executor_of(engine).layout.cpu_layers.program.limits.rows == 96
        assert executor_of(engine).streams(96) == streams
        bound = QUANTIZED_BOUND if kv_dtype == "fp8" else BOUNDS["cuda"]
        assert_engine_matches(engine, partial(tiny.logits, model), bound, tiny.tokens(210), 50)
        if kv_dtype == "f16":
            assert_replies(model, PROMPTS, replies := engine.generate(PROMPTS, **GREEDY))
            turns = [prompt + reply.token_ids + tiny.tokens(45) for prompt, reply in zip(PROMPTS, replies, strict=True)]
            assert_replies(model, turns, engine.generate(turns, **GREEDY))
            assert scheduler_of(engine).counts.reused_tokens


@pytest.mark.cuda
@pytest.mark.parametrize("format", ["Q4_K", "Q6_K", "Q8_0"])
def test_quantized_layers_are_streamed(format, tmp_path):
    model = tiny.build(**tiny.WIDE)
    path = tiny.save_gguf(model, tmp_path / "model.gguf", format)
    assert_matches(path, model, "cuda", QUANTIZED_BOUND, tiny.tokens(100), offload=Offload(layers=1))


@pytest.mark.cuda
def test_the_cpu_prefills_where_its_memory_cannot_be_pinned(tmp_path, monkeypatch):
    monkeypatch.setattr("steelyard.backends.cuda.driver.Session.pin", lambda *arguments: None)
    model = tiny.build(**tiny.WIDE)
    path = tiny.save_gguf(model, tmp_path / "model.gguf", "Q4_K")
    with pytest.warns(UserWarning, match="cannot pin"):
        assert_matches(path, model, "cuda", QUANTIZED_BOUND, tiny.tokens(100), offload=Offload(layers=1))


@pytest.mark.cuda
@pytest.mark.parametrize("offload", [Offload(layers=3), Offload(tables=Space.DISK)], ids=["layers", "tables"])
def test_a_batch_with_a_draft_on_a_card(offload, tmp_path):
    model = zoo.build("llama", narrow=True, num_hidden_layers=4, head_dim=32, **UNTIED)
    folder = tiny.save(model, tmp_path / "target", torch.bfloat16)
    dflash.save(tmp_path / "draft", model)
    for draft in (None, tmp_path / "draft"):
        with steelyard.load(folder, device="cuda", context=128, batch=3, draft=draft, offload=offload) as engine:
            assert_replies(model, PROMPTS, engine.generate(PROMPTS, **GREEDY))


def test_layers_that_share_a_kv_cache_are_not_parted(tmp_path):
    shared = {"num_hidden_layers": 6, "layer_types": GEMMA4["layer_types"][:2] * 3, "num_kv_shared_layers": 2}
    build("gemma4_text", **shared).save_pretrained(tmp_path)
    with steelyard.load(tmp_path, device="cpu", context=32) as engine:
        assert cuts(engine.core.program.trace) == [1, 2]
    with pytest.raises(Refused, match=r"cannot take the first 3 layers of this model; it can take 1, 2"):
        steelyard.load(tmp_path, device="cpu", context=32, offload=Offload(layers=3))


@pytest.mark.parametrize(("format", "space"), [("Q4_K", Space.HOST), ("Q8_0", Space.DISK)])
def test_a_quantized_table_off_the_device(device, format, space, tmp_path):
    model = tiny.build(**tiny.WIDE | UNTIED)
    path = tiny.save_gguf(model, tmp_path / "model.gguf", format)
    assert_matches(path, model, device, QUANTIZED_BOUND, tiny.tokens(40), 8, offload=Offload(tables=space))


def test_a_table_whose_scales_are_tensors_of_their_own(tmp_path):
    source = tiny.save(tiny.build(**tiny.WIDE | UNTIED), tmp_path / "source")
    pack_folder(source, "MLX4", tmp_path / "packed", tmp_path / "plain", modules=("_proj", "embed_tokens"))
    asked = {"device": "reference", "context": 32}
    with steelyard.load(tmp_path / "packed", offload=Offload(tables=Space.DISK), **asked) as engine:
        (table,) = executor_of(engine).layout.tables.program.trace.weights
        assert engine.core.program.formats[table].quantized
        logits = engine.logits(PROMPTS[0][:20])
    with steelyard.load(tmp_path / "plain", **asked) as engine:
        np.testing.assert_allclose(logits, engine.logits(PROMPTS[0][:20]), atol=1e-3)


@pytest.fixture
def on_disk(tmp_path):
    folder = tiny.save(tiny.build(**UNTIED), tmp_path)
    with steelyard.load(folder, device="cpu", context=64, offload=Offload(tables=Space.DISK)) as engine:
        yield engine, folder / "model.safetensors"


def test_a_file_on_disk_is_never_mapped_and_is_closed_with_the_engine(on_disk):
    engine, path = on_disk
    engine.generate([1, 2], max_tokens=2)
    process = psutil.Process()
    assert str(path) not in [each.path for each in process.memory_maps()]
    assert str(path) in [each.path for each in process.open_files()]
    engine.close()
    assert str(path) not in [each.path for each in process.open_files()]


@pytest.mark.parametrize(
    "change", [lambda path: path.write_bytes(path.read_bytes()), lambda path: os.truncate(path, 9)]
)
def test_a_file_that_has_changed_gives_no_row(on_disk, change):
    engine, path = on_disk
    change(path)
    with pytest.raises(Unreadable, match=r"model\.safetensors has changed"):
        engine.generate([1, 2], max_tokens=2)


def test_a_carried_token_is_looked_up_only_if_it_bears_its_stamps(on_disk):
    backend = executor_of(on_disk[0])

    def run(number, start, tokens, carry=None):
        span = Span(tokens, start, [0], carry)
        return backend.run(Step(number, [span], [Output(0, 7, SamplingParams(logprobs=1))]))[0]

    expected = run(2, 1, [run(1, 0, [3]).token])
    run(1, 0, [3])
    assert run(2, 1, [0], Carry(0, step=1, owner=7)) == expected
    assert run(3, 2, [0], Carry(0, step=1, owner=7)).token == -1


def test_rows_are_decoded_as_the_gguf_library_decodes_them():
    rig = Rig()
    formats = [*GGUF_FORMATS, *RARER_GGUF_FORMATS]
    tables = [rig.matrix([40, 512], format) for format in formats]
    rows = [rig.record.embed(table) for table in tables]
    rig.record.normalize(rows[0], rig.norm(512))  # a device has some weight of its own
    with rig.open("cpu", rows, Limits(8, 1, 8, 1), offload=Offload(tables=Space.HOST)) as backend:
        backend.run(Step(1, [Span([39, 0, 7], 0, [0])], []))
        for format, table, found in zip(formats, tables, rows, strict=True):
            expected = values_of(rig.data[table].reshape(40, -1), format)[[39, 0, 7]]
            np.testing.assert_allclose(backend.read(found, 3), expected, atol=1e-6, err_msg=format)
