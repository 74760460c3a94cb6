"""The indexer that chooses blocks of tokens for each KV head."""

from collections.abc import Iterator

from steelyard.backends.abi import I32
from steelyard.backends.cpu import structs
from steelyard.backends.cpu.context import LoweringContext
from steelyard.backends.cpu.ops.attention import SPLIT_ROWS
from steelyard.backends.cpu.ops.indexer import SCORES
from steelyard.backends.cpu.structs import FloatPointer, OpArgs
from steelyard.backends.cpu.supports import LATENT_CACHE, TOKEN_ROWS
from steelyard.backends.kernel import Scratch, kernel
from steelyard.backends.supports import ANY, Fields
from steelyard.spec import ops
from steelyard.spec.formats import F32
from steelyard.spec.program import Program


class IndexerTopBlocksArgs(OpArgs):
    function = "op_indexer_top_blocks"
    q: structs.Buffer
    topk_indices: structs.Buffer
    cache: structs.Cache
    scores: FloatPointer  # scratch, [row of SPLIT_ROWS][head][block]
    heads: I32
    block: I32
    local_blocks: I32


def scratch(program: Program, op: ops.IndexerTopBlocks) -> Iterator[Scratch]:
    blocks = -(-program.limits.context // op.block)
    yield Scratch(SCORES, F32.nbytes(min(program.limits.rows, SPLIT_ROWS) * op.heads * blocks))


@kernel(
    ops.IndexerTopBlocks,
    Fields(q=TOKEN_ROWS, cache=LATENT_CACHE, block=ANY, local_blocks=ANY, topk_indices=TOKEN_ROWS),
    scratch,
)
def indexer_top_blocks(ctx: LoweringContext, op: ops.IndexerTopBlocks) -> IndexerTopBlocksArgs:
    return IndexerTopBlocksArgs(
        q=ctx.buffer(op.q),
        topk_indices=ctx.buffer(op.topk_indices),
        cache=ctx.cache(op.cache),
        scores=ctx.address(SCORES),
        heads=op.heads,
        block=op.block,
        local_blocks=op.local_blocks,
    )
