"""Qwen3-VL and later: one tower over the image in its own proportions, whose tokens take M-RoPE's positions."""

import math
from functools import partial

from steelyard.blocks.mlp import FeedForward
from steelyard.blocks.vision import Projector, Tower, TowerLayer
from steelyard.errors import BadUsage
from steelyard.models.config import MAX_LAYERS, Config
from steelyard.models.parts.dense import activation
from steelyard.models.vision.common import BICUBIC, CLIP, COLOURS, Frame, Sight, Size, StoredAs, patch_axis, tower_axes
from steelyard.models.vision.mmproj import Mmproj, Translated, colour_keys, plain_keys, token_id
from steelyard.spec.rope import Rope, plain_frequencies
from steelyard.spec.weights import Axis, LayerNorm, Linear, Weight

TOKEN = "<|image_pad|>"
_EPS = 1e-6
_MOST_ASPECT = 200
_PIXELS = {"shortest_edge": 1 << 16, "longest_edge": 1 << 24}  # of the released models; a GGUF need not say
_TOWER = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "num_position_embeddings": 2304,
}


def describe_qwen3_vl(config: Config, processor: Config, text: Axis, most_tokens: int) -> Sight:
    vision = config.section("vision_config").with_defaults(**_TOWER, deepstack_visual_indexes=[8, 16, 24])
    tower = _tower(vision, text, vision.counts("deepstack_visual_indexes"))
    return _sight(config.with_defaults(image_token_id=151655), processor, tower, most_tokens, [24, 20, 20])


def describe_qwen3_5(config: Config, processor: Config, text: Axis, most_tokens: int) -> Sight:
    tower = _tower(config.section("vision_config").with_defaults(**_TOWER), text, tapped=[])
    return _sight(config.with_defaults(image_token_id=248056), processor, tower, most_tokens, [11, 11, 10])


def _tower(vision: Config, text: Axis, tapped: list[int]) -> Tower:
    """The results of the `tapped` layers are projected too, and added after the text model's first layers."""
    hidden, heads = tower_axes(vision, "num_heads")
    depth = vision.count("depth", most=MAX_LAYERS)
    merge = vision.count("spatial_merge_size")
    frames = vision.count("temporal_patch_size")
    merged = Axis("merged", hidden.size * merge**2)
    if tapped != sorted(set(tapped)) or max(tapped, default=0) >= depth:
        raise vision.refuse("deepstack_visual_indexes", "layers of the tower, in order")

    def linears(name: str) -> tuple[Linear, Linear]:
        first = Linear.named(f"{name}.linear_fc1", merged, merged, bias=True)
        return first, Linear.named(f"{name}.linear_fc2", text, merged, bias=True)

    last_norm = LayerNorm.named("visual.merger.norm", hidden, _EPS)
    projectors = [Projector(depth - 1, linears("visual.merger"), last_norm, activation="gelu")]
    for number, layer in enumerate(tapped):
        name = f"visual.deepstack_merger_list.{number}"
        norm = LayerNorm.named(f"{name}.norm", merged, _EPS)
        projectors.append(Projector(layer, linears(name), token_norm=norm, activation="gelu"))
    theta = vision.section("rope_parameters").number("rope_theta", 1e4)
    return Tower(
        vision.count("patch_size"),
        merge,
        Linear.named("visual.patch_embed.proj", hidden, patch_axis(vision, frames), bias=True),
        tuple(_layer(vision, f"visual.blocks.{index}") for index in range(depth)),
        tuple(projectors),
        Weight("visual.pos_embed.weight", (Axis("positions", vision.count("num_position_embeddings")), hidden)),
        Rope(2 * plain_frequencies(heads.width // 2, theta)),
        frames=frames,
    )


def _layer(vision: Config, name: str) -> TowerLayer:
    hidden, heads = tower_axes(vision, "num_heads")
    inner = Axis("inner", vision.count("intermediate_size"))
    act = activation(vision, otherwise="gelu_pytorch_tanh")
    modules = ("linear_fc1", "linear_fc2")
    return TowerLayer(
        heads,
        LayerNorm.named(f"{name}.norm1", hidden, _EPS),
        (Linear.named(f"{name}.attn.qkv", Axis.fused("qkv", heads, heads, heads), hidden, bias=True),),
        Linear.named(f"{name}.attn.proj", hidden, heads, bias=True),
        LayerNorm.named(f"{name}.norm2", hidden, _EPS),
        FeedForward.named(f"{name}.mlp", hidden, inner, modules=modules, bias=True, activation=act),
    )


def _sight(config: Config, processor: Config, tower: Tower, most_tokens: int, usual_sections: list[int]) -> Sight:
    text = config.section("text_config")
    rope = text.section(text.first("rope_scaling", "rope_parameters")).with_defaults(mrope_section=usual_sections)
    if len(sections := rope.counts("mrope_section")) != 3:
        raise rope.refuse("mrope_section", "a list of three counts")

    processor = processor.with_defaults(resample=BICUBIC, patch_size=14, **CLIP)
    processor.require("patch_size", tower.patch, "the tower's")
    side = tower.patch * tower.merge
    size = processor.section("size")
    most = min(processor.count("max_pixels", size.count("longest_edge", 28 * 28 * 1280)), most_tokens * side**2)
    least = min(processor.count("min_pixels", size.count("shortest_edge", 56 * 56)), most)
    tokens = min(most_tokens, max(most // side**2, _MOST_ASPECT))  # a sliver keeps a whole row of tokens
    frame = partial(_frame, side, least, most, tokens)
    number = config.count("image_token_id", least=0)
    stored = {}
    if config.from_gguf:  # which has a convolution for each of the two frames
        shape = (tower.embedding.outputs.size, COLOURS, tower.patch, tower.patch)
        stored[tower.embedding.matrix] = StoredAs(shape, (2, *shape[:2]), (1, 2, 0), suffixes=("", ".1"))
    return Sight(tower, processor, frame, TOKEN, TOKEN, number, tokens, rope_sections=tuple(sections), stored=stored)


def _frame(side: int, least: int, most: int, most_tokens: int, size: Size) -> Frame:
    """The nearest size in whole tokens that has from `least` to `most` pixels."""
    if max(size) > _MOST_ASPECT * min(size):
        raise BadUsage(f"one edge of it is over {_MOST_ASPECT} times the other")
    pixels = math.prod(size)
    rows, columns = (round(edge / side) for edge in size)
    if rows * columns * side**2 > most:
        rows, columns = (max(1, math.floor(edge / math.sqrt(pixels / most) / side)) for edge in size)
    elif rows * columns * side**2 < least:
        rows, columns = (math.ceil(edge * math.sqrt(least / pixels) / side) for edge in size)
    while rows * columns > most_tokens:  # rounding up has passed what was planned
        rows, columns = (rows - 1, columns) if rows > columns else (rows, columns - 1)
    tile = Size(rows * side, columns * side)
    return Frame((tile,), tile, TOKEN * (rows * columns))


def _read(keys: Config, text: Config) -> Translated:
    vision = plain_keys(keys)
    tapped = [layer for layer, is_tapped in enumerate(keys.counts("is_deepstack_layers")) if is_tapped]
    vision |= {
        "depth": vision["num_hidden_layers"],
        "num_heads": vision["num_attention_heads"],
        "spatial_merge_size": keys.count("spatial_merge_size", 2),
        "num_position_embeddings": (vision["image_size"] // vision["patch_size"]) ** 2,
        "deepstack_visual_indexes": tapped,
    }
    architecture = text.values["general.architecture"]
    key = f"{architecture}.n_deepstack_layers"
    text.with_defaults(**{key: 0}).require(key, len(tapped), "the mmproj's tower feeds so many layers")
    sections = text.counts(f"{architecture}.rope.dimension_sections")[:3]
    config = {
        "vision_config": vision,
        "text_config": {"rope_parameters": {"mrope_section": sections}},
        "image_token_id": token_id(text, TOKEN),
    }
    processor = colour_keys(keys) | {"patch_size": vision["patch_size"], "size": _PIXELS}
    processor |= {key: keys.values.get(f"image_{key}") for key in ("min_pixels", "max_pixels")}
    modules = {
        f"deepstack_merger_list.{number}.{module}": f"v.deepstack.{layer}.{module.removeprefix('linear_')}"
        for number, layer in enumerate(tapped)
        for module in ("norm", "linear_fc1", "linear_fc2")
    }
    return Translated("qwen3_vl", config, processor, modules)


MMPROJ = Mmproj("qwen3vl_merger", ("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe", "qwen4exp"), _read)
