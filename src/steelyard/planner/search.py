"""Searches the parallel layouts for those that admission accepts, fewest cards first."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from steelyard.errors import BadUsage
from steelyard.planner.admission import Verdict, admit, obstacles_to_planning
from steelyard.planner.capacity import choose_context
from steelyard.planner.deployment import Deployment
from steelyard.planner.devices import find_device
from steelyard.planner.offload import offloaded
from steelyard.planner.options import Options
from steelyard.planner.placement import Placer
from steelyard.planner.topology import Topology

MOST_CARDS = 128

_CARD_COUNTS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 48, 64, 96, MOST_CARDS)
_CARDS_IN_A_NODE = 8
_WIDEST_TP = 16

Degrees = Mapping[str, int]  # those of tp, pp, ep and dp that a search must keep


@dataclass(frozen=True)
class Candidate:
    """One way to run a model: a deployment, and the options that ask for it."""

    deployment: Deployment
    options: Options

    @property
    def cards(self) -> int:
        return self.options.topology.ranks

    def but(self, **changes: Any) -> "Candidate":
        """The same deployment with other options."""
        return replace(self, options=replace(self.options, **changes))

    def in_format(self, name: str) -> "Candidate":
        return Candidate(self.deployment.in_format(name), replace(self.options, format=name))

    def offloaded(self) -> "Candidate | None":
        """The candidate as the planner would offload it, if it must and that is then admitted."""
        options = None if self.fits() else offloaded(self.deployment, self.options)
        split = options and replace(self, options=options)
        return split if split and split.verdict().admitted else None

    def verdict(self) -> Verdict:
        """Admission's answer, at the context that a plan would take."""
        if obstacles := obstacles_to_planning(self.deployment, self.options.topology):
            return Verdict(obstacles)
        return admit(self.deployment, self.options, choose_context(self.deployment, self.options))

    def fits(self) -> bool:
        """Whether it can be placed and its bytes are within the budget. That is quicker than a verdict."""
        if obstacles_to_planning(self.deployment, self.options.topology):
            return False
        estimator = self.deployment.estimator(self.options)
        context = choose_context(self.deployment, self.options)
        return all(stage.rank.total <= estimator.budget for stage in estimator.plan_stages(context, self.options.batch))


def admitted_layouts(asked: Candidate, kept: Degrees, fewest: int = 1) -> Iterator[Candidate]:
    """The candidate in each layout that is admitted, up to one node or twice the fewest cards that do."""
    if obstacles_to_planning(asked.deployment, Topology()):
        return
    to_hold = _least_bytes(asked)
    enough = None
    for cards in _card_counts(kept):
        if enough and cards > max(_CARDS_IN_A_NODE, 2 * enough):
            return
        if cards < fewest:
            continue
        deployment = _on_cards(asked, cards)
        if deployment is None:
            return
        if cards * asked.options.budget(deployment.device.memory) <= to_hold:
            continue
        for topology in _topologies(deployment.placer, cards, asked.options.batch, kept):
            candidate = Candidate(deployment, replace(asked.options, **asdict(topology)))
            if candidate.fits() and (not deployment.device.present or candidate.verdict().admitted):
                enough = enough or cards
                yield candidate


def _least_bytes(asked: Candidate) -> int:
    """The bytes that the ranks of any layout hold between them: the weights, caches and state of the whole model."""
    options = replace(asked.options, **asdict(Topology()))
    estimator = asked.deployment.estimator(options)
    rank = estimator.plan_stages(choose_context(asked.deployment, options), options.batch)[0].rank
    return rank.weights + rank.kv_cache + rank.state


def _card_counts(kept: Degrees) -> list[int]:
    unit = Topology(**kept).ranks
    multiples = {unit * count for count in _CARD_COUNTS if count == 1 or unit * count <= MOST_CARDS}
    return sorted(multiples | {count for count in _CARD_COUNTS if count % unit == 0})


def _on_cards(asked: Candidate, cards: int) -> Deployment | None:
    """The deployment on so many cards. None where its device is in this machine, which does not have that many."""
    device = asked.deployment.device
    if not device.present or cards == asked.cards:
        return asked.deployment
    ranks = replace(asked.options, device=device.name, **asdict(Topology(tp=cards)))
    try:
        device = find_device(ranks, only_planning=True)
    except BadUsage:  # a launcher has fixed the number of ranks
        return None
    return replace(asked.deployment, device=device) if device.ranks_per_device == 1 else None


def _topologies(placer: Placer, cards: int, batch: int, kept: Degrees) -> Iterator[Topology]:
    """The valid layouts of so many cards. Plain data parallelism makes nothing fit, so it comes only if asked for."""
    dp = kept.get("dp", 1)
    candidates = []
    for tp in [kept["tp"]] if "tp" in kept else range(min(cards, _WIDEST_TP), 0, -1):
        for ep in [kept["ep"]] if "ep" in kept else (1, tp * dp):
            stage = Topology(tp=tp, ep=ep, dp=dp)
            candidates.append(replace(stage, pp=cards // stage.ranks))
    if cards <= batch:
        candidates.append(Topology(ep=cards, dp=cards))
    for topology in dict.fromkeys(candidates):
        if topology.ranks == cards and kept.items() <= asdict(topology).items() and placer.allows(topology):
            yield topology
