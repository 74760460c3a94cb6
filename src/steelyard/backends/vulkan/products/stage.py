"""A product's input in scratch, in the form that it is multiplied in. See operand.slang.

Activations are float32 everywhere else, and each form has scales that are found at run time, so none can overflow.
"""

from collections.abc import Iterator

from steelyard.backends.abi import U32
from steelyard.backends.gpu.structs import ConstIntPtr, FloatPtr, WordPtr
from steelyard.backends.kernel import Scratch
from steelyard.backends.vulkan import formats
from steelyard.backends.vulkan.context import Context
from steelyard.backends.vulkan.formats.planes import Planes  # noqa: F401 (kernels get the structs of their module)
from steelyard.backends.vulkan.launch import Launch, Params, ceil_div
from steelyard.spec.formats import F16, F32
from steelyard.spec.ops import Buffer
from steelyard.spec.program import Program

CONSTANTS = formats.CONSTANTS

STAGED = "staged input"
SCALES = "staged input's scales"

_PADDING = 128  # a row of halves is whole steps of any `matmul`
_THREADS = 128
_PART = 32 * _THREADS  # the most columns that a workgroup loads at once


class StageBytesParams(Params):
    function = "stage_bytes"
    live_rows: ConstIntPtr
    x: FloatPtr
    staged: WordPtr


class StageHalvesParams(Params):
    function = "stage_halves"
    live_rows: ConstIntPtr
    x: FloatPtr
    staged: WordPtr
    scales: FloatPtr
    rows_per_token: U32


def pitch(width: int) -> int:
    return ceil_div(width, _PADDING) * _PADDING


def scratch(program: Program, x: Buffer, width: int) -> Iterator[Scratch]:
    """Room for x in either form, as rows of `width`. Bytes with their factors take less than halves."""
    rows = program.capacity(x.rows) * (x.width // width)
    yield Scratch(STAGED, F16.nbytes(rows * pitch(width)))
    yield Scratch(SCALES, F32.nbytes(rows))


def _defines(ctx: Context, x: Buffer, columns: int) -> dict[str, str | int]:
    any_block_format = formats.defines("Q8_0", ctx.program.rotation(x))
    return {**any_block_format, "COLUMNS": columns, "INTEGER_DOT": int(ctx.features.integer_dot), "NORMALIZES": 0}


def as_bytes(ctx: Context, x: Buffer) -> Launch:
    params = StageBytesParams(live_rows=ctx.live_rows(x), x=ctx.address(x), staged=ctx.address(STAGED))
    parts = ceil_div(x.width, _PART)
    return Launch(params, grid=lambda shape: (shape.rows, parts), threads=_THREADS, defines=_defines(ctx, x, x.width))


def as_halves(ctx: Context, x: Buffer, width: int) -> Launch:
    """Each `width` columns are a row with a scale of its own."""
    rows_per_token = x.width // width
    params = StageHalvesParams(
        live_rows=ctx.live_rows(x),
        x=ctx.address(x),
        staged=ctx.address(STAGED),
        scales=ctx.address(SCALES),
        rows_per_token=rows_per_token,
    )
    defines = _defines(ctx, x, width) | {"PITCH": pitch(width)}
    return Launch(params, grid=lambda shape: (shape.rows, rows_per_token), threads=_THREADS, defines=defines)
