"""Audits one of our own plans: loads it, exercises it, and holds what the system measures against it."""

import gc
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial

from steelyard.auditor import census
from steelyard.auditor.exercise import Exercise, Loaded
from steelyard.auditor.meters import HostMeter, Meter, watching
from steelyard.auditor.oracles import check_accumulators
from steelyard.auditor.report import STEP_SIZES, AfterStep, EngineAudit, Finding, Line, sum_over_ranks
from steelyard.backends.backend import Backend
from steelyard.backends.layout import Holds
from steelyard.engine.load import Prepared
from steelyard.engine.vision import TowerRunner
from steelyard.errors import BadUsage, Refused
from steelyard.planner.deployment import Deployment
from steelyard.planner.ledger import Rank
from steelyard.planner.planning import Admission
from steelyard.spec.weights import Weight
from steelyard.units import show_bytes

RELOADS = 4
# A peak may be below its plan by the larger of these.
SLACK_BYTES = 96 << 20
SLACK_SHARE = 0.01
LONGEST_RUN_CHUNKS = 4  # a longer context is not run through, but jumped

GARBAGE = {"NaN": 0xFFFFFFFF, "garbage": 1_206_993_233}  # as a float, 123,523; as two halves, about 3 and 8
_PLACES = {
    Holds.CACHE: "free pages",
    Holds.STATE: "free slots of state",
    Holds.SCRATCH: "idle slots and the workspace",
    Holds.EXPERT_CACHE: "an emptied expert cache",
}


@dataclass(frozen=True)
class Subject:
    """One rank of a plan, in this process."""

    deployment: Deployment
    admission: Admission
    rank: int
    load: Callable[[], AbstractContextManager[Loaded]]


@dataclass
class _Log:
    announce: Callable[[str], None]
    findings: list[Finding] = field(default_factory=list)
    steps: list[AfterStep] = field(default_factory=list)
    exercised: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def begin(self, what: str) -> None:
        self.exercised.append(what)
        self.announce(what)

    def bytes_of(self, kind: str) -> int:
        return sum(finding.bytes or 0 for finding in self.findings if finding.kind == kind)


class _MemoryWatch:
    """Notices what appears outside the arenas of one loaded engine."""

    def __init__(self, engine: Loaded, meters: Sequence[Meter], log: _Log) -> None:
        self._engine = engine
        self._meters = meters
        self._log = log
        self._backend = engine.core.local_backend
        self._weights = census.WeightMatcher(self._backend)
        self.copies: Counter[Weight] = Counter()
        self._known = self._census()
        for held in self._known.values():
            if weight := self._weights.with_bytes_of(held):
                self._second_layout(weight, f"{held.path} holds the bytes of", held.nbytes, "at load", None)
        self._readings = self._read()

    def _read(self) -> list[tuple[int, int]]:
        return [(meter.now(), meter.peak()) for meter in self._meters]

    def _census(self) -> dict[int, census.Held]:
        return census.census({"engine": self._engine.owner}, [each.addresses for each in self._backend.arenas])

    def _second_layout(self, weight: Weight, what: str, nbytes: int, when: str, size: int | None) -> None:
        self.copies[weight] += 1
        message = f"{when}, {what} {weight.name}: {nbytes:,} bytes"
        self._log.findings.append(Finding("second layout", message, nbytes, (weight.name,), size))

    def _unplanned(self, what: str, nbytes: int, when: str, size: int | None) -> None:
        self._log.findings.append(
            Finding("unplanned allocation", f"{when}, {what}: {nbytes:,} bytes", nbytes, (), size)
        )

    def look(self, when: str, size: int | None = None) -> int:
        """Log what has appeared since the last look, and return how much memory has grown, if only at a peak."""
        growths = [
            max(now - now_before, peak - peak_before)
            for (now, peak), (now_before, peak_before) in zip(self._read(), self._readings, strict=True)
        ]
        new = {address: held for address, held in self._census().items() if address not in self._known}
        self._known |= new
        for held in new.values():
            if weight := self._weights.with_bytes_of(held):
                self._second_layout(weight, f"{held.path} holds the bytes of", held.nbytes, when, size)
            elif weight := self._weights.with_size(held.nbytes, held.elements):
                self._second_layout(weight, f"{held.path} appeared, of the size of", held.nbytes, when, size)
            else:
                self._unplanned(f"{held.path} appeared", held.nbytes, when, size)
        for meter, grown in zip(self._meters, growths, strict=True):
            if grown <= meter.noise or new:
                continue
            if weight := self._weights.with_size(grown, slack=meter.granule):
                self._second_layout(weight, f"{meter.what} grew by the size of", grown, when, size)
            else:
                self._unplanned(f"{meter.what} outside the arena grew", grown, when, size)
        self._readings = self._read()
        return max(growths)


def _exercise(engine: Loaded, weight_bytes: int, meters: Sequence[Meter], log: _Log) -> list[list[int]]:
    """Run the engine down every path, watching its memory. Returns the replies that any fresh load must give."""
    exercise = Exercise(engine.core)
    limits = exercise.limits
    for holds in _PLACES:  # on a host, a page is not resident until it is written
        exercise.fill(holds, 0)
    exercise.reset_expert_cache()
    if engine.core.tower:  # before the watch, since an image takes memory for a while, out of the runtime's allowance
        log.begin("the largest tile of an image")
        exercise.largest_tile()
    watch = _MemoryWatch(engine, meters, log)

    log.begin("steps of 1 to 17, 63 to 65 and 513 tokens")
    largest = min(limits.rows, limits.context - 1)
    if largest < max(STEP_SIZES):
        log.notes.append(f"this plan has no step of over {largest:,} tokens, so larger ones were chunked or shortened")
    for rows in STEP_SIZES:
        exercise.one_step(rows)
        grown = watch.look(f"at a step of {rows:,} token{'s' * (rows > 1)}", rows)
        held = weight_bytes + log.bytes_of("second layout")
        log.steps.append(AfterStep(rows, 1 + max(watch.copies.values(), default=0), held, grown))

    def jump_to_the_end() -> None:
        if skipped := exercise.end_of_context(LONGEST_RUN_CHUNKS * limits.rows):
            log.notes.append(f"to reach the end of the context, {skipped:,} positions were jumped, with zeros cached")

    expected = exercise.replies()
    paths = {
        "a full chunk with a remainder": exercise.chunk_and_remainder,
        f"the planned batch of {limits.sequences:,}": exercise.whole_batch,
        "the end of the context": jump_to_the_end,
        "a shared prefix": exercise.shared_prefix,
        **({"drafted blocks": exercise.drafted_blocks} if limits.draft else {}),
        "cancelled requests": exercise.cancel,
    }
    for what, run in paths.items():
        log.begin(what)
        run()
        watch.look(f"with {what}")
        stats = engine.core.stats()
        if lost := stats.held_pages + stats.held_window_and_state_pages:
            log.findings.append(Finding("leak", f"after {what}, {lost:,} pages of the cache were not given back"))

    log.begin("garbage and NaN in free pages, idle slots and the workspace")
    _look_for_stale_reads(exercise, expected, log)
    return expected


def _look_for_stale_reads(exercise: Exercise, expected: list[list[int]], log: _Log) -> None:
    def differs(run: Callable[[], list[list[int]]]) -> bool:
        try:
            return run() != expected
        except (Refused, RuntimeError):  # logits that are not finite, or a stamp that does not match
            return True

    if differs(exercise.replies):
        log.findings.append(Finding("stale read", "the same request got other tokens after other requests had run"))
    for holds, place in _PLACES.items():
        if not any(backend.layout.held(holds) for backend in exercise.core.local_backend.arenas):
            continue
        for name, word in GARBAGE.items():
            poison = partial(exercise.fill, holds, word)
            poison()
            # Pages are poisoned once, since the request's own must survive; the workspace before every step.
            if differs(partial(exercise.replies, poison) if holds is Holds.SCRATCH else exercise.replies):
                log.findings.append(Finding("stale read", f"with {name} in {place}, a request got other tokens"))
        exercise.fill(holds, 0)


def _resident_lines(backends: Sequence[Backend], ledger: Rank) -> dict[str, int]:
    """The resident bytes of each line. A draft's regions lie among the target's, so its planned bytes are moved."""
    held = {
        holds: sum(each.backed_bytes(span) for each in backends for span in each.layout.spans(holds)) for holds in Holds
    }
    drafts = Counter(ledger.draft_lines)
    workspace = held[Holds.CONSTANTS] + held[Holds.CARRIED] + held[Holds.SCRATCH]
    return {
        "weights": held[Holds.WEIGHTS] - drafts["weights"],
        **({"expert_cache": held[Holds.EXPERT_CACHE]} if ledger.expert_cache else {}),
        "kv_cache": held[Holds.CACHE] - drafts["kv_cache"],
        "state": held[Holds.STATE] - drafts["rollback_state"],
        "workspace": workspace - drafts["hidden_states"] - drafts["workspace"],
    } | ({"draft": ledger.draft} if drafts else {})


def _tower_bytes(tower: TowerRunner) -> int:
    backend = tower.backend
    spans = (span for holds in Holds for span in backend.layout.spans(holds))
    return sum(map(backend.backed_bytes, spans)) + (0 if backend.gpu else tower.kept.nbytes)


def _reload(subject: Subject, expected: list[list[int]], log: _Log) -> None:
    with subject.load() as engine:
        if Exercise(engine.core).replies() != expected:
            log.findings.append(Finding("stale read", "the same request got other tokens after a reload"))
    del engine
    gc.collect()


def _look_for_leaks(reload: Callable[[], None], meters: Sequence[Meter], log: _Log) -> None:
    """Reload, and log what stays. An earlier unload is the baseline, since libraries keep some memory for good."""
    known = census.whole_process()
    before = [meter.now() for meter in meters]
    for _ in range(RELOADS - 1):
        reload()
    growths = [meter.now() - was for meter, was in zip(meters, before, strict=True)]
    survivors = [held for address, held in census.whole_process().items() if address not in known]
    for held in survivors:
        message = f"{held.path} outlived its engine: {held.nbytes:,} bytes"
        log.findings.append(Finding("leak", message, held.nbytes, (held.path,)))
    for meter, grown in zip(meters, growths, strict=True):
        unnamed = grown - sum(held.nbytes for held in survivors)
        if unnamed > meter.noise:
            message = f"{meter.what} grew by {unnamed:,} bytes over {RELOADS - 1} reloads"
            log.findings.append(Finding("leak", message, unnamed))


def _judged(resident: dict[str, int], peak: int, ledger: Rank, what: str, log: _Log, is_tight: bool) -> list[Line]:
    """Hold one side's peak against its ledger. Unless that `is_tight`, it has an allowance that may go unused."""
    planned = ledger.total
    if peak > planned:
        message = f"{what} is {peak - planned:,} bytes ({show_bytes(peak - planned)}) over the plan"
        log.findings.append(Finding("over the plan", message, peak - planned))
    elif is_tight and planned - peak > max(SLACK_BYTES, SLACK_SHARE * planned):
        message = f"the plan asks for {show_bytes(planned - peak)} more than was ever used"
        log.findings.append(Finding("under the plan", message, planned - peak))
    measured = resident | {"runtime": peak - sum(resident.values()), "total": peak}
    return [Line(name, getattr(ledger, name), nbytes) for name, nbytes in measured.items()]


def audit_engine(prepared: Prepared, announce: Callable[[str], None] = lambda what: None) -> EngineAudit:
    """Audit a plan. Call it in a fresh process: on a host, everything that the process has ever held counts."""
    deployment = prepared.deployment
    admission = prepared.admission
    if deployment.device.backend == "reference":
        raise BadUsage("the reference back end allocates as it likes, so there is nothing to audit; use another")
    if admission.plan.context == 1:
        raise BadUsage("an audit generates tokens, which needs a --context of at least 2")
    if len(admission.plan.ranks) > 1:
        from steelyard.engine.ranks.executor import admitted_workers

        with admitted_workers(deployment, admission, prepared.options) as workers:
            reports = workers.collective_rpc("audit", announce)
            workers.release()
        return sum_over_ranks([EngineAudit.from_dict(report) for report in reports])

    @contextmanager
    def load() -> Iterator[Loaded]:
        with prepared.load() as engine:
            yield Loaded(engine.core, engine)

    return audit_rank(Subject(deployment, admission, 0, load), announce)


def audit_rank(subject: Subject, announce: Callable[[str], None]) -> EngineAudit:
    log = _Log(announce)
    device = subject.deployment.device
    model = subject.deployment.model
    ledger = subject.admission.plan.ranks[subject.rank]
    cache_format = subject.admission.stages[0].program.cache_format
    alone = len(subject.admission.plan.ranks) == 1  # else a GPU's runtime line has an estimate in it, for NCCL
    host = subject.admission.plan.host
    weight_bytes = sum(side.weights + side.draft_lines.get("weights", 0) for side in (ledger, host) if side)
    assert model
    with watching(device) as meter:
        meters = [meter]
        with subject.load() as engine:
            if host and device.uuid:
                meters.append(host_meter := HostMeter("host memory"))
                host_meter.forget_peak()  # of compiling kernels, which only a first start does; reloads are measured
            expected = _exercise(engine, weight_bytes, meters, log)
            for path, nbytes in census.resident_source_bytes(model).items():
                message = f"{nbytes:,} bytes of {path} are still mapped and resident"
                log.findings.append(Finding("second layout", message, nbytes, (path,)))
            resident = _resident_lines([engine.core.local_backend], ledger)
            on_host = _resident_lines(engine.core.local_backend.host_parts, host) if host else {}
            if tower := engine.core.tower:
                (resident if ledger.vision else on_host)["vision"] = _tower_bytes(tower)
        del engine
        log.begin(f"{RELOADS} unloads and reloads")
        reload = partial(_reload, subject, expected, log)
        reload()
        peaks = [each.peak() for each in meters]  # before the search for leaks takes memory of its own
        _look_for_leaks(reload, meters, log)
        log.begin("attention's accumulators")
        log.findings += check_accumulators(device, cache_format)

    if not device.uuid:  # one meter has seen both sides
        peaks = [peaks[0] - sum(on_host.values()), sum(on_host.values())]
    planned = ledger.total
    measured = peaks[0]
    is_tight = alone if device.uuid else not ledger.vision  # a host's runtime line has room to decode a large photo
    is_tight &= device.kernels.runtime_basis == "measured"
    lines = _judged(resident, measured, ledger, "the peak", log, is_tight)
    # What a driver and its libraries hold on the host differs between machines.
    host_lines = _judged(on_host, peaks[1], host, "the host's peak", log, is_tight=False) if host else []
    return EngineAudit(
        ok=not log.findings,
        planned_bytes=planned,
        measured_bytes=measured,
        unaccounted_bytes=log.bytes_of("over the plan"),
        duplicated_bytes=log.bytes_of("second layout"),
        leaked_bytes=log.bytes_of("leak"),
        findings=log.findings,
        lines=lines,
        host_lines=host_lines,
        steps=log.steps,
        exercised=log.exercised,
        notes=log.notes,
    )
