"""Tiny models with several residual streams and a prediction layer, and that layer in plain torch.

As in `support/mtp.py`, the layer's blocks are a one-layer model of `transformers`. What goes into them follows
DeepSeek's own `MTPBlock` for V4, and SGLang and vLLM for the others.
"""

import copy
import re
import shutil
from typing import ClassVar

import torch
from models import deepseek_cases, qwen4_cases, tail_cases
from safetensors.torch import load_file
from torch.nn import functional

from support import zoo
from support.families import build, skip_unless_transformers_has
from support.headers import edit_config, edit_tensors


class _Predicting:
    """`run` gives a text model's hidden states as a prediction layer takes them, and what its head takes."""

    def __init__(self, target, inner, shapes):
        self.target = target
        self.inner = inner
        generator = torch.Generator().manual_seed(3)
        self.own = {}
        for name, shape in shapes.items():
            mean, spread = (1, 0.3) if len(shape) == 1 else (0, shape[1] ** -0.5)
            self.own[name] = torch.normal(mean, spread, shape, generator=generator)

    def norm(self, x, scale):
        return functional.rms_norm(x, scale.shape, scale, self.target.config.get_text_config().rms_norm_eps)

    def run(self, model, ids, streams=None):
        layers = model.get_decoder().layers
        seen = []
        with (
            layers[0].register_forward_pre_hook(lambda _, args: args if streams is None else (streams, *args[1:])),
            layers[-1].register_forward_hook(lambda _, args, result: seen.append(result)),
        ):
            merged = model.get_decoder()(ids, use_cache=False).last_hidden_state
        return seen[0], merged

    def draft_logits(self, known, drafted):
        ids = torch.tensor([known + drafted])
        states = self.run(self.target, ids[:, : len(known) - 1])[0]
        states = torch.cat([torch.zeros_like(states[:, :1]), states], 1)
        for length in range(len(known), ids.shape[1] + 1):
            embedded = self.target.get_input_embeddings()(ids[:, :length])
            own, merged = self.run(self.inner, ids[:, :length], self.fused(embedded, states, *self.own.values()))
            states = torch.cat([states, own[:, -1:]], 1)
        return self.target.lm_head(merged[0, -1]).numpy()

    def save(self, folder):
        """Under the names of the family's releases."""
        self.target.save_pretrained(folder)
        self.inner.save_pretrained(folder / "inner")
        tensors = dict(self.own)
        for name, tensor in load_file(folder / "inner/model.safetensors").items():
            for pattern, released in self.renamed.items():
                if re.search(pattern, name):
                    tensors[re.sub(pattern, released, name)] = tensor
                    break
        edit_tensors(folder, lambda stored: stored.update(tensors))
        edit_config(folder, **self.declared)
        shutil.rmtree(folder / "inner")
        return folder


class DeepSeekV4(_Predicting):
    renamed: ClassVar = {
        r".*layers\.0": "mtp.0",
        r".*hc_head.*_(fn|base|scale)": r"mtp.0.hc_head_\1",
        r"^(model\.)?norm": "mtp.0.norm",
    }
    declared: ClassVar = {"num_nextn_predict_layers": 1}

    def __init__(self):
        skip_unless_transformers_has("deepseek_v4")
        undecided = {"n_routed_experts": 3, "index_topk": 64}  # so that no near tie changes a choice
        one = {"num_hidden_layers": 1, "layer_types": ["sliding_attention"], "mlp_layer_types": ["moe"]}
        target, inner = (deepseek_cases.tiny_model("v4", **undecided | each) for each in ({}, one))
        width = target.config.hidden_size
        shapes = {"enorm": (width,), "hnorm": (width,), "e_proj": (width, width), "h_proj": (width, width)}
        super().__init__(target, inner, {f"mtp.0.{name}.weight": shape for name, shape in shapes.items()})

    def fused(self, embedded, states, embedding_scale, state_scale, from_embedding, from_state):
        return (self.norm(embedded, embedding_scale) @ from_embedding.T)[:, :, None] + self.norm(
            states, state_scale
        ) @ from_state.T


class FlashNext(_Predicting):
    renamed: ClassVar = {r".*layers\.0": "mtp.layers.0", r".*hyper_connection_mixer": "mtp.hyper_connection_mixer"}
    declared: ClassVar = {"mtp_num_hidden_layers": 1}

    def __init__(self):
        skip_unless_transformers_has("qwen4_exp_text")
        family, settings = qwen4_cases.CASES["flash-next"]
        settings = settings | {"num_experts": 2, "num_experts_per_tok": 2}
        one = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "ple_layer_ids": [], "indexer_budget": 48}
        target, inner = (
            zoo.randomised(build(family, **copy.deepcopy(settings | each), attn_implementation="eager"))
            for each in ({}, one)
        )
        width = target.config.hidden_size
        shapes = {"pre_fc_norm_embedding": (width,), "pre_fc_norm_hidden": (target.config.hc_count * width,)}
        shapes |= {"fc_embedding": (width, width), "fc_hidden": (width, width)}
        super().__init__(target, inner, {f"mtp.{name}.weight": shape for name, shape in shapes.items()})

    def fused(self, embedded, states, embedding_scale, state_scale, from_embedding, from_state):
        streams = self.norm(states, 1 + state_scale).unflatten(-1, (-1, len(from_state))) @ from_state.T
        return (streams + (self.norm(embedded, 1 + embedding_scale) @ from_embedding.T)[:, :, None]).flatten(-2)


class _PlainResidual(torch.nn.Module):
    """In place of a hyper-connection over one stream."""

    def forward(self, streams):
        return torch.ones(1), torch.eye(1), streams[:, :, 0]


class GlmFlash(_Predicting):
    layer = "model.language_model.layers.2"
    renamed: ClassVar = {
        r".*layers\.0(?!\.(hc_|\w+_hc))": layer,
        r".*language_model\.norm": f"{layer}.shared_head.norm",
    }
    declared: ClassVar = {}

    def __init__(self):
        skip_unless_transformers_has("glm5_next")
        family, settings = tail_cases.CASES["glm5-next"]
        settings = settings | {"index_topk": 48, "n_group": 1, "n_routed_experts": 2, "num_nextn_predict_layers": 1}
        one = {"num_hidden_layers": 1, "layer_types": ["indexed_attention"], "mlp_layer_types": ["sparse"]}
        target, inner = (tail_cases.randomised_model(family, settings | each, tail_cases.TOWERS) for each in ({}, one))
        layer = inner.get_decoder().layers[0]
        layer.attn_hc = layer.ffn_hc = _PlainResidual()
        width = target.config.text_config.hidden_size
        shapes = {"enorm": (width,), "hnorm": (width,), "eh_proj": (width, 2 * width)}
        super().__init__(target, inner, {f"{self.layer}.{name}.weight": shape for name, shape in shapes.items()})

    def run(self, model, ids, streams=None):
        return 2 * [super().run(model, ids, streams)[1]]

    def fused(self, embedded, states, embedding_scale, state_scale, fuse):
        return (torch.cat([self.norm(embedded, embedding_scale), self.norm(states, state_scale)], -1) @ fuse.T)[
            :, :, None
        ]
