"""The product for one token or a few. See matvec.slang."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from steelyard.backends.gpu.structs import FloatPtr, Norm
from steelyard.backends.vulkan import formats
from steelyard.backends.vulkan.context import Context
from steelyard.backends.vulkan.launch import Launch, Params, ceil_div
from steelyard.backends.vulkan.products import choice, product, stage
from steelyard.backends.vulkan.products.product import Product, ProductView, Result, Routing
from steelyard.spec import ops

CONSTANTS = product.CONSTANTS | choice.CONSTANTS

MOST_ROWS = 16  # of a step; more go to `matmul`
_MOST_TOKENS = 8  # of a workgroup
_THREAD_ROWS = 2  # which share each read of the input, and keep a gate's two rows together
_LANES = (32, 64, 16, 128, 8, 256)  # for a row, the best first
_FEWEST_THREADS = 256
_RESIDENT_THREADS = 1024  # in a compute unit
_MOST_PASSES = 8
_OTHER_SHARED_BYTES = 1024


class MatvecParams(Params):
    function = "matvec"
    product: ProductView
    x: FloatPtr  # or its staged bytes
    norm: Norm
    normed: FloatPtr  # where the norm's result is written, if other ops read it
    rule: choice.RoutingRule


class Sharing(NamedTuple):
    """How a workgroup shares out its rows."""

    threads: int
    lanes: int
    passes: int

    @property
    def block_rows(self) -> int:
        return self.threads // self.lanes * _THREAD_ROWS * self.passes


class FusedNorm(NamedTuple):
    op: ops.Normalize
    is_kept: bool  # other ops read its result


def _is_quantized(ctx: Context, part: Product) -> bool:
    return part.coding(ctx) in formats.BLOCKS


def _columns(part: Product) -> int:
    """Those that one tile multiplies."""
    return part.x.width if part.routing is Routing.SUMMED_PAIRS else part.width


def _tokens(part: Product, rows: int) -> int:
    """Those of one tile."""
    return 1 if part.experts else min(rows, _MOST_TOKENS)


def fits_in_shared(ctx: Context, part: Product) -> bool:
    """Whether a workgroup has room for one token's input."""
    nbytes = _columns(part) * 3 // 2 if _is_quantized(ctx, part) else _columns(part) * 4
    if part.experts and part.experts.chooses_by:
        nbytes += choice.SHARED_BYTES_OF_AN_EXPERT * part.experts.number
    partial_sums = _MOST_PASSES * _THREAD_ROWS * ctx.features.max_threads // 2  # a float for each 8 threads
    return nbytes + partial_sums + _OTHER_SHARED_BYTES <= ctx.features.shared_bytes


def choose_sharing(ctx: Context, part: Product, tokens: int, all_rows: int) -> Sharing:
    """`all_rows` counts those of every tile, and of the launches that run beside this one.

    Whole waves of large workgroups with equal shares end all at once, and prepare the input the fewest times. Several
    tokens take too many registers for that.
    """
    groups = _columns(part) // (formats.GROUP if _is_quantized(ctx, part) else formats.FLOAT_GROUP)
    most_threads = min(_RESIDENT_THREADS if tokens == 1 else _FEWEST_THREADS, ctx.features.max_threads)
    most_passes = _MOST_PASSES if tokens == 1 else 1
    resident = _RESIDENT_THREADS // most_threads * ctx.features.compute_units
    waves = ceil_div(all_rows, resident * Sharing(most_threads, _LANES[0], most_passes).block_rows)
    share = ceil_div(all_rows, waves * resident)

    def with_lanes(lanes: int) -> Sharing:
        in_one_pass = lanes * ceil_div(share, _THREAD_ROWS)
        threads = min(_FEWEST_THREADS * ceil_div(in_one_pass, _FEWEST_THREADS), most_threads)
        return Sharing(threads, lanes, passes=ceil_div(in_one_pass, threads))

    options = (with_lanes(lanes) for lanes in _LANES if lanes <= most_threads)
    possible = (each for each in options if each.passes <= most_passes and tokens * each.block_rows <= each.threads)
    return min(possible, key=lambda each: each.passes * ceil_div(groups, each.lanes))


def lower(ctx: Context, whole: Product, rows: int, norm: FusedNorm | None = None) -> Iterator[Launch]:
    """A norm is for one row, and needs `fits_in_shared`."""
    parts = list(whole.by_format(ctx))
    in_shared = [rows == 1 and fits_in_shared(ctx, part) and (bool(norm) or _is_quantized(ctx, part)) for part in parts]
    if any(_is_quantized(ctx, part) and not shared for part, shared in zip(parts, in_shared, strict=True)):
        yield stage.as_bytes(ctx, whole.x)
    for index, part in enumerate(parts):
        own_norm = norm and norm._replace(is_kept=norm.is_kept and index == 0)
        overlaps = index > 0 and part.result is not Result.GATED_BY_STORED
        sharing = choose_sharing(ctx, part, _tokens(whole, rows), math.prod(whole.grid(1, _tokens(whole, rows), rows)))
        yield replace(_launch(ctx, part, rows, sharing, in_shared[index], own_norm), overlaps=overlaps)


def _launch(
    ctx: Context, part: Product, rows: int, sharing: Sharing, in_shared: bool, norm: FusedNorm | None
) -> Launch:
    tokens = _tokens(part, rows)
    is_staged = _is_quantized(ctx, part) and not in_shared
    chooses_by = part.experts.chooses_by if part.experts else None
    params = MatvecParams(
        product=part.view(ctx),
        x=ctx.address(norm.op.x if norm else stage.STAGED if is_staged else part.x),
        norm=ctx.norm(norm.op.norm if norm else None),
        normed=ctx.address(part.x) if norm and norm.is_kept else 0,
        rule=choice.rule(ctx, *chooses_by) if chooses_by else choice.RoutingRule(),
    )
    defines = part.defines(ctx) | {
        "TOKENS": tokens,
        "LANES": sharing.lanes,
        "ROWS": _THREAD_ROWS,
        "PASSES": sharing.passes,
        "ONE_ROW": int(rows == 1),
        "KEEPS_NORMED": int(bool(norm and norm.is_kept)),
        "IN_SHARED": int(in_shared),
        "NORMALIZES": int(bool(norm)),
        "NORM_TYPE": params.norm.scale.type,
        "INTEGER_DOT": int(ctx.features.integer_dot),
    }
    if chooses_by:
        defines |= choice.defines(chooses_by[0]) | {"CHOOSES": 1}
    return Launch(
        params,
        grid=lambda step: part.grid(sharing.block_rows, tokens, min(step.rows, rows)),
        threads=sharing.threads,
        defines=defines,
    )
