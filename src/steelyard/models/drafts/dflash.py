"""DFlash (arXiv 2602.06036): a draft that proposes a whole block in one pass, from its target's hidden states.

A block is the last token and then masks, and the logits at each mask are for that very position. The block's rows
attend to one another, and to keys and values that are projected from the target's hidden states at every earlier
position. In a sliding layer they are causal instead, unless the config says otherwise. Its layers are Qwen3's, whatever
the target's family, and it borrows the target's embedding and head.
"""

from dataclasses import dataclass, replace

from steelyard.blocks.attention import Attention
from steelyard.blocks.decoder import Block, Decoder
from steelyard.models import qwen3
from steelyard.models.config import Config
from steelyard.models.drafts import refuse_other_targets
from steelyard.models.parts.dense import Parts, layer_windows
from steelyard.spec.ops import Buffer, Rows
from steelyard.spec.program import DRAFT, DRAFT_CONTEXT, MODEL, Pass, Trace
from steelyard.spec.recorder import Recorder
from steelyard.spec.weights import Axis, Linear, RmsNorm

MAX_BLOCK = 64


@dataclass(frozen=True)
class DFlash:
    """Two more passes: one that stores the context after each of the target's steps, and one that drafts."""

    layers: tuple[tuple[Attention, Block], ...]
    norm: RmsNorm
    taps: tuple[int, ...]  # the target's layers whose results it reads
    fuse: Linear
    fused_norm: RmsNorm
    block_size: int
    mask_token: int
    reads_target = True

    @property
    def max_tokens(self) -> int:
        return self.block_size - 1

    def decoder(self, target: Decoder) -> Decoder:
        """The draft's layers between the target's embedding and head."""
        return replace(target, layers=self.layers).with_lm_head(norm=self.norm, soft_cap=None)

    def record(self, target: Decoder, rec: Recorder) -> Trace:
        model = target.forward(rec, self.taps).model
        context = self._context_pass(model.outputs["taps"])
        return Trace((model, context, Pass(DRAFT, self.decoder(target).trace.ops)))

    def _context_pass(self, hidden_states: Buffer) -> Pass:
        """It runs in one step with the target, so its keys and values are cached and shared with the target's pages."""
        rec = Recorder()
        (fused,) = rec.project(hidden_states, self.fuse)
        context = rec.normalize(fused, self.fused_norm)
        for attention, _ in self.layers:
            k, v = rec.project(context, *attention.qkv[1:])
            no_queries = Buffer("queries", Axis("heads", 0, k.axis.width), Rows.STEP)
            rec.rope_and_cache((no_queries, k, v), attention.rope, attention.cache, None, attention.k_norm)
        return Pass(DRAFT_CONTEXT, rec.finish().ops, inputs=(hidden_states,), follows=MODEL)


def recognises(config: Config) -> bool:
    architectures = config.values.get("architectures")
    return config.has("dflash_config") or (isinstance(architectures, list) and "DFlashDraftModel" in architectures)


def describe(config: Config, target: Decoder) -> DFlash:
    refuse_other_targets(config, target, "hidden_size", "vocab_size", "num_target_layers")
    older_spellings = {key: config.values.get(key) for key in ("block_size", "mask_token_id")}
    settings = config.section("dflash_config").with_defaults(**older_spellings)
    config = config.with_defaults(**qwen3.DEFAULTS)
    parts = Parts(config)
    taps = _taps(settings, config.layers, len(target.layers))
    windows = layer_windows(config, lambda _: False)

    def layer(name: str, window: int | None) -> tuple[Attention, Block]:
        attention = qwen3.attention(parts, name, window)
        whole_span = not config.flag("is_causal", settings.flag("causal", bool(window)))
        return replace(attention, whole_span=whole_span, cache=replace(attention.cache, may_roll=False)), parts.mlp(
            name
        )

    return DFlash(
        layers=tuple(layer(f"layers.{index}", window) for index, window in enumerate(windows)),
        norm=parts.norm("norm"),
        taps=taps,
        fuse=Linear.named("fc", parts.hidden, target.tapped_axis(taps)),
        fused_norm=parts.norm("hidden_norm"),
        block_size=settings.count("block_size", least=2, most=MAX_BLOCK),
        mask_token=settings.count("mask_token_id", least=0, most=target.embedding.shape[0] - 1),
    )


def _taps(settings: Config, layers: int, target_layers: int) -> tuple[int, ...]:
    """The target's layers that are read. Unless listed, they are spread from the second to the third from last."""
    spread = [target_layers // 2]
    if layers > 1:
        spread = [round(1 + index * (target_layers - 4) / (layers - 1)) for index in range(layers)]
    taps = settings.counts("target_layer_ids") or spread
    if not 0 <= min(taps) <= max(taps) < target_layers - 1:
        raise settings.refuse("target_layer_ids", f"layers before the last of the target's {target_layers}")
    return tuple(taps)
