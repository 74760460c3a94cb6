"""The check of a draft's checkpoint, against its own description and against its target."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from steelyard.blocks.decoder import Decoder
from steelyard.checkpoint.expected import Matcher
from steelyard.checkpoint.join import Check, Model, join, join_unused, listed, unjoined
from steelyard.checkpoint.retrieval import require_task
from steelyard.checkpoint.stored import Checkpoint
from steelyard.checkpoint.vocabulary import difference, tokens_of
from steelyard.errors import Refused
from steelyard.models import describe_prediction_layer
from steelyard.models.config import Config
from steelyard.models.drafts import DraftDescription, assistant, dflash, eagle3, refuse_other_targets
from steelyard.models.drafts.small_model import SmallModel
from steelyard.spec.formats import BF16
from steelyard.spec.recorder import Recorder
from steelyard.spec.weights import Weight

__all__ = [
    "DraftDescription",
    "JoinedDraft",
    "join_draft",
    "join_prediction_layer",
    "names_its_target",
    "needs_target",
    "with_prediction_layer_checked",
]


class JoinedDraft(NamedTuple):
    model: Model  # with formats and tensors for the draft's own weights only
    description: DraftDescription


def needs_target(checkpoint: Checkpoint) -> bool:
    """Whether a checkpoint is a draft that borrows its target's weights, and so is no model by itself."""
    return names_its_target(checkpoint) or eagle3.recognises(Config(checkpoint.settings, checkpoint.origin))


def names_its_target(checkpoint: Checkpoint) -> bool:
    """Whether it is a draft whose config says enough of its target to be matched with one."""
    if checkpoint.gguf:  # that holds only a prediction layer
        names = checkpoint.names
        return any(".nextn." in name for name in names) and not any(name.startswith("blk.0.") for name in names)
    config = Config(checkpoint.settings, checkpoint.origin)
    return dflash.recognises(config) or assistant.recognises(config)


def join_draft(checkpoint: Checkpoint, target: Model, target_tokens: dict[int, str]) -> JoinedDraft:
    """Raises `Refused` for a draft that is not whole, or is not for this target."""
    if needs_target(checkpoint):
        return (_join_lone_layer if checkpoint.gguf else _join_with_target)(checkpoint, target)
    return _join_small_model(checkpoint, target_tokens)


def _join_small_model(checkpoint: Checkpoint, target_tokens: dict[int, str]) -> JoinedDraft:
    check, model = join(checkpoint)
    if model is None:
        raise Refused("\n".join(check.reasons))
    require_task(checkpoint.name, model.decoder.task, "generate")
    tokens = tokens_of(checkpoint) if target_tokens else None
    if tokens and (how := difference(tokens, target_tokens, "draft", "target")):
        raise Refused(f"the draft {checkpoint.name} has another tokenizer: {how}")
    if unknown := [weight.name for weight in model.trace.weights if weight not in model.formats]:
        raise Refused(f"{unknown[0]} of the draft has no format: {model.config.origin} names no dtype")
    return JoinedDraft(model, SmallModel(model.decoder))


def _join_with_target(checkpoint: Checkpoint, target: Model) -> JoinedDraft:
    """The checkpoint must hold exactly the weights that the draft's passes add to the target's."""
    config = Config(checkpoint.settings, checkpoint.origin, names=checkpoint.names)
    kind = next(kind for kind in (dflash, assistant, eagle3) if kind.recognises(config))
    description = kind.describe(config, target.decoder)
    matcher = Matcher(checkpoint)
    weights = _own_weights(description, target)
    formats = {weight: matcher.plain(weight, weight.name) or weight.usual_format or BF16 for weight in weights}
    matcher.unclaimed.pop("t2d", None)  # the inverse of EAGLE's `d2t`, which only training needs
    _refuse_unless_whole(matcher, unexpected=list(matcher.unclaimed))
    model = Model(checkpoint, config, description.decoder(target.decoder), formats, matcher.stored, None)
    return JoinedDraft(model, description)


def _join_lone_layer(checkpoint: Checkpoint, target: Model) -> JoinedDraft:
    """A GGUF that holds a prediction layer apart from its model, whose config it repeats."""
    holder = unjoined(checkpoint)
    refuse_other_targets(holder.config, target.decoder, "hidden_size", "vocab_size")
    if _outline(holder.decoder) != _outline(target.decoder):
        raise Refused(f"{checkpoint.name} is for another target: its model has other layers")
    if joined := join_prediction_layer(target, holder):
        return joined
    raise Refused(f"{checkpoint.name} stores no prediction layer that Steelyard can use")


def _outline(decoder: Decoder) -> tuple[int, list[type]]:
    """A model's depth, and the kinds of block that make its last hidden state."""
    return len(decoder.layers), list(map(type, decoder.layers[-1]))


def join_prediction_layer(target: Model, holder: Model | None = None) -> JoinedDraft | None:
    """None where the target, or `holder` for it, stores no layer that can be used. Raises `Refused` for half of one."""
    holder = holder or target
    layer = describe_prediction_layer(holder.config)
    if not layer:
        return None
    matcher, found = join_unused(holder, _own_weights(layer, target))
    if len(matcher.unclaimed) == len(holder.checkpoint.names):
        return None
    _refuse_unless_whole(matcher)
    formats = {weight: format or BF16 for weight, format in found.items()}
    decoder = layer.decoder(target.decoder)
    return JoinedDraft(Model(holder.checkpoint, holder.config, decoder, formats, matcher.stored, None), layer)


def with_prediction_layer_checked(check: Check, model: Model) -> Check:
    """A model's check, with a note on its prediction layer if it stores one."""
    try:
        note = join_prediction_layer(model) and "its prediction layer is whole, and is loaded only where it drafts"
    except Refused as refusal:
        note = f"its prediction layer cannot draft: {refusal}"
    return replace(check, notes=[*check.notes, note]) if note else check


def _own_weights(description: DraftDescription, target: Model) -> list[Weight]:
    borrowed = set(target.trace.weights)
    return [weight for weight in description.record(target.decoder, Recorder()).weights if weight not in borrowed]


def _refuse_unless_whole(matcher: Matcher, unexpected: Sequence[str] = ()) -> None:
    checkpoint = matcher.checkpoint
    mismatched = [f"{name} {how}" for name, how in matcher.mismatched.items()]
    problems = {"missing": matcher.missing, "unexpected": unexpected, "mismatched": mismatched}
    reasons = list(checkpoint.table.damage)
    reasons += [f"{checkpoint.name}: {listed(kind, items)}" for kind, items in problems.items() if items]
    if reasons:
        raise Refused("\n".join(reasons))
