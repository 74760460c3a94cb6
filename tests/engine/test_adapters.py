"""LoRA adapters: their logits against merged models and `peft`, batches that mix them, their plans and refusals."""

import copy
import json

import numpy as np
import pytest
import torch

import steelyard
from steelyard.errors import BadUsage, Refused, Unreadable
from steelyard.spec.program import Offload
from support import mtp, tiny
from support.command import steelyard as command
from support.lora import ATTENTION, EVERY_LINEAR, Lora
from support.oracle import BOUNDS, QUANTIZED_BOUND, assert_matches, assert_replies

PROMPT = tiny.tokens(70)
GREEDY = {"max_tokens": 12, "temperature": 0, "logprobs": True}
DEVICES = ["reference", "cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(scope="module")
def model():
    return tiny.build()


@pytest.fixture(scope="module")
def base(model, tmp_path_factory):
    return tiny.save(model, tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def two(model, tmp_path_factory):
    """Adapters of other ranks, types and modules, each with the model that it makes."""
    home = tmp_path_factory.mktemp("adapters")
    every = Lora(model, dtype=torch.bfloat16)
    some = Lora(model, rank=5, alpha=5, modules=("v_proj", "up_proj"), seed=1, dtype=torch.float16)
    return {every.save(home / "every"): every.merged, some.save(home / "some"): some.merged}


@pytest.mark.parametrize("device", DEVICES)
def test_each_adapter_and_the_base_have_their_own_logits(device, model, base, two):
    oracles = two | {False: model}
    with steelyard.load(base, device=device, context=128, adapter=list(two)) as engine:
        for adapter, oracle in oracles.items():
            logits = engine.logits(PROMPT, adapter=adapter)
            for other in oracles.values():
                divergence = tiny.mean_kl(tiny.logits(other, PROMPT), logits)
                assert divergence <= BOUNDS[device] if other is oracle else divergence > 0.1
        np.testing.assert_array_equal(engine.logits(PROMPT), engine.logits(PROMPT, adapter=next(iter(two))))
        with pytest.raises(BadUsage, match="one of those that were loaded"):
            engine.generate(PROMPT, adapter="another")


@pytest.mark.parametrize("device", DEVICES)
def test_a_mixed_batch_gives_the_same_replies_and_shares_no_prefix(device, base, two):
    choices = [*two, False]
    with steelyard.load(base, device=device, context=128, batch=3, adapter=list(two)) as engine:

        def reply(adapter):
            return engine.generate(PROMPT, adapter=adapter, max_tokens=12, temperature=0).token_ids

        alone = list(map(reply, choices))
        assert len(set(map(tuple, alone))) == 3
        assert engine.core.stats().reused_tokens == 0

        in_a_step = []
        backend = engine.core.local_backend
        launch = backend.launch
        backend.launch = lambda step: in_a_step.append({span.adapter for span in step.spans}) or launch(step)
        streams = [engine.stream(PROMPT, adapter=each, max_tokens=12, temperature=0) for each in choices]
        pieces = list(zip(*streams, strict=True))
        assert [
            [token for piece in of_reply for token in piece.token_ids] for of_reply in zip(*pieces, strict=True)
        ] == alone
        assert {0, 1, 2} in in_a_step
        assert engine.core.stats().reused_tokens == 3 * 64


@pytest.mark.parametrize("family", ["llama", "qwen3"])  # a GGUF of the first has q and k in another order
@pytest.mark.parametrize("stored", ["PEFT on GGUF", "GGUF on GGUF", "GGUF on safetensors"])
def test_either_kind_of_adapter_goes_with_either_kind_of_base(family, stored, tmp_path):
    model = tiny.build(family, head_dim=16)
    quantized = stored.endswith("on GGUF")
    path = tiny.save_gguf(model, tmp_path / "base.gguf", "Q8_0") if quantized else tiny.save(model, tmp_path / "base")
    lora = Lora(model)
    adapter = lora.save(tmp_path / "lora") if stored.startswith("PEFT") else lora.save_gguf(tmp_path / "lora.gguf")
    assert_matches(path, lora.merged, "cpu", QUANTIZED_BOUND if quantized else BOUNDS["cpu"], PROMPT, adapter=adapter)


@pytest.mark.parametrize(
    ("family", "options", "modules"),
    [
        ("phi3", {"pad_token_id": 0}, ("qkv_proj", "o_proj", "gate_up_proj", "down_proj")),
        ("gemma2", {"head_dim": 16}, EVERY_LINEAR),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}, ATTENTION),
    ],
)
def test_other_kinds_of_layer(family, options, modules, tmp_path):
    model = tiny.build(family, **options)
    lora = Lora(model, modules=modules)
    base = tiny.save(model, tmp_path / "base")
    assert_matches(base, lora.merged, "reference", BOUNDS["reference"], PROMPT, 4, adapter=lora.save(tmp_path / "lora"))


@pytest.mark.parametrize(
    "settings",
    [
        {"r": 16, "lora_alpha": 8, "target_modules": "all-linear"},
        {"r": 4, "use_rslora": True, "rank_pattern": {"v_proj": 7}, "alpha_pattern": {"layers.1.self_attn.q_proj": 3}},
    ],
)
def test_what_peft_saves_gives_its_logits(settings, model, base, tmp_path):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(init_lora_weights=False, **settings)).eval()
    adapted.save_pretrained(tmp_path)
    assert tiny.mean_kl(tiny.logits(adapted, PROMPT), tiny.logits(model, PROMPT)) > 0.01
    assert_matches(base, adapted, "reference", BOUNDS["reference"], PROMPT, 4, adapter=tmp_path)


@pytest.mark.parametrize(
    "asked", [{"draft": "ngram"}, *(pytest.param({key: 2}, marks=pytest.mark.slow) for key in ("tp", "pp"))]
)
def test_an_adapter_goes_with_drafts_and_ranks(asked, model, base, tmp_path):
    lora = Lora(model)
    adapter = lora.save_gguf(tmp_path / "lora.gguf")
    assert_matches(base, lora.merged, "cpu", BOUNDS["cpu"], PROMPT, adapter=adapter, **asked)


@pytest.mark.parametrize("device", DEVICES[1:])
def test_the_default_prediction_layer_drafts_for_an_adapter(device, tmp_path):
    predicting = mtp.randomised("qwen3_5_text")
    base = predicting.save(tmp_path / "base")
    lora = Lora(predicting.target.requires_grad_(False), modules=(*EVERY_LINEAR, "in_proj_qkv", "out_proj"))
    prompts = [list(range(70)), list(range(90, 99))]
    with steelyard.load(base, device=device, context=128, batch=2, adapter=lora.save(tmp_path / "lora")) as engine:
        assert_replies(lora.merged, prompts, engine.generate(prompts, **GREEDY))
        assert_replies(predicting.target, prompts, engine.generate(prompts, adapter=False, **GREEDY))
        assert engine.core.stats().draft.proposed


@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize("offload", [Offload(layers=1), Offload(expert_slots=2)], ids=["layers", "experts"])
def test_an_adapter_goes_with_offloading(device, offload, tmp_path):
    model = tiny.build("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
    lora = Lora(model, modules=ATTENTION)
    base = tiny.save(model, tmp_path / "base")
    adapter = lora.save(tmp_path / "lora")
    with steelyard.load(base, device=device, context=128, adapter=adapter, offload=offload) as engine:
        assert_replies(lora.merged, [PROMPT], engine.generate([PROMPT], **GREEDY))
        assert_replies(model, [PROMPT], engine.generate([PROMPT], adapter=False, **GREEDY))


def test_the_plan_has_the_adapters_stored_bytes_and_one_base(base, two):
    plain = steelyard.plan(base, device="cpu", context=128)
    adapted = steelyard.plan(base, device="cpu", context=128, adapter=list(two))
    files = [(folder / "adapter_model.safetensors").read_bytes() for folder in two]
    stored = sum(len(data) - 8 - int.from_bytes(data[:8], "little") for data in files)
    assert adapted.ranks[0].adapters == adapted.ranks[0].weights - plain.ranks[0].weights == stored
    assert adapted.command.count("--adapter") == 2


def test_the_audit_is_clean(base, two):
    result = command("audit", base, "--device=cpu", "--context=256", "--json", *(f"--adapter={each}" for each in two))
    assert json.loads(result.stdout)["ok"], result.stdout


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"next_years_variant": {"on": 1}}, "next_years_variant"),
        ({"bias": "all"}, "bias"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"lora_alpha": "16"}, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
        ({"tensors": {"base_model.model.lm_head.weight": torch.zeros(3)}}, "lm_head.weight"),
    ],
)
def test_a_feature_that_is_not_run_is_refused_by_name(settings, named, model, base, tmp_path):
    adapter = Lora(model).save(tmp_path / "lora", **settings)
    with pytest.raises(Refused, match=named):
        steelyard.load(base, device="cpu", adapter=adapter)


def test_an_adapter_that_does_not_fit_its_base_is_refused_by_name(model, base, tmp_path):
    adapters = {
        r"names 'org/base'(?s:.*)down_proj.lora_A.weight is \[16, 64\]": Lora(tiny.build(intermediate_size=64)).save(
            tmp_path / "a"
        ),
        "unexpected tensors: base_model.model.model.layers.2": Lora(tiny.build(num_hidden_layers=3)).save(
            tmp_path / "b"
        ),
        "adapts lm_head.weight": Lora(model, modules=("lm_head",)).save(tmp_path / "c"),
        "made for 'qwen2'": Lora(model).save_gguf(tmp_path / "d.gguf", "qwen2"),
        "is no adapter": tiny.save_gguf(copy.deepcopy(model), tmp_path / "e.gguf"),
    }
    for reason, adapter in adapters.items():
        with pytest.raises(Refused, match=reason):
            steelyard.load(base, device="cpu", adapter=adapter)
    with pytest.raises(Unreadable, match="is no adapter"):
        steelyard.load(base, device="cpu", adapter=base)
