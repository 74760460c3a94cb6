"""The decoder of each packed format: a type of packed_codes.cuh and one of packed_tables.cuh, chosen by its parts."""

import math
from typing import TypeGuard

from steelyard.spec.formats import E8M0, FP8, Encoding, Format, Packing, PartRole
from steelyard.spec.formats.packed import INPUTS

_SCALE_TYPES = {"F32": "Fp32", "F16": "Fp16", "BF16": "Bf16", E8M0.name: "E8M0", "U8": "E8M0"}
_BYTES_TYPES = {FP8.name: "E4M3Bytes", "I8": "SignedBytes"}  # of codes that are no bit fields
_MOST_SCALES = 4  # in a block, where each takes a register of its own
GEMV_LANE_COLUMNS = 64


def decodes(format: Format) -> TypeGuard[Packing]:
    """Whether a format is one of these. A packing of GGUF's blocks has a decoder of its own."""
    return isinstance(format, Packing) and not format.codes.format.quantized


def is_repacked(format: Packing) -> bool:
    """Whether loading rearranges its codes. Those of a byte each stay row-major."""
    return format.bits is not None and (format.bits < 8 or format.codes.inputs_first)


def block_of(format: Packing, width: int) -> int:
    """The number of columns that a quad loads at a time: as many as suit the registers and divide the width."""
    most = 256 if format.bits and format.bits < 8 else 128
    if format.part(PartRole.ZEROS):
        most = min(most, _MOST_SCALES * _group(format, width))
    return math.gcd(width, most)


def has_gemv(format: Packing, width: int) -> bool:
    return (format.bits or 8) < 8 and block_of(format, width) >= GEMV_LANE_COLUMNS


def decoder_type(format: Packing, width: int) -> str:
    """The C++ type that decodes a matrix whose groups are runs of neighbouring columns."""
    block = block_of(format, width)
    return f"Packed<{_codes_type(format, block)}, {_tables_type(format)}, {min(_group(format, width), block)}>"


def _group(format: Packing, width: int) -> int:
    """The number of columns that share a scale. A whole row counts as the power of two that holds it."""
    extent = format.scales.along(INPUTS)
    return extent.per if extent.axis else 1 << width.bit_length()


def _codes_type(format: Packing, block: int) -> str:
    fields = format.codes.fields
    if fields is None:
        return f"ByteCodes<{_BYTES_TYPES[format.codes.format.name]}, {block}>"
    if fields.encoding is Encoding.E2M1:
        return f"Fp4Codes<{block}>"
    return f"ByteCodes<UnsignedBytes, {block}>" if fields.bits == 8 else f"IntegerCodes<{fields.bits}, {block}>"


def _tables_type(format: Packing) -> str:
    if format.part(PartRole.GLOBAL_SCALE):
        return "TwoLevel<false>"
    if format.part(PartRole.GLOBAL_DIVISOR):
        return "TwoLevel<true>"
    scales = _SCALE_TYPES[format.scales.format.name]
    if offsets := format.part(PartRole.OFFSETS):
        return f"Affine<{scales}, {_SCALE_TYPES[offsets.format.name]}>"
    if format.part(PartRole.ZEROS):
        makers = {"GPTQ": f"GptqFields<{format.bits}>", "AWQ": "AwqFields", "INT4": "CompressedFields"}
        return f"Asymmetric<{scales}, {makers[format.name]}>"
    fields = format.codes.fields
    zero = 2 ** (fields.bits - 1) if fields and fields.encoding is Encoding.BIASED else 0
    return f"Symmetric<{scales}, {zero}>"
