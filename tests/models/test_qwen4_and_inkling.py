"""Qwen4 and Inkling 2. test_every_family.py has their logits on `reference`, their GGUFs and their ranks."""

import copy

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from models import inkling_cases, qwen4_cases

import steelyard
from steelyard.backends.cpu.registry import CpuRegistry
from steelyard.models import describe
from steelyard.models.config import Config
from steelyard.spec import ops
from steelyard.spec.program import Offload, Space
from steelyard.spec.recorder import Recorder
from support import command, tiny
from support.families import (
    assert_joins,
    assert_same_defaults,
    run_for_cache,
    skip_unless_transformers_has,
    state_elements,
)
from support.headers import SHARED, config_only, edit_config, hollow, needs_shared
from support.invariance import assert_no_bit_changes
from support.oracle import BOUNDS, QUANTIZED_BOUND
from support.quantize import quantize
from support.tiers import slow_unless

IDS = tiny.tokens(110, vocabulary=100)
MODULES = {case: module for module in (qwen4_cases, inkling_cases) for case in module.CASES}
RICHEST = ["flash-next", "inkling"]
INKLING = SHARED / "checkpoints/newer/thinkingmachines--Inkling-2-Mini"


@pytest.fixture
def short_chunks(monkeypatch):
    """So that a short sequence takes several steps, and windows roll."""
    monkeypatch.setattr(CpuRegistry, "chunk", 64)


def saved(case, folder):
    skip_unless_transformers_has(MODULES[case].CASES[case][0])
    model = MODULES[case].tiny_model(case)
    model.save_pretrained(folder)
    return model


def edit_torch_tensors(folder, edit):
    path = folder / "model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    edit(tensors)
    safetensors.torch.save_file(tensors, path, {"format": "pt"})


def logits_on_cpu(folder, **options):
    with steelyard.load(folder, device="cpu", context=256, **options) as engine:
        return engine.logits(IDS)


@pytest.mark.usefixtures("short_chunks")
@pytest.mark.parametrize("case", slow_unless(lambda case: case in RICHEST, MODULES))
def test_logits_are_those_of_transformers(case, tmp_path):
    expected = tiny.logits(saved(case, tmp_path), IDS)
    assert tiny.mean_kl(expected, logits_on_cpu(tmp_path)) <= BOUNDS["cpu"]
    assert tiny.mean_kl(expected, logits_on_cpu(tmp_path, kv_dtype="int8")) <= QUANTIZED_BOUND


@pytest.mark.usefixtures("short_chunks")
@pytest.mark.parametrize("case", RICHEST)
def test_chunks_batches_the_prefix_cache_and_a_draft_change_no_bit(case, tmp_path, monkeypatch):
    saved(case, tmp_path)
    assert_no_bit_changes(tmp_path, monkeypatch)


@pytest.mark.parametrize(("case", "layers"), [("flash-next", 1), ("flash-next", 3), ("inkling", 1)])
def test_layers_on_the_cpu_and_tables_on_disk_change_no_bit(case, layers, tmp_path):
    saved(case, tmp_path)
    offloaded = logits_on_cpu(tmp_path, offload=Offload(layers=layers, tables=Space.DISK))
    np.testing.assert_array_equal(offloaded, logits_on_cpu(tmp_path, offload=False))


@pytest.mark.slow
@pytest.mark.alone
@pytest.mark.parametrize("case", RICHEST)
def test_the_audit_is_clean(case, tmp_path):
    saved(case, tmp_path)
    audit = command.steelyard("audit", tmp_path, "--device", "cpu", "--context", "600", "--batch", "2", "--json")
    assert audit.json["ok"]


def test_defaults():
    assert_same_defaults("qwen4_exp_text", **qwen4_cases.INDEXER | qwen4_cases.STREAMS | {"indexer_head_dim": 256})
    assert_same_defaults("qwen4_moe_text", num_hidden_layers=4, ple_layer_ids=[1], eos_token_id=5)
    assert_same_defaults("qwen4_text", num_hidden_layers=4)
    assert_same_defaults("inkling2_loop_text")


@pytest.mark.parametrize("case", ["flash-next", "flash-next-odd"])
def test_qwen4_keeps_what_transformers_does(case, tmp_path):
    """That keeps a delta net's newest input too, and an unfinished run's keys one by one where we keep their sum."""
    model = qwen4_cases.tiny_model(case)
    trace = assert_joins(model, tmp_path, unused=("ngram_heads_",)).trace
    tokens = 60
    layers = run_for_cache(model, tokens).layers
    attending = [layer for layer in layers if getattr(layer, "keys", None) is not None]
    kept = [
        size
        for layer in attending
        for size in (layer.keys.numel() + layer.values.numel(), *map(torch.numel, layer.compressed_states.values()))
    ]
    assert kept == [tokens // cache.ratio * cache.planes * cache.heads.size for cache in trace.caches]

    ours = {state.name: state_elements(state) for state in trace.states if not state.name.endswith("indexer")}
    theirs = {}
    for index, layer in enumerate(layers):
        if layer not in attending:
            name = f"model.layers.{index}"
            theirs[f"{name}.linear_attn"] = layer.recurrent_states[0].numel()
            theirs[f"{name}.linear_attn.conv1d"] = layer.conv_states[0][..., 1:].numel()
            if index + 1 in model.config.ple_layer_ids:
                theirs[f"{name}.ple.conv1d"] = layer.conv_states[1].numel()
                theirs[f"{name}.ple.ple_embedding"] = layer.conv_states[2].numel()
    assert ours == theirs


@pytest.mark.parametrize("case", inkling_cases.CASES)
def test_a_loop_holds_its_weights_once_and_a_cache_for_each_pass(case, tmp_path):
    """`transformers` keeps one position less of a full window, and a convolution's newest input too."""
    model = inkling_cases.tiny_model(case)
    unused = ("message", "controllers", "cross_pass") if case == "inkling-once" else ()
    trace = assert_joins(model, tmp_path, unused).trace
    tokens = 48
    layers = run_for_cache(model, tokens).layers
    positions = [min(tokens, cache.window - 1) if cache.window else tokens for cache in trace.caches]
    ours = [count * cache.planes * cache.heads.size for count, cache in zip(positions, trace.caches, strict=True)]
    assert sorted(ours) == sorted(layer.keys.numel() + layer.values.numel() for layer in layers)
    histories = [layer.conv_states[index][..., 1:].numel() for layer in layers for index in range(4)]
    assert sorted(map(state_elements, trace.states)) == sorted(histories)


def test_the_ceiling_counts_every_pass_and_no_stage_holds_a_weight_twice(tmp_path):
    """Each further pass reads the looped layers once more, so it adds the same time."""
    options = inkling_cases.INKLING | {"model_type": "inkling2_loop_text", "dtype": "float32"}
    plans = []
    for passes in (2, 3, 4):
        folder = config_only(
            tmp_path / str(passes), **options | {"loop_config": options["loop_config"] | {"num_passes": passes}}
        )
        plans.append(steelyard.plan(folder, device="h100", context=64))
    assert len({plan.ranks[0].weights for plan in plans}) == 1
    first, second, third = (1 / plan.ceiling.decode_tok_s for plan in plans)
    assert third - second == pytest.approx(second - first)
    assert 0.3 < (second - first) / first < 0.5
    staged = steelyard.plan(folder, device="h100", context=64, pp=3)
    assert sum(rank.weights for rank in staged.ranks) == plans[0].ranks[0].weights


def test_an_ngram_table_in_fp8_with_one_scale(tmp_path):
    """As in the FP8 release."""
    model = copy.deepcopy(qwen4_cases.tiny_model("flash-next"))
    table = model.model.layers[1].ple.ple_embedding.ngram_embedding.weight
    table[:] = (64 * table).to(torch.float8_e4m3fn).float() / 64
    model.save_pretrained(tmp_path)

    def in_fp8(tensors):
        for name in [name for name in tensors if ".shard_" in name]:
            tensors[name] = (64 * tensors[name]).to(torch.float8_e4m3fn)
        tensors[name.partition("shard_")[0] + "weight_scale"] = torch.tensor(1 / 64)

    edit_torch_tensors(tmp_path, in_fp8)
    actual = logits_on_cpu(tmp_path, offload=Offload(tables=Space.DISK))
    assert tiny.mean_kl(tiny.logits(model, IDS), actual) <= BOUNDS["cpu"]


def test_inklings_experts_as_released(fast_device, tmp_path):
    """In NVFP4 and in MXFP8, which `transformers` reads too."""
    skip_unless_transformers_has("inkling2_loop_text")
    saved("inkling-once", tmp_path)
    generator = torch.Generator().manual_seed(0)

    def packed(tensors):
        for name in [name for name in tensors if ".experts.w" in name]:
            experts, rows, width = tensors[name].shape
            if ".layers.1." in name:
                tensors[name] = (8 * tensors[name]).to(torch.float8_e4m3fn)
                tensors[f"{name}_scale"] = torch.randint(
                    123, 126, (experts, rows, width // 32), generator=generator
                ).byte()
                continue
            tensors[name] = torch.randint(256, (experts, rows, width // 2), generator=generator).byte()
            tensors[f"{name}_scale"] = (448 * torch.rand(experts, rows, width // 16, generator=generator)).to(
                torch.float8_e4m3fn
            )
            tensors[f"{name}_amax"] = torch.linspace(0.2, 0.9, experts)
            tensors[f"{name}_outer_scale_denominator"] = torch.tensor([2688.0])

    edit_torch_tensors(tmp_path, packed)
    expected = tiny.logits(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager"), IDS
    )
    edit_config(tmp_path, quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"})
    with steelyard.load(tmp_path, device="reference", context=128, kv_dtype="f32") as engine:
        assert tiny.mean_kl(expected, engine.logits(IDS)) <= BOUNDS["reference"]
    with steelyard.load(tmp_path, device=fast_device, context=128) as engine:
        assert tiny.mean_kl(expected, engine.logits(IDS)) <= QUANTIZED_BOUND


@pytest.mark.parametrize("case", RICHEST)
def test_what_needs_a_plain_residual_is_refused(case, tmp_path):
    model = saved(case, tmp_path / "source")
    with pytest.raises(steelyard.Refused, match="several residual streams"):
        quantize(tmp_path / "source", tmp_path / "out", "R8")
    decoder, _ = describe(Config(model.config.to_dict(), "config.json"))
    with pytest.raises(steelyard.Refused, match="several residual streams"):
        decoder.forward(Recorder(), taps=[len(decoder.layers) - 1])


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        ("qwen4_moe_text", "ple_layer_ids", [4]),
        ("qwen4_moe_text", "ple_layer_ids", [0]),
        ("qwen4_moe_text", "indexer_kv_heads", 2),
        ("qwen4_moe_text", "indexer_budget", 2047),
        ("qwen4_moe_text", "indexer_head_dim", 128),
        ("qwen4_moe_text", "hc_count", 1),
        ("qwen4_moe_text", "quantization", {"bits": 4}),
        ("inkling2_loop_text", "n_shared_experts", 1),
        ("inkling2_loop_text", "loop_layer_index_end", 17),
        ("inkling2_loop_text", "loop_num_passes", 10**6),
        ("inkling2_loop_text", "unpadded_vocab_size", 10**6),
    ],
)
def test_keys_that_cannot_be_honoured_are_refused(model_type, key, value):
    with pytest.raises(steelyard.Refused, match=key):
        describe(Config({"model_type": model_type, key: value}, "config.json"))


def test_ngrams_end_at_the_text_models_end_token():
    text = {"num_hidden_layers": 1, "ple_layer_ids": [1], "ngram_vocab_size_base": 50, "split_ngram_parts": 1}
    values = {"model_type": "qwen4_moe", "eos_token_id": 9, "text_config": text | {"eos_token_id": [5, 6]}}
    decoder, _ = describe(Config(values, "config.json"))
    assert [op.rule.boundary for op in decoder.trace.ops if isinstance(op, ops.HashNgrams)] == [5]


@needs_shared
@pytest.mark.slow
def test_the_real_table_of_flash_next_joins_to_the_byte(tmp_path):
    path, stored_bytes = hollow("newer/Qwen--Qwen3.8-Flash-Next", tmp_path)
    check = steelyard.check(path)
    assert (check.ok, check.stored_bytes) == (True, stored_bytes), check.reasons
    assert all(name.startswith(("mtp.", "model.visual.")) or ".ngram_heads_" in name for name in check.unused)
    plan = steelyard.plan(path, device="b200", pp=4, context=4096, offload=False)
    assert plan.runnable, plan.reasons
    assert sum(rank.weights for rank in plan.ranks) == stored_bytes - check.unused_bytes


@needs_shared
def test_the_released_inkling_is_runnable():
    assert steelyard.plan(INKLING, device="h100", context=4096).runnable
