"""The values that the shared C code takes. Each op builds its `supports` from these."""

from pathlib import Path

from steelyard.backends.cpu.structs import MAX_HEAD_SIZE, Activation
from steelyard.backends.matrices import PACKED_FORMATS
from steelyard.backends.supports import ANY, Cache, Fields, Maybe, OneOf, Range, Rows, Stored
from steelyard.spec import ops
from steelyard.spec.formats import BF16, CACHE_INT8, F16, F32, FLOATS, FP8, rotated


def _formats_in(folder: str) -> list[str]:
    return sorted(path.stem.upper() for path in (Path(__file__).parent / folder).glob("*.h"))


# The GGUF block formats that run: each has a file of its name in one of these folders.
GGUF_DECODERS = _formats_in("decoders")
GGUF_UNPACKERS = _formats_in("unpackers")
GGUF_FORMATS = [*GGUF_DECODERS, *GGUF_UNPACKERS]

# Operands are float32 here, as every other buffer is.
ROWS = Rows(operand=ANY)
TOKEN_ROWS = Rows(operand=ANY, rows=OneOf(ops.Rows.STEP))  # for a kernel that reads each row's entry in the step table

ACTIVATION = OneOf(*(activation.name.lower() for activation in Activation))
OFFSET_SWIGLU = "offset_swiglu"
GATED_ACTIVATION = OneOf(*ACTIVATION.values, OFFSET_SWIGLU)

VECTOR = Stored(FLOATS)
MATRIX = Stored((*FLOATS, *GGUF_FORMATS, *rotated.BITS), packed=PACKED_FORMATS)
UNROTATED_MATRIX = Stored((*FLOATS, *GGUF_FORMATS), packed=PACKED_FORMATS)
# The formats whose rows can be decoded one at a time. A rotated one would give rotated values.
DECODABLE = Stored(
    (*FLOATS, *GGUF_FORMATS),
    packed={name: rule for name, rule in PACKED_FORMATS.items() if name not in ("AWQ", "GPTQ")},
)
LINEAR = Fields(matrix=Stored(MATRIX.formats, MATRIX.packed, transposed=ANY), bias=Maybe(VECTOR))
NORM = Fields(scale=VECTOR, eps=ANY, offset=ANY)

_CACHE_FORMATS = (F16, BF16, FP8, CACHE_INT8)
KV_CACHE = Cache(_CACHE_FORMATS, window=ANY, head_size=Range(most=MAX_HEAD_SIZE, step=2))
ANY_KV_CACHE = Cache(_CACHE_FORMATS, **KV_CACHE.listed, narrow_values=ANY)
WHOLE_KV_CACHE = Cache(_CACHE_FORMATS, head_size=Range(most=MAX_HEAD_SIZE, step=2))
LATENT_CACHE = Cache(_CACHE_FORMATS, planes=OneOf(1), head_size=Range(most=MAX_HEAD_SIZE))
WINDOW_CACHE = Cache(_CACHE_FORMATS, planes=OneOf(1), window=ANY, head_size=Range(most=MAX_HEAD_SIZE))
COMPRESSED_CACHE = Cache(_CACHE_FORMATS, planes=OneOf(1), ratio=ANY, head_size=Range(most=MAX_HEAD_SIZE))
F32_STATE = Fields(name=ANY, axes=ANY, format=OneOf(F32))
