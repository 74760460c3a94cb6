"""DFlash (arXiv 2602.06036): a draft that proposes a whole block in one pass, from its target's hidden states.

A block is the last token and then masks, and the logits at each mask are for that very position. The block's rows
attend to one another, and to keys and values that are projected from the target's hidden states at every earlier
position. In a sliding layer they are causal instead, unless the config says otherwise. Its layers are Qwen3's, whatever
the target's family, and it borrows the target's embedding and head. `dflash2.py` has what DFlash 2 adds.
"""

from dataclasses import dataclass, replace
from itertools import starmap

from steelyard.blocks.attention import Attention
from steelyard.blocks.decoder import Block, Decoder
from steelyard.models import qwen3
from steelyard.models.config import Config
from steelyard.models.drafts import dflash2, refuse_other_targets
from steelyard.models.drafts.dflash2 import SelectingHead
from steelyard.models.parts.dense import Parts, layer_windows
from steelyard.spec.ops import Buffer, Rows
from steelyard.spec.program import DRAFT, DRAFT_CONTEXT, MODEL, Pass, Trace
from steelyard.spec.recorder import Recorder
from steelyard.spec.weights import Axis, Linear, RmsNorm

MAX_BLOCK = 64
# Of `dflash_config`, those that some checkpoints have outside it.
_SETTINGS = (
    *("block_size", "mask_token_id", "input_embedding_scale", "output_multiplier", "final_logit_softcapping"),
    *("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"),
)


@dataclass(frozen=True)
class DFlash:
    """Two more passes: one that stores the context after each of the target's steps, and one that drafts."""

    layers: tuple[tuple[Block, Block], ...]
    attentions: tuple[Attention, ...]  # of those
    norm: RmsNorm
    taps: tuple[int, ...]  # the target's layers whose results it reads
    fuse: Linear
    fused_norm: RmsNorm
    block_size: int
    mask_token: int
    embedding_scale: float | None  # where it is not the target's
    logit_scale: float | None  # likewise
    soft_cap: float | None
    selector: dflash2.Selector | None
    reads_target = True
    reads_kv_cache = False

    @property
    def max_tokens(self) -> int:
        return self.block_size - 1

    def decoder(self, target: Decoder) -> Decoder:
        """The draft's layers between the target's embedding and head."""
        head = target.lm_head
        logit_scale = self.logit_scale or head.logit_scale
        head = SelectingHead(self.norm, head.table, head.tied, self.soft_cap, logit_scale, head.padding, self.selector)
        embedding_scale = self.embedding_scale or target.embedding_scale
        return replace(target, layers=self.layers, head=head, embedding_scale=embedding_scale)

    def record(self, target: Decoder, rec: Recorder) -> Trace:
        model = target.forward(rec, self.taps).model
        context = self._context_pass(model.outputs["taps"])
        return Trace((model, context, Pass(DRAFT, self.decoder(target).trace.ops)))

    def _context_pass(self, hidden_states: Buffer) -> Pass:
        """It runs in one step with the target, so its keys and values are cached and shared with the target's pages."""
        rec = Recorder()
        (fused,) = rec.project(hidden_states, self.fuse)
        context = rec.normalize(fused, self.fused_norm)
        for attention in self.attentions:
            k, v = rec.project(context, *attention.qkv[1:])
            no_queries = Buffer("queries", Axis("heads", 0, k.axis.width), Rows.STEP)
            rec.rope_and_cache((no_queries, k, v), attention.rope, attention.cache, None, attention.k_norm)
        return Pass(DRAFT_CONTEXT, rec.finish().ops, inputs=(hidden_states,), follows=MODEL)


def recognises(config: Config) -> bool:
    architectures = config.values.get("architectures")
    return config.has("dflash_config") or (isinstance(architectures, list) and "DFlash" in str(architectures))


def describe(config: Config, target: Decoder) -> DFlash:
    refuse_other_targets(config, target, "hidden_size", "vocab_size", "num_target_layers")
    settings = config.section("dflash_config").with_defaults(**{key: config.values.get(key) for key in _SETTINGS})
    config = config.with_defaults(**qwen3.DEFAULTS)
    parts = Parts(config)
    taps = _taps(settings, config.layers, len(target.layers))
    windows = {f"layers.{index}": window for index, window in enumerate(layer_windows(config, lambda _: False))}
    is_second = settings.has("selector_rank")

    def attention(name: str, window: int | None) -> Attention:
        plain = qwen3.attention(parts, name, window)
        whole_span = not config.flag("is_causal", settings.flag("causal", bool(window)))
        return replace(plain, whole_span=whole_span, cache=replace(plain.cache, may_roll=False))

    def layer(name: str, attention: Attention) -> tuple[Block, Block]:
        if not is_second:
            return attention, parts.mlp(name)
        return (
            dflash2.convolved(parts, settings, f"{name}.attention_conv", attention),
            dflash2.convolved(parts, settings, f"{name}.mlp_conv", parts.mlp(name)),
        )

    attentions = tuple(starmap(attention, windows.items()))
    return DFlash(
        layers=tuple(map(layer, windows, attentions)),
        attentions=attentions,
        norm=parts.norm("norm"),
        taps=taps,
        fuse=Linear.named("fc", parts.hidden, target.tapped_axis(taps)),
        fused_norm=parts.norm("hidden_norm"),
        block_size=settings.count("block_size", least=2, most=MAX_BLOCK),
        mask_token=settings.count("mask_token_id", least=0, most=target.embedding.shape[0] - 1),
        embedding_scale=settings.optional_number("input_embedding_scale"),
        logit_scale=settings.optional_number("output_multiplier"),
        soft_cap=settings.number("final_logit_softcapping", 0, above=-1) or None,
        selector=dflash2.selector(parts, settings) if is_second else None,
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
