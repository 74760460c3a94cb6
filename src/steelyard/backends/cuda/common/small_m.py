"""The shape of a small-M matmul's thread blocks, and its choice of decoder. Linear ops and experts share them."""

from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.formats import has_gemv
from steelyard.spec.formats import F16
from steelyard.spec.ops import Buffer
from steelyard.spec.weights import Weight

TILE_TOKENS = 8  # the columns of one tensor-core instruction
MAX_TILES = 4  # of tokens, in one block
BLOCK_OUTPUTS = 32  # a block has two tiles of 16 weight rows
GATED_BLOCK_OUTPUTS = 16  # one of them is the gate's, and the other is up's


def warps_per_block(blocks: int, num_sms: int, tiles: int) -> int:
    """With few blocks each takes a whole SM's registers; with many, small ones overlap each other's phases."""
    if blocks <= num_sms:
        return 16 if tiles <= 2 else 8
    return 8 if blocks <= 2 * num_sms else 4


def decoder_type(ctx: Context, x: Buffer, matrix: Weight, bucket: int) -> str:
    """The C++ type through which a matrix multiplies x. One token takes the GEMV path, if the format has one."""
    decoder = ctx.decoder_type(matrix)
    possible = has_gemv(ctx.program.formats[matrix], matrix.width) and not ctx.is_unsorted(matrix)
    gemv = possible and bucket == 1 and ctx.precision.operand(x).format == F16
    return f"Gemv<{decoder}>" if gemv else decoder
