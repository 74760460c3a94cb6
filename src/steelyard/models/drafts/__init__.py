"""Drafts with weights, one kind a file. Each adds passes to its target's program."""

from typing import Protocol

from steelyard.blocks.decoder import Decoder
from steelyard.errors import Refused
from steelyard.models.config import Config
from steelyard.spec.program import Trace
from steelyard.spec.recorder import Recorder


class DraftDescription(Protocol):
    """What a plan needs to know of a draft. Its drafter, which runs its passes, is in `engine/speculation`."""

    @property
    def max_tokens(self) -> int | None:
        """The most tokens that it can propose at once, if it has a limit."""

    @property
    def reads_target(self) -> bool:
        """Whether it takes the target's hidden states or tables, and so must be on ranks that have every layer."""

    @property
    def reads_kv_cache(self) -> bool:
        """Whether it attends to the target's keys and values, and so must be on a rank that has every head."""

    def record(self, target: Decoder, rec: Recorder) -> Trace:
        """The target's pass, recorded with `rec`, and then the draft's own."""


class BorrowingDraft(DraftDescription, Protocol):
    """A draft that is no model without its target."""

    def decoder(self, target: Decoder) -> Decoder:
        """Its own layers, with whatever it takes from the target."""


def refuse_other_targets(config: Config, target: Decoder, *keys: str) -> None:
    """Refuse a draft whose config, in one of `keys`, has a size that is not the target's."""
    vocabulary, hidden = target.embedding.shape
    sizes = {"hidden_size": hidden, "vocab_size": vocabulary, "num_target_layers": len(target.layers)}
    sizes["backbone_hidden_size"] = hidden
    for key in keys:
        made_for = config.count(key, sizes[key])
        if made_for != sizes[key]:
            difference = f"its {key} is {made_for:,}, and the target has {sizes[key]:,}"
            raise Refused(f"{config.origin} is for another target: {difference}")
