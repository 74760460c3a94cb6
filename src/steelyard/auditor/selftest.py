"""The self-test of a Vulkan device: the programs that it runs, and its report."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from steelyard.auditor.twins import Match, match_twins, program_of, steps_of
from steelyard.backends.layout import lay_out
from steelyard.checkpoint.catalogue import formats, specimens
from steelyard.engine.opening import StandIn
from steelyard.planner.devices import Device, find_device
from steelyard.planner.excerpt import VOCABULARY, Excerpt, excerpt, kind_of
from steelyard.planner.options import Options
from steelyard.planner.support import format_of
from steelyard.spec import ops
from steelyard.spec.formats import BF16, CACHE_INT8, DTYPES, F16, FP8, Format
from steelyard.spec.ops import Buffer, Rows
from steelyard.spec.program import Program, Trace
from steelyard.spec.recorder import Recorder
from steelyard.spec.weights import Axis, Role, Weight

MOST_ROWS = 1024

# What makes a family quick to test. Its heads keep their size where its config gives one.
_SMALL = {"hidden_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
_SMALL |= dict.fromkeys(("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"), 256)
_SMALL |= dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 32)
_FORMAT_FAMILIES = ("llama", "qwen3_moe")  # between them they have every kind of product

_PROMPT = 512  # tokens of the request by which two devices are compared
_REPLY = 128
_TIMED_ROWS = 64


@dataclass(frozen=True)
class Case:
    name: str
    program: Program


def every_case(device: Device, rows: int = MOST_ROWS) -> Iterator[Case]:
    """Families that have every kind of op between them; then each format and each type of cache."""

    def cases(family: str, trace: Trace, format: Format, cache: Format = F16) -> Iterator[Case]:
        stored = {weight: format_of(weight, format) for weight in trace.weights}
        program = program_of(excerpt(trace, stored), cache, rows)
        if not device.kernels.missing(program):
            yield Case(f"{family} in {format.name}, with a cache of {cache.name}", program)

    traces = {each.family: each.trace for each in specimens(_SMALL) if each.trace.samplers}
    families = [case for family, trace in traces.items() for case in cases(family, trace, BF16)]
    untested = {case: set(map(kind_of, case.program.trace.ops)) for case in families}
    while untested:
        case = max(untested, key=lambda case: len(untested[case]))
        yield case
        untested = {other: left for other, kinds in untested.items() if (left := kinds - untested[case])}
    yield from cases("the ops of drafts", _ops_of_drafts(), BF16)
    for format in dict.fromkeys(format for _, format in formats()):
        for family in _FORMAT_FAMILIES:
            yield from cases(family, traces[family], format)
    for cache in (BF16, CACHE_INT8, FP8):
        yield from cases("llama", traces["llama"], F16, cache)


def _ops_of_drafts() -> Trace:
    """Those that no family has."""
    rec = Recorder()
    hidden = Axis("hidden", 264)
    zeros = Weight("bias", (hidden,), Role.OTHER, usual_format=DTYPES["I64"])  # as random integer biases are
    x = rec.embed(Weight("table", (Axis("tokens", VOCABULARY), hidden), Role.TABLE))
    recent = ops.recent_states("recent", hidden)
    previous = Buffer("previous", hidden, Rows.STEP)
    both = Buffer("both", Axis("both", 2, hidden.size), Rows.STEP, operand=True)
    taken = Buffer("taken", hidden, Rows.OUTPUT)
    logits = Buffer("logits", hidden, Rows.OUTPUT)
    rec.add(ops.RecallPrevious(recent, x, previous))
    rec.add(ops.KeepRecent(recent, x))
    rec.add(ops.Capture(previous, 0, both))
    rec.add(ops.Capture(x, 1, both))
    rec.add(ops.SoftCap(30.0, both))
    rec.add(ops.TakeOutputRows(x, taken))
    rec.add(ops.ScatterLogits(taken, zeros, logits))
    rec.sample(logits)
    return rec.finish()


def worst_matches(
    device: Device, cases: Sequence[Case], stand_in: StandIn, begin: Callable[[Case], None]
) -> list[Match]:
    """The worst match of each kind of launch in each format, with all the shaders that served it."""
    worst: dict[tuple[str, str], Match] = {}
    for case in cases:
        begin(case)
        for match in match_twins(device, case.program, stand_in):
            earlier = worst.get((match.ops, match.stored), match)
            shaders = tuple(sorted({*earlier.shaders, *match.shaders}))
            worst[match.ops, match.stored] = replace(max(earlier, match, key=lambda it: it.error), shaders=shaders)
    return [worst[key] for key in sorted(worst)]


def speedup_over_cpu(gpu: Device, model: Excerpt, cache_format: Format, stand_in: StandIn) -> float:
    """How many times as fast the GPU would read a prompt and reply to it, by the times of the model's excerpt."""
    program = program_of(model, cache_format, _TIMED_ROWS)

    def seconds_on(device: Device) -> float:
        with closing(device.new_backend(program, lay_out(program, device.kernels))) as backend:
            backend.open(stand_in(program, False))
            every_op = [range(len(program.trace.ops))]
            prefill, decode = (
                min(backend.time_ops(replace(step, outputs=step.outputs[:1]), every_op)[0] for _ in range(3))
                for step in steps_of(program, [_TIMED_ROWS, 1])
            )
        return prefill * _PROMPT / _TIMED_ROWS + decode * _REPLY

    return seconds_on(find_device(Options("cpu", threads=gpu.threads))) / seconds_on(gpu)
