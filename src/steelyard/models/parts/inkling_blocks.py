"""The layers of Inkling 2, under the names that `transformers` gives their weights."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

from steelyard.blocks.attention_residuals import BranchInput, Message, ResidualLayer
from steelyard.blocks.experts import Experts
from steelyard.blocks.relative_attention import ConvolvedProjection, RelativeAttention
from steelyard.models.parts.dense import MAX_HEAD_SIZE, Parts
from steelyard.models.parts.recurrent import quotient
from steelyard.models.parts.sparse import MAX_EXPERTS, router_scores, stacked_experts
from steelyard.spec.formats import F32
from steelyard.spec.ops import Clip, LogScale, MessageGate, Query, RelativeHeads, Router, SkipConvolution
from steelyard.spec.state import FixedState, PagedCache
from steelyard.spec.weights import Axis, Linear, Sharding, Weight

_MESSAGES = ("q", "k", "v", "mlp")


@dataclass(frozen=True)
class InklingParts(Parts):
    @cached_property
    def as_released(self) -> bool:
        """Whether weights are arranged as in the release, and not as in a GGUF or inside `transformers`."""
        return not self.config.from_gguf and not any("embed_tokens." in name for name in self.config.names)

    @cached_property
    def looped(self) -> range:
        config = self.config
        block = config.count("n_layers_per_attn_res_block")
        start = config.count("loop_layer_index_start", most=config.layers)
        end = config.count("loop_layer_index_end", least=start, most=config.layers)
        for key, index in (("loop_layer_index_start", start), ("loop_layer_index_end", end)):
            if index % block:
                raise config.refuse(key, f"a multiple of n_layers_per_attn_res_block ({block})")
        return range(start, end)

    def queries(self, name: str, *counts: int) -> Weight:
        axes = (Axis.replicated("queries", count) for count in counts)
        return Weight(name, (*axes, self.hidden), usual_format=F32)

    def _convolution(self, name: str, channels: Axis, token_taps: bool = False) -> SkipConvolution:
        size = self.config.count("conv_kernel_size", least=2)
        taps = Axis.replicated("taps", size)
        by_lag = token_taps and not self.config.from_gguf
        if by_lag:
            weight = Weight(f"{name}.static_weight", (taps, channels))
        else:
            weight = Weight(f"{name}.conv1d.weight", (channels, Axis.replicated("inputs", 1), taps), usual_format=F32)
        history = FixedState(name, (Axis.replicated("earlier tokens", size - 1), channels), F32)
        return SkipConvolution(weight, by_lag, (size * (2 if token_taps else 1) + 1) ** -0.5, history)

    def _keys_or_values(self, name: str, heads: Axis, token_taps: bool) -> ConvolvedProjection:
        convolution = self._convolution(f"{name}.sconv", heads, token_taps)
        taps = Linear.named(f"{name}.sconv.weight_proj", heads.widened(convolution.kernel_size), self.hidden)
        linear = Linear.named(f"{name}.linear", heads, self.hidden)
        return ConvolvedProjection(linear, convolution, taps if token_taps else None)

    def _clip(self, key: str, name: str, heads: Axis) -> Clip:
        scale = Weight(f"{name}.norm.scale", (heads.widened(1), Axis.replicated("head", heads.width)))
        return Clip(self.config.number(key), scale)

    def _attention(self, name: str, slides: bool) -> RelativeAttention:
        config = self.config
        prefix = "swa_" if slides else ""
        size = config.count(f"{prefix}head_dim", most=MAX_HEAD_SIZE)
        kv_heads = Axis("KV heads", config.count(f"{prefix}num_key_value_heads"), size, Sharding.CO_OWN)
        sharing = quotient(config, f"{prefix}num_attention_heads", f"{prefix}num_key_value_heads")
        heads = Axis("heads", sharing * kv_heads.parts, size, Sharding.REFUSE)
        relative = heads.widened(config.count("d_rel"))
        window = config.count("sliding_window_size") if slides else None
        bias = f"{name}.relative_position_bias"
        axes = (
            Axis.replicated("state", relative.width),
            Axis.replicated("distance", window or config.count("rel_extent")),
        )
        log_scale = LogScale(config.number("log_scaling_alpha", above=-1), config.count("log_scaling_n_floor"))
        return RelativeAttention(
            q=Linear.named(f"{name}.q_proj.linear", heads, self.hidden),
            gate=Linear.named(f"{name}.o_proj.gate_proj", heads, self.hidden),
            relative=Linear.named(f"{bias}.linear", relative, self.hidden),
            sinks=Linear.named(f"{name}.sink_proj", heads.widened(1), self.hidden),
            k=self._keys_or_values(f"{name}.k_proj", kv_heads, token_taps=not slides),
            v=self._keys_or_values(f"{name}.v_proj", kv_heads, token_taps=not slides),
            heads=RelativeHeads(
                q_clip=self._clip("qk_l2_clip_threshold", f"{name}.q_proj", heads),
                k_clip=Clip(config.number("qk_l2_clip_threshold")),
                v_norm_eps=self.eps,
                relative_clip=self._clip("rel_l2_clip_threshold", bias, relative),
                log_scale=None if slides else log_scale,
                profiles=Weight(f"{bias}.proj", axes[::-1] if config.from_gguf else axes),
                by_distance=config.from_gguf,
            ),
            cache=PagedCache(name, kv_heads, window),
            o=Linear.named(f"{name}.o_proj.linear", self.hidden, heads),
        )

    def _experts(self, layer: str) -> Experts:
        config = self.config
        count = config.count("n_routed_experts", most=MAX_EXPERTS)
        scores = router_scores(self, f"{layer}.mlp.gate", count)
        router = Router(
            Linear(replace(scores.matrix, usual_format=F32)),
            config.count("num_experts_per_tok", most=count),
            config.choice("scoring_func", ("sigmoid", "sqrtsoftplus")),
            scale=config.number("route_scale"),
            correction=Weight(f"{layer}.mlp.gate.e_score_correction_bias", (scores.outputs,), usual_format=F32),
        )
        routed = stacked_experts(self, f"{layer}.mlp.experts", count, config.count("moe_intermediate_size"))
        if self.as_released:  # each gate's row has up's beside it, so ranks take them in pairs
            experts, both, hidden = routed.inner[0].matrix.axes
            paired = replace(routed.inner[0].matrix, axes=(experts, both.pieces[0].widened(2), hidden))
            routed = replace(routed, inner=(Linear(paired),), interleaved=True)
        caps = (config.number("mlp_gate_softcap"), config.number("mlp_up_softcap"))
        return Experts(self.norm(f"{layer}.post_attention_layernorm"), router, replace(routed, soft_caps=caps))

    @cached_property
    def _message_queries(self) -> dict[tuple[int, str], Query]:
        """By layer and by the input that the message is for."""
        count = len(self.looped)
        if self.config.from_gguf:
            each = {index: self.queries(f"model.layers.{index}.message_input.query", 4) for index in self.looped}
            return {(index, x): Query(each[index], row) for index in each for row, x in enumerate(_MESSAGES)}
        stored: dict[Weight, tuple[str, ...]]
        if self.as_released:
            kinds = {"queries": ("q", "mlp"), "kv_queries": ("k", "v")}
            stored = {self.queries(f"model.middle_cycle_cross_pass_{kind}", 2 * count): kinds[kind] for kind in kinds}
        else:
            stored = {self.queries("model.message_input.query", count, 4): _MESSAGES}
        return {
            key: Query(weight, row)
            for weight, inputs in stored.items()
            for row, key in enumerate(product(self.looped, inputs))
        }

    def _message(self, layer: str, index: int, x: str) -> Message:
        name = f"{layer}.{x}_message_gate"
        rank = Axis.replicated("gate's rank", self.config.count("loop_gate_rank"))
        gate = MessageGate(
            down=Weight(f"{name}.down_proj.weight", (rank, self.hidden.widened(2))),
            forget=Weight(f"{name}.forget_gate_proj.weight", (self.hidden, rank), usual_format=F32),
            gain=Weight(f"{name}.message_gate_proj.weight", (self.hidden, rank), usual_format=F32),
            eps=self.eps,
        )
        return Message(self._message_queries[index, x], gate)

    def _qkv_inputs(self, layer: str, index: int, slides: bool) -> list[BranchInput]:
        """A layer with a window has one input for its queries, keys and values. The others have one for each."""
        name = f"model.attn_res.attn_queries.{index - 1}" if self.as_released else f"{layer}.attention_input.query"
        if slides:
            return [
                BranchInput(Query(self.queries(name)) if index else None, self.norm(f"{layer}.input_layernorm"))
            ] * 3
        queries = self.queries(name, 3)
        return [
            BranchInput(Query(queries, row) if index else None, self.norm(f"{layer}.{x}_input_layernorm"))
            for row, x in enumerate("qkv")
        ]

    def layer(self, name: str, index: int, slides: bool) -> ResidualLayer:
        experts = self._experts(name)
        return ResidualLayer(
            starts_block=index % self.config.count("n_layers_per_attn_res_block") == 0,
            qkv_inputs=tuple(self._qkv_inputs(name, index, slides)),
            attention=self._attention(f"{name}.self_attn", slides),
            after_attention=self._convolution(f"{name}.post_attention_convolution", self.hidden),
            experts_input=BranchInput(Query(self.queries(f"{name}.mlp_input.query")), experts.norm),
            experts=experts,
            after_experts=self._convolution(f"{name}.post_mlp_convolution", self.hidden),
        )

    def with_messages(self, layer: ResidualLayer, index: int) -> ResidualLayer:
        """A looped layer as it is after the first pass."""
        inputs = zip((*layer.qkv_inputs, layer.experts_input), _MESSAGES, strict=True)
        *qkv, mlp = (replace(each, message=self._message(f"model.layers.{index}", index, x)) for each, x in inputs)
        return replace(layer, qkv_inputs=tuple(qkv), experts_input=mlp)
