"""EAGLE-3 (arXiv 2503.01840): one Llama layer that drafts from three of its target's hidden states, fused into one.

Its attention reads the token's embedding beside that state, and its residual starts from the state alone. Its own
state is its residual. Its head may know only the commonest tokens. It borrows an embedding or a head that it lacks.
"""

from dataclasses import dataclass, replace

from steelyard.blocks.attention import Attention
from steelyard.blocks.decoder import Block, Decoder
from steelyard.blocks.heads import Head, LmHead
from steelyard.models import llama
from steelyard.models.config import Config
from steelyard.models.drafts import refuse_other_targets
from steelyard.models.drafts.next_token import EMBEDDED, NextTokenDraft, both_axis, context_pass, copied, target_pass
from steelyard.models.parts.dense import Parts
from steelyard.spec import ops
from steelyard.spec.formats import DTYPES
from steelyard.spec.ops import Buffer, Rows
from steelyard.spec.program import DRAFT, Pass, Trace
from steelyard.spec.recorder import Recorder
from steelyard.spec.weights import Axis, Linear, RmsNorm, Role, Weight

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True)
class ShortlistHead:
    """A head over some of the vocabulary. Every other token gets a logit that is never sampled."""

    norm: RmsNorm
    table: Weight
    offsets: Weight  # from each of its rows to that row's token
    vocabulary: Axis

    def forward(self, rec: Recorder, residual: Buffer, embedding: Weight) -> dict[str, Buffer]:
        (listed,) = rec.project(rec.normalize(residual, self.norm, Rows.OUTPUT), Linear(self.table))
        logits = Buffer("logits", self.vocabulary, Rows.OUTPUT)
        rec.add(ops.ScatterLogits(listed, self.offsets, logits))
        rec.sample(logits)
        return {}


@dataclass(frozen=True)
class Eagle3(NextTokenDraft):
    taps: tuple[int, ...]  # the target's layers whose results it reads
    fuse: Linear
    attention: Attention
    mlp: Block
    normed_residual: bool  # the residual starts from the state after its norm
    norm: RmsNorm
    embedding: Weight | None
    head: Head | None

    def decoder(self, target: Decoder) -> Decoder:
        head = self.head or replace(target.lm_head, norm=self.norm, soft_cap=None)
        decoder = replace(target, layers=((self,),), head=head)
        return replace(decoder, embedding=self.embedding, embedding_scale=1.0) if self.embedding else decoder

    def forward(self, rec: Recorder, residual: Buffer) -> Buffer:
        """The drafting pass, whose spans have one row each. It is given their embeddings."""
        residual = self.mlp.forward(rec, self._attend(rec, residual, self.recall(rec, residual)))
        rec.add(ops.KeepRecent(self.recent, residual))
        return residual

    def record(self, target: Decoder, rec: Recorder) -> Trace:
        model = target_pass(target, rec, self.taps, self.embedding)
        embedded = model.outputs[EMBEDDED]
        tapped = model.outputs["taps"]
        context = Recorder()
        (states,) = context.project(tapped, self.fuse)
        previous = self.recall(context, embedded, states)
        context.add(ops.KeepRecent(self.recent, states))
        self._attend(context, embedded, previous)
        return Trace((model, context_pass(context, embedded, tapped), Pass(DRAFT, self.decoder(target).trace.ops)))

    def _attend(self, rec: Recorder, embedded: Buffer, previous: Buffer) -> Buffer:
        residual = previous if self.normed_residual else copied(rec, previous)
        self.attention.mix(rec, self.both_normed(rec, embedded, previous), residual)
        return residual


def recognises(config: Config) -> bool:
    architectures = config.values.get("architectures")
    return config.has("draft_vocab_size") or (isinstance(architectures, list) and "Eagle3" in str(architectures))


def describe(outer: Config, target: Decoder) -> Eagle3:
    """`outer.names` say which tables it has, and in which of two ways it names its layer."""
    nested = outer.has("transformer_layer_config")  # as the `speculators` library saves it
    config = (outer.section("transformer_layer_config") if nested else outer).with_defaults(**llama.DEFAULTS)
    config.require("num_hidden_layers", 1, "an EAGLE-3 draft has one layer")
    outer.require("norm_before_fc", False, "a norm on the target's hidden states is not supported")
    has_embedding = "embed_tokens.weight" in outer.names
    refuse_other_targets(config, target, "vocab_size", *(() if has_embedding else ("hidden_size",)))

    parts = Parts(config)
    layer = "layers.0" if "layers.0.hidden_norm.weight" in outer.names else "midlayer"
    bias = config.flag("attention_bias")
    attention = parts.attention(layer, qkv_bias=bias, out_bias=bias)
    both = both_axis(parts.hidden)
    qkv = tuple(replace(each, matrix=replace(each.matrix, axes=(each.outputs, both))) for each in attention.qkv)
    taps = _taps(outer, len(target.layers))
    norm = parts.norm("norm")
    return Eagle3(
        embedding_norm=parts.norm(f"{layer}.input_layernorm"),
        hidden_norm=parts.norm(f"{layer}.hidden_norm"),
        recent=ops.recent_states("fc", parts.hidden),
        taps=taps,
        fuse=Linear.named("fc", parts.hidden, target.tapped_axis(taps)),
        attention=replace(attention, norm=None, qkv=qkv),
        mlp=parts.mlp(layer, config.flag("mlp_bias")),
        normed_residual=outer.flag("norm_before_residual"),
        norm=norm,
        embedding=Weight("embed_tokens.weight", (parts.vocabulary, parts.hidden), Role.TABLE)
        if has_embedding
        else None,
        head=_head(outer, parts, norm),
    )


def _head(config: Config, parts: Parts, norm: RmsNorm) -> Head | None:
    if "d2t" in config.names:
        listed = Axis.replicated("draft vocabulary", config.count("draft_vocab_size", most=parts.vocabulary.size))
        table = Weight("lm_head.weight", (listed, parts.hidden), Role.TABLE)
        return ShortlistHead(norm, table, Weight("d2t", (listed,), usual_format=DTYPES["I64"]), parts.vocabulary)
    if "lm_head.weight" in config.names or "embed_tokens.weight" in config.names:
        return LmHead(norm, Weight("lm_head.weight", (parts.vocabulary, parts.hidden), Role.TABLE))
    return None


def _taps(config: Config, target_layers: int) -> tuple[int, ...]:
    """The target's layers that are read. A list in `eagle_config` names them, and one outside it the layers after."""
    following = config.counts(_LAYER_IDS) or [2, target_layers // 2, target_layers - 3]
    taps = config.section("eagle_config").counts(_LAYER_IDS) or [layer - 1 for layer in following]
    if not 0 <= min(taps) <= max(taps) < target_layers:
        raise config.refuse(_LAYER_IDS, f"layers of the target's {target_layers}")
    return tuple(taps)
