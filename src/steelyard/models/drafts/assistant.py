"""Gemma 4's assistants: a few narrow Gemma layers that have no keys of their own, and attend to their target's.

A pass takes a token's embedding beside a hidden state: first the target's last, and then the assistant's own. All the
passes of a round see the same keys, and their queries have the position of the reply's last token. They run at the
position before it, which is the last to have keys, and replace the state that is kept there.
"""

from dataclasses import dataclass, replace

from steelyard.blocks.attention import Attention
from steelyard.blocks.decoder import Block, Decoder
from steelyard.blocks.heads import LmHead
from steelyard.errors import Refused
from steelyard.models import gemma4
from steelyard.models.config import Config
from steelyard.models.drafts import refuse_other_targets
from steelyard.models.drafts.next_token import NextTokenDraft, both_axis, context_pass, normed, side_by_side
from steelyard.spec import ops
from steelyard.spec.formats import DTYPES
from steelyard.spec.ops import Buffer
from steelyard.spec.program import DRAFT, Pass, Trace
from steelyard.spec.recorder import Recorder
from steelyard.spec.state import PagedCache
from steelyard.spec.weights import Axis, Linear, RmsNorm, Weight

_MODEL_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")


@dataclass(frozen=True)
class Clusters:
    """Equal groups of tokens, of which only the best few are drafted from."""

    centroids: Linear
    tokens: Weight
    top_k: int


@dataclass(frozen=True)
class ClusteredHead(LmHead):
    clusters: Clusters | None = None

    def adjust(self, rec: Recorder, x: Buffer, logits: Buffer) -> None:
        if clusters := self.clusters:
            (scores,) = rec.project(x, clusters.centroids)
            rec.add(ops.MaskClusters(scores, clusters.tokens, clusters.top_k, logits))


@dataclass(frozen=True)
class Assistant:
    recent: PagedCache
    narrow: Linear
    blocks: tuple[Block, ...]
    norm: RmsNorm
    widen: Linear
    table: Weight
    clusters: Clusters | None
    max_tokens = NextTokenDraft.max_tokens
    reads_target = True
    reads_kv_cache = True

    def decoder(self, target: Decoder) -> Decoder:
        """Its layers on the target's caches, after the target's embedding."""
        blocks = tuple(_on_cache_of(target, each) if isinstance(each, Attention) else each for each in self.blocks)
        head = ClusteredHead(self.norm, self.table, clusters=self.clusters)
        return replace(target, layers=((replace(self, blocks=blocks),),), head=head)

    def forward(self, rec: Recorder, residual: Buffer) -> Buffer:
        """The drafting pass, whose spans have one row each. It is given their embeddings."""
        state = replace(residual, name="states")
        rec.add(ops.RecallPrevious(self.recent, None, state, lag=0))
        (residual,) = rec.project(side_by_side(rec, residual, state), self.narrow)
        for block in self.blocks:
            residual = block.forward(rec, residual)
        rec.add(ops.KeepRecent(self.recent, *rec.project(rec.normalize(residual, self.norm), self.widen)))
        return residual

    def record(self, target: Decoder, rec: Recorder) -> Trace:
        model = target.forward(rec).model
        residual = model.outputs["residual"]
        assert isinstance(target.lm_head.norm, RmsNorm)
        context = Recorder()
        context.add(ops.KeepRecent(self.recent, normed(context, residual, target.lm_head.norm)))
        return Trace((model, context_pass(context, residual), Pass(DRAFT, self.decoder(target).trace.ops)))


def _on_cache_of(target: Decoder, attention: Attention) -> Attention:
    """The block with queries alone, over the cache of the target's last layer of its kind."""
    own = attention.cache
    caches = (block.cache for layer in target.layers[::-1] for block in layer if isinstance(block, Attention))
    cache = next((each for each in caches if bool(each.window) == bool(own.window)), None)
    if not cache or (cache.heads, cache.window) != (own.heads, own.window):
        raise Refused(f"the draft is for another target: no layer has the keys that its {own.name} reads")
    return replace(attention, qkv=attention.qkv[:1], k_norm=None, cache=cache, query_offset=1)


def recognises(config: Config) -> bool:
    return config.values.get("model_type") in _MODEL_TYPES


def describe(outer: Config, target: Decoder) -> Assistant:
    config = outer.section("text_config").with_defaults(**gemma4.DEFAULTS)
    refuse_other_targets(outer.with_defaults(backbone_hidden_size=1536), target, "backbone_hidden_size")
    refuse_other_targets(config, target, "vocab_size")
    outer.require("tie_word_embeddings", True, "an assistant has one table, which is its head")
    # As a model of its own, whose keys and values are then left out.
    whole = gemma4.describe_unified(config.with_values(num_kv_shared_layers=0))
    vocabulary, hidden = whole.embedding.axes
    backbone = target.embedding.axes[1]
    assert isinstance(whole.lm_head.norm, RmsNorm)
    return Assistant(
        recent=ops.recent_states("pre_projection", backbone),
        narrow=Linear.named("pre_projection", hidden, both_axis(backbone)),
        blocks=tuple(block for layer in whole.layers for block in layer),
        norm=whole.lm_head.norm,
        widen=Linear.named("post_projection", backbone, hidden),
        table=whole.embedding,
        clusters=_clusters(outer, vocabulary, hidden) if outer.flag("use_ordered_embeddings") else None,
    )


def _clusters(config: Config, vocabulary: Axis, hidden: Axis) -> Clusters:
    count = config.count("num_centroids", 2048)
    if vocabulary.size % count:
        raise config.refuse("num_centroids", f"a divisor of the vocabulary's {vocabulary.size:,} tokens")
    return Clusters(
        Linear.named("masked_embedding.centroids", Axis.replicated("clusters", count), hidden),
        Weight("masked_embedding.token_ordering", (vocabulary,), usual_format=DTYPES["I64"]),
        config.count("centroid_intermediate_top_k", 32, most=count),
    )
