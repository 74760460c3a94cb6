"""Gemma 4: the image in its own proportions, through a tower of Gemma's layers or, in the unified model, none."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from steelyard.blocks.mlp import GATE_UP_DOWN, FeedForward
from steelyard.blocks.vision import Clip, Projector, Tower, TowerLayer
from steelyard.models.config import Config
from steelyard.models.parts.dense import activation
from steelyard.models.vision.common import BICUBIC, COLOURS, HALVES, Frame, Sight, Size, StoredAs, patch_axis
from steelyard.models.vision.mmproj import Mmproj, Translated, plain_keys, stored_shape, token_id
from steelyard.spec.rope import Rope, plain_frequencies
from steelyard.spec.weights import Axis, LayerNorm, Linear, RmsNorm, Weight

TOKEN = "<|image|>"
_UNIFIED_EPS = 1e-5
_AS_THEY_ARE = {"image_mean": [0.0] * COLOURS, "image_std": [1.0] * COLOURS}
_PATCHES = {"patch_size": 16, "pooling_kernel_size": 3}
_TOWER = _PATCHES | {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "position_embedding_size": 10240,
}


def describe(config: Config, processor: Config, text: Axis, most_tokens: int) -> Sight:
    vision = config.section("vision_config").with_defaults(**_TOWER)
    hidden = Axis("hidden", vision.count("hidden_size"))
    heads = Axis("heads", vision.count("num_attention_heads"), vision.count("head_dim"))
    vision.require("num_key_value_heads", heads.parts, "each head of the tower has its own keys")
    if heads.width % 4:
        raise vision.refuse("head_dim", "a multiple of 4")
    rope = vision.section("rope_parameters")
    rope.choice("rope_type", ("axial", "default"), "axial")
    places = vision.count("position_embedding_size")
    positions = Weight("vision_tower.patch_embedder.position_embedding_table", (Axis("positions", 2, places), hidden))
    projector = replace(_projector(vision, vision.layers - 1, hidden, text), merging="mean", gain=hidden.size**0.5)
    if vision.flag("standardize"):
        bias, scale = (Weight(f"vision_tower.std_{each}", (hidden,)) for each in ("bias", "scale"))
        projector = replace(projector, bias=bias, scale=scale)
    tower = Tower(
        vision.count("patch_size"),
        vision.count("pooling_kernel_size"),
        Linear.named("vision_tower.patch_embedder.input_proj", hidden, patch_axis(vision)),
        tuple(_layer(vision, f"vision_tower.encoder.layers.{index}", hidden, heads) for index in range(vision.layers)),
        (projector,),
        positions,
        Rope(2 * plain_frequencies(heads.width // 2, rope.number("rope_theta", 100))),
        by_axis=True,
    )

    stored = {positions: StoredAs((2, places, hidden.size))}
    if not config.from_gguf:
        stored[tower.embedding.matrix] = _colours_last(tower.patch, hidden.size)
    for layer in tower.layers:
        # As they are stored, each half of a head is turned by itself. Here a pair is half a head apart.
        for weight in (*(each.matrix for each in layer.qkv[:2]), *(each.scale for each in layer.head_norms or ())):
            stored[weight] = StoredAs(weight.shape, (weight.shape[0] // heads.width, 2, 2), (0, 2, 1))
    sight = _sight(config, processor.with_values(**HALVES), tower, min(most_tokens, places // tower.merge), stored)
    has_layer_inputs = config.section("text_config").count("hidden_size_per_layer_input", 256, least=0)
    pad = config.section("text_config").count("pad_token_id", 0, least=0)
    return replace(sight, embedded_as=pad if has_layer_inputs else None)


def describe_unified(config: Config, processor: Config, text: Axis, most_tokens: int) -> Sight:
    vision = config.section("vision_config").with_defaults(**_PATCHES, mm_embed_dim=3840, mm_posemb_size=1120)
    patch = vision.count("patch_size") * vision.count("pooling_kernel_size")
    if patch % 4:
        raise vision.refuse("patch_size", "a multiple of 4")
    pixels = Axis("patch", COLOURS * patch**2)
    hidden = Axis("hidden", vision.count("mm_embed_dim"))
    places = vision.count("mm_posemb_size")
    name = "vision_embedder"
    positions = Weight(f"{name}.pos_embedding", (Axis("positions", 2, places), hidden))
    pixel_norm = LayerNorm.named(f"{name}.patch_ln1", pixels, _UNIFIED_EPS)
    last_norm = LayerNorm.named(f"{name}.pos_norm", hidden, _UNIFIED_EPS)
    tower = Tower(
        patch,
        1,
        Linear.named(f"{name}.patch_dense", hidden, pixels, bias=True),
        (),
        (replace(_projector(vision, -1, hidden, text), patch_norm=last_norm),),
        positions,
        by_axis=True,
        pixel_norm=pixel_norm,
        first_norm=LayerNorm.named(f"{name}.patch_ln2", hidden, _UNIFIED_EPS),
    )

    matrix = tower.embedding.matrix
    if config.from_gguf:
        stored = {positions: StoredAs((2, places, hidden.size)), matrix: StoredAs(matrix.shape)}
    else:
        stored = {positions: StoredAs((places, 2, hidden.size), (places, 2), (1, 0))}
        stored[matrix] = _colours_last(patch, hidden.size)
        stored |= dict.fromkeys(filter(None, (pixel_norm.scale, pixel_norm.bias)), _colours_last(patch))
    text_config = config.section("text_config").with_defaults(use_bidirectional_attention="vision")
    config = config.with_values(text_config=text_config.values)
    return _sight(config, processor.with_values(**_AS_THEY_ARE), tower, min(most_tokens, places), stored)


def _colours_last(patch: int, *rows: int) -> StoredAs:
    return StoredAs((*rows, patch**2 * COLOURS), (math.prod(rows), patch**2, COLOURS), (0, 2, 1))


def _projector(vision: Config, layer: int, hidden: Axis, text: Axis) -> Projector:
    norm = LayerNorm(None, None, vision.number("rms_norm_eps", 1e-6), centered=False)
    return Projector(layer, (Linear.named("embed_vision.embedding_projection", text, hidden),), token_norm=norm)


def _layer(vision: Config, name: str, hidden: Axis, heads: Axis) -> TowerLayer:
    def norm(module: str, axis: Axis = hidden) -> RmsNorm:
        return RmsNorm.named(f"{name}.{module}", axis, vision.number("rms_norm_eps", 1e-6))

    qkv = tuple(Linear.named(f"{name}.self_attn.{each}_proj.linear", heads, hidden) for each in "qkv")
    o = Linear.named(f"{name}.self_attn.o_proj.linear", hidden, heads)
    feed_forward = FeedForward.named(
        f"{name}.mlp",
        hidden,
        Axis("inner", vision.count("intermediate_size")),
        modules=tuple(f"{each}.linear" for each in GATE_UP_DOWN),
        activation=activation(vision, "hidden_activation", "gelu_pytorch_tanh"),
    )
    head = Axis("head", heads.width)
    clipped = (*qkv, o, *feed_forward.inner, feed_forward.down) if vision.flag("use_clipped_linears") else ()
    return TowerLayer(
        heads,
        norm("input_layernorm"),
        qkv,
        o,
        norm("pre_feedforward_layernorm"),
        feed_forward,
        head_norms=(norm("self_attn.q_norm", head), norm("self_attn.k_norm", head)),
        post_norms=(norm("post_attention_layernorm"), norm("post_feedforward_layernorm")),
        clips={linear: _clip(linear.matrix.name.removesuffix(".linear.weight")) for linear in clipped},
    )


def _clip(name: str) -> Clip:
    def limits(side: str) -> tuple[Weight, Weight]:
        one = (Axis("scalar", 1),)
        return Weight(f"{name}.{side}_min", one), Weight(f"{name}.{side}_max", one)

    return Clip(limits("input"), limits("output"))


def _sight(config: Config, processor: Config, tower: Tower, most_tokens: int, stored: dict[Weight, StoredAs]) -> Sight:
    """`processor` has the mean and the deviation that the model itself applies."""
    processor.require("do_normalize", False, "the tower takes pixels from 0 to 1")
    processor = processor.with_defaults(resample=BICUBIC).with_values(do_normalize=True)
    tokens = min(most_tokens, processor.count("max_soft_tokens", 280))
    frame = partial(_frame, tower.patch * tower.merge, tokens)
    image_token = config.count("image_token_id", 258880, least=0)
    both_ways = config.section("text_config").values.get("use_bidirectional_attention") == "vision"
    sight = Sight(tower, processor, frame, TOKEN, TOKEN, image_token, tokens, stored=stored)
    return replace(sight, looks_ahead="windows") if both_ways else sight


def _frame(side: int, most_tokens: int, size: Size) -> Frame:
    """The largest size in proportion that has whole tokens. A sliver keeps one row or column of them."""
    factor = math.sqrt(most_tokens * side**2 / math.prod(size))
    rows, columns = (math.floor(factor * edge / side) for edge in size)
    if not (rows and columns):
        rows, columns = (min(max(edge // min(size), 1), most_tokens) for edge in size)
    tile = Size(rows * side, columns * side)
    return Frame((tile,), tile, f"<|image>{TOKEN * (rows * columns)}<image|>")


def _read(keys: Config, text: Config) -> Translated:
    vision = plain_keys(keys)
    heads = vision["num_attention_heads"]
    vision |= {
        "num_key_value_heads": heads,
        "head_dim": vision["hidden_size"] // heads,
        "rms_norm_eps": vision["layer_norm_eps"],
        "pooling_kernel_size": keys.count("projector.scale_factor", 3),
        "position_embedding_size": stored_shape(keys, "v.position_embd.weight", axes=3)[1],
        "use_clipped_linears": "v.blk.0.attn_q.input_min" in keys.names,
        "standardize": "v.std_bias" in keys.names,
    }
    return _translated("gemma4", vision, text)


def _read_unified(keys: Config, text: Config) -> Translated:
    vision = {
        "patch_size": keys.count("patch_size"),
        "pooling_kernel_size": keys.count("projector.scale_factor", 3),
        "mm_embed_dim": keys.count("embedding_length"),
        "mm_posemb_size": stored_shape(keys, "v.position_embd.weight", axes=3)[1],
    }
    return _translated("gemma4_unified", vision, text)


def _translated(model_type: str, vision: Mapping[str, object], text: Config) -> Translated:
    """A GGUF does not say whether an image's tokens see one another. They do, but in the models with layer inputs."""
    layer_inputs = text.count("gemma4.embedding_length_per_layer_input", 0, least=0)
    text_config = {
        "hidden_size_per_layer_input": layer_inputs,
        "use_bidirectional_attention": None if layer_inputs else "vision",
        "pad_token_id": text.values.get("tokenizer.ggml.padding_token_id"),
    }
    config = {"vision_config": vision, "text_config": text_config, "image_token_id": token_id(text, TOKEN)}
    return Translated(model_type, config, {})


MMPROJ = Mmproj("gemma4v", ("gemma4",), _read)
UNIFIED_MMPROJ = Mmproj("gemma4uv", ("gemma4",), _read_unified)
