"""What most families share: Llama's axes, names and pre-norm layers, read from the usual config keys."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from steelyard.blocks.attention import Attention
from steelyard.blocks.decoder import Block, Decoder
from steelyard.blocks.heads import LmHead
from steelyard.blocks.mlp import FeedForward, Mlp
from steelyard.errors import Refused
from steelyard.models.config import Config
from steelyard.models.parts.rope import read_rope
from steelyard.spec.rope import Rope
from steelyard.spec.weights import Axis, RmsNorm, Role, Sharding, Weight

MAX_HEAD_SIZE = 4096

# Names of kinds of layer that `transformers` has replaced, and still reads.
OLDER_KINDS = {
    "mamba": "linear_attention",
    "attention": "full_attention",
    "deepseek_sparse_attention": "indexed_attention",
    "qwen_sparse_attention": "indexed_attention",
    "minimax_m3_sparse": "indexed_attention",
}

_ACTIVATIONS = {"silu": "silu", "swish": "silu"} | {
    name: name for name in ("gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "relu2")
}


def activation(config: Config, key: str = "hidden_act", otherwise: str = "silu") -> str:
    return _ACTIVATIONS[config.choice(key, _ACTIVATIONS, otherwise)]


def head_axes(config: Config) -> tuple[Axis, Axis]:
    heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    size = config.count("head_dim", config.count("hidden_size") // heads, most=MAX_HEAD_SIZE)
    if heads % kv_heads:
        raise Refused(f"{config.origin}: num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads})")
    if size % 2:
        raise Refused(f"{config.origin}: head_dim ({size}) must be even, since RoPE turns pairs of channels")
    return Axis("heads", heads, size, Sharding.REFUSE), Axis("KV heads", kv_heads, size, Sharding.CO_OWN)


def layer_kinds(config: Config, key: str, known: tuple[str, ...], otherwise: Callable[[int], str]) -> list[str]:
    """Each layer's kind, from the list under `key` or else from `otherwise`.

    The list may run on into prediction layers. It may stop short only where the family has one kind of layer.
    """
    kinds = config.values[key] if config.has(key) else [otherwise(index) for index in range(config.layers)]
    if isinstance(kinds, list):
        kinds = [OLDER_KINDS.get(str(kind), kind) for kind in kinds]
    if isinstance(kinds, list) and len(known) == 1:
        kinds = kinds + [*known] * (config.layers - len(kinds))
    if not isinstance(kinds, list) or len(kinds) < config.layers or any(kind not in known for kind in kinds):
        raise config.refuse(key, f"a list of {' or '.join(known)} for each of the {config.layers} layers")
    return kinds[: config.layers]


def layer_windows(config: Config, windowed: Callable[[int], bool], enabled: bool = True) -> list[int | None]:
    """Each layer's window: from `layer_types` where the config has them, else by the family's rule."""
    window = config.count("sliding_window") if enabled and config.has("sliding_window") else None
    known = ("full_attention", "sliding_attention") if window else ("full_attention",)

    def usual_kind(index: int) -> str:
        return "sliding_attention" if window and windowed(index) else "full_attention"

    kinds = layer_kinds(config, "layer_types", known, usual_kind)
    return [window if kind == "sliding_attention" else None for kind in kinds]


def one_window(config: Config, enabled: bool = True) -> int | None:
    """The window of a family that gives every layer the same one, and has no use for `layer_types`."""
    window = config.count("sliding_window") if enabled and config.has("sliding_window") else None
    kind = "sliding_attention" if window else "full_attention"
    layer_kinds(config, "layer_types", (kind,), lambda _: kind)
    return window


def refuse_windows(config: Config) -> None:
    """Refuse a sliding window in a family without one. `transformers` would apply it in its cache alone."""
    windows = layer_windows(config, lambda _: True, config.flag("use_sliding_window", True))
    if any(window and window < config.count("max_position_embeddings") for window in windows):
        raise config.refuse("sliding_window", "null: this family has no window")


@dataclass(frozen=True)
class Parts:
    """Builds the usual blocks of one model, on shared axes."""

    config: Config
    norm_offset: float = 0.0
    interleaved: bool = False  # RoPE's pairs
    partial_rope: bool = False  # the family honours partial_rotary_factor

    @cached_property
    def hidden(self) -> Axis:
        return Axis.replicated("hidden", self.config.count("hidden_size"))

    @cached_property
    def vocabulary(self) -> Axis:
        return Axis("vocabulary", self.config.count("vocab_size"), split=Sharding.PAD)

    @cached_property
    def eps(self) -> float:
        return self.config.number("rms_norm_eps", 1e-6)

    @cached_property
    def heads(self) -> tuple[Axis, Axis]:
        return head_axes(self.config)

    @cached_property
    def rope(self) -> tuple[Rope, int]:
        """The model's RoPE, and the longest context that it was made for."""
        return read_rope(self.config, self.heads[0].width, self.interleaved, self.partial_rope)

    @cached_property
    def still_rope(self) -> Rope:
        """A RoPE that turns nothing, for layers without positions. The usual kernels run it, with the heads' norms."""
        return Rope([0.0] * len(self.rope[0].frequencies))

    @property
    def layer_after_last(self) -> str:
        """The name of a prediction layer, in DeepSeek's checkpoints and in every GGUF."""
        return f"model.layers.{self.config.layers}"

    def norm(self, name: str, axis: Axis | None = None) -> RmsNorm:
        return RmsNorm.named(name, axis or self.hidden, self.eps, self.norm_offset)

    def attention(self, layer: str, window: int | None = None, **options: bool) -> Attention:
        norm = self.norm(f"{layer}.input_layernorm")
        heads, kv_heads = self.heads
        return Attention.named(f"{layer}.self_attn", norm, heads, kv_heads, self.rope[0], window=window, **options)

    def feed_forward(self, name: str, width: int, bias: bool = False) -> FeedForward:
        inner = Axis("MLP channels", width, split=Sharding.REFUSE)
        return FeedForward.named(name, self.hidden, inner, bias=bias, activation=activation(self.config))

    def mlp(self, layer: str, bias: bool = False) -> Mlp:
        feed_forward = self.feed_forward(f"{layer}.mlp", self.config.count("intermediate_size"), bias)
        return Mlp(self.norm(f"{layer}.post_attention_layernorm"), feed_forward)

    def decoder(self, layer: Callable[[str, int], tuple[Block, ...]], context: int | None = None) -> Decoder:
        """The whole model, with `layer(name, index)` giving each layer's blocks. Prediction layers are ignored."""
        layers = self.config.layers
        predicting = range(layers, layers + self.config.count("num_nextn_predict_layers", 0, least=0, most=64))
        table = self.vocabulary, self.hidden
        return Decoder(
            embedding=Weight("model.embed_tokens.weight", table, Role.TABLE),
            layers=tuple(layer(f"model.layers.{index}", index) for index in range(layers)),
            head=LmHead(
                norm=self.norm("model.norm"),
                table=Weight("lm_head.weight", table, Role.TABLE),
                tied=self.config.flag("tie_word_embeddings"),
            ),
            context=context or self.rope[1],
            ignored=(r"rotary_emb\.inv_freq$", *(rf"(layers|blk)\.{index}\." for index in predicting)),
        )
