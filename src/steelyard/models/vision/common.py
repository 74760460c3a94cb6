"""What a family that sees declares, and the parts that such families share."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from steelyard.blocks.mlp import FeedForward
from steelyard.blocks.vision import Projector, Tower, TowerLayer
from steelyard.errors import Refused
from steelyard.models.config import Config
from steelyard.models.parts.dense import activation
from steelyard.spec.weights import Axis, LayerNorm, Linear, Weight

COLOURS = 3
BILINEAR, BICUBIC, LANCZOS = 2, 3, 1  # as Pillow numbers them
HALVES = {"image_mean": [0.5] * COLOURS, "image_std": [0.5] * COLOURS}
CLIP = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}


class Size(NamedTuple):
    height: int
    width: int


@dataclass(frozen=True)
class Frame:
    """How one image is shown to the model. It follows from the image's size alone."""

    sizes: tuple[Size, ...]  # it is resized to each in turn
    tile: Size  # and then cut into tiles of this size, row by row
    text: str  # that stands for it in a prompt, with the image token once for each token of each tile
    overview: bool = False  # one more tile shows the whole

    @property
    def tiles(self) -> int:
        return math.prod(self.sizes[-1]) // math.prod(self.tile) + self.overview


@dataclass(frozen=True)
class StoredAs:
    """How a weight is stored, where that is not as the tower takes it.

    Its values are seen as an array that begins with `axes`, and those are put in `order`. Zeros then pad each row.
    """

    shape: tuple[int, ...]  # of each of its tensors
    axes: tuple[int, ...] = ()
    order: tuple[int, ...] = ()
    suffixes: tuple[str, ...] = ("",)  # of the names of its tensors, which follow one another


@dataclass(frozen=True)
class Sight:
    """How a family turns an image into rows of its text model."""

    tower: Tower
    processor: Config  # the image processor's settings, with the family's defaults
    frame: Callable[[Size], Frame]
    placeholder: str  # what its chat template writes for an image
    token: str  # whose rows a tile's features replace
    token_id: int
    tile_tokens: int  # at most
    gap_tokens: int = 0  # the most other tokens that lie among those of one tile
    # The text model's layers in which a tile's rows all see one another: each, or those with a sliding window.
    looks_ahead: Literal["everywhere", "windows"] | None = None
    rope_sections: tuple[int, ...] = ()  # M-RoPE: how many pairs turn by time, by row and by column; they take turns
    embedded_as: int | None = None  # the token that the text model's tables look up for an image's rows, if another
    stored: Mapping[Weight, StoredAs] = field(default_factory=dict)  # the patches' embedding is else a convolution's

    @property
    def image_tokens(self) -> int:
        """The most that one image becomes. A square has the most tiles."""
        return self.frame(Size(1, 1)).tiles * self.tile_tokens


def tower_axes(config: Config, heads_key: str = "num_attention_heads") -> tuple[Axis, Axis]:
    """A tower's hidden axis, and its heads."""
    width = config.count("hidden_size")
    heads = config.count(heads_key)
    if width % heads:
        raise config.refuse(heads_key, f"a divisor of the hidden_size, {width:,}")
    return Axis("hidden", width), Axis("heads", heads, width // heads)


def patch_axis(config: Config, frames: int = 1) -> Axis:
    """The values of a patch, and then zeros up to a width that every back end multiplies."""
    for key in ("num_channels", "in_channels"):
        config.require(key, COLOURS, "images are read in RGB")
    values = COLOURS * frames * config.count("patch_size") ** 2
    return Axis("patch", values + -values % 8)


def siglip(config: Config, name: str, merge: int, projector: Callable[[int, LayerNorm], Projector]) -> Tower:
    """SigLIP's tower. `projector` is given the index of the last layer, and the norm that follows it."""
    hidden, heads = tower_axes(config)
    inner = Axis("inner", config.count("intermediate_size"))
    eps = config.number("layer_norm_eps", 1e-6)
    act = activation(config, otherwise="gelu_pytorch_tanh")
    patch = config.count("patch_size")
    if config.count("image_size") % (patch * merge):
        raise Refused(f"{config.origin}: image_size must be a multiple of a token's {patch * merge} pixels")

    def layer(prefix: str) -> TowerLayer:
        return TowerLayer(
            heads,
            LayerNorm.named(f"{prefix}.layer_norm1", hidden, eps),
            tuple(Linear.named(f"{prefix}.self_attn.{each}_proj", heads, hidden, bias=True) for each in "qkv"),
            Linear.named(f"{prefix}.self_attn.out_proj", hidden, heads, bias=True),
            LayerNorm.named(f"{prefix}.layer_norm2", hidden, eps),
            FeedForward.named(f"{prefix}.mlp", hidden, inner, modules=("fc1", "fc2"), bias=True, activation=act),
        )

    squares = Axis("positions", (config.count("image_size") // patch) ** 2)
    return Tower(
        patch,
        merge,
        Linear.named(f"{name}.embeddings.patch_embedding", hidden, patch_axis(config), bias=True),
        tuple(layer(f"{name}.encoder.layers.{index}") for index in range(config.layers)),
        (projector(config.layers - 1, LayerNorm.named(f"{name}.post_layernorm", hidden, eps)),),
        positions=Weight(f"{name}.embeddings.position_embedding.weight", (squares, hidden)),
    )
