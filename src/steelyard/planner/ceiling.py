"""Ceilings: the least that a rank's program must read, multiply and send, at a device's peaks.

The three are taken to overlap perfectly, and activations and latencies are left out, so a run is slower.
Only a model that fits in the processor's cache, or routing that is far from uniform, can beat one.
An offloaded model also waits for its host, since each layer needs the result of the one before.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from steelyard.backends.kernel import KernelRegistry
from steelyard.backends.layout import HOST_KERNELS, Layout, lay_out
from steelyard.backends.offload import streaming
from steelyard.backends.offload.experts import most_guests
from steelyard.planner.estimator import MemoryEstimator
from steelyard.planner.peaks import HostPeaks, Peaks
from steelyard.spec.ops import FusedMoe
from steelyard.spec.program import Program
from steelyard.spec.weights import Weight
from steelyard.spec.work import Load, Work

_MOST_MICRO_BATCHES = 8  # counts that are tried, from one up to the pipeline's depth


@dataclass(frozen=True)
class Bound:
    """The least that one step takes on one rank. A time is None where the device's figure for it is unknown."""

    read_bytes: float
    operations: float
    sent_bytes: float
    bandwidth_s: float
    compute_s: float | None
    link_s: float | None
    host_read_bytes: float = 0  # by the CPU, or for the link to the card
    host_s: float = 0  # for which the device waits for the CPU, besides the longest of the other times

    @property
    def times(self) -> dict[str, float]:
        return {"bandwidth": self.bandwidth_s, "compute": self.compute_s or 0, "link": self.link_s or 0}

    @property
    def seconds(self) -> float:
        return max(self.times.values()) + self.host_s

    @property
    def limit(self) -> str:
        times = self.times | {"host": self.host_s}
        return max(times, key=times.__getitem__)


@dataclass(frozen=True)
class Ceiling:
    """The best possible rates, from `depth` cached tokens and with `prompt` to prefill.

    A rate is summed over the batch, unless it is a user's: that of one sequence while the whole batch runs.
    """

    decode_tok_s: float | None = None
    user_decode_tok_s: float | None = None
    decode_limit: str | None = None  # bandwidth, compute, link or host
    full_context_decode_tok_s: float | None = None
    full_context_user_decode_tok_s: float | None = None
    full_context_decode_limit: str | None = None
    prefill_tok_s: float | None = None
    prefill_limit: str | None = None
    first_token_s: float | None = None  # of one sequence alone
    first_token_limit: str | None = None
    prompt: int | None = None
    depth: int | None = None
    basis: str = "unknown"
    decode_stages: Sequence[Bound] = ()  # of each rank in each pipeline stage
    prefill_stages: Sequence[Bound] = ()
    host: HostPeaks | None = None  # the rates that an offloaded model's host is taken to have
    hit_rate: float | None = None  # of its expert cache, as routing is taken to be uniform


@dataclass(frozen=True)
class Roofline:
    estimator: MemoryEstimator
    peaks: Peaks
    programs: Sequence[Program]

    def bounds(self, load: Load) -> list[Bound]:
        if self.peaks.host:
            return [self._offloaded_bound(self.peaks.host, load)]
        return [self.bound(work) for work in self._works(load)]

    def _works(self, load: Load) -> list[Work]:
        return [program.work(load) for program in self.programs]

    def bound(self, work: Work) -> Bound:
        peaks = self.peaks
        assert peaks.bandwidth
        compute = _compute_s(work, peaks.operations, self.estimator.kernels)
        link: float | None = 0.0
        if work.sent:
            link = work.sent / peaks.link if peaks.link else None
        return Bound(work.read, sum(work.operations.values()), work.sent, work.read / peaks.bandwidth, compute, link)

    @cached_property
    def _layout(self) -> Layout:
        return lay_out(self.programs[0], self.estimator.kernels)

    @property
    def hit_rate(self) -> float | None:
        """The share of the experts that the card caches, which under uniform routing is the share of hits."""
        program = self.programs[0]
        slots = program.offload.expert_slots
        return None if slots is None else slots / program.trace.experts

    def _offloaded_bound(self, host: HostPeaks, load: Load) -> Bound:
        layout = self._layout
        work = layout.device_program.work(load)
        misses = self._misses(load)
        on_cpu = layout.cpu_layers.program.work(load) if layout.cpu_layers else Work()
        if streaming.streamed_ops(layout.device_program) and load.rows > streaming.CPU_ROWS:
            work.add(on_cpu)  # the card runs those layers too, and the link brings what they read
            work.sent += on_cpu.read
            on_cpu = Work()
        layers_read = on_cpu.read
        moves_experts = self.estimator.kernels.moves_experts
        streams = moves_experts and layout.host_experts and load.rows > layout.host_experts.program.limits.rows
        if streams:  # the card computes every expert, while the link brings those that are not cached
            work.sent += misses.read
        else:
            work.add(misses, -1)
            on_cpu.add(misses)
        bound = self.bound(replace(work, sent=0))
        cpu_compute_s = _compute_s(on_cpu, host.operations, HOST_KERNELS)
        misses_s = 0 if streams else (misses.read - self._guest_bytes(host, misses.read)) / host.bandwidth
        cpu_s = max(layers_read / host.bandwidth + misses_s, cpu_compute_s or 0)
        if misses.read and not streams:  # the card reads the hits meanwhile
            assert self.peaks.bandwidth and self.hit_rate is not None
            hits_s = misses.read * self.hit_rate / (1 - self.hit_rate) / self.peaks.bandwidth
            cpu_s -= min(hits_s, misses_s)
        return replace(
            bound,
            sent_bytes=work.sent,
            link_s=work.sent / host.link,
            compute_s=None if cpu_compute_s is None and (layers_read or not moves_experts) else bound.compute_s,
            host_read_bytes=layers_read + misses.read,
            host_s=cpu_s,
        )

    @property
    def _experts_ops(self) -> list[FusedMoe]:
        return [op for op in self._layout.device_program.trace.model.ops if isinstance(op, FusedMoe)]

    def _guest_bytes(self, host: HostPeaks, missed: float) -> float:
        """How much of a step's misses the link carries while the CPU reads the rest.

        Its rate adds to what the CPU's threads were measured to read, but not to the bandwidth of the memory itself,
        which is what a given or assumed figure is.
        """
        if host.bandwidth_basis != "measured" or self.estimator.kernels.on_host:
            return 0
        program = self._layout.device_program
        room = sum(
            most_guests(op) * program.weight_bytes(weight) / op.experts.size
            for op in self._experts_ops
            for weight in op.find(Weight)
        )
        return min(room, missed * host.link / (host.bandwidth + host.link))

    def _misses(self, load: Load) -> Work:
        """The work of the experts that the card does not cache."""
        routed = Work()
        for op in self._experts_ops:
            op.count(routed, self._layout.device_program, load)
        misses = Work()
        if self.hit_rate is not None and self.hit_rate < 1:
            misses.add(routed, 1 - self.hit_rate)
        return misses

    def decode(self, sequences: int, depth: float) -> tuple[float, list[Bound]]:
        """Seconds for each sequence of one replica to gain a token, with the best count of micro-batches."""
        most = min(sequences, len(self.programs))
        best = []
        for count in {1 + (most - 1) * index // _MOST_MICRO_BATCHES for index in range(_MOST_MICRO_BATCHES + 1)}:
            bounds = self.bounds(Load(sequences / count, 1, depth))
            times = [bound.seconds for bound in bounds]
            best.append((max(sum(times), count * max(times)), bounds))
        return min(best, key=lambda each: each[0])

    def prefill(self, sequences: int, prompt: int, depth: int) -> tuple[float | None, list[Bound]]:
        """Seconds to prefill. Chunks may overlap in a pipeline, so it is the slowest stage or one token's passage."""
        bounds = self.bounds(Load(sequences, prompt, depth))
        if any(bound.compute_s is None for bound in bounds):
            return None, bounds
        passage = sum(bound.seconds for bound in self.bounds(Load(1, 1, depth))) if len(bounds) > 1 else 0
        return max(passage, *(bound.seconds for bound in bounds)), bounds


class _KeptRoofline(Roofline):
    """A roofline that keeps the work that it counts, for other cards. A server, whose loads never repeat, must not."""

    def _works(self, load: Load) -> list[Work]:
        kept = self.estimator.counts.work
        key = (self.programs[0].limits, load)
        if key not in kept:
            kept[key] = super()._works(load)
        return kept[key]


def _compute_s(work: Work, peaks: Mapping[str, float], kernels: KernelRegistry) -> float | None:
    seconds = 0.0
    for format, operations in work.operations.items():
        peak = peaks.get(format.arithmetic or "") or peaks.get(kernels.arithmetic(format))
        if not peak:
            return None
        seconds += operations / peak
    return seconds


def _limit(bounds: Sequence[Bound]) -> str:
    return max(bounds, key=lambda bound: bound.seconds).limit


def _without_decoding(roofline: Roofline, texts: int, prompt: int, depth: int) -> Ceiling:
    """The ceiling of a model that embeds or reranks, with as many texts at once as it takes."""
    seconds, bounds = roofline.prefill(texts, prompt, depth)
    return Ceiling(
        prefill_tok_s=texts * prompt / seconds if seconds else None,
        prefill_limit=_limit(bounds) if seconds else None,
        prompt=prompt,
        depth=depth,
        basis=roofline.peaks.basis,
        prefill_stages=bounds,
    )


def ceiling(estimator: MemoryEstimator, peaks: Peaks, context: int, batch: int, prompt: int, depth: int) -> Ceiling:
    if peaks.bandwidth is None:
        return Ceiling(prompt=prompt, depth=depth)
    roofline = _KeptRoofline(estimator, peaks, estimator.programs(context, batch))
    sequences = roofline.programs[0].limits.sequences
    if roofline.programs[0].trace.pooled:
        return _without_decoding(roofline, sequences, prompt, depth)
    decode, decoding = roofline.decode(sequences, depth)
    full, at_full = roofline.decode(sequences, context - 1)
    prefill, prefilling = roofline.prefill(sequences, prompt, depth)
    first, alone = (prefill, prefilling) if sequences == 1 else roofline.prefill(1, prompt, depth)
    return Ceiling(
        decode_tok_s=batch / decode,
        user_decode_tok_s=1 / decode,
        decode_limit=_limit(decoding),
        full_context_decode_tok_s=batch / full,
        full_context_user_decode_tok_s=1 / full,
        full_context_decode_limit=_limit(at_full),
        prefill_tok_s=batch * prompt / prefill if prefill else None,
        prefill_limit=_limit(prefilling) if prefill else None,
        first_token_s=first,
        first_token_limit=_limit(alone) if first else None,
        prompt=prompt,
        depth=depth,
        basis=peaks.basis,
        decode_stages=decoding,
        prefill_stages=prefilling,
        host=peaks.host,
        hit_rate=roofline.hit_rate,
    )
