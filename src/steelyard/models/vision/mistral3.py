"""Mistral 3: Pixtral's tower over the image in its own proportions. A token of text ends each row of tokens."""

from functools import partial

from steelyard.blocks.mlp import FeedForward
from steelyard.blocks.vision import Projector, Tower, TowerLayer
from steelyard.models.config import Config
from steelyard.models.gguf import RMS_EPSILON
from steelyard.models.parts.dense import activation
from steelyard.models.vision.common import BICUBIC, CLIP, Frame, Sight, Size, patch_axis, tower_axes
from steelyard.models.vision.mmproj import Mmproj, Translated, colour_keys, plain_keys, token_id
from steelyard.spec.rope import Rope, plain_frequencies
from steelyard.spec.weights import Axis, Linear, RmsNorm

TOKEN = "[IMG]"
_EPS = 1e-5
_LONGEST_EDGE = 1 << 14
_TOWER = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "patch_size": 16,
}


def describe(config: Config, processor: Config, text: Axis, most_tokens: int) -> Sight:
    config.require("vision_feature_layer", -1, "only the tower's last layer is projected")
    vision = config.section("vision_config").with_defaults(**_TOWER)
    vision.require("model_type", "pixtral", "no other tower is supported here")
    merge = config.count("spatial_merge_size", 2)
    hidden, heads = tower_axes(vision)
    frequencies = plain_frequencies(heads.width, _theta(vision))
    tower = Tower(
        vision.count("patch_size"),
        merge,
        Linear.named("vision_tower.patch_conv", hidden, patch_axis(vision)),
        tuple(_layer(vision, f"vision_tower.transformer.layers.{index}") for index in range(vision.layers)),
        (_projector(config, vision.layers - 1, hidden, Axis("merged", hidden.size * merge**2), text),),
        rope=Rope(frequencies[0::2] + frequencies[1::2], interleaved=config.from_gguf),  # as Llama's GGUFs are
        first_norm=RmsNorm.named("vision_tower.ln_pre", hidden, _EPS),
    )

    processor = processor.with_defaults(resample=BICUBIC, **CLIP)
    longest = processor.section("size").count("longest_edge", 1024, most=_LONGEST_EDGE)
    side = tower.patch * merge
    lines = -(-longest // side)
    tokens = min(most_tokens, lines**2)
    number = config.count(config.first("image_token_index", "image_token_id"), 10, least=0)
    frame = partial(_frame, longest, side, tokens)
    return Sight(tower, processor, frame, TOKEN, TOKEN, number, tokens, gap_tokens=lines)


def _theta(vision: Config) -> float:
    rope = vision.section("rope_parameters")
    rope.choice("rope_type", ("axial", "default"), "axial")
    return rope.number("rope_theta", vision.number("rope_theta", 1e4))


def _layer(vision: Config, name: str) -> TowerLayer:
    hidden, heads = tower_axes(vision)
    inner = Axis("inner", vision.count("intermediate_size"))
    return TowerLayer(
        heads,
        RmsNorm.named(f"{name}.attention_norm", hidden, _EPS),
        tuple(Linear.named(f"{name}.attention.{each}_proj", heads, hidden) for each in "qkv"),
        Linear.named(f"{name}.attention.o_proj", hidden, heads),
        RmsNorm.named(f"{name}.ffn_norm", hidden, _EPS),
        FeedForward.named(f"{name}.feed_forward", hidden, inner, activation=activation(vision, otherwise="gelu")),
    )


def _projector(config: Config, layer: int, hidden: Axis, merged: Axis, text: Axis) -> Projector:
    name = "multi_modal_projector"
    bias = config.flag("multimodal_projector_bias")
    linears = (
        Linear.named(f"{name}.patch_merger.merging_layer", hidden, merged),
        Linear.named(f"{name}.linear_1", text, hidden, bias=bias),
        Linear.named(f"{name}.linear_2", text, text, bias=bias),
    )
    text_config = config.section("text_config")
    eps = text_config.number("rms_norm_eps", 1e-6 if text_config.values.get("model_type") == "mistral" else _EPS)
    norm = RmsNorm.named(f"{name}.norm", hidden, eps)
    return Projector(layer, linears, norm, "channels", activation=activation(config, "projector_hidden_act", "gelu"))


def _frame(longest: int, side: int, most_tokens: int, size: Size) -> Frame:
    ratio = max(1, max(size) / longest)
    rows, columns = (max(1, -(-int(edge / ratio) // side)) for edge in size)
    while rows * columns > most_tokens:
        ratio = max(size) / ((max(rows, columns) - 1) * side)
        rows, columns = (max(1, -(-int(edge / ratio) // side)) for edge in size)
    tile = Size(rows * side, columns * side)
    return Frame((tile,), tile, "[IMG_BREAK]".join([TOKEN * columns] * rows) + "[IMG_END]")


def _read(keys: Config, text: Config) -> Translated:
    vision = plain_keys(keys) | {"hidden_act": "silu" if keys.flag("clip.use_silu") else "gelu"}
    eps = text.number(f"{text.values['general.architecture']}.{RMS_EPSILON}")
    config = {
        "vision_config": vision,
        "text_config": {"rms_norm_eps": eps},
        "spatial_merge_size": keys.count("spatial_merge_size"),
        "multimodal_projector_bias": "mm.1.bias" in keys.names,
        "image_token_id": token_id(text, TOKEN),
    }
    longest = keys.count("preproc_image_size", keys.count("image_size"))
    return Translated("mistral3", config, colour_keys(keys) | {"size": {"longest_edge": longest}})


MMPROJ = Mmproj("pixtral", ("llama", "mistral3"), _read)
