"""Multi-token prediction (arXiv 2412.19437, section 2.2): a layer in the target's own checkpoint, used as its draft.

Its hidden states are taken after a final norm, the target's or its own. It borrows the target's embedding and head.
"""

from dataclasses import dataclass, replace

from steelyard.blocks.decoder import Block, Decoder
from steelyard.models.drafts.next_token import EMBEDDED, NextTokenDraft, both_axis, context_pass, normed, target_pass
from steelyard.models.parts.dense import Parts
from steelyard.spec import ops
from steelyard.spec.ops import Buffer
from steelyard.spec.program import DRAFT, Pass, Trace
from steelyard.spec.recorder import Recorder
from steelyard.spec.weights import Linear, RmsNorm


@dataclass(frozen=True)
class PredictionLayer(NextTokenDraft):
    fuse: Linear
    blocks: tuple[Block, ...]  # the first is attention, and no other has a cache
    norm: RmsNorm

    @classmethod
    def named(cls, parts: Parts, blocks: tuple[Block, ...], *names: str) -> "PredictionLayer":
        """`names` are those of its first two norms, its matrix and its last norm."""
        embedding_norm, hidden_norm, fuse, norm = names
        return cls(
            embedding_norm=parts.norm(embedding_norm),
            hidden_norm=parts.norm(hidden_norm),
            recent=ops.recent_states(fuse, parts.hidden),
            fuse=Linear.named(fuse, parts.hidden, both_axis(parts.hidden)),
            blocks=blocks,
            norm=parts.norm(norm),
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
        residual = self._fused(rec, residual)
        for block in self.blocks:
            residual = block.forward(rec, residual)
        rec.add(ops.KeepRecent(self.recent, normed(rec, residual, self.norm)))
        return residual

    def record(self, target: Decoder, rec: Recorder) -> Trace:
        model = target_pass(target, rec)
        embedded = model.outputs[EMBEDDED]
        residual = model.outputs["residual"]
        assert isinstance(target.lm_head.norm, RmsNorm)
        context = Recorder()
        states = normed(context, residual, target.lm_head.norm)
        fused = self._fused(context, embedded, states)
        context.add(ops.KeepRecent(self.recent, states))
        self.blocks[0].forward(context, fused)
        return Trace((model, context_pass(context, embedded, residual), Pass(DRAFT, self.decoder(target).trace.ops)))

    def _fused(self, rec: Recorder, embedded: Buffer, states: Buffer | None = None) -> Buffer:
        both = self.both_normed(rec, embedded, self.recall(rec, embedded, states))
        return rec.project(both, self.fuse)[0]
