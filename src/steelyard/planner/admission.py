"""The one function that decides whether a model can run, before anything is allocated.

It chooses nothing and suggests nothing: `capacity`, `search` and `advice` do that.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec

from steelyard.backends.layout import Holds, Layout
from steelyard.backends.registry import REGISTRIES
from steelyard.errors import Refused
from steelyard.planner.deployment import Deployment
from steelyard.planner.estimator import MemoryEstimator, StagePlan
from steelyard.planner.options import Options
from steelyard.planner.reasons import Obstacle, Reason, Shortfall
from steelyard.planner.topology import Topology
from steelyard.units import show_bytes

ONE_RANK_OFFLOADS = "several ranks cannot offload to host memory; one can, without --tp, --pp, --ep and --dp"


@dataclass(frozen=True)
class Verdict:
    reasons: Sequence[Reason]  # empty where the answer is yes
    unsupported: Sequence[Obstacle] = ()  # what Steelyard cannot run; among the reasons only for a device that is here
    stages: Sequence[StagePlan] = ()  # what was counted; empty where an obstacle came first

    @property
    def admitted(self) -> bool:
        return not self.reasons


def admit(deployment: Deployment, options: Options, context: int) -> Verdict:
    """Decide whether a deployment can run `options.batch` sequences of `context` tokens."""
    if obstacles := obstacles_to_planning(deployment, options.topology):
        return Verdict(obstacles)
    estimator = deployment.estimator(options)
    stages = estimator.plan_stages(context, options.batch)
    unsupported = list(dict.fromkeys(_unsupported(deployment, estimator, stages)))

    reasons: list[Reason] = []
    fullest = max((stage.rank for stage in stages), key=lambda rank: rank.total)
    if fullest.total > estimator.budget:
        rank = fullest.stage * options.topology.stage_ranks if options.topology.ranks > 1 else None
        reasons.append(Shortfall(fullest, estimator.budget, rank))
    if (host := stages[0].host) and host.total > (budget := estimator.host_budget(context, options.batch)):
        reasons.append(Shortfall(host, budget, None, on_host=True))
    if deployment.device.present:  # a named card may be planned for, to be run by another engine
        reasons += unsupported
    return Verdict(reasons, unsupported, stages)


def obstacles_to_planning(deployment: Deployment, topology: Topology) -> list[Obstacle]:
    """The reasons that leave nothing to count."""
    obstacles = []
    try:
        deployment.stages(topology)
    except Refused as refusal:
        for line in str(refusal).splitlines():
            obstacles.append(Obstacle("layout" if deployment.model else "checkpoint", line))
    obstacles += [Obstacle("device", message) for message in deployment.device.obstacles]
    obstacles += [Obstacle("draft", line) for line in (deployment.draft_refused or "").splitlines()]
    obstacles += [Obstacle("adapter", line) for line in (deployment.adapter_refused or "").splitlines()]
    draft = deployment.draft.description if deployment.draft else None
    if draft and draft.reads_kv_cache and topology.tp * topology.pp > 1:
        obstacles.append(Obstacle("draft", "this draft reads the model's whole KV cache, which --tp and --pp divide"))
    elif draft and draft.reads_target and topology.pp > 1:
        message = "this draft reads what several layers read or write, which --pp would part; use --tp instead"
        obstacles.append(Obstacle("draft", message))
    if deployment.model and deployment.model.recipe and topology.ranks > 1:
        obstacles.append(Obstacle("layout", "a model that embeds or reranks runs on one rank only"))
    return obstacles


def _unsupported(deployment: Deployment, estimator: MemoryEstimator, stages: Sequence[StagePlan]) -> Iterator[Obstacle]:
    """What can be counted, but not run."""
    device = deployment.device
    topology = estimator.topology
    for message in device.unsupported:
        yield Obstacle("device", message)
    if topology.sharing_experts > 1:
        message = "experts that replicas share are planned and not run; with --dp, keep --ep at most --tp"
        yield Obstacle("layout", message)
    elif topology.ranks > 1 and not device.kernels.runs_ranks:
        yield Obstacle("layout", f"the {device.backend} back end runs on one device; leave out --tp, --pp, --ep, --dp")
    elif topology.has_exchanges and device.present and not find_spec("torch"):
        message = "several ranks need torch; install Steelyard with its extra, as `pip install '.[ranks]'`"
        yield Obstacle("layout", message)
    elif topology.has_exchanges and device.uuid and device.ranks_per_device == 1 and not find_spec("nccl"):
        yield Obstacle("layout", "several cards need nccl4py; install Steelyard as `pip install '.[cuda,ranks]'`")
    if topology.ranks > 1 and estimator.offload.kinds:
        yield Obstacle("layout", ONE_RANK_OFFLOADS)
    if deployment.text_refused:
        yield Obstacle("text", deployment.text_refused)
    if device.largest_allocation:
        yield from _too_large(stages[0].layout, device.largest_allocation)
    missing = estimator.missing_kernels(stages)
    for message in missing:
        yield Obstacle("kernel", message)
    if missing and device.present and not any(REGISTRIES["cpu"].missing(stage.program) for stage in stages):
        yield Obstacle("kernel", "the cpu back end has every kernel that this needs; use --device cpu")


def _too_large(layout: Layout, limit: int) -> Iterator[Obstacle]:
    """An arena may be in several allocations, but each region must be within one."""
    key, region = max(layout.regions.items(), key=lambda item: item[1].nbytes)
    if region.nbytes > limit:
        size = f"{getattr(key, 'name', key)} takes {show_bytes(region.nbytes)}"
        remedy = "use a smaller format" if region.holds is Holds.WEIGHTS else "lower --context or --batch"
        yield Obstacle("device", f"{size}, and the driver allocates at most {show_bytes(limit)} at once; {remedy}")
