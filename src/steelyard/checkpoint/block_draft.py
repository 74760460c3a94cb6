"""The join of a block draft, which has no meaning without its target."""

from steelyard.blocks.block_draft import BlockDraft
from steelyard.checkpoint.expected import Matcher
from steelyard.checkpoint.join import Model, listed
from steelyard.checkpoint.stored import Checkpoint
from steelyard.errors import Refused
from steelyard.models.config import Config
from steelyard.models.parts import dflash
from steelyard.spec.formats import BF16


def join_block_draft(checkpoint: Checkpoint, target: Model) -> tuple[Model, BlockDraft] | None:
    """None for any other kind of checkpoint. The model has the draft's own weights only."""
    config = Config(checkpoint.settings, checkpoint.origin)
    if checkpoint.gguf or not dflash.is_block_draft(config):
        return None
    draft, matcher = dflash.describe(config, target.decoder), Matcher(checkpoint)
    weights = *draft.decoder.trace.weights, draft.fuse.matrix, draft.fused_norm.scale
    formats = {each: matcher.plain(each, each.name) or BF16 for each in weights if each not in target.formats}
    problems = {
        "missing": matcher.missing,
        "unexpected": list(matcher.unclaimed),
        "mismatched": [f"{name} {how}" for name, how in matcher.mismatched.items()],
    }
    reasons = [f"{checkpoint.name}: {listed(kind, items)}" for kind, items in problems.items() if items]
    if reasons := [*checkpoint.table.damage, *reasons]:
        raise Refused("\n".join(reasons))
    return Model(checkpoint, config, draft.decoder, formats, matcher.stored, None), draft
