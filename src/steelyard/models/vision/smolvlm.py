"""SmolVLM and Idefics 3: SigLIP over square tiles of an image, and then over the whole of it in one."""

from functools import partial

from steelyard.blocks.vision import Projector
from steelyard.models.config import Config
from steelyard.models.vision.common import HALVES, LANCZOS, Frame, Sight, Size, siglip
from steelyard.models.vision.mmproj import Mmproj, Translated, colour_keys, plain_keys, siglip_modules, token_id
from steelyard.spec.weights import Axis, Linear

TOKEN = "<image>"
_AROUND = "<fake_token_around_image>"
_LONGEST_EDGE = 4096
_TOWER = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
}


def describe(config: Config, processor: Config, text: Axis, most_tokens: int) -> Sight:
    vision = config.section("vision_config").with_defaults(**_TOWER)
    merge = config.count("scale_factor", 2)
    merged = Axis("merged", vision.count("hidden_size") * merge**2)
    linear = Linear.named("connector.modality_projection.proj", text, merged)
    tower = siglip(vision, "vision_model", merge, lambda layer, norm: Projector(layer, (linear,), norm))

    processor = processor.with_defaults(resample=LANCZOS, **HALVES)
    side = vision.count("image_size")
    processor.section("max_image_size").with_defaults(longest_edge=364).require("longest_edge", side, "the tower's")
    longest = processor.section("size").count("longest_edge", 4 * 364, most=_LONGEST_EDGE)
    tokens = (side // tower.patch // merge) ** 2
    frame = partial(_frame, longest, side, TOKEN * tokens, processor.flag("do_image_splitting", True))
    return Sight(tower, processor, frame, TOKEN, TOKEN, config.count("image_token_id", 128257, least=0), tokens)


def _frame(longest: int, side: int, tokens: str, splits: bool, size: Size) -> Frame:
    scaled = _with_longest_edge(size, longest, step=2)
    tile = Size(side, side)
    whole = f"{_AROUND}<global-img>{tokens}{_AROUND}"
    tiled = _with_longest_edge(scaled, -(-longest // side) * side, step=side) if splits else tile
    if tiled == tile:
        return Frame((scaled, tile), tile, whole)
    lines = (
        "".join(f"{_AROUND}<row_{row + 1}_col_{column + 1}>{tokens}" for column in range(tiled.width // side))
        for row in range(tiled.height // side)
    )
    return Frame((scaled, tiled), tile, "\n".join(lines) + f"\n\n{whole}", overview=True)


def _with_longest_edge(size: Size, longest: int, step: int) -> Size:
    """The size in proportion, with its other edge rounded up to a multiple of `step`."""
    aspect = size.width / size.height
    other = int(longest / aspect if aspect >= 1 else longest * aspect)
    other = -(-other // step) * step or (1 if step == 2 else step)  # a sliver still has a row of pixels, or of tiles
    return Size(other, longest) if aspect >= 1 else Size(longest, other)


def _read(keys: Config, text: Config) -> Translated:
    vision = plain_keys(keys)
    side = vision["image_size"]
    merge = keys.count("projector.scale_factor", 2)
    config = {"vision_config": vision, "scale_factor": merge, "image_token_id": token_id(text, TOKEN)}
    longest = keys.count("preproc_image_size", min(4 * side, _LONGEST_EDGE))
    processor = colour_keys(keys) | {"size": {"longest_edge": longest}, "max_image_size": {"longest_edge": side}}
    return Translated("idefics3", config, processor, siglip_modules(keys))


MMPROJ = Mmproj("idefics3", ("llama",), _read)
