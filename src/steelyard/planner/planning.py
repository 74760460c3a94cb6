"""Writes up admission's verdict as a plan: the ledger, the capacities, the ceilings and the notes."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cache

from steelyard.backends.layout import HOST_KERNELS, Holds, lay_out
from steelyard.backends.offload.streaming import streamed_ops
from steelyard.checkpoint.vision import Vision
from steelyard.checkpoint.yarn import takes_yarn
from steelyard.planner import capacity
from steelyard.planner.admission import Verdict, admit, obstacles_to_planning
from steelyard.planner.ceiling import Ceiling, Roofline, ceiling
from steelyard.planner.deployment import Deployment
from steelyard.planner.devices import Device
from steelyard.planner.draft import MTP, OFF, Draft
from steelyard.planner.estimator import MemoryEstimator, StagePlan
from steelyard.planner.host import DEFAULT_LINK, host_peaks
from steelyard.planner.ledger import LINES
from steelyard.planner.options import Options
from steelyard.planner.peaks import Peaks
from steelyard.planner.plan import Plan, Split
from steelyard.planner.reasons import Shortfall
from steelyard.spec.program import ShardPosition, Space
from steelyard.spec.state import PAGE
from steelyard.spec.weights import Across
from steelyard.spec.work import Load
from steelyard.units import show_bytes

CEILING_PROMPT = 512


@dataclass(frozen=True)
class Admission:
    """A plan, with the very programs and layouts that it counted, one for each pipeline stage."""

    plan: Plan
    device: Device
    options: Options  # with whatever the planner chose for a model that it offloads
    estimator: MemoryEstimator | None = None
    stages: tuple[StagePlan, ...] = ()
    draft: Draft | None = None
    offload_note: str | None = None  # also among the plan's notes

    @property
    def vision(self) -> Vision | None:
        return self.estimator.vision if self.estimator else None

    def peaks(self) -> Peaks:
        """The peak rates of the device, and of its host if the plan offloads. Asking may measure a CPU."""
        return _peaks(self.device, self.options)

    def roofline(self, peaks: Peaks) -> Roofline:
        assert self.estimator
        return Roofline(self.estimator, peaks, [stage.program for stage in self.stages])

    @property
    def shared_chunk(self) -> int:
        """The rows that prompts may take of a step that replies are waiting on."""
        kernels = self.device.kernels
        layout = self.stages[0].layout if self.stages else None
        if layout and layout.cpu_layers and not streamed_ops(layout.device_program):
            return HOST_KERNELS.shared_chunk
        peak = self.device.rated and self.device.rated.operations.get("bf16")
        if not peak:
            return kernels.shared_chunk
        rows = kernels.shared_chunk
        operations = sum(sum(stage.program.work(Load(1, rows, 0)).operations.values()) for stage in self.stages)
        return rows * max(1, int(max(kernels.shared_seconds, self._streaming_s) * peak / operations))

    @property
    def _streaming_s(self) -> float:
        """About how long the experts that are not cached take to cross the link, as they do for any large step."""
        stage = self.stages[0]
        experts = stage.layout.host_experts
        uncached = experts.layout.held(Holds.WEIGHTS) - stage.rank.expert_cache if experts else 0
        return uncached / DEFAULT_LINK if self.device.kernels.moves_experts else 0

    def of_rank(self, rank: int) -> StagePlan:
        """A rank's stage, with a program that knows which shard of each axis the rank holds."""
        assert self.estimator
        topology = self.estimator.topology
        stage = self.stages[rank // topology.stage_ranks]
        if topology.ranks == 1:
            return stage
        shard = ShardPosition(rank % topology.stage_ranks, {across: topology.index(across, rank) for across in Across})
        program = replace(stage.program, shard=shard)
        return replace(stage, program=program, layout=lay_out(program, self.estimator.kernels))


def _peaks(device: Device, options: Options) -> Peaks:
    peaks = device.peaks()
    return peaks if isinstance(options.offload, bool) else replace(peaks, host=host_peaks(device, options))


def make_plan(deployment: Deployment, options: Options, asked: Options | None = None) -> Admission:
    """Plan exactly this deployment. Where the options give no context, it takes the longest that fits.

    `asked` is what the user gave, where the options are what the planner made of that in order to offload.
    """
    asked = asked or options
    plan = _plan_without_figures(deployment, asked)
    if obstacles := obstacles_to_planning(deployment, options.topology):
        return Admission(replace(plan, reasons=list(map(str, obstacles))), deployment.device, options)

    estimator = deployment.estimator(options)
    context = capacity.choose_context(deployment, options)
    verdict = admit(deployment, options, context)

    device = deployment.device
    basis = dict(plan.basis)
    if verdict.unsupported:
        basis["workspace"] = "estimated"
    if device.unsupported or options.topology.ranks > 1:
        basis["runtime"] = "estimated"
    prompt = options.prompt or min(CEILING_PROMPT, context - options.depth)

    @cache
    def ceilings() -> Ceiling:
        return ceiling(estimator, _peaks(device, options), context, options.batch, prompt, options.depth)

    roomiest = deployment.estimator(replace(_without_expert_cache(options), cache_tokens=asked.cache_tokens))
    plan = replace(
        plan,
        admitted=verdict.admitted,
        runnable=not verdict.unsupported,
        reasons=[str(reason) for reason in verdict.reasons],
        missing_kernels=[str(obstacle) for obstacle in verdict.unsupported],
        notes=[*plan.notes, *_context_notes(deployment, asked, context, verdict)],
        basis=basis,
        budget=estimator.budget,
        context=context,
        cache_tokens=PAGE * verdict.stages[0].program.limits.pages,
        max_context=capacity.max_context(roomiest, capacity.context_limit(deployment, asked), options.batch),
        max_sequences=capacity.max_sequences(roomiest, context),
        ranks=[stage.rank for stage in verdict.stages for _ in range(options.topology.stage_ranks)],
        _ceiling=ceilings,
    )
    if estimator.offload.kinds:
        plan = _with_split(plan, verdict.stages[0], estimator.host_budget(context, options.batch))
    note = _offload_note(plan) if options is not asked and plan.admitted else None
    if note:
        plan = replace(plan, notes=[note, *plan.notes])
    return Admission(plan, device, options, estimator, tuple(verdict.stages), deployment.draft, note)


def _without_expert_cache(options: Options) -> Options:
    """The options with room for the longest context, or the most sequences, to which that cache would give way."""
    offload = options.offload
    if isinstance(offload, bool) or not offload.expert_slots:
        return options
    return replace(options, offload=replace(offload, expert_slots=0))


def _with_split(plan: Plan, stage: StagePlan, host_budget: int) -> Plan:
    program = stage.program
    offload = program.offload
    tables = stage.layout.tables
    split = Split(
        cpu_layers=offload.layers,
        experts=None if offload.expert_slots is None else program.trace.experts,
        cached_experts=offload.expert_slots,
        tables=(offload.tables if tables else Space.DEVICE).value,
        disk_bytes=tables.layout.arenas.get(Space.DISK, 0) if tables else 0,
    )
    return replace(plan, offload=split, host=stage.host, host_budget=host_budget if stage.host else None)


def _offload_note(plan: Plan) -> str:
    note = f"it does not fit in {show_bytes(plan.budget)}, so it is offloaded: {plan.offload}"
    if plan.host:
        note += f"; the host holds {show_bytes(plan.host.total)}"
    if rate := plan.ceiling.user_decode_tok_s:
        note += f"; the decode ceiling is {rate:,.1f} tokens/s"
    return f"{note}; --no-offload refuses instead"


def _plan_without_figures(deployment: Deployment, options: Options) -> Plan:
    """The part of a plan that is known even where nothing can be counted."""
    device = deployment.device
    budget = options.budget(device.memory)
    anchored = deployment.check.weights_anchored and deployment.model is not None
    basis = dict.fromkeys(LINES, "derived")
    basis["runtime"] = device.kernels.runtime_basis
    if options.format:
        basis["weights"] = "estimated"
    elif anchored:
        basis["weights"] = "anchored"
    return Plan(
        model=deployment.name,
        task=deployment.model.decoder.task if deployment.model else None,
        format=deployment.format,
        device=device.name,
        product=device.product,
        command=options.command_line("plan", deployment.name),
        reasons=[],
        notes=list(_general_notes(deployment, options, budget)),
        weights_anchored=anchored,
        basis=basis,
        stored_bytes=deployment.check.stored_bytes,
        budget=budget,
        threads=device.threads,
        kv_dtype=options.kv_dtype,
        cards=options.topology.ranks,
        **asdict(options.topology),
        context=options.context,
        draft=deployment.draft.name if deployment.draft else None,
        adapters=list(options.adapter),
        batch=options.batch,
        images_refused=None if deployment.vision else "this plan is of the text model alone",
        image_tokens=deployment.vision.sight.image_tokens if deployment.vision else None,
        tile_tokens=deployment.vision.sight.tile_tokens if deployment.vision else None,
    )


def _general_notes(deployment: Deployment, options: Options, budget: int) -> Iterator[str]:
    device = deployment.device
    draft = deployment.draft
    yield from device.notes
    yield from deployment.check.notes
    if options.yarn and deployment.model:
        stretched = deployment.model.decoder.context
        yield f"YaRN makes the model's context {stretched:,} tokens, and changes its replies to short prompts too"
    if options.draft not in (None, OFF) and deployment.model and deployment.model.recipe:
        yield f"{deployment.name} generates no text, so it takes no draft"
    if draft and draft.model and draft.name != MTP:
        for note in draft.model.checkpoint.notes:
            yield f"in the draft, {note}"
    if draft and draft.chosen:
        yield f"the draft is {draft.name}: {draft.chosen}"
    for adapter in deployment.adapters:
        yield from adapter.notes
    if budget > device.memory and not device.obstacles:
        yield f"the budget is more than the {show_bytes(device.memory)} that {device.product} has available"
    if device.present and (options.host_memory or 0) > device.host_memory > 0:
        yield f"--host-memory is more than the {show_bytes(device.host_memory)} that this machine has available"
    if options.topology.ranks > 1 and not device.present:
        yield "this is the layout that Steelyard declares; another engine may place things otherwise"
        if device.rated and not device.rated.link:
            yield f"{device.product} has no known link speed, so the ceilings leave collectives out"


def _context_notes(deployment: Deployment, options: Options, context: int, verdict: Verdict) -> Iterator[str]:
    assert deployment.model
    trained = deployment.model.decoder.context
    fits = not any(isinstance(reason, Shortfall) for reason in verdict.reasons)
    if options.context and context < options.context:
        yield f"{deployment.name} takes texts of up to {context:,} tokens, so that is its context"
    elif context > trained:
        yield f"the model was made for {trained:,} tokens of context; expect nonsense beyond that"
        if takes_yarn(deployment.model) and not options.yarn:
            yield f"--yarn {-(-context // trained)} stretches it to hold {context:,}"
    elif options.context is None and context < trained and fits:
        if verdict.stages[0].program.offload.kinds:
            why = "to leave room for the weights; see --context"
        elif context == options.cache_tokens:
            why = "all that the cache holds"
        else:
            why = f"what fits in {show_bytes(deployment.estimator(options).budget)}"
        yield f"the context is shortened from the model's {trained:,} tokens to {context:,}, {why}"
