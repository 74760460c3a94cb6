"""The product for many tokens. See matmul.slang."""

from collections.abc import Iterator
from typing import Annotated, NamedTuple

from steelyard.backends.abi import Pointer
from steelyard.backends.gpu.structs import FloatPtr, WordPtr
from steelyard.backends.vulkan.context import Context
from steelyard.backends.vulkan.features import Features, MatrixShape
from steelyard.backends.vulkan.launch import Launch, Params
from steelyard.backends.vulkan.products import product, stage
from steelyard.backends.vulkan.products.product import Product, ProductView, Result

CONSTANTS = product.CONSTANTS

# Scratch for sorted pairs.
TILES = "tiles of pairs"
PAIRS = "sorted pairs"

ExpertTilePtr = Annotated[int, Pointer("ExpertTile")]

_MATRIX_SHAPES = ((16, 16, 16), (8, 16, 16), (16, 8, 16), (8, 8, 16), (8, 8, 8))  # as (M, N, K), the best first
_OTHER_SHARED_BYTES = 64  # for a decoder's table


class MatmulParams(Params):
    function = "matmul"
    product: ProductView
    x: WordPtr
    scales: FloatPtr
    tiles: ExpertTilePtr
    pairs: WordPtr


class Tiling(NamedTuple):
    """A workgroup's share of a product, and a subgroup's patch of that."""

    tokens: int
    rows: int
    patch_tokens: int
    patch_rows: int
    depth: int = 64

    @property
    def shared_bytes(self) -> int:
        lines = (self.tokens + self.rows) * (2 * self.depth + 16)
        return lines + 8 * self.tokens + _OTHER_SHARED_BYTES


# The largest first.
WIDE_TILINGS = (
    Tiling(128, 128, 64, 64),
    Tiling(64, 128, 32, 64),
    Tiling(64, 64, 32, 32),
    Tiling(32, 64, 32, 16),
    Tiling(32, 32, 16, 16, depth=128),
)
_NARROW_TILINGS = (Tiling(64, 64, 16, 16, depth=32), Tiling(32, 32, 16, 16, depth=32))  # where registers are few
_PLAIN_TILINGS = (Tiling(64, 64, 64, 64), Tiling(32, 64, 32, 64))


def _matrix_shape(features: Features) -> MatrixShape | None:
    return next((shape for shape in _MATRIX_SHAPES if shape in features.cooperative_matrices), None)


def tilings_for(features: Features) -> list[Tiling]:
    matrix = _matrix_shape(features)
    if not matrix:
        return list(_PLAIN_TILINGS)
    tilings = WIDE_TILINGS if matrix[0] == 16 and features.subgroup_size >= 32 else _NARROW_TILINGS
    return [tiling for tiling in tilings if tiling.shared_bytes <= features.shared_bytes]


def choose_tiling(ctx: Context, whole: Product, rows: int) -> Tiling:
    """The largest that the tokens fill, and that leaves work for the whole device."""
    experts = whole.experts
    tokens = rows * experts.top_k // experts.number if experts else rows
    tilings = tilings_for(ctx.features)
    for tiling in tilings:
        blocks, tiles = whole.grid(tiling.rows, tiling.tokens, rows)
        if tiling.tokens <= tokens and blocks * tiles >= ctx.features.compute_units:
            return tiling
    return tilings[-1]


def lower(ctx: Context, whole: Product, rows: int, tiling: Tiling | None = None) -> Iterator[Launch]:
    """Sorted pairs come with the tiling that they were cut for."""
    yield stage.as_halves(ctx, whole.x, whole.width)
    for index, part in enumerate(whole.by_format(ctx)):
        overlaps = index > 0 and part.result is not Result.GATED_BY_STORED
        yield _launch(ctx, part, rows, tiling or choose_tiling(ctx, whole, rows), overlaps)


def _launch(ctx: Context, part: Product, rows: int, tiling: Tiling, overlaps: bool) -> Launch:
    matrix = _matrix_shape(ctx.features)
    defines = part.defines(ctx) | {
        "PITCH": stage.pitch(part.width),
        "TILE_TOKENS": tiling.tokens,
        "BLOCK_ROWS": tiling.rows,
        "PATCH_TOKENS": tiling.patch_tokens,
        "PATCH_ROWS": tiling.patch_rows,
        "DEPTH": tiling.depth,
        "COOPERATIVE": int(bool(matrix)),
    }
    sums = tiling.tokens * tiling.rows
    if matrix:
        defines |= dict(zip(("MATRIX_M", "MATRIX_N", "MATRIX_K"), matrix, strict=True))
    patches = sums // (tiling.patch_tokens * tiling.patch_rows)
    params = MatmulParams(
        product=part.view(ctx),
        x=ctx.address(stage.STAGED),
        scales=ctx.address(stage.SCALES),
        tiles=ctx.address(TILES) if part.experts else 0,
        pairs=ctx.address(PAIRS) if part.experts else 0,
    )
    return Launch(
        params,
        grid=lambda step: part.grid(tiling.rows, tiling.tokens, min(step.rows, rows)),
        threads=patches * ctx.features.subgroup_size if matrix else sums // 16,
        defines=defines,
        overlaps=overlaps,
    )
