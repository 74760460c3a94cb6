"""What drafts share that take a position's token with the hidden state of the position before, and predict the next.

The state is made from the target's where that has run, and beyond that it is the draft's own. The first position has
a state of zeros. Each has two passes: one fills its cache after each of the target's steps, and one drafts a token.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from steelyard.blocks.decoder import Decoder
from steelyard.spec import ops
from steelyard.spec.ops import Buffer, Rows
from steelyard.spec.program import DRAFT_CONTEXT, MODEL, Pass
from steelyard.spec.recorder import Recorder
from steelyard.spec.state import PagedCache
from steelyard.spec.weights import Axis, RmsNorm, Weight

EMBEDDED = "embedded"  # an output of the target's pass
_ATTENTION = ops.PagedAttention, ops.PagedLatentAttention, ops.PagedSparseAttention, ops.PagedCompressedAttention


@dataclass(frozen=True)
class NextTokenDraft:
    embedding_norm: RmsNorm
    hidden_norm: RmsNorm
    recent: PagedCache
    max_tokens = ops.RECENT - 1  # so that the state of every row that is verified is kept
    reads_target = True
    reads_kv_cache = False

    def recall(self, rec: Recorder, like: Buffer, states: Buffer | None = None) -> Buffer:
        """The state before each row. The rows' own `states` are needed unless every span has one row."""
        previous = replace(like, name="previous states")
        rec.add(ops.RecallPrevious(self.recent, states, previous))
        return previous

    def both_normed(self, rec: Recorder, embedded: Buffer, previous: Buffer) -> Buffer:
        """Both after their norms, as one operand. Each is left holding its own half."""
        rec.normalize_in_place(embedded, self.embedding_norm)
        rec.normalize_in_place(previous, self.hidden_norm)
        return side_by_side(rec, embedded, previous)


def side_by_side(rec: Recorder, embedded: Buffer, state: Buffer) -> Buffer:
    both = Buffer("embedding and state", both_axis(embedded.axis), Rows.STEP, operand=True)
    for piece, x in enumerate((embedded, state)):
        rec.add(ops.Capture(x, piece, both))
    return both


def both_axis(hidden: Axis) -> Axis:
    return Axis("embedding and hidden state", 2, hidden.size)


def target_pass(target: Decoder, rec: Recorder, taps: Sequence[int] = (), table: Weight | None = None) -> Pass:
    """The target's pass, which also gives out its tokens' embeddings: its own, or those in `table`."""
    first, *others = target.layers
    model = replace(target, layers=((_KeepEmbeddings(table), *first), *others)).forward(rec, taps).model
    return replace(model, outputs={**model.outputs, EMBEDDED: rec.kept[EMBEDDED]})


def context_pass(rec: Recorder, *inputs: Buffer) -> Pass:
    """What has been recorded, as far as attention's cache, which is all that later positions need of these."""
    before_attention = takewhile(lambda op: not isinstance(op, _ATTENTION), rec.finish().ops)
    needed = tuple(op for op in before_attention if not isinstance(op, ops.IndexerTopK))
    return Pass(DRAFT_CONTEXT, needed, inputs, follows=MODEL)


def copied(rec: Recorder, x: Buffer) -> Buffer:
    copy = Buffer("copied", x.axis, x.rows)
    rec.add(ops.Elementwise(x=x, out=copy))
    return copy


def normed(rec: Recorder, residual: Buffer, norm: RmsNorm) -> Buffer:
    """In float32, where `Recorder.normalize` gives an operand."""
    states = copied(rec, residual)
    rec.normalize_in_place(states, norm)
    return states


@dataclass(frozen=True)
class _KeepEmbeddings:
    """They cannot be looked up after the step, since sampling replaces the tokens that it took from the last."""

    table: Weight | None

    def forward(self, rec: Recorder, residual: Buffer) -> Buffer:
        rec.kept[EMBEDDED] = rec.embed(self.table) if self.table else copied(rec, residual)
        return residual
