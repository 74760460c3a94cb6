"""What `--draft` names, and the program that it makes with its target."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from steelyard.checkpoint.join import Model
from steelyard.checkpoint.reformat import formats_as
from steelyard.checkpoint.stored import Checkpoint
from steelyard.planner.placement import Stage
from steelyard.spec.program import Trace
from steelyard.spec.recorder import Recorder

if TYPE_CHECKING:
    from steelyard.checkpoint.draft import DraftDescription

NGRAM = "ngram"
MTP = "mtp"
AUTO = "auto"
OFF = "off"
LONGEST = 15  # tokens proposed at once, where a draft has no limit of its own
LONGEST_RECURRENT = 7  # the same where each takes a slot of recurrent state


@dataclass(frozen=True)
class Draft:
    """A way to propose tokens. Without a model, it is the n-gram look-up in the text so far."""

    name: str = NGRAM
    model: Model | None = None
    description: "DraftDescription | None" = None
    chosen: str | None = None  # why, where it was not named

    def longest(self, recurrent: bool) -> int:
        """The most tokens that it proposes at once, for a target that is `recurrent` or not."""
        limit = self.description.max_tokens if self.description else None
        return limit or (LONGEST_RECURRENT if recurrent else LONGEST)

    def added_to(self, stage: Stage) -> Stage:
        """The stage with the draft's passes. As one program, they share an arena, a workspace and any weights.

        The draft's own weights are not sharded: each rank of the last stage holds them whole.
        """
        is_last = stage.layers.stop == len(stage.model.decoder.layers)
        if not self.model or not self.description or not is_last:
            return stage
        trace = self.description.record(stage.model.decoder, Recorder(stage.sharing_experts))
        if stage.layers.start:
            trace = Trace((stage.trace.model, *trace.passes[1:]))
        return replace(stage, trace=trace, formats={**stage.formats, **self.model.formats})


def draft_from(checkpoint: Checkpoint, target: Model, target_tokens: dict[int, str]) -> Draft:
    """Raises `Refused` for a draft that is not whole, or is not for this target."""
    from steelyard.checkpoint.draft import join_draft  # which a plan without a draft need not wait for

    return Draft(checkpoint.name, *join_draft(checkpoint, target, target_tokens))


def own_draft(target: Model, as_if: str | None) -> Draft | None:
    """The target's prediction layer, if it stores one. `as_if` is the format that the target is planned in."""
    from steelyard.checkpoint.draft import join_prediction_layer

    joined = join_prediction_layer(target)
    if not joined:
        return None
    model = joined.model
    if as_if:
        formats = formats_as(model, as_if, as_if)
        model = replace(model, formats={weight: formats[weight] for weight in model.formats}, stored={})
    return Draft(MTP, model, joined.description)
