"""RoPE settings, in either spelling: `rope_parameters`, or `rope_theta` beside `rope_scaling`."""

import math
from collections.abc import Mapping
from dataclasses import replace
from operator import truediv
from typing import Any

from steelyard.errors import Refused
from steelyard.models.config import Config, Yarn
from steelyard.spec.rope import LongRope, Rope, llama3_frequencies, plain_frequencies, yarn_frequencies, yarn_magnitude
from steelyard.spec.weights import Axis, Weight

_KINDS = ("default", "linear", "llama3", "yarn", "longrope", "proportional")
_LEAST_DIVISOR = 1e-12  # keeps frequencies within float32


def rope_settings(config: Config) -> Config:
    settings = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    shared = {key: config.values[key] for key in ("rope_theta", "partial_rotary_factor") if config.has(key)}
    return settings.with_defaults(rope_type=settings.values.get("type"), **shared)


def ropes_by_kind(config: Config) -> tuple[Config, Config]:
    """The RoPE settings of the full-attention layers, which `rope_scaling` adds to, and of the windowed ones."""
    ropes = config.section("rope_parameters")
    scaling = config.section("rope_scaling").values
    if "type" in scaling and "rope_type" not in scaling:
        raise config.refuse("rope_scaling", "written with rope_type: `transformers` reads no `type` in this family")
    return ropes.section("full_attention").with_values(**scaling), ropes.section("sliding_attention")


def kind_rope(config: Config, kind: str, defaults: Mapping[str, Any]) -> Config:
    """The config of one kind of layer, in a family whose `rope_parameters` replace its `defaults` as a whole."""
    key = "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    ropes = config.section(key) if config.has(key) else replace(config, values=defaults)
    if not ropes.has(kind):
        raise ropes.refuse(kind, "an object")
    return with_layer_rope(config, ropes.section(kind))


def with_layer_rope(config: Config, settings: Config) -> Config:
    """The config of one kind of layer, in a family that has a RoPE for each kind.

    There `transformers` takes the trained context from `settings` alone, and always rounds YaRN's bounds.
    """
    if config.yarn:
        raise Refused(f"{config.origin}: --yarn needs one RoPE for every layer, and this family has one for each kind")
    settings.require("truncate", True, "this family always rounds the bounds of YaRN's blend")
    return _with_rope(config, settings).with_values(original_max_position_embeddings=None)


def _with_rope(config: Config, settings: Config) -> Config:
    return config.with_values(rope_parameters=settings.values, rope_scaling=None)


def with_rope_aliases(config: Config, aliases: Mapping[str, str]) -> Config:
    """The config with a family's own names for kinds of RoPE replaced by the usual ones."""
    settings = rope_settings(config)
    kind = settings.choice("rope_type", dict.fromkeys((*_KINDS, *aliases)), "default")
    return _with_rope(config, settings.with_values(rope_type=aliases.get(kind, kind)))


def read_rope(config: Config, head_size: int, interleaved: bool = False, partial: bool = False) -> tuple[Rope, int]:
    """The model's RoPE, and the longest context that it was made for."""
    settings = rope_settings(config)
    for layer_kind in ("full_attention", "sliding_attention"):
        if layer_kind in settings.values:
            raise settings.refuse(layer_kind, "left out: this family has one RoPE for every layer")
    if config.yarn:
        config, settings = _with_yarn(config, settings, config.yarn)
    kind = settings.choice("rope_type", _KINDS, "default")
    turned = _turned_channels(settings, head_size, partial or kind == "proportional")
    theta = settings.number("rope_theta", 10000, above=1)
    context = config.count("max_position_embeddings")
    frequencies = plain_frequencies(turned, theta)
    magnitude = 1.0

    match kind:
        case "linear":
            frequencies = [frequency / _factor(settings) for frequency in frequencies]
        case "proportional":  # the pairs and frequencies of a whole head, with the slow ones stopped
            whole = plain_frequencies(head_size, theta)
            factor = _factor(settings, 1)
            frequencies = [frequency / factor if pair < turned // 2 else 0 for pair, frequency in enumerate(whole)]
        case "llama3":
            trained = trained_context(config, settings)
            turns = settings.number("low_freq_factor"), settings.number("high_freq_factor")
            if turns[1] < turns[0]:
                raise settings.refuse("high_freq_factor", "at least low_freq_factor")
            frequencies = llama3_frequencies(turned, theta, _factor(settings), trained, *turns)
        case "yarn":
            trained = trained_context(config, settings)
            factor = _factor(settings, context / trained)
            turns = (
                settings.number("beta_fast", 32, above=_LEAST_DIVISOR),
                settings.number("beta_slow", 1, above=_LEAST_DIVISOR),
            )
            frequencies = yarn_frequencies(turned, theta, factor, trained, turns, settings.flag("truncate", True))
            magnitude = _yarn_magnitude(settings, factor)
            context = max(context, int(min(trained * factor, 1 << 30)))

    pairs = len(frequencies)
    divisors = _divisors("rope_freqs", pairs) if _stores_divisors(config) else None
    rope = Rope(frequencies, magnitude, interleaved, divisors, head_size - 2 * pairs)
    if kind == "longrope":
        rope = _lengthened(rope, config, settings)
    return rope, context


def _with_yarn(config: Config, settings: Config, yarn: Yarn) -> tuple[Config, Config]:
    """The config and its RoPE settings, as they would be with the user's YaRN written into them."""
    kind = "llama3" if _stores_divisors(config) else settings.choice("rope_type", _KINDS, "default")
    if kind != "default":
        raise Refused(f"{config.origin}: --yarn is for a plain RoPE, and this model's is already scaled, as {kind}")
    original = yarn.original_context or config.count("max_position_embeddings")
    values = {key: settings.values[key] for key in ("rope_theta", "partial_rotary_factor") if settings.has(key)}
    values |= {"rope_type": "yarn", "factor": yarn.factor}
    config = config.with_values(original_max_position_embeddings=original)
    return config, replace(settings, values=values)


def _stores_divisors(config: Config) -> bool:
    return config.from_gguf and "rope_freqs.weight" in config.names


def _turned_channels(settings: Config, head_size: int, partial: bool) -> int:
    share = settings.number("partial_rotary_factor", 1)
    turned = int(head_size * share + 1e-6)
    if share != 1 and not (partial and 0 < turned <= head_size):
        raise settings.refuse("partial_rotary_factor", "at most 1" if partial else "1 in this family")
    return turned


def _factor(settings: Config, otherwise: float | None = None) -> float:
    return settings.number("factor", otherwise, above=_LEAST_DIVISOR)


def trained_context(config: Config, settings: Config) -> int:
    key = "original_max_position_embeddings"
    return config.count(key) if config.has(key) else settings.count(key, config.count("max_position_embeddings"))


def _divisors(name: str, pairs: int) -> Weight:
    return Weight(f"{name}.weight", (Axis.replicated("pairs", pairs),))


def _lengthened(rope: Rope, config: Config, settings: Config) -> Rope:
    """LongRoPE (arXiv 2402.13753): a divisor for each pair in a short context, and another in a long one."""
    trained = trained_context(config, settings)
    pairs = len(rope.frequencies)
    factor = _factor(settings, config.count("max_position_embeddings") / trained)
    usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(trained, 2)))
    rope = replace(rope, magnitude=settings.number("attention_factor", usual))
    if config.from_gguf:
        beyond = LongRope(trained, rope.frequencies, _divisors("rope_factors_long", pairs))
        return replace(rope, divisors=_divisors("rope_factors_short", pairs), long=beyond)

    def divided_by(key: str) -> list[float]:
        return list(map(truediv, rope.frequencies, settings.numbers(key, pairs, above=_LEAST_DIVISOR)))

    return replace(rope, frequencies=divided_by("short_factor"), long=LongRope(trained, divided_by("long_factor")))


def _yarn_magnitude(settings: Config, factor: float) -> float:
    if settings.has("attention_factor"):
        return settings.number("attention_factor")
    if settings.values.get("mscale") and settings.values.get("mscale_all_dim"):
        strength = settings.number("mscale")
        overall = settings.number("mscale_all_dim")
        return yarn_magnitude(factor, strength) / yarn_magnitude(factor, overall)
    return yarn_magnitude(factor)
