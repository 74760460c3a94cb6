"""What the methods of `Context` honour, for the `supports` of the kernels that call them."""

from steelyard.backends.reference.decode import ELEMENT_DTYPES, GGUF_BLOCKS
from steelyard.backends.reference.functions import ACTIVATIONS, GATED_ACTIVATIONS
from steelyard.backends.supports import ANY, Cache, Fields, Maybe, OneOf, Range, Rows, Stored
from steelyard.spec.formats import CACHE_INT8, FLOATS, FP8, rotated

# `unpack` follows a packed format's row, whatever its name and sizes.
_PACKED = Fields(
    rows=ANY,
    width=ANY,
    code_format=OneOf(*ELEMENT_DTYPES, *GGUF_BLOCKS),
    scale_format=OneOf(*ELEMENT_DTYPES),
    rows_per_scale=ANY,
    columns_per_scale=ANY,
    bits=Maybe(Range(1, 8)),
    zeros=ANY,
    zero_offset=ANY,
    offset_format=Maybe(OneOf(*FLOATS)),
    act_order=ANY,
    global_scale=ANY,
    global_divisor=ANY,
)

ROWS = Rows(operand=ANY)  # operands are float32 here
FLOAT_WEIGHT = Stored(FLOATS)
TABLE = Stored((*FLOATS, *GGUF_BLOCKS), packed=_PACKED)  # whose rows are looked up
MATRIX = Stored((*FLOATS, *GGUF_BLOCKS, *rotated.BITS), packed=_PACKED, transposed=ANY, transposed_in_fp8=ANY)
LINEAR = Fields(matrix=MATRIX, bias=Maybe(FLOAT_WEIGHT))
# For a kernel that takes the matrix apart, and so cannot have `Context.linear` rotate its input or add a bias.
UNROTATED_LINEAR = Fields(matrix=Stored((*FLOATS, *GGUF_BLOCKS), packed=_PACKED))
NORM = Fields(scale=FLOAT_WEIGHT, eps=ANY, offset=ANY)
ACTIVATION = OneOf(*ACTIVATIONS)
GATED_ACTIVATION = OneOf(*GATED_ACTIVATIONS)

_LONG_ROPE = Fields(trained_context=ANY, frequencies=ANY, divisors=Maybe(FLOAT_WEIGHT))
ROPE = Fields(
    frequencies=ANY, magnitude=ANY, interleaved=ANY, divisors=Maybe(FLOAT_WEIGHT), unturned=ANY, long=Maybe(_LONG_ROPE)
)

CACHE_FORMATS = (*FLOATS.values(), FP8, CACHE_INT8)
KV_CACHE = Cache(CACHE_FORMATS, window=ANY, narrow_values=ANY)
STATE = Fields(name=ANY, axes=ANY, format=OneOf(*FLOATS.values()))
