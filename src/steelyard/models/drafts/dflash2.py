"""What DFlash 2 adds to DFlash: convolutions along the block, and a selector that links its tokens up."""

from dataclasses import dataclass

from steelyard.blocks.heads import LmHead
from steelyard.blocks.hyper_connections import Branch
from steelyard.models.config import Config
from steelyard.models.drafts.next_token import normed
from steelyard.models.parts.dense import Parts
from steelyard.spec import ops
from steelyard.spec.ops import Buffer
from steelyard.spec.recorder import Recorder
from steelyard.spec.weights import Axis, Linear, Weight

_SIDES = Axis.replicated("sides", 2)


@dataclass(frozen=True)
class Convolved:
    """A block with a convolution after its norm, and another on its result. Both take taps from its normed input."""

    taps: Weight
    token_taps: Linear
    branch: Branch

    def forward(self, rec: Recorder, residual: Buffer) -> Buffer:
        assert self.branch.norm
        x = normed(rec, residual, self.branch.norm)
        (token_taps,) = rec.project(rec.as_operand(x), self.token_taps)
        convolved = Buffer("convolved", x.axis, x.rows)
        rec.add(ops.ConvolveBlock(x, self.taps, token_taps, 0, False, convolved))
        update = rec.zeros("update", x)
        self.branch.mix(rec, rec.as_operand(convolved), update)
        rec.add(ops.ConvolveBlock(update, self.taps, token_taps, 1, True, residual))
        return residual


def convolved(parts: Parts, settings: Config, name: str, branch: Branch) -> Convolved:
    group = settings.count("conv_group_size")
    if parts.hidden.size % group:
        raise settings.refuse("conv_group_size", f"a divisor of the {parts.hidden.size:,} channels")
    lags = Axis.replicated("lags", settings.count("conv_kernel_size"))
    token_taps = Axis.replicated("token taps", _SIDES.size * lags.size * parts.hidden.size // group)
    taps = Weight(f"{name}.base_kernel", (_SIDES, lags, parts.hidden))
    return Convolved(taps, Linear.named(f"{name}.kernel_projection", token_taps, parts.hidden), branch)


@dataclass(frozen=True)
class Selector:
    """The weights of `SelectPath`."""

    hidden: Linear
    predecessors: Weight
    successors: Weight
    top_k: int


def selector(parts: Parts, settings: Config) -> Selector:
    rank = Axis.replicated("selector rank", settings.count("selector_rank"))

    def codebook(kind: str) -> Weight:
        name = f"candidate_selector.{kind}_codebook"
        return Weight(f"{name}.weight" if f"{name}.weight" in parts.config.names else name, (parts.vocabulary, rank))

    hidden = Linear.named("candidate_selector.hidden_projection", rank, parts.hidden)
    top_k = settings.count("selector_top_k", most=parts.vocabulary.size)
    return Selector(hidden, codebook("predecessor"), codebook("successor"), top_k)


@dataclass(frozen=True)
class SelectingHead(LmHead):
    selector: Selector | None = None

    def adjust(self, rec: Recorder, x: Buffer, logits: Buffer) -> None:
        if selector := self.selector:
            (hidden,) = rec.project(x, selector.hidden)
            rec.add(ops.SelectPath(hidden, selector.predecessors, selector.successors, selector.top_k, logits))
