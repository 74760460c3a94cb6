"""The ops of a mixture of experts. Routing stays in buffers, sized for the worst case."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from steelyard.spec.ops.base import Buffer, Op
from steelyard.spec.ops.collective import LINK_FORMAT
from steelyard.spec.weights import Axis, Linear, Weight
from steelyard.spec.work import Load, Work

if TYPE_CHECKING:
    from steelyard.spec.program import Program


@dataclass(frozen=True)
class Router:
    """The rule that gives each token `top_k` experts and their weights.

    The experts are the best by scoring(linear(x)) + correction, and their weights are the uncorrected scores.
    """

    linear: Linear
    top_k: int
    scoring: str = "softmax"
    renormalize: bool = True  # the chosen weights sum to 1, before `scale`
    scale: float = 1.0
    correction: Weight | None = None  # which balances the load
    groups: tuple[int, int] = (1, 1)  # n_group, and the topk_group that are kept
    by_token: Weight | None = None  # each token's experts, which replace the choice
    temperature: float = 1.0  # divides linear(x)
    gains: Weight | None = None  # a factor of its weight, after `scale`
    group_top_k: int = 2  # a group's score is the sum of this many of its best experts' corrected scores


@dataclass(frozen=True, eq=False)
class Route(Op):
    """scores = router.linear(x); routes = each row's experts, best first, as pairs of an int32 and a weight.

    Among equal scores the lower expert comes first. Scores that are not finite give real experts, weighted by NaN.
    """

    x: Buffer
    router: Router
    scores: Buffer
    routes: Buffer

    def count(self, work: Work, program: "Program", load: Load) -> None:
        super().count(work, program, load)
        if table := self.router.by_token:
            work.read -= max(0, program.weight_bytes(table) - load.rows * program.row_bytes(table))


@dataclass(frozen=True, eq=False)
class FusedMoe(Op):
    """out += the sum over a row's experts of weight * down(activation(gate(x)) * up(x)).

    `inner` is (gate, up), or one matrix with the gate's rows and then up's. The activation and `limit` are as in
    `GatedLinear`. `sharing` data-parallel replicas send their rows to the same experts.
    """

    x: Buffer
    routes: Buffer
    inner: tuple[Linear, ...]
    down: Linear
    activation: str
    top_k: int
    activated: Buffer
    out: Buffer
    limit: float | None = None
    sharing: int = 1
    gated: bool = True  # if not, an expert is down(activation(up(x)))
    interleaved: bool = False  # the one matrix's rows alternate between them
    weighs_input: bool = False  # an expert's weight multiplies its x, and not its result
    soft_caps: tuple[float, float] | None = None  # with SiLU, the product is cap(gate) * sigmoid(gate) * cap(up)

    @property
    def experts(self) -> Axis:
        return self.down.matrix.axes[0]

    @property
    def products(self) -> dict[Buffer, tuple[Weight, ...]]:
        return {self.x: self.matrices[:-1], self.activated: self.matrices[-1:]}

    def partial_sums(self) -> dict[Buffer, int]:
        return {self.out: self.experts.ranks * self.down.inputs.ranks // self.sharing}

    def count(self, work: Work, program: "Program", load: Load) -> None:
        """The expected cost, where rows choose their experts uniformly and independently."""
        experts = self.experts
        chance = self.top_k / (experts.size * experts.ranks)
        rows = load.rows * self.sharing
        work.read += (1 - (1 - chance) ** rows) * sum(map(program.weight_bytes, self.find(Weight)))
        for matrix in self.matrices:
            work.operations[program.formats[matrix]] += 2 * rows * chance * matrix.elements
        # A row goes to each rank of another replica that has an expert of its, and a sum comes back.
        # The ranks of its own replica share out the sending.
        reached = (self.sharing - 1) * (1 - (1 - 1 / experts.ranks) ** self.top_k)
        work.sent += 2 * load.rows * reached * LINK_FORMAT.nbytes(self.x.width)
