"""Attention over a window and a compressed past, read from DeepSeek-V4's config keys, old and new."""

from dataclasses import dataclass
from functools import cached_property

from steelyard.blocks.compressed_attention import CompressedAttention, CompressedIndexer, Compressor
from steelyard.blocks.latent_attention import QueryLatent
from steelyard.models.config import Config
from steelyard.models.parts.dense import MAX_HEAD_SIZE, Parts, layer_kinds
from steelyard.models.parts.rope import read_rope, with_layer_rope
from steelyard.spec.formats import F32
from steelyard.spec.rope import Rope
from steelyard.spec.state import FixedState, PagedCache
from steelyard.spec.weights import Axis, Linear, Role, Sharding, Weight

SLIDING = "sliding_attention"
SPARSE = "compressed_sparse_attention"  # CSA
HEAVY = "heavily_compressed_attention"  # HCA

_KINDS = {0: SLIDING, 4: SPARSE, 128: HEAVY}
_RATES = {SPARSE: ("compress_rate_csa", 4), HEAVY: ("compress_rate_hca", 128)}
_DEFAULT_ROTARY_FACTOR = 64 / 512
_ROPES = ("main", "compress")
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def attention_kinds(config: Config) -> list[str]:
    """Each layer's kind of attention, from `layer_types` or else from the released configs' `compress_ratios`."""
    if config.has("layer_types") or not config.has("compress_ratios"):
        return layer_kinds(
            config, "layer_types", (SLIDING, SPARSE, HEAVY), lambda i: SPARSE if i % 2 and i > 1 else HEAVY
        )
    ratios = config.counts("compress_ratios")[: config.layers]
    if len(ratios) < config.layers or not _KINDS.keys() >= set(ratios):
        raise config.refuse("compress_ratios", f"a list of 0, 4 or 128 for each of the {config.layers} layers")
    return [_KINDS[ratio] for ratio in ratios]


@dataclass(frozen=True)
class CompressedParts(Parts):
    """Builds DeepSeek-V4's attention. Ranks split its heads, and each holds whole compressors and indexers."""

    @cached_property
    def rope(self) -> tuple[Rope, int]:
        """The RoPE of the layers with a compressor. Only they see far enough to need YaRN."""
        return self._read_rope(self._rope_settings["compress"])

    @cached_property
    def window_rope(self) -> Rope:
        """The RoPE of the layers that have only a sliding window."""
        return self._read_rope(self._rope_settings["main"])[0]

    @cached_property
    def _rope_settings(self) -> dict[str, Config]:
        """The settings of both RoPEs. `transformers` saves a section for each, and DeepSeek only the YaRN of one."""
        config = self.config
        key = "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
        settings = config.section(key)
        if not any(map(settings.has, _ROPES)):
            theta = config.number("compress_rope_theta", above=1)
            compress = settings.with_values(rope_theta=theta, partial_rotary_factor=None)
            return {"main": settings.section("main"), "compress": compress.with_defaults(attention_factor=1.0)}
        sections = {name: settings.section(name) for name in _ROPES}
        for name, section in sections.items():
            if not settings.has(name):
                raise settings.refuse(name, "an object: either both RoPEs have a section, or neither")
            if not (section.has("partial_rotary_factor") or config.has("partial_rotary_factor")):
                raise section.refuse("partial_rotary_factor", "given, where each RoPE has a section")
        return sections

    def _read_rope(self, settings: Config) -> tuple[Rope, int]:
        """A RoPE over just the channels that turn, with the longest context that it was made for."""
        config = self.config
        head = config.count("head_dim", most=MAX_HEAD_SIZE)
        settings.choice(settings.first("rope_type", "type"), _ROPE_TYPES, "default")
        shares = settings if settings.has("partial_rotary_factor") else config
        if shares.has("partial_rotary_factor") or not config.has("qk_rope_head_dim"):
            key = "partial_rotary_factor"
            turned = int(head * shares.number(key, _DEFAULT_ROTARY_FACTOR))
        else:
            key = "qk_rope_head_dim"
            turned = config.count(key)
        if turned % 2 or not 0 < turned <= head:
            raise shares.refuse(key, f"such that RoPE turns whole pairs of a head's {head} channels")
        layer_config = with_layer_rope(config, settings.with_values(partial_rotary_factor=1))
        return read_rope(layer_config, turned, interleaved=True)

    def _ratio(self, kind: str) -> int:
        older_key, usual = _RATES[kind]
        return self.config.count(older_key, self.config.section("compress_rates").count(kind, usual))

    def _compressor(self, name: str, entry: Axis, kind: str, sensitive: bool = False) -> Compressor:
        """A compressor for entries of one width. It pools in float32, so its state is float32 too."""
        run = Axis.replicated("run", self._ratio(kind))
        both = Axis.replicated("kv and gate", 2)
        overlaps = kind == SPARSE
        wide = entry.widened(2 * entry.width) if overlaps else entry
        return Compressor(
            kv=Linear.named(f"{name}.kv_proj", wide, self.hidden, role=Role.SENSITIVE),
            gate=Linear.named(f"{name}.gate_proj", wide, self.hidden, role=Role.SENSITIVE),
            position_bias=Weight(f"{name}.position_bias", (run, wide), usual_format=F32),
            norm=self.norm(f"{name}.kv_norm", entry),
            pending=FixedState(f"{name}.pending", (both, run, wide), F32),
            overlap=FixedState(f"{name}.overlap", (both, run, entry), F32) if overlaps else None,
            cache=PagedCache(name, entry, planes=1, ratio=run.size, sensitive=sensitive),
        )

    def _indexer(self, name: str, query: Axis) -> CompressedIndexer:
        config = self.config
        turned = 2 * len(self.rope[0].frequencies)
        heads = Axis.replicated("index heads", config.count("index_n_heads"))
        key = Axis("index key", 1, config.count("index_head_dim", least=turned, most=MAX_HEAD_SIZE), Sharding.REPLICATE)
        return CompressedIndexer(
            q=Linear.named(f"{name}.q_b_proj", heads.widened(key.width), query),
            keys=self._compressor(name, key, SPARSE, sensitive=True),
            head_weights=Linear.named(f"{name}.scorer.weights_proj", heads, self.hidden, role=Role.SENSITIVE),
            top_k=Axis.replicated("top k", config.count("index_topk")),
        )

    def compressed_attention(self, layer: str, kind: str) -> CompressedAttention:
        config = self.config
        name = f"{layer}.self_attn"
        entry = Axis("entry", 1, config.count("head_dim", most=MAX_HEAD_SIZE), Sharding.REPLICATE)
        heads = Axis("heads", config.count("num_attention_heads"), entry.width, Sharding.REFUSE)
        query = Axis.replicated("query latent", config.count("q_lora_rank"))
        groups = Axis("output groups", config.count("o_groups"), config.count("o_lora_rank"), Sharding.REFUSE)
        if heads.size % groups.parts:
            raise config.refuse("o_groups", f"a divisor of the heads' {heads.size:,} channels")
        group = Axis.replicated("group channels", heads.size // groups.parts)
        down = Linear.named(f"{name}.q_a_proj", query, self.hidden)
        return CompressedAttention(
            norm=self.norm(f"{layer}.input_layernorm"),
            q_latent=QueryLatent(down, self.norm(f"{name}.q_a_norm", query)),
            q=Linear.named(f"{name}.q_b_proj", heads, query),
            kv=Linear.named(f"{name}.kv_proj", entry, self.hidden),
            kv_norm=self.norm(f"{name}.kv_norm", entry),
            sinks=Weight(f"{name}.sinks", (heads.widened(1),), usual_format=F32),
            o_groups=Linear.named(f"{name}.o_a_proj", groups, group),
            o=Linear.named(f"{name}.o_b_proj", self.hidden, groups),
            rope=self.window_rope if kind == SLIDING else self.rope[0],
            window=PagedCache(name, entry, config.count("sliding_window"), planes=1),
            compressor=None if kind == SLIDING else self._compressor(f"{name}.compressor", entry, kind),
            indexer=self._indexer(f"{name}.compressor.indexer", query) if kind == SPARSE else None,
        )
