"""The formats that kernels read: a row for each, naming the C++ type that decodes it in a `.cuh` of this folder.

The packed formats of safetensors have no rows: packed.py derives their decoders from their parts.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from steelyard.backends.cuda.common.structs import ROW_GROUP
from steelyard.backends.cuda.formats import packed
from steelyard.backends.cuda.launch import WARP_SIZE, ceil_div
from steelyard.backends.matrices import Stack
from steelyard.spec.formats import BF16, CACHE_INT8, F16, FP8, Format
from steelyard.spec.program import Program
from steelyard.spec.weights import Weight

# The number types of primitives.cuh and kv_cache.cuh.
FLOAT_TYPES = {"F32": "Fp32", "F16": "Fp16", "BF16": "Bf16"}
CACHE_TYPES = {F16: "Fp16", BF16: "Bf16", CACHE_INT8: "Int8", FP8: "Fp8Cache"}


class WeightFormat(NamedTuple):
    """How kernels read a matrix in one format."""

    decoder: str  # its C++ type; a rotated format's takes the rotation's width
    repacked: bool = True  # loading rearranges its codes, as layout.cuh describes
    gemv: bool = False  # the decoder supplies what gemv.cuh asks for, where its blocks are GEMV_BLOCK wide
    embeds: bool = True  # the embedding kernel can look its rows up
    joins_blocks: bool = False  # a cell joins stored blocks, and the decoder takes its number of chunks
    widest_cell: int = 256  # of joined blocks; a lane holds four cells at once


GEMV_BLOCK = 256
COVER_THREADS = 256
_CHUNK = 32  # the fewest weights that a quad decodes at a time

WEIGHT_FORMATS = {
    "F32": WeightFormat("F32", repacked=False),
    "F16": WeightFormat("F16", repacked=False),
    "BF16": WeightFormat("BF16", repacked=False),
    "Q4_0": WeightFormat("Q4_0", gemv=True, joins_blocks=True),
    "Q4_1": WeightFormat("Q4_1", gemv=True, joins_blocks=True),
    "Q5_0": WeightFormat("Q5_0", gemv=True, joins_blocks=True),
    "Q5_1": WeightFormat("Q5_1", gemv=True, joins_blocks=True),
    "Q8_0": WeightFormat("Q8_0", joins_blocks=True, widest_cell=128),
    "Q2_K": WeightFormat("Q2_K"),
    "Q3_K": WeightFormat("Q3_K"),
    "Q4_K": WeightFormat("Q4_K", gemv=True),
    "Q5_K": WeightFormat("Q5_K", gemv=True),
    "Q6_K": WeightFormat("Q6_K"),
    "IQ4_NL": WeightFormat("IQ4_NL", joins_blocks=True),
    "IQ4_XS": WeightFormat("IQ4_XS"),
    "IQ3_S": WeightFormat("IQ3_S", gemv=True),
    "IQ3_XXS": WeightFormat("IQ3_XXS", gemv=True),
    "IQ2_S": WeightFormat("IQ2_S"),
    "IQ2_XS": WeightFormat("IQ2_XS"),
    "IQ2_XXS": WeightFormat("IQ2_XXS"),
    "IQ1_M": WeightFormat("IQ1_M"),
    "IQ1_S": WeightFormat("IQ1_S"),
    "TQ2_0": WeightFormat("TQ2_0"),
    "TQ1_0": WeightFormat("TQ1_0"),
    "Q1_0": WeightFormat("Q1_0"),
    "MXFP4": WeightFormat("MXFP4", gemv=True, joins_blocks=True),
    "NVFP4": WeightFormat("NVFP4", gemv=True, joins_blocks=True),
    "SCALED_NVFP4": WeightFormat("SCALED_NVFP4", gemv=True, joins_blocks=True),
    "R4": WeightFormat("R4", gemv=True, embeds=False),
    "R8": WeightFormat("R8", embeds=False),
}


def _cell_width(format: Format, width: int) -> int:
    """The weights of a row that a quad holds at a time: the `BLOCK` of its decoder."""
    if packed.decodes(format):
        return packed.block_of(format, width)
    row = WEIGHT_FORMATS[format.name]
    return math.gcd(width, row.widest_cell) if row.joins_blocks else max(_CHUNK, format.block)


def decoder_type(matrix: Weight, format: Format) -> str:
    """The C++ type that decodes a matrix, with its template arguments."""
    if packed.decodes(format):
        return packed.decoder_type(format, matrix.width)
    row = WEIGHT_FORMATS[format.name]
    if row.joins_blocks:
        return f"{row.decoder}<{_cell_width(format, matrix.shape[-1]) // _CHUNK}>"
    return f"{row.decoder}<{format.rotation}>" if format.rotation else row.decoder


def has_gemv(format: Format, width: int) -> bool:
    if packed.decodes(format):
        return packed.has_gemv(format, width)
    row = WEIGHT_FORMATS[format.name]
    return row.gemv and (width % packed.GEMV_LANE_COLUMNS == 0 if row.joins_blocks else format.block == GEMV_BLOCK)


def is_repacked(format: Format) -> bool:
    """Whether loading stages its codes. A plan for a format without a kernel assumes so."""
    if packed.decodes(format):
        return packed.is_repacked(format)
    return format.name not in WEIGHT_FORMATS or WEIGHT_FORMATS[format.name].repacked


def joined_tables(program: Program) -> dict[Weight, Stack]:
    """Each table in shards of GGUF's blocks, as one matrix. A shard has any number of rows, so it may end unaligned."""
    joined = {}
    for table in program.trace.tables:
        stack = Stack.of(table, program.formats[table])
        if stack.count > 1 and program.formats[table].quantized and not stack.tables:
            joined[table] = replace(stack, count=1, rows=stack.count * stack.rows, matrix_bytes=stack.code_bytes)
    return joined


def blocks_to_cover(format: Format, rows: int, width: int, by_chunks: bool = False) -> int:
    """The thread blocks of `COVER_THREADS` in a kernel whose quads find their work with `place_of_quad`.

    With `by_chunks` a quad takes one chunk, whatever the cells are, as it does of a band or of an unsorted matrix.
    """
    warps = ceil_div(rows, ROW_GROUP) * ceil_div(width, _CHUNK if by_chunks else _cell_width(format, width))
    return ceil_div(warps, COVER_THREADS // WARP_SIZE)
