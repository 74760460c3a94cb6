"""The check of a draft's checkpoint, against its own description and against its target."""

from collections.abc import Sequence
from typing import NamedTuple

from steelyard.checkpoint.expected import Matcher
from steelyard.checkpoint.join import Model, join, join_unused, listed
from steelyard.checkpoint.retrieval import require_task
from steelyard.checkpoint.stored import Checkpoint
from steelyard.checkpoint.vocabulary import difference, tokens_of
from steelyard.errors import Refused
from steelyard.models import describe_prediction_layer
from steelyard.models.config import Config
from steelyard.models.drafts import DraftDescription, dflash, eagle3
from steelyard.models.drafts.small_model import SmallModel
from steelyard.spec.formats import BF16
from steelyard.spec.recorder import Recorder
from steelyard.spec.weights import Weight

__all__ = ["DraftDescription", "JoinedDraft", "is_block_draft", "join_draft", "join_prediction_layer", "needs_target"]


class JoinedDraft(NamedTuple):
    model: Model  # with formats and tensors for the draft's own weights only
    description: DraftDescription


def needs_target(checkpoint: Checkpoint) -> bool:
    """Whether a checkpoint is a draft that borrows its target's weights, and so is no model by itself."""
    return is_block_draft(checkpoint) or eagle3.recognises(Config(checkpoint.settings, checkpoint.origin))


def is_block_draft(checkpoint: Checkpoint) -> bool:
    return not checkpoint.gguf and dflash.recognises(Config(checkpoint.settings, checkpoint.origin))


def join_draft(checkpoint: Checkpoint, target: Model, target_tokens: dict[int, str]) -> JoinedDraft:
    """Raises `Refused` for a draft that is not whole, or is not for this target."""
    if needs_target(checkpoint):
        return _join_with_target(checkpoint, target)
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
    description = (dflash.describe if is_block_draft(checkpoint) else eagle3.describe)(config, target.decoder)
    matcher = Matcher(checkpoint)
    weights = _own_weights(description, target)
    formats = {weight: matcher.plain(weight, weight.name) or weight.usual_format or BF16 for weight in weights}
    matcher.unclaimed.pop("t2d", None)  # the inverse of EAGLE's `d2t`, which only training needs
    _refuse_unless_whole(matcher, unexpected=list(matcher.unclaimed))
    model = Model(checkpoint, config, description.decoder(target.decoder), formats, matcher.stored, None)
    return JoinedDraft(model, description)


def join_prediction_layer(target: Model) -> JoinedDraft | None:
    """None where the target stores no prediction layer that its family can use. Raises `Refused` for half of one."""
    layer = describe_prediction_layer(target.config)
    if not layer:
        return None
    matcher, found = join_unused(target, _own_weights(layer, target))
    if len(matcher.unclaimed) == len(target.checkpoint.names):
        return None
    _refuse_unless_whole(matcher)
    formats = {weight: format or BF16 for weight, format in found.items()}
    decoder = layer.decoder(target.decoder)
    return JoinedDraft(Model(target.checkpoint, target.config, decoder, formats, matcher.stored, None), layer)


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
