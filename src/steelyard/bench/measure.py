"""From a model and a workload to a record."""

import hashlib
import math
import random
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import date

from steelyard.auditor.meters import Meter
from steelyard.backends import host_resources
from steelyard.bench.ops import OpTime, time_ops
from steelyard.bench.phases import Stopwatch
from steelyard.bench.record import FORMAT_VERSION, Host, Identity, Machine, MixedPhase, Phase, Record, code_digest
from steelyard.engine.load import Prepared
from steelyard.engine.loaded import LoadedModel
from steelyard.engine.sampling import GenerationConfig
from steelyard.errors import BadUsage, Refused
from steelyard.planner.ceiling import Roofline
from steelyard.planner.peaks import Peaks
from steelyard.spec.program import Program
from steelyard.spec.work import Load

_SAMPLED_TENSORS = 8
_SAMPLE_BYTES = 4096
_GPU_CACHE_BYTES = 128 << 20  # no supported card has a larger L2
_PROBE_RETRIES = 2


@dataclass(frozen=True)
class Workload:
    prompt: int
    generate: int
    depth: int
    repeats: int
    mixed: bool = False  # one phase of many requests, whose prompts have `prompt` tokens on average

    def __post_init__(self) -> None:
        if not (self.prompt or self.generate):
            raise BadUsage("--prompt and --generate are both 0, which leaves nothing to time")
        if self.mixed and not (self.prompt and self.generate):
            raise BadUsage("--mixed needs both a --prompt and a --generate above 0")

    @property
    def context(self) -> int:
        if self.mixed:
            return self.prompt + self._spread + self.generate
        return self.depth + max(self.prompt, self.generate) + 1  # the last sampled token needs a position too

    @property
    def runs(self) -> int:
        return (1 + self.repeats) * (1 if self.mixed else bool(self.prompt) + bool(self.generate))

    @property
    def _spread(self) -> int:
        return 3 * self.prompt // 4

    def mixed_prompt_lengths(self, batch: int) -> list[int]:
        """Half as many again as run at once, so that prompts keep arriving among replies. They are always the same."""
        rng = random.Random(0)
        return [self.prompt + rng.randint(-self._spread, self._spread) for _ in range(batch + -(-batch // 2))]

    def mixed_cache_tokens(self, batch: int) -> int:
        """Room for a whole batch of the mixed load, with an eighth of the prompts to spare."""
        return batch * (self.prompt + self.prompt // 8 + self.generate)


@dataclass(frozen=True)
class Benchmark:
    prepared: Prepared
    engine: LoadedModel
    workload: Workload
    config: GenerationConfig
    random_weights: bool

    def record(self, command: str, meter: Meter | None, tick: Callable[[], None]) -> Record:
        workload = self.workload
        device = self.prepared.deployment.device
        plan = self.engine.plan
        stopwatch = Stopwatch(self.engine.core, plan.batch, self.config, workload.depth, workload.repeats, tick)
        prefill = stopwatch.prefill(workload.prompt) if workload.prompt and not workload.mixed else []
        hits, misses = self._hits_and_misses()
        decode = stopwatch.decode(workload.generate) if workload.generate and not workload.mixed else []
        prompt_lengths = workload.mixed_prompt_lengths(plan.batch)
        mixed = stopwatch.mixed(prompt_lengths, workload.generate) if workload.mixed else []
        later_hits, later_misses = self._hits_and_misses()
        look_ups = later_hits - hits + later_misses - misses
        hit_rate = (later_hits - hits) / look_ups if look_ups else None
        greedy = stopwatch.greedy_tokens()
        identity = self._identity()
        measured = None
        with suppress(Refused):
            measured = meter.peak() if meter else None

        def judged_by(peaks: Peaks) -> Record:
            return Record(
                format_version=FORMAT_VERSION if mixed else 1,
                date=date.today().isoformat(),
                command=command,
                code_sha256=code_digest(),
                model=identity,
                machine=self._machine(peaks),
                batch=plan.batch,
                depth=workload.depth,
                kv_dtype=plan.kv_dtype,
                prefill=self._phase(prefill, peaks, workload.prompt, 1) if prefill else None,
                decode=self._phase(decode, peaks, 1, workload.generate) if decode else None,
                greedy_token_ids=greedy,
                planned_bytes=sum(rank.total for rank in plan.ranks),
                measured_bytes=measured,
                layout=str(self.prepared.options.topology) if plan.cards > 1 else None,
                mixed=self._mixed_phase(mixed, peaks, prompt_lengths) if mixed else None,
                host=self._host(peaks, hit_rate),
            )

        # A probe that ran while the machine was busy reads low, so a CPU's is run again before a record is refused.
        peaks = self.prepared.admission.peaks()
        for _ in range(0 if device.rated else _PROBE_RETRIES):
            if any(judged_by(peaks).contradictions()):
                peaks = peaks.or_better(device.peaks(fresh=True))
        return judged_by(peaks)

    def ops(self) -> dict[str, list[OpTime]]:
        workload = self.workload
        params = self.config.sampling_params()
        steps = {
            "prefill": (workload.prompt, workload.depth),
            "decode": (min(workload.generate, 1), workload.depth + workload.generate // 2),
        }
        roofline = self._roofline(self.prepared.deployment.device.peaks())
        backend = self.engine.core.local_backend
        return {
            name: time_ops(backend, roofline, tokens, depth, params, workload.repeats)
            for name, (tokens, depth) in steps.items()
            if tokens
        }

    def _hits_and_misses(self) -> tuple[int, int]:
        cache = self.engine.core.local_backend.expert_cache if self.engine.plan.host else None
        return (cache.hits, cache.misses) if cache else (0, 0)

    def _host(self, peaks: Peaks, hit_rate: float | None) -> Host | None:
        plan = self.engine.plan
        if not (plan.host and peaks.host):
            return None
        assumed = self._roofline(peaks).hit_rate
        return Host(str(plan.offload), plan.host.total, peaks.host.bandwidth, peaks.host.link, assumed, hit_rate)

    @property
    def _programs(self) -> list[Program]:
        """What a rank of each pipeline stage runs."""
        return [stage.program for stage in self.prepared.admission.stages]

    def _roofline(self, peaks: Peaks) -> Roofline:
        return self.prepared.admission.roofline(peaks)

    def _phase(self, seconds: list[float], peaks: Peaks, tokens: int, passes: int) -> Phase:
        """The record of a phase of `passes` steps, in each of which every sequence gains `tokens`.

        Its work is the least that the busiest rank does, since that is held against the peaks of one rank.
        """
        sequences = self.engine.core.limits.sequences  # of the fullest replica
        depth = self.workload.depth + (passes - 1) / 2
        works = [program.work(Load(sequences, tokens, depth)) for program in self._programs]
        floor_s = None
        if peaks.bandwidth and tokens == 1:
            floor_s, _ = self._roofline(peaks).decode(sequences, depth)
        elif peaks.bandwidth:
            floor_s, _ = self._roofline(peaks).prefill(sequences, tokens, self.workload.depth)
        return Phase(
            tokens=self.engine.plan.batch * tokens * passes,
            seconds=seconds,
            read_bytes=passes * max(work.read for work in works),
            operations=passes * max(sum(work.operations.values()) for work in works),
            passes=passes,
            floor_s=passes * floor_s if floor_s else None,
        )

    def _mixed_phase(self, seconds: list[float], peaks: Peaks, prompt_lengths: list[int]) -> MixedPhase:
        """Its least work is that of prompts of the mean length, which read no weights but those that replies read."""
        generate = self.workload.generate
        batch = self.engine.plan.batch
        sequences = self.engine.core.limits.sequences  # of the fullest replica
        rounds = len(prompt_lengths) / batch
        steps = rounds * (generate - 1)  # a reply's first token comes with its prompt
        prompt = sum(prompt_lengths) // len(prompt_lengths)
        loads = Load(rounds * sequences, prompt, 0), Load(sequences, 1, prompt + generate // 2)
        works = [tuple(map(program.work, loads)) for program in self._programs]
        floors = []
        for reading, replying in zip(*map(self._roofline(peaks).bounds, loads), strict=True) if peaks.bandwidth else ():
            if reading.compute_s is not None and replying.compute_s is not None:
                waiting_s = replying.bandwidth_s + replying.host_s
                floors.append(max(reading.compute_s + steps * replying.compute_s, steps * waiting_s))
        return MixedPhase(
            tokens=len(prompt_lengths) * generate,
            seconds=seconds,
            read_bytes=steps * max(step.read for _, step in works),
            operations=max(
                sum(prefill.operations.values()) + steps * sum(step.operations.values()) for prefill, step in works
            ),
            passes=math.ceil(steps),
            floor_s=max(floors, default=None),
            requests=len(prompt_lengths),
            prompt_tokens=sum(prompt_lengths),
        )

    def _machine(self, peaks: Peaks) -> Machine:
        """Describe the device. Rated peaks are hard limits; a CPU's measured ones are, for what its cache misses."""
        device = self.prepared.deployment.device
        hard = device.rated or peaks
        formats = {format for each in self._programs for format in (*each.formats.values(), each.cache_format)}
        used = set(map(device.kernels.arithmetic, formats))
        cache_bytes = _GPU_CACHE_BYTES if device.uuid else host_resources.cache_bytes()
        return Machine(
            device=device.name,
            product=device.product if device.uuid else host_resources.processor_name(),
            threads=device.threads,
            peaks_basis=peaks.basis,
            bandwidth=peaks.bandwidth,
            operations=dict(peaks.operations),
            hard_bandwidth=hard.bandwidth if cache_bytes else None,
            hard_operations=max(hard.operations[kind] for kind in used) if used <= hard.operations.keys() else None,
            cache_bytes=cache_bytes,
        )

    def _identity(self) -> Identity:
        model = self.prepared.model
        digest = hashlib.sha256()
        sizes = Counter[str]()
        for weight, format in model.formats.items():
            digest.update(f"{weight.name} {format.name} {weight.shape}\n".encode())
        for matrix in model.trace.matrices:
            sizes[model.formats[matrix].name] += model.formats[matrix].weight_bytes(matrix)
        stored = [] if self.random_weights else [tensors[0] for tensors in model.stored.values()]
        for tensor in stored[:: 1 + len(stored) // _SAMPLED_TENSORS]:
            digest.update(model.checkpoint.files.read(tensor.file, tensor.offset, min(tensor.nbytes, _SAMPLE_BYTES)))
        return Identity(
            name=model.checkpoint.name,
            family=model.config.values["model_type"],
            formats=[name for name, _ in sizes.most_common()],
            weight_bytes=sum(side.weights for side in self.engine.plan.sides),
            random_weights=self.random_weights,
            sha256=digest.hexdigest(),
        )
