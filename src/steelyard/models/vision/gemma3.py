"""Gemma 3: SigLIP over the image as one square, pooled into tokens that all see one another."""

import math

from steelyard.blocks.vision import Projector
from steelyard.models.config import Config
from steelyard.models.vision.common import BILINEAR, HALVES, Frame, Sight, Size, StoredAs, siglip
from steelyard.models.vision.mmproj import Mmproj, Translated, colour_keys, plain_keys, siglip_modules, token_id
from steelyard.spec.weights import Axis, Linear, RmsNorm, Weight

TOKEN = "<image_soft_token>"
_OTHER_TOKEN = "steelyard.image_token"  # never stored: see _read
_START = "<start_of_image>"
_TOWER = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
}


def describe(config: Config, processor: Config, text: Axis, most_tokens: int) -> Sight:
    vision = config.section("vision_config").with_defaults(**_TOWER)
    side = vision.count("image_size")
    patches = side // vision.count("patch_size")
    tokens = config.count("mm_tokens_per_image", 256)
    merge = patches // math.isqrt(tokens)
    if merge**2 * tokens != patches**2:
        raise config.refuse("mm_tokens_per_image", f"a square that divides the tower's {patches**2:,} patches")
    hidden = Axis("hidden", vision.count("hidden_size"))
    name = "multi_modal_projector"
    offset = 0.0 if config.from_gguf else 1.0  # llama.cpp's converter adds it
    norm = RmsNorm.named(f"{name}.mm_soft_emb_norm", hidden, vision.number("layer_norm_eps", 1e-6), offset)
    linear = Linear(Weight(f"{name}.mm_input_projection_weight", (text, hidden)))
    turned = (hidden.size, text.size)
    tower = siglip(
        vision, "vision_tower.vision_model", merge, lambda layer, last: Projector(layer, (linear,), last, "mean", norm)
    )

    processor = processor.with_defaults(resample=BILINEAR, **HALVES)
    processor.require("do_pan_and_scan", False, "an image is shown whole")
    for edge in ("height", "width"):
        processor.section("size").with_defaults(**{edge: 224}).require(edge, side, "the tower's")
    square = Size(side, side)
    token = config.values.get(_OTHER_TOKEN, TOKEN) if config.from_gguf else TOKEN
    frame = Frame((square,), square, f"\n\n{_START}{token * tokens}<end_of_image>\n\n")
    number = config.count(config.first("image_token_index", "image_token_id"), 262144, least=0)
    stored = {linear.matrix: StoredAs(turned, turned, (1, 0))}
    return Sight(tower, processor, lambda size: frame, _START, token, number, tokens, 0, "everywhere", stored=stored)


def _read(keys: Config, text: Config) -> Translated:
    vision = plain_keys(keys)
    side = vision["image_size"]
    tokens = (side // vision["patch_size"] // keys.count("projector.scale_factor", 4)) ** 2
    # Many GGUFs end their vocabulary before the image's token. Its rows are replaced, so an idle one does as well.
    token = TOKEN if TOKEN in text.values.get("tokenizer.ggml.tokens", ()) else "<pad>"
    config = {"vision_config": vision, "mm_tokens_per_image": tokens}
    config |= {_OTHER_TOKEN: token, "image_token_id": token_id(text, token)}
    processor = colour_keys(keys) | {"size": {"height": side, "width": side}}
    return Translated("gemma3", config, processor, siglip_modules(keys))


MMPROJ = Mmproj("gemma3", ("gemma3",), _read)
