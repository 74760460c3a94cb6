"""What Qwen4 adds to Qwen3.5: gates on several residual streams, and an indexer for its attention."""

from dataclasses import dataclass, replace
from functools import cached_property

from steelyard.blocks.attention import Attention
from steelyard.blocks.delta_net import Projections
from steelyard.blocks.gated_streams import StreamGates
from steelyard.blocks.pooled_indexer import PooledIndexer
from steelyard.models.parts.dense import MAX_HEAD_SIZE
from steelyard.models.parts.qwen_hybrid import HybridParts, stores_in_gguf
from steelyard.models.parts.recurrent import quotient
from steelyard.spec.formats import F32
from steelyard.spec.rope import Rope
from steelyard.spec.state import FixedState, PagedCache
from steelyard.spec.weights import Axis, Linear, Role


@dataclass(frozen=True)
class Qwen4Parts(HybridParts):
    @cached_property
    def streams(self) -> Axis:
        return Axis.replicated("streams", self.config.count("hc_count", least=2, most=1024)).widened(self.hidden.size)

    @cached_property
    def _fuses_gains(self) -> bool:
        return stores_in_gguf(self.config, "hc_attn_down_inject")

    def stream_gates(self, name: str, writes_back: bool = True) -> StreamGates:
        """One hyper-connection. llama.cpp's converter may have joined the two matrices that read the streams."""
        rank = Axis.replicated("gates' rank", self.config.count("hc_lowrank"))
        gains = Axis.replicated("gains", self.streams.parts)
        down = Projections((Linear.named(f"{name}.input_mix_weight_down", rank, self.streams),))
        if writes_back and self._fuses_gains:
            both = Linear.named(f"{name}.down_and_inject", Axis.fused("rank and gains", rank, gains), self.streams)
            down = Projections((both,), (rank, gains))
        elif writes_back:
            inject = Linear.named(f"{name}.block_inject_weight", gains, self.streams, role=Role.SENSITIVE)
            down = Projections((*down.linears, inject))
        up = Linear.named(f"{name}.input_mix_weight_up", self.streams, rank)
        return StreamGates(self.norm(f"{name}.hc_norm", self.streams), down, up)

    @cached_property
    def _index_key(self) -> Axis:
        self.config.require("indexer_kv_heads", 1, "all of the indexer's heads share one key")
        return Axis.replicated("index key", 1).widened(self.config.count("indexer_head_dim", most=MAX_HEAD_SIZE))

    @cached_property
    def _index_rope(self) -> Rope:
        rope = self.rope[0]
        turned = 2 * len(rope.frequencies)
        if turned > self._index_key.size:
            raise self.config.refuse("indexer_head_dim", f"at least the {turned} channels that RoPE turns")
        return replace(rope, unturned=self._index_key.size - turned)

    def _indexer(self, name: str) -> PooledIndexer:
        config = self.config
        key = self._index_key
        heads = Axis.replicated("index heads", config.count("indexer_n_heads")).widened(key.size)
        outputs = {"q": heads, "k": key} if config.from_gguf else {"qk": Axis.fused("queries and key", heads, key)}
        return PooledIndexer(
            qk=tuple(Linear.named(f"{name}.index_{x}_proj", axis, self.hidden) for x, axis in outputs.items()),
            heads=heads,
            q_norm=self.norm(f"{name}.q_layernorm", key),
            k_norm=self.norm(f"{name}.k_layernorm", key),
            rope=self._index_rope,
            pending=FixedState(name, (key,), F32),
            cache=PagedCache(name, key, planes=1, ratio=config.count("indexer_compress_ratio"), sensitive=True),
            top_k=quotient(config, "indexer_budget", "indexer_compress_ratio"),
        )

    def indexed_attention(self, layer: str) -> Attention:
        bias = self.config.flag("attention_bias")
        attention = self.attention(layer, qkv_bias=bias, out_bias=bias, head_norms=True, gated=True)
        return replace(attention, indexer=self._indexer(f"{layer}.self_attn.indexer"))
