"""Gemma 4's assistants, against those of `transformers`."""

import pytest
import torch
import transformers

import steelyard
from steelyard.backends.cpu.registry import CpuRegistry
from steelyard.scheduler import scheduler
from steelyard.spec.ops import UNLISTED_LOGIT
from support import zoo
from support.families import TINY, skip_unless_transformers_has
from support.headers import edit_config
from support.inside import make_lag, scheduler_of
from support.next_token import FEW, PROMPT, assert_drafts_match

pytestmark = pytest.mark.usefixtures("insisting", "biased_drafts")

SLIDING, FULL = "sliding_attention", "full_attention"
LAYERS = TINY | {"head_dim": 16, "global_head_dim": 32, "sliding_window": 8, "max_position_embeddings": 512}
TARGET = LAYERS | {"num_hidden_layers": 5, "layer_types": [SLIDING, FULL, SLIDING, FULL, FULL]}
TARGET |= {"num_kv_shared_layers": 1, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 128}
NARROW = LAYERS | {"hidden_size": 32, "num_attention_heads": 2, "layer_types": [SLIDING, FULL]}
NARROW |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "model_type": "gemma4_text"}
CLUSTERS = {"use_ordered_embeddings": True, "num_centroids": 4, "centroid_intermediate_top_k": 3}


def built(model_type, **settings):
    skip_unless_transformers_has(model_type)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = zoo.randomised(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
    for name, values in model.named_buffers():
        if name.endswith("layer_scalar"):
            values.fill_(0.8)
        elif name.endswith("token_ordering"):
            values.copy_(torch.randperm(len(values), generator=torch.Generator().manual_seed(0)))
    return model


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    model = built("gemma4_text", **TARGET)
    path = tmp_path_factory.mktemp("assisted") / "model"
    model.save_pretrained(path)
    return model, path


class Assisted:
    def __init__(self, target, folder, **settings):
        self.target = target
        self.model = built("gemma4_assistant", text_config=NARROW, backbone_hidden_size=64, **settings)
        self.model.save_pretrained(folder)

    def draft_logits(self, known, drafted):
        """As `transformers` drafts after a step of one token, whose window's keys are the last that it has."""
        step = self.target.model(torch.tensor([known[:-1]]), use_cache=False, return_shared_kv_states=True)
        shared = dict(step.shared_kv_states)
        shared[SLIDING] = tuple(each[:, :, -LAYERS["sliding_window"] :] for each in shared[SLIDING])
        state = step.last_hidden_state[:, -1:]
        for token in [known[-1], *drafted]:
            inputs = torch.cat([self.target.get_input_embeddings()(torch.tensor([[token]])), state], -1)
            result = self.model(
                inputs_embeds=inputs, position_ids=torch.tensor([[len(known) - 1]]), shared_kv_states=shared
            )
            state = result.last_hidden_state
        logits = result.logits[0, 0]
        return (
            logits.masked_fill(logits == logits.min(), UNLISTED_LOGIT) if self.model.masked_embedding else logits
        ).numpy()


@pytest.mark.parametrize("settings", [{}, CLUSTERS], ids=["whole", "clusters"])
def test_its_guesses_are_those_of_transformers(target, settings, device, tmp_path, monkeypatch):
    model, path = target
    assert_drafts_match(Assisted(model, tmp_path, **settings), path, device, monkeypatch, tmp_path)


def test_windows_that_roll_and_a_lagging_device_change_no_guess_and_no_token(target, tmp_path, monkeypatch):
    model, path = target
    Assisted(model, tmp_path)
    prompts = [PROMPT[:30], [3]]
    replies = []
    for draft, rolls in (("off", False), (tmp_path, False), (tmp_path, True)):
        monkeypatch.setattr(CpuRegistry, "chunk", 32 if rolls else 512)
        with steelyard.load(path, device="cpu", context=128, batch=2, draft=draft, threads=1) as engine:
            assert bool(scheduler_of(engine).cache.managers) == rolls
            if rolls:
                make_lag(engine)
            replies.append(engine.generate(prompts, max_tokens=66, logit_bias=FEW, temperature=4.0, seed=1))
    assert replies[0] == replies[1] == replies[2]
    assert replies[1][0].draft.accepted == replies[2][0].draft.accepted > 10


def test_a_reply_that_outlasts_a_crowd_gets_drafts(target, tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "CROWD", 2)
    monkeypatch.setattr(scheduler, "CALM_STEPS", 1)
    model, path = target
    Assisted(model, tmp_path)
    with steelyard.load(path, device="cpu", context=32, batch=2, draft=tmp_path, threads=1) as engine:
        long, short = engine.generate([[3], PROMPT[:28]], logit_bias=FEW, temperature=4.0, seed=1)
    assert long.draft.accepted > 5 and not short.draft.proposed


def test_auto_finds_it_and_other_targets_and_layouts_are_refused(target):
    model, path = target
    draft = path.with_name("assistant")
    Assisted(model, draft)
    assert steelyard.plan(path, device="cpu", draft="auto").draft == str(draft)
    assert "is a draft, not a model" in steelyard.plan(draft, device="cpu").reasons[0]
    assert "whole KV cache" in steelyard.plan(path, device="cpu", draft=draft, tp=2).reasons[0]
    edit_config(draft, text_config=NARROW | {"sliding_window": 16})
    assert "no layer has the keys" in steelyard.plan(path, device="cpu", draft=draft).reasons[0]
    edit_config(draft, backbone_hidden_size=128)
    assert "its backbone_hidden_size is 128" in steelyard.plan(path, device="cpu", draft=draft).reasons[0]
