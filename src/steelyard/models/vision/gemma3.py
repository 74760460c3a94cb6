"""Gemma 3: SigLIP over the image as one square, pooled into tokens that all see one another."""

import math

from steelyard.blocks.vision import Projector
from steelyard.models.config import Config
from steelyard.models.vision.common import BILINEAR, HALVES, Frame, Sight, Size, siglip
from steelyard.spec.weights import Axis, Linear, RmsNorm, Weight

TOKEN = "<image_soft_token>"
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
    norm = RmsNorm.named(f"{name}.mm_soft_emb_norm", hidden, vision.number("layer_norm_eps", 1e-6), offset=1.0)
    linear = Linear(Weight(f"{name}.mm_input_projection_weight", (text, hidden), transposed=True))
    tower = siglip(
        vision, "vision_tower.vision_model", merge, lambda layer, last: Projector(layer, (linear,), last, "mean", norm)
    )

    processor = processor.with_defaults(resample=BILINEAR, **HALVES)
    processor.require("do_pan_and_scan", False, "an image is shown whole")
    for edge in ("height", "width"):
        processor.section("size").with_defaults(**{edge: 224}).require(edge, side, "the tower's")
    square = Size(side, side)
    frame = Frame((square,), square, f"\n\n{_START}{TOKEN * tokens}<end_of_image>\n\n")
    token_id = config.count(config.first("image_token_index", "image_token_id"), 262144, least=0)
    return Sight(tower, processor, lambda size: frame, _START, TOKEN, token_id, tokens, looks_ahead=True)
