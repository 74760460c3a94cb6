"""The hash from a token's n-grams to rows of a table."""

from collections.abc import Iterator
from typing import Annotated

from steelyard.backends.abi import Pointer
from steelyard.backends.cuda.common.accepts import STEP_ROWS
from steelyard.backends.cuda.common.structs import StepView
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import Call, Launch, Params
from steelyard.backends.kernel import kernel
from steelyard.backends.layout import RESULTS
from steelyard.backends.ngrams import NGRAM_HASH, NgramHash, ngram_hash
from steelyard.backends.supports import Fields
from steelyard.spec import ops

_THREADS = 512


class HashNgramsParams(Params):
    function = "hash_ngrams"
    step: StepView
    last: Annotated[int, Pointer("const ResultEntry")]  # the last step's results, for tokens that are carried
    rule: NgramHash
    ids: Annotated[int, Pointer("int")]


@kernel(ops.HashNgrams, Fields(rule=NGRAM_HASH, ids=STEP_ROWS))
def hash_ngrams(ctx: Context, op: ops.HashNgrams, bucket: int) -> Iterator[Call]:
    rule = ngram_hash(op.rule, ctx.address)
    params = HashNgramsParams(step=ctx.step, last=ctx.address(RESULTS), rule=rule, ids=ctx.address(op.ids))
    yield Launch(params, grid=lambda shape: (shape.spans,), threads=_THREADS)
