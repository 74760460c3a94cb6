"""EAGLE-3 drafts, against arXiv 2503.01840 in plain torch."""

import json

import pytest
import safetensors.torch
import torch
from torch.nn import functional

import steelyard
from support import tiny
from support.next_token import FEW, PROMPT, assert_drafts_match

pytestmark = pytest.mark.usefixtures("insisting", "biased_drafts")

HEAD_SIZE = 16
LISTED = torch.tensor([0, 1, *range(4, 280, 6)])


class Eagle:
    """`taps` name the target's layers whose inputs are read."""

    def __init__(self, target, width, layer="midlayer", tables=("lm_head", "d2t"), taps=(2, 4, 5), normed=False):
        self.target, self.layer, self.taps, self.normed = target, layer, taps, normed
        vocabulary, hidden = target.get_input_embeddings().weight.shape
        inside = dict.fromkeys(("input_layernorm", "hidden_norm", "post_attention_layernorm"), (width,))
        inside |= {"self_attn.q_proj": (64, 2 * width), "self_attn.o_proj": (width, 64)}
        inside |= dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (32, 2 * width))
        inside |= {"mlp.gate_proj": (80, width), "mlp.up_proj": (80, width), "mlp.down_proj": (width, 80)}
        optional = {
            "lm_head": (len(LISTED) if "d2t" in tables else vocabulary, width),
            "embed_tokens": (vocabulary, width),
        }
        shapes = {"fc": (width, 3 * hidden), "norm": (width,)} | {
            f"{layer}.{name}": each for name, each in inside.items()
        }
        shapes |= {name: shape for name, shape in optional.items() if name in tables}
        generator = torch.Generator().manual_seed(1)
        self.weights = {}
        for name, shape in shapes.items():
            mean, spread = (1.0, 0.3) if len(shape) == 1 else (0.0, 1.5 * shape[1] ** -0.5)
            self.weights[f"{name}.weight"] = torch.normal(mean, spread, shape, generator=generator)
        if "d2t" in tables:
            self.weights["d2t"] = LISTED - torch.arange(len(LISTED))
            self.weights["t2d"] = torch.isin(torch.arange(vocabulary), LISTED)
        sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": HEAD_SIZE, "num_hidden_layers": 1}
        self.config = sizes | {
            "model_type": "llama",
            "hidden_size": width,
            "intermediate_size": 80,
            "vocab_size": vocabulary,
        }

    def save(self, folder, config):
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        safetensors.torch.save_file(self.weights, folder / "model.safetensors")
        return folder

    def _norm(self, name, x):
        scale = self.weights[f"{name}.weight"]
        return functional.rms_norm(x, scale.shape, scale, 1e-6)

    def _linear(self, name, x):
        return x @ self.weights[f"{self.layer}.{name}_proj.weight"].T

    def _predict(self, ids, states):
        previous = functional.pad(states, (0, 0, 1, 0))
        embedded = self.weights.get("embed_tokens.weight", self.target.get_input_embeddings().weight)[ids]
        normed = self._norm(f"{self.layer}.hidden_norm", previous)
        both = torch.cat([self._norm(f"{self.layer}.input_layernorm", embedded), normed], -1)
        q, k, v = (self._linear(f"self_attn.{x}", both).unflatten(-1, (-1, HEAD_SIZE)).transpose(0, 1) for x in "qkv")
        turns = torch.polar(
            torch.ones(1), torch.arange(len(ids))[:, None] * 1e4 ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
        )
        q, k = (torch.cat(torch.view_as_real(torch.complex(*x.chunk(2, -1)) * turns).unbind(-1), -1) for x in (q, k))
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = (normed if self.normed else previous) + self._linear("self_attn.o", attended.transpose(0, 1).flatten(1))
        normed = self._norm(f"{self.layer}.post_attention_layernorm", x)
        return x + self._linear(
            "mlp.down", functional.silu(self._linear("mlp.gate", normed)) * self._linear("mlp.up", normed)
        )

    def draft_logits(self, known, drafted):
        inputs = self.target(torch.tensor([known[:-1]]), output_hidden_states=True).hidden_states
        states = torch.cat([inputs[tap][0] for tap in self.taps], -1) @ self.weights["fc.weight"].T
        for count in range(len(drafted) + 1):
            states = torch.cat([states, self._predict(known + drafted[:count], states)[-1:]])
        logits = self._norm("norm", states[-1]) @ self.weights.get("lm_head.weight", self.target.lm_head.weight).T
        if "d2t" in self.weights:
            logits = torch.full((self.config["vocab_size"],), -1e30).index_copy(0, LISTED, logits)
        return logits.numpy()


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    model = tiny.build(num_hidden_layers=8)
    return model, tiny.save(model, tmp_path_factory.mktemp("target"))


def test_the_usual_draft_with_a_shorter_vocabulary(target, tmp_path, device, monkeypatch):
    model, path = target
    eagle = Eagle(model, 96)
    draft = eagle.save(tmp_path / "draft", eagle.config | {"draft_vocab_size": len(LISTED)})
    assert_drafts_match(eagle, path, device, monkeypatch, draft)


def test_one_of_another_width_with_its_own_embedding_and_a_nested_config(target, tmp_path, fast_device, monkeypatch):
    model, path = target
    eagle = Eagle(model, 64, "layers.0", ("lm_head", "embed_tokens"), taps=(1, 7, 3), normed=True)
    config = {"architectures": ["Eagle3Speculator"], "transformer_layer_config": eagle.config}
    config |= {"norm_before_residual": True, "eagle_aux_hidden_state_layer_ids": [1, 7, 3]}
    assert_drafts_match(eagle, path, fast_device, monkeypatch, eagle.save(tmp_path / "draft", config))


def test_one_that_borrows_both_tables_changes_no_token(target, tmp_path, monkeypatch):
    model, path = target
    eagle = Eagle(model, 96, tables=(), taps=(1, 3, 6))
    config = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 5]},
    }
    draft = eagle.save(tmp_path / "draft", eagle.config | config)
    assert_drafts_match(eagle, path, "cpu", monkeypatch, draft)
    replies = []
    for each in (draft, None):
        with steelyard.load(path, device="cpu", context=128, batch=2, draft=each) as engine:
            replies.append(engine.generate([PROMPT, [3]], max_tokens=30, logit_bias=FEW, temperature=4.0, seed=1))
    assert replies[0] == replies[1]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_size": 128}, "another target: its hidden_size is 128"),
        ({"vocab_size": 999}, "another target: its vocab_size is 999"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2, 30]}, "eagle_aux_hidden_state_layer_ids"),
        ({"norm_before_fc": True}, "norm_before_fc"),
        ({"draft_vocab_size": 40}, "mismatched"),
    ],
)
def test_one_for_another_target_is_refused(target, tmp_path, changes, cause):
    eagle = Eagle(target[0], 96)
    draft = eagle.save(tmp_path / "draft", eagle.config | {"draft_vocab_size": len(LISTED)} | changes)
    assert cause in steelyard.plan(target[1], device="cpu", draft=draft).reasons[0]
