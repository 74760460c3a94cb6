"""The quantized formats of safetensors. Each is one function, from a config's settings to its stored tensors.

A `group` is the number of columns that share a scale, and None is the whole row.
"""

from dataclasses import replace

from steelyard.spec.formats.base import BF16, DTYPES, E8M0, F16, F32, FP8, Format
from steelyard.spec.formats.gguf import BLOCK_FORMATS
from steelyard.spec.formats.packed import INPUTS, OUTPUTS, BitFields, Encoding, Extent, Packing, Part, PartRole

U8 = DTYPES["U8"]
I8 = DTYPES["I8"]
I32 = DTYPES["I32"]
U32 = DTYPES["U32"]
I64 = DTYPES["I64"]

_ROWS = Extent(OUTPUTS)
_COLUMNS = Extent(INPUTS)
_COLUMN_PAIRS = Extent(INPUTS, per=2)
_FLOAT_SCALES = (F32, BF16, F16)
_FP4 = BitFields(4, INPUTS, Encoding.E2M1)


def _part(
    role: PartRole,
    names: str,
    formats: Format | tuple[Format, ...],
    *extents: Extent,
    optional: bool = False,
    fields: BitFields | None = None,
) -> Part:
    allowed = formats if isinstance(formats, tuple) else (formats,)
    return Part(role, tuple(names.split()), allowed, extents, optional, fields)


def _groups(group: int | None, act_order: bool = False) -> Extent:
    """In activation order a shard's columns belong to any group, so every rank needs every group."""
    return Extent(INPUTS, group, replicated=act_order) if group else Extent(None)


def _words(fields: BitFields) -> Extent:
    """The 32-bit words that hold these fields."""
    return Extent(fields.axis, per=32, count=fields.bits)


def static_inputs(scale: Format = F32, zeros: bool = False) -> tuple[Part, ...]:
    """The parts that quantize activations, where their scale was calibrated and is not found for each token."""
    names = "{module}.input_scale {module}.activation_scale {name}_activation_scale"
    return (
        _part(PartRole.INPUT_SCALE, names, (scale, *_FLOAT_SCALES)),
        _part(PartRole.INPUT_ZERO, "{module}.input_zero_point", I8, optional=not zeros),
    )


def eight_bit(
    codes: Format,
    block: tuple[int | None, int | None],
    activations: str | None,
    inputs: tuple[Part, ...] = (),
    zeros: bool = False,
    scales: Format = F32,
) -> Packing:
    """FP8 or INT8, with a scale for each `block` of rows and columns. None is the whole axis."""
    rows, columns = block
    extents = (Extent(OUTPUTS, rows), _groups(columns)) if rows else ()
    code_formats = (FP8, DTYPES["F8_E5M2"]) if codes == FP8 else (codes,)
    scale_formats = (scales, *_FLOAT_SCALES, E8M0, U8)
    parts = [
        _part(PartRole.CODES, "{name}", code_formats, _ROWS, _COLUMNS),
        _part(PartRole.SCALES, "{name}_scale_inv {name}_scale {module}.scale", scale_formats, *extents),
    ]
    if zeros:
        parts.append(_part(PartRole.ZEROS, "{name}_zero_point", I8, *extents))
    return Packing("FP8" if codes == FP8 else "INT8", parts=(*parts, *inputs), activations=activations)


def mxfp4_blocks() -> Packing:
    """MXFP4 as gpt-oss stores it: the 16 bytes of each group's codes have an axis of their own."""
    parts = (
        _part(PartRole.CODES, "{name}_blocks", U8, _ROWS, _groups(32), Extent(None, count=16), fields=_FP4),
        _part(PartRole.SCALES, "{name}_scales", U8, _ROWS, _groups(32)),
    )
    return Packing("MXFP4", parts=parts)


def mxfp4(activations: str | None = None) -> Packing:
    """MXFP4 as compressed-tensors and DeepSeek store it."""
    parts = (
        _part(PartRole.CODES, "{name}_packed {name}", (U8, I8), _ROWS, _COLUMN_PAIRS, fields=_FP4),
        _part(PartRole.SCALES, "{name}_scale {name}_scale_inv {module}.scale", (U8, E8M0), _ROWS, _groups(32)),
    )
    return Packing("MXFP4", parts=parts, activations=activations)


def nvfp4(group: int = 16, activations: str | None = "fp4", reciprocal: bool = False) -> Packing:
    """NVFP4. ModelOpt stores the scale of the whole matrix, and compressed-tensors its `reciprocal`."""
    if reciprocal:
        whole = _part(PartRole.GLOBAL_DIVISOR, "{name}_global_scale", F32)
    else:
        whole = _part(PartRole.GLOBAL_SCALE, "{name}_scale_2", F32)
    parts = (
        _part(PartRole.CODES, "{name}_packed {name}", U8, _ROWS, _COLUMN_PAIRS, fields=_FP4),
        _part(PartRole.SCALES, "{name}_scale", FP8, _ROWS, _groups(group)),
        whole,
        _part(PartRole.INPUT_SCALE, "{module}.input_scale {module}.input_global_scale", F32, optional=not activations),
    )
    return Packing("NVFP4", parts=parts, activations=activations)


def nvfp4_by_amax() -> Packing:
    """NVFP4 as Inkling stores it: a matrix's scale is its largest value, over a number that all the experts share."""
    codes, scales, whole, _ = nvfp4(activations=None).parts
    amax = replace(whole, names=("{name}_amax",), divisor="{name}_outer_scale_denominator")
    return Packing("NVFP4", parts=(codes, scales, amax))


def scaled_nvfp4() -> Packing:
    """NVFP4 as llama.cpp's converter writes it: GGUF's blocks stand for the codes, under one scale for the matrix."""
    parts = (
        _part(PartRole.CODES, "{name}", BLOCK_FORMATS["NVFP4"], _ROWS, _COLUMNS),
        _part(PartRole.SCALES, "{module}.scale", F32),
    )
    return Packing("SCALED_NVFP4", parts=parts)


def awq(bits: int, group: int | None) -> Packing:
    """AutoAWQ's GEMM layout. A word holds the even outputs of eight, and then the odd ones."""
    fields = BitFields(bits, OUTPUTS, order=(0, 4, 1, 5, 2, 6, 3, 7))
    parts = (
        _part(PartRole.CODES, "{module}.qweight", I32, _COLUMNS, _words(fields), fields=fields),
        _part(PartRole.ZEROS, "{module}.qzeros", I32, _groups(group), _words(fields), fields=fields),
        _part(PartRole.SCALES, "{module}.scales", (F16, BF16, F32), _groups(group), _ROWS),
    )
    return Packing("AWQ", parts=parts)


def gptq(bits: int, group: int | None, act_order: bool, zero_offset: int = 1) -> Packing:
    """AutoGPTQ's layout. Its second version has a `zero_offset` of 0."""
    groups = _groups(group, act_order)
    codes = BitFields(bits, INPUTS)
    zeros = BitFields(bits, OUTPUTS)
    parts = (
        _part(PartRole.CODES, "{module}.qweight", I32, _words(codes), _ROWS, fields=codes),
        _part(PartRole.ZEROS, "{module}.qzeros", I32, groups, _words(zeros), fields=zeros),
        _part(PartRole.SCALES, "{module}.scales", (F16, BF16, F32), groups, _ROWS),
        _part(PartRole.GROUP_INDEX, "{module}.g_idx", I32, _COLUMNS, optional=not act_order),
    )
    return Packing("GPTQ", parts=parts, zero_offset=zero_offset)


def packed_integers(
    bits: int,
    group: int | None,
    zeros: bool = False,
    act_order: bool = False,
    activations: str | None = None,
    inputs: tuple[Part, ...] = (),
    scales: Format = BF16,
) -> Packing:
    """compressed-tensors' `pack-quantized` layout, as in W4A16."""
    groups = _groups(group, act_order)
    codes = BitFields(bits, INPUTS, Encoding.BIASED)
    parts = [
        _part(PartRole.CODES, "{name}_packed", I32, _ROWS, _words(codes), fields=codes),
        _part(PartRole.SCALES, "{name}_scale", (scales, *_FLOAT_SCALES), _ROWS, groups),
        _part(PartRole.SHAPE, "{name}_shape", (I64, I32), Extent(None, count=2)),
    ]
    if zeros:
        fields = BitFields(bits, OUTPUTS, Encoding.BIASED)
        parts.append(_part(PartRole.ZEROS, "{name}_zero_point", I32, _words(fields), groups, fields=fields))
    if act_order:
        parts.append(_part(PartRole.GROUP_INDEX, "{name}_g_idx", I32, _COLUMNS))
    return Packing(f"INT{bits}", parts=(*parts, *inputs), activations=activations)


def mlx_affine(bits: int, group: int, scales: Format = BF16) -> Packing:
    """MLX's affine format. A row's codes are one stream of bits, so in 3, 5 and 6 bits some lie across two words."""
    codes = BitFields(bits, INPUTS)
    parts = (
        _part(PartRole.CODES, "{name}", U32, _ROWS, _words(codes), fields=codes),
        _part(PartRole.SCALES, "{module}.scales", (scales, *_FLOAT_SCALES), _ROWS, _groups(group)),
        _part(PartRole.OFFSETS, "{module}.biases", (scales, *_FLOAT_SCALES), _ROWS, _groups(group)),
    )
    return Packing(f"MLX{bits}", parts=parts)


def mlx_mxfp4() -> Packing:
    """MXFP4 as MLX stores it: the same bytes as in `mxfp4`, with the codes in words."""
    parts = (
        _part(PartRole.CODES, "{name}", U32, _ROWS, _words(_FP4), fields=_FP4),
        _part(PartRole.SCALES, "{module}.scales", U8, _ROWS, _groups(32)),
    )
    return Packing("MXFP4", parts=parts)


MLX_BITS = (2, 3, 4, 5, 6, 8)
MLX_GROUPS = (32, 64, 128)

# Each at its usual settings: what `--format` means by a name, and what `steelyard models` lists.
USUAL = {
    packing.name: packing
    for packing in (
        eight_bit(FP8, (128, 128), "fp8"),
        eight_bit(I8, (1, None), "int8"),
        packed_integers(4, 128),
        awq(4, 128),
        gptq(4, 128, act_order=False),
        mxfp4(),
        nvfp4(),
        *(mlx_affine(bits, 64) for bits in MLX_BITS),
    )
}
