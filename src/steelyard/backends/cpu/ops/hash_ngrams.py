"""The hash from a token's n-grams to rows of a table."""

from steelyard.backends.cpu import structs
from steelyard.backends.cpu.context import LoweringContext
from steelyard.backends.cpu.structs import OpArgs
from steelyard.backends.cpu.supports import TOKEN_ROWS
from steelyard.backends.kernel import kernel
from steelyard.backends.ngrams import MAX_NGRAM, NGRAM_HASH, NgramHash, ngram_hash
from steelyard.backends.supports import Fields
from steelyard.spec import ops

CONSTANTS = {"MAX_NGRAM": MAX_NGRAM}


class HashNgramsArgs(OpArgs):
    function = "op_hash_ngrams"
    rule: NgramHash
    ids: structs.Buffer


@kernel(ops.HashNgrams, Fields(rule=NGRAM_HASH, ids=TOKEN_ROWS))
def hash_ngrams(ctx: LoweringContext, op: ops.HashNgrams) -> HashNgramsArgs:
    return HashNgramsArgs(rule=ngram_hash(op.rule, ctx.address), ids=ctx.buffer(op.ids))
