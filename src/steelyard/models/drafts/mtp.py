"""Multi-token prediction (arXiv 2412.19437, section 2.2): a layer in the target's own checkpoint, used as its draft.

The layer's input at a position is that position's token with the hidden state of the position before, and it predicts
the next token. Hidden states are taken after the final norm: the target's where it has run, and beyond that the
layer's own. The first position has a state of zeros. The layer borrows the target's embedding and head.
"""

from dataclasses import dataclass, replace
from itertools import takewhile

from steelyard.blocks.decoder import Block, Decoder
from steelyard.models.parts.dense import Parts
from steelyard.spec import ops
from steelyard.spec.ops import Buffer, Rows
from steelyard.spec.program import DRAFT, DRAFT_CONTEXT, MODEL, Pass, Trace
from steelyard.spec.recorder import Recorder
from steelyard.spec.state import PagedCache
from steelyard.spec.weights import Axis, Linear, RmsNorm

_EMBEDDED = "embedded"
_ATTENTION = ops.PagedAttention, ops.PagedLatentAttention


@dataclass(frozen=True)
class PredictionLayer:
    """Two more passes: one that fills the layer's cache after each of the target's steps, and one that drafts."""

    embedding_norm: RmsNorm
    hidden_norm: RmsNorm
    fuse: Linear
    blocks: tuple[Block, ...]  # the first is attention, and no other has a cache
    norm: RmsNorm
    recent: PagedCache
    # With recurrent state, a step may run a whole block again before the next, and must still find the state before it.
    max_tokens = ops.RECENT // 2 - 1
    reads_target = True

    @classmethod
    def named(cls, parts: Parts, blocks: tuple[Block, ...], *names: str) -> "PredictionLayer":
        """`names` are those of its first two norms, its matrix and its last norm."""
        embedding_norm, hidden_norm, fuse, norm = names
        both = Axis("embedding and hidden state", 2, parts.hidden.size)
        return cls(
            embedding_norm=parts.norm(embedding_norm),
            hidden_norm=parts.norm(hidden_norm),
            fuse=Linear.named(fuse, parts.hidden, both),
            blocks=blocks,
            norm=parts.norm(norm),
            recent=ops.recent_states(fuse, parts.hidden),
        )

    @classmethod
    def in_layer(cls, parts: Parts, layer: str, *blocks: Block) -> "PredictionLayer":
        """With DeepSeek's names."""
        modules = ("enorm", "hnorm", "eh_proj", "shared_head.norm")
        return cls.named(parts, blocks, *(f"{layer}.{module}" for module in modules))

    def decoder(self, target: Decoder) -> Decoder:
        """The layer between the target's embedding and head."""
        return replace(target, layers=((self,),)).with_lm_head(norm=self.norm)

    def forward(self, rec: Recorder, residual: Buffer) -> Buffer:
        """The drafting pass, whose spans have one row each. It is given their embeddings."""
        residual = self._fused(rec, residual, None)
        for block in self.blocks:
            residual = block.forward(rec, residual)
        rec.add(ops.KeepRecent(self.recent, _normed(rec, residual, self.norm)))
        return residual

    def record(self, target: Decoder, rec: Recorder) -> Trace:
        first, *others = target.layers
        model = replace(target, layers=((_KeepEmbeddings(), *first), *others)).forward(rec).model
        model = replace(model, outputs={**model.outputs, _EMBEDDED: rec.kept[_EMBEDDED]})
        return Trace((model, self._context_pass(model, target), Pass(DRAFT, self.decoder(target).trace.ops)))

    def _context_pass(self, model: Pass, target: Decoder) -> Pass:
        """It runs the layer only as far as its cache, which is all that later positions need of these."""
        inputs = embedded, residual = model.outputs[_EMBEDDED], model.outputs["residual"]
        final_norm = target.lm_head.norm
        assert isinstance(final_norm, RmsNorm)
        rec = Recorder()
        states = _normed(rec, residual, final_norm)
        fused = self._fused(rec, embedded, states)
        rec.add(ops.KeepRecent(self.recent, states))
        self.blocks[0].forward(rec, fused)
        ops_to_cache = takewhile(lambda op: not isinstance(op, _ATTENTION), rec.finish().ops)
        needed = tuple(op for op in ops_to_cache if not isinstance(op, ops.IndexerTopK))
        return Pass(DRAFT_CONTEXT, needed, inputs, follows=MODEL)

    def _fused(self, rec: Recorder, embedded: Buffer, states: Buffer | None) -> Buffer:
        """fuse([embedding_norm(embedded), hidden_norm(the state before)]). It overwrites `embedded`."""
        previous = replace(embedded, name="previous states")
        both = Buffer("embedding and state", self.fuse.inputs, Rows.STEP, operand=True)
        rec.add(ops.RecallPrevious(self.recent, states, previous))
        for piece, (x, norm) in enumerate(((embedded, self.embedding_norm), (previous, self.hidden_norm))):
            rec.normalize_in_place(x, norm)
            rec.add(ops.Capture(x, piece, both))
        return rec.project(both, self.fuse)[0]


@dataclass(frozen=True)
class _KeepEmbeddings:
    """They cannot be looked up again after the step, since sampling replaces the tokens that it took from the last."""

    def forward(self, rec: Recorder, residual: Buffer) -> Buffer:
        rec.kept[_EMBEDDED] = _copied(rec, residual)
        return residual


def _copied(rec: Recorder, x: Buffer) -> Buffer:
    copy = replace(x, name="copied")
    rec.add(ops.Elementwise(x=x, out=copy))
    return copy


def _normed(rec: Recorder, residual: Buffer, norm: RmsNorm) -> Buffer:
    """In float32, where `Recorder.normalize` gives an operand."""
    states = _copied(rec, residual)
    rec.normalize_in_place(states, norm)
    return states
