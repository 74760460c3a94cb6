"""The kernels that pass over weights once, at load: repacking them, and measuring them for `backends/bounds.py`."""

from steelyard.backends.abi import I32
from steelyard.backends.cuda.common.structs import ROW_GROUP, ConstBytePtr, Matrix, Norm, WordPtr
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.formats import COVER_THREADS, blocks_to_cover, is_repacked, joined_tables
from steelyard.backends.cuda.launch import WARP_SIZE, Launch, Params, ceil_div
from steelyard.backends.kernel import MIB, Scratch
from steelyard.backends.matrices import BAND, Piece, Stack
from steelyard.spec.program import Program
from steelyard.spec.weights import RmsNorm, Weight

PIECE_BYTES = 16 * MIB  # of one copy to the device
STAGING = "staging"
MAGNITUDE = Scratch("magnitude", 8)  # a `Magnitude`, as two floats

_MEASURING_WARPS = 8


def staging_scratch(program: Program) -> Scratch:
    """Room for the largest piece that is repacked."""
    # Layers repeat one another, and a plan is weighed many times.
    kinds = {(matrix.shape, program.formats[matrix]): matrix for matrix in program.trace.matrices}
    stacks = [Stack.of(matrix, format) for (_, format), matrix in kinds.items() if is_repacked(format)]
    stacks += joined_tables(program).values()
    return Scratch(STAGING, max((stack.staging_bytes(PIECE_BYTES, ROW_GROUP) for stack in stacks), default=0))


class RepackParams(Params):
    function = "repack"
    stored: ConstBytePtr
    w: Matrix
    matrix: I32
    first: I32
    lines: I32


class RepackBandsParams(Params):
    function = "repack_bands"
    stored: ConstBytePtr
    w: Matrix
    matrix: I32
    first: I32
    lines: I32


def repack(ctx: Context, matrix: Weight, piece: Piece) -> Launch:
    """The launch that moves a piece from the staging region into its matrix's layout."""
    stack = ctx.stacks[matrix]
    format = ctx.program.formats[matrix]
    if stack.banded:
        blocks = blocks_to_cover(format, stack.rows, BAND * piece.lines, by_chunks=True)
    else:
        blocks = blocks_to_cover(format, piece.lines, stack.width)
    params = (RepackBandsParams if stack.banded else RepackParams)(
        stored=ctx.address(STAGING), w=ctx.matrix(matrix), matrix=piece.matrix, first=piece.first, lines=piece.lines
    )
    template = (ctx.decoder_type(matrix),)
    return Launch(params, template=template, grid=lambda _: (blocks, piece.matrices), threads=COVER_THREADS)


class MeasureMagnitudeParams(Params):
    function = "measure_magnitude"
    all: Matrix
    norm: Norm
    result: WordPtr


def measure_magnitude(ctx: Context, matrix: Weight, norm: RmsNorm | None = None) -> Launch:
    """The launch that raises the `MAGNITUDE` region to a matrix's."""
    stack = ctx.stacks[matrix]
    rotated = bool(ctx.program.formats[matrix].rotation)
    return Launch(
        MeasureMagnitudeParams(all=ctx.matrix(matrix), norm=ctx.norm(norm), result=ctx.address(MAGNITUDE.name)),
        template=(ctx.decoder_type(matrix), rotated, _MEASURING_WARPS),
        grid=lambda _: (ceil_div(stack.rows, ROW_GROUP), stack.count),
        threads=WARP_SIZE * _MEASURING_WARPS,
    )
