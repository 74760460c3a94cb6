"""How an `mmproj` GGUF, which holds a tower apart from its text model, names its tensors and its settings."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from steelyard.errors import Refused
from steelyard.models.config import MAX_LAYERS, Config

_NAME = re.compile(r"(.*?\.(?:layers|blocks)\.(\d+)\.)?(.+?)(?:\.linear)?(\.weight|\.bias|\.(?:in|out)put_m(?:in|ax))?")


def _by_module(table: dict[str, str]) -> dict[str, str]:
    return {module: stored for stored, modules in table.items() for module in modules.split()}


# By the last word of a module's name, in each family.
_IN_LAYER = _by_module(
    {
        "ln1": "layer_norm1 norm1 attention_norm input_layernorm",
        "ln2": "layer_norm2 norm2 ffn_norm pre_feedforward_layernorm",
        "attn_qkv": "qkv",
        "attn_q": "q_proj",
        "attn_k": "k_proj",
        "attn_v": "v_proj",
        "attn_out": "out_proj o_proj proj",
        "attn_q_norm": "q_norm",
        "attn_k_norm": "k_norm",
        "attn_post_norm": "post_attention_layernorm",
        "ffn_gate": "gate_proj",
        "ffn_up": "up_proj fc1 linear_fc1",
        "ffn_down": "down_proj fc2 linear_fc2",
        "ffn_post_norm": "post_feedforward_layernorm",
    }
)
# By the end of a module's name.
_AROUND = _by_module(
    {
        "v.patch_embd": "patch_embedding patch_conv patch_embed.proj input_proj patch_dense",
        "v.patch_norm.1": "patch_ln1",
        "v.patch_norm.2": "patch_ln2",
        "v.patch_norm.3": "pos_norm",
        "v.position_embd": "position_embedding pos_embed",
        "v.position_embd.weight": "position_embedding_table pos_embedding",
        "v.pre_ln": "ln_pre",
        "v.post_ln": "post_layernorm merger.norm",
        "v.std_bias": "std_bias",
        "v.std_scale": "std_scale",
        "mm.0": "merger.linear_fc1",
        "mm.1": "linear_1",
        "mm.2": "linear_2 merger.linear_fc2",
        "mm.model.fc": "modality_projection.proj",
        "mm.input_norm": "multi_modal_projector.norm",
        "mm.patch_merger": "merging_layer",
        "mm.soft_emb_norm": "mm_soft_emb_norm",
        "mm.input_projection": "embedding_projection",
        "mm.input_projection.weight": "mm_input_projection_weight",
    }
)


@dataclass(frozen=True)
class Translated:
    """A tower's settings as `transformers` would have them."""

    model_type: str
    config: dict[str, Any]
    processor: dict[str, Any]
    modules: Mapping[str, str] = field(default_factory=dict)  # names beyond the common ones, or instead of them

    def stored_name(self, name: str) -> str:
        match = _NAME.fullmatch(name)
        assert match, name
        _, layer, module, kind = match.groups("")
        if layer:
            word = module.rpartition(".")[2]
            return f"v.blk.{layer}.{self.modules.get(word) or _IN_LAYER[word]}{kind}"
        endings = {**_AROUND, **self.modules}
        return next(stored for ending, stored in endings.items() if f".{module}".endswith(f".{ending}")) + kind


@dataclass(frozen=True)
class Mmproj:
    """`read` gets the keys under `clip.vision.` without that prefix, and all those of the text model's GGUF."""

    projector_type: str
    architectures: tuple[str, ...]  # of the text models that it is for
    read: Callable[[Config, Config], Translated]


def plain_keys(keys: Config) -> dict[str, Any]:
    """The `vision_config` of most towers."""
    return {
        "hidden_size": keys.count("embedding_length"),
        "intermediate_size": keys.count("feed_forward_length"),
        "num_hidden_layers": keys.count("block_count", most=MAX_LAYERS),
        "num_attention_heads": keys.count("attention.head_count"),
        "image_size": keys.count("image_size"),
        "patch_size": keys.count("patch_size"),
        "layer_norm_eps": keys.number("attention.layer_norm_epsilon", 1e-6),
    }


def colour_keys(keys: Config) -> dict[str, Any]:
    stored: dict[str, Any] = {key: keys.values.get(key) for key in ("image_mean", "image_std")}
    return {key: value.tolist() if hasattr(value, "tolist") else value for key, value in stored.items()}


def stored_shape(keys: Config, name: str, axes: int) -> tuple[int, ...]:
    """For a size that has no key."""
    if name not in keys.headers or len(keys.headers[name].shape) != axes:
        raise Refused(f"{keys.origin}: the vision tower has no tensor {name} of {axes} axes")
    return keys.headers[name].shape


def siglip_modules(keys: Config) -> dict[str, str]:
    """Older versions of llama.cpp's converter gave the two matrices of SigLIP's MLP each other's names."""
    are_swapped = stored_shape(keys, "v.blk.0.ffn_up.weight", axes=2)[1] != keys.count("embedding_length")
    return {"fc1": "ffn_down", "fc2": "ffn_up"} if are_swapped else {}


def token_id(text: Config, token: str) -> int:
    tokens = text.values.get("tokenizer.ggml.tokens")
    if not isinstance(tokens, list) or token not in tokens:
        raise Refused(f"{text.origin} has no token {token} for the rows of an image")
    return tokens.index(token)
