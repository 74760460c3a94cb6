"""The values that the shared C code takes. Each op builds its `supports` from these."""

from pathlib import Path

from steelyard.backends.cpu.structs import MAX_HEAD_SIZE, Activation
from steelyard.backends.matrices import BANDED, PACKED_FORMATS, SCALED, SCALED_BLOCKS
from steelyard.backends.supports import ANY, Accepts, Cache, Fields, Maybe, OneOf, Range, Rows, Stored
from steelyard.spec import ops
from steelyard.spec.formats import BF16, CACHE_INT8, E8M0, F16, F32, FLOATS, FP8, rotated
from steelyard.spec.formats.packings import MLX_BITS


def _formats_in(folder: str) -> list[str]:
    return sorted(path.stem.upper() for path in (Path(__file__).parent / folder).glob("*.h"))


# The GGUF block formats that run: each has a file of its name in one of these folders.
GGUF_DECODERS = _formats_in("decoders")
GGUF_UNPACKERS = _formats_in("unpackers")
GGUF_FORMATS = [*GGUF_DECODERS, *GGUF_UNPACKERS]

_EXPONENTS = ("U8", E8M0.name)
_BY_ROW = SCALED | {"rows": ANY, "rows_per_scale": OneOf(1)}
_FP4 = _BY_ROW | {"code_format": OneOf("U8", "I8", "U32"), "bits": OneOf(4)}
_MLX = Fields(**_BY_ROW, code_format=OneOf("U32"), bits=ANY, offset_format=OneOf(*FLOATS))
_PACKINGS: dict[str, Accepts] = PACKED_FORMATS | {
    **{f"MLX{bits}": _MLX for bits in MLX_BITS},
    "FP8": Fields(**SCALED | {"scale_format": OneOf(*FLOATS, *_EXPONENTS)}, rows=ANY, code_format=OneOf(FP8.name)),
    "GPTQ": Fields(**BANDED, bits=OneOf(4, 8), zero_offset=ANY, act_order=ANY),
    "INT4": Fields(**_BY_ROW, code_format=OneOf("I32"), bits=OneOf(4), zeros=ANY),
    "INT8": Fields(
        **_BY_ROW | {"rows_per_scale": Maybe(OneOf(1))}, code_format=OneOf("I8", "I32"), bits=Maybe(OneOf(8))
    ),
    "MXFP4": Fields(**_FP4 | {"scale_format": OneOf(*_EXPONENTS), "columns_per_scale": OneOf(32)}),
    "NVFP4": Fields(
        **_FP4 | {"scale_format": OneOf(FP8.name), "columns_per_scale": OneOf(16)}, global_scale=ANY, global_divisor=ANY
    ),
    **SCALED_BLOCKS,
}

# Operands are float32 here, as every other buffer is.
ROWS = Rows(operand=ANY)
TOKEN_ROWS = Rows(operand=ANY, rows=OneOf(ops.Rows.STEP))  # for a kernel that reads each row's entry in the step table

ACTIVATION = OneOf(*(activation.name.lower() for activation in Activation))

VECTOR = Stored(FLOATS)
MATRIX = Stored((*FLOATS, *GGUF_FORMATS, *rotated.BITS), packed=_PACKINGS)
UNROTATED_MATRIX = Stored((*FLOATS, *GGUF_FORMATS), packed=_PACKINGS)
# The formats whose rows can be decoded one at a time. A rotated one would give rotated values.
DECODABLE = Stored(
    (*FLOATS, *GGUF_FORMATS), packed={name: rule for name, rule in _PACKINGS.items() if name not in ("AWQ", "GPTQ")}
)
LINEAR = Fields(matrix=MATRIX, bias=Maybe(VECTOR))
NORM = Fields(scale=VECTOR, eps=ANY, offset=ANY)

_CACHE_FORMATS = (F16, BF16, FP8, CACHE_INT8)
KV_CACHE = Cache(_CACHE_FORMATS, window=ANY, head_size=Range(most=MAX_HEAD_SIZE, step=2))
LATENT_CACHE = Cache(_CACHE_FORMATS, planes=OneOf(1), head_size=Range(most=MAX_HEAD_SIZE))
WINDOW_CACHE = Cache(_CACHE_FORMATS, planes=OneOf(1), window=ANY, head_size=Range(most=MAX_HEAD_SIZE))
COMPRESSED_CACHE = Cache(_CACHE_FORMATS, planes=OneOf(1), ratio=ANY, head_size=Range(most=MAX_HEAD_SIZE))
F32_STATE = Fields(name=ANY, axes=ANY, format=OneOf(F32))
