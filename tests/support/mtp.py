"""Tiny models with a prediction layer, and that layer in plain torch: no cache, no pages, nothing of the product.

It follows arXiv 2412.19437, section 2.2. Its layer and last norm are a one-layer model of `transformers`.
"""

import copy
import re
import shutil

import torch
import transformers
from safetensors.torch import load_file

from support import zoo
from support.families import TINY, skip_unless_transformers_has
from support.headers import edit_config, edit_tensors

_SIZES = TINY | {"max_position_embeddings": 512}
_QWEN = _SIZES | zoo.FAMILIES["qwen3_5_text"] | {"head_dim": 32, "linear_num_value_heads": 4}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_QWEN_EXPERTS |= {"shared_expert_intermediate_size": 32}
_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 32, "n_group": 1, "topk_group": 1}
_GLM = _SIZES | _EXPERTS | {"head_dim": 16, "first_k_dense_replace": 1}
_LATENT = _SIZES | _EXPERTS | {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32}
_LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16, "first_k_dense_replace": 1}
_INDEXED = _LATENT | {"index_n_heads": 32, "index_head_dim": 16, "index_topk": 64}
_NEMOTRON = _SIZES | _EXPERTS | {"head_dim": 16, "mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 1}
_NEMOTRON |= {"ssm_state_size": 16, "moe_shared_expert_intermediate_size": 32, "hybrid_override_pattern": "M*E"}
del _NEMOTRON["num_hidden_layers"]

_ONE_ATTENTION = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
_ONE_SPARSE = {"num_hidden_layers": 1, "first_k_dense_replace": 0}

# The model's settings, and those in which its prediction layer differs.
FAMILIES = {
    "qwen3_5_text": (_QWEN, _ONE_ATTENTION),
    "qwen3_5_moe_text": (_QWEN | _QWEN_EXPERTS, _ONE_ATTENTION),
    "qwen3_next": (_QWEN | _QWEN_EXPERTS, _ONE_ATTENTION),
    "glm4_moe": (_GLM, _ONE_SPARSE),
    "glm4_moe_lite": (_LATENT, {"num_hidden_layers": 1, "mlp_layer_types": ["sparse"]}),
    "deepseek_v3": (_LATENT, _ONE_SPARSE),
    "deepseek_v32": (_INDEXED, _ONE_SPARSE),
    "glm_moe_dsa": (_INDEXED, _ONE_SPARSE),
    "nemotron_h": (_NEMOTRON, {"hybrid_override_pattern": "*E"}),
}


class Predicting(torch.nn.Module):
    """A model with its prediction layer."""

    def __init__(self, family, **changes):
        super().__init__()
        skip_unless_transformers_has(family)
        settings, differences = FAMILIES[family]
        self.family = family
        self.target, self.inner = (_build(family, settings | changes | each) for each in ({}, differences))
        width = self.target.config.hidden_size
        last_norm = list(self.inner.base_model.modules())[::-1]
        norm = next(module for module in last_norm if "Norm" in type(module).__name__)
        self.embedding_norm, self.hidden_norm = copy.deepcopy(norm), copy.deepcopy(norm)
        self.fuse = torch.nn.Linear(2 * width, width, bias=False)

    def states(self, ids):
        return self.target.base_model(ids, use_cache=False).last_hidden_state

    def predict(self, ids, states):
        """The layer's states, given the hidden states of all the positions but the last."""
        previous = torch.nn.functional.pad(states, (0, 0, 1, 0))
        embedded = self.target.get_input_embeddings()(ids)
        fused = self.fuse(torch.cat([self.embedding_norm(embedded), self.hidden_norm(previous)], -1))
        return self.inner.base_model(inputs_embeds=fused, use_cache=False).last_hidden_state

    def draft_logits(self, known, drafted):
        """The logits after some tokens that are known, and then some that the layer has drafted."""
        ids = torch.tensor([known + drafted])
        states = self.states(ids[:, : len(known) - 1])
        for length in range(len(known), ids.shape[1] + 1):
            states = torch.cat([states, self.predict(ids[:, :length], states)[:, -1:]], 1)
        return self.target.lm_head(states[0, -1]).numpy()

    def save(self, folder):
        """Under the names of the family's releases."""
        self.target.save_pretrained(folder)
        self.inner.save_pretrained(folder / "inner")
        layer = f"model.layers.{self.target.config.num_hidden_layers}"
        own = [f"{layer}.{module}" for module in ("enorm", "hnorm", "eh_proj", "shared_head.norm")]
        layers, key = {"0": layer}, "num_nextn_predict_layers"
        if self.family.startswith("qwen"):
            own = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"]
            layers, key = {"0": "mtp.layers.0"}, "mtp_num_hidden_layers"
        elif self.family == "nemotron_h":
            own = [
                *(f"mtp.layers.0.{module}" for module in ("enorm", "hnorm", "eh_proj")),
                "mtp.layers.1.final_layernorm",
            ]
            layers = {index: f"mtp.layers.{index}" for index in "01"}

        modules = self.embedding_norm, self.hidden_norm, self.fuse
        tensors = {f"{name}.weight": module.weight.detach() for name, module in zip(own, modules, strict=False)}
        for name, tensor in load_file(folder / "inner/model.safetensors").items():
            if inside := re.search(r"layers\.(\d)(\..*)", name):
                tensors[layers[inside[1]] + inside[2]] = tensor
            elif re.search(r"norm(_f)?\.weight", name):
                tensors[f"{own[-1]}.weight"] = tensor
        edit_tensors(folder, lambda stored: stored.update(tensors))
        edit_config(folder, **{key: 1})
        shutil.rmtree(folder / "inner")
        return folder


def _build(family, settings):
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(settings))
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager")


def randomised(family, **changes):
    return zoo.randomised(Predicting(family, **changes))
