"""The product for one token or a few. See matvec.slang."""

from collections.abc import Iterator
from typing import NamedTuple

from steelyard.backends.gpu.structs import FloatPtr, Norm
from steelyard.backends.vulkan import formats
from steelyard.backends.vulkan.context import Context
from steelyard.backends.vulkan.launch import Launch, Params, ceil_div
from steelyard.backends.vulkan.products import product, stage
from steelyard.backends.vulkan.products.product import Product, ProductView, Result, Routing
from steelyard.spec import ops

CONSTANTS = product.CONSTANTS

MOST_ROWS = 16  # of a step; more go to `matmul`
_MOST_TOKENS = 8  # of a workgroup
_TEAM = 8
_OTHER_SHARED_BYTES = 4096  # for partial sums


class MatvecParams(Params):
    function = "matvec"
    product: ProductView
    x: FloatPtr  # or its staged bytes
    norm: Norm
    normed: FloatPtr  # where the norm's result is written, if other ops read it


class Shape(NamedTuple):
    """How a workgroup shares out its rows."""

    threads: int
    lanes: int
    rows: int
    unroll: int
    passes: int = 1

    @property
    def block_rows(self) -> int:
        return self.threads // self.lanes * self.rows * self.passes


class FusedNorm(NamedTuple):
    op: ops.Normalize
    is_kept: bool  # other ops read its result


def _is_quantized(ctx: Context, part: Product) -> bool:
    return part.coding(ctx) in formats.BLOCKS


def _columns(part: Product) -> int:
    """Those that one tile multiplies."""
    return part.x.width if part.routing is Routing.SUMMED_PAIRS else part.width


def fits_in_shared(ctx: Context, part: Product) -> bool:
    """Whether a workgroup has room for one token's input."""
    nbytes = _columns(part) * 3 // 2 if _is_quantized(ctx, part) else _columns(part) * 4
    return nbytes + _OTHER_SHARED_BYTES <= ctx.features.shared_bytes


def choose_shape(ctx: Context, part: Product, tokens: int, tiles: int) -> Shape:
    groups = _columns(part) // (formats.GROUP if _is_quantized(ctx, part) else formats.FLOAT_GROUP)
    threads = 256
    unroll = 4 if tokens == 1 else 1
    rows = 1 if tokens == 1 else 2
    lanes = _TEAM
    while lanes < 32 and lanes * unroll < groups:
        lanes *= 2
    shape = Shape(threads, lanes, rows, min(unroll, ceil_div(groups, lanes)))
    blocks = tiles * sum(part.rows) // shape.block_rows
    return shape._replace(passes=max(1, min(blocks // (4 * ctx.features.compute_units), 8)))


def lower(ctx: Context, whole: Product, rows: int, norm: FusedNorm | None = None) -> Iterator[Launch]:
    """A norm is for one row, and needs `fits_in_shared`."""
    parts = list(whole.by_format(ctx))
    in_shared = [rows == 1 and fits_in_shared(ctx, part) and (bool(norm) or _is_quantized(ctx, part)) for part in parts]
    if any(_is_quantized(ctx, part) and not shared for part, shared in zip(parts, in_shared, strict=True)):
        yield stage.as_bytes(ctx, whole.x)
    for index, part in enumerate(parts):
        own_norm = norm and norm._replace(is_kept=norm.is_kept and index == 0)
        overlaps = index > 0 and part.result is not Result.GATED_BY_STORED
        yield _launch(ctx, part, rows, in_shared[index], own_norm, overlaps)


def _launch(ctx: Context, part: Product, rows: int, in_shared: bool, norm: FusedNorm | None, overlaps: bool) -> Launch:
    tokens = 1 if part.experts else min(rows, _MOST_TOKENS)
    shape = choose_shape(ctx, part, tokens, tiles=part.grid(1, tokens, rows)[1])
    is_staged = _is_quantized(ctx, part) and not in_shared
    params = MatvecParams(
        product=part.view(ctx),
        x=ctx.address(norm.op.x if norm else stage.STAGED if is_staged else part.x),
        norm=ctx.norm(norm.op.norm if norm else None),
        normed=ctx.address(part.x) if norm and norm.is_kept else 0,
    )
    defines = part.defines(ctx) | {
        "TOKENS": tokens,
        "LANES": shape.lanes,
        "ROWS": shape.rows,
        "UNROLL": shape.unroll,
        "PASSES": shape.passes,
        "IN_SHARED": int(in_shared),
        "NORMALIZES": int(bool(norm)),
        "NORM_TYPE": params.norm.scale.type,
        "INTEGER_DOT": int(ctx.features.integer_dot),
    }
    return Launch(
        params,
        grid=lambda step: part.grid(shape.block_rows, tokens, min(step.rows, rows)),
        threads=shape.threads,
        defines=defines,
        overlaps=overlaps,
    )
