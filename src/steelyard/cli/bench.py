"""steelyard bench"""

import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click import option

from steelyard.cli import flags
from steelyard.cli.terminal import load_with_progress, print_json, print_notes, progress
from steelyard.errors import BadUsage, Refused
from steelyard.output.files import refuse_unwritable
from steelyard.output.inputs import refuse_input
from steelyard.units import parse_tokens

if TYPE_CHECKING:
    from steelyard.bench.against import Arm
    from steelyard.bench.measure import Workload
    from steelyard.bench.ops import OpTime
    from steelyard.bench.record import Record
    from steelyard.planner.devices import Device
    from steelyard.planner.options import Options

_FILTERS = ("temperature", "top_k", "top_p", "min_p")
_SIZES = {"prompt": "512", "generate": "128"}
_MIXED_SIZES = {"prompt": "1024", "generate": "256", "batch": 256}
_FOR_A_SERVER = ("model", "api_key", "arrivals", "prompt", "generate", "depth", "repeats", "batch", *_FILTERS, "json")


@click.command(epilog=flags.MODEL_HELP)
@click.argument("model", required=False)
@option("--prompt", metavar="N", help="Tokens a sequence to prefill; 0 skips it. Default: 512.")
@option("--generate", metavar="N", help="Tokens a sequence to decode; 0 skips it. Default: 128.")
@option("--depth", default="0", metavar="N", help="Tokens already cached when each phase starts. Default: 0.")
@option(
    "--repeats",
    type=click.IntRange(1, 1000),
    metavar="N",
    help="Timed runs. Default: 5, or 1 with --against or --mixed.",
)
@option(
    "--mixed", is_flag=True, help="Time many requests at once: by default 384, of about 1,024 tokens in and 256 out."
)
@option("--random-weights", is_flag=True, help="Time the config or headers with random weights; download none.")
@option("--format", metavar="NAME", help="With --random-weights: as if quantized so, such as Q4_K_M.")
@option("--ops", is_flag=True, help="List each op's time beside its own floor.")
@option("--peaks", is_flag=True, help="Measure this machine's peaks, and keep them for later plans. Needs no MODEL.")
@option("--against", metavar="ARM", help="Compare with '[steelyard or llama-bench executable] [model] [flags]'.")
@option("--rounds", default=3, type=click.IntRange(1, 100), metavar="N", help="Of A B B A, for --against. Default: 3.")
@option("--save", type=Path, metavar="FILE", help="Write the record.")
@option("--read", type=Path, multiple=True, metavar="PATH", help="Show a saved record, or a folder's; run nothing.")
@option("--markdown", is_flag=True, help="With --read: print one table.")
@option("--url", help="Load a running server instead: --batch clients, each streaming --repeats requests.")
@option("--arrivals", metavar="N", help="With --url: beside the clients, a prompt of N tokens arrives each second.")
@option("--api-key", envvar="STEELYARD_API_KEY", metavar="KEY", help="With --url: the server's; or STEELYARD_API_KEY.")
@flags.filters
@flags.plan
@flags.json
def bench(
    model: str | None,
    json: bool,
    read: tuple[Path, ...],
    markdown: bool,
    peaks: bool,
    against: str | None,
    rounds: int,
    save: Path | None,
    ops: bool,
    url: str | None,
    api_key: str | None,
    arrivals: str | None,
    **arguments: Any,
) -> None:
    """Time prefill and decode beside their ceilings.

    Both go through the code that `run` uses. The context defaults to one that just holds them.
    """
    from steelyard.bench import record
    from steelyard.bench.against import interleave, other_arm, pooled, steelyard_arm
    from steelyard.bench.measure import Workload
    from steelyard.cli import bench_text
    from steelyard.planner.devices import find_device
    from steelyard.planner.options import Options

    _refuse_unused_flags(model, url, arguments["revision"])
    if read:
        return bench_text.show_saved(read, json, markdown)
    arguments["repeats"] = arguments["repeats"] or (1 if against is not None or arguments["mixed"] else 5)
    defaults = _MIXED_SIZES if arguments["mixed"] else _SIZES
    arguments |= {name: size for name, size in defaults.items() if arguments[name] is None}
    passed_on = _flags(arguments)
    random_weights = arguments.pop("random_weights")
    workload = Workload(
        prompt=parse_tokens(arguments.pop("prompt"), "--prompt", least=0),
        generate=parse_tokens(arguments.pop("generate"), "--generate", least=0),
        depth=parse_tokens(arguments.pop("depth"), "--depth", least=0),
        repeats=arguments.pop("repeats"),
        mixed=arguments.pop("mixed"),
    )
    sampling = flags.take_sampling_options(arguments)
    options = Options.read(**arguments)
    if workload.mixed and (ops or workload.depth):
        raise BadUsage(f"{'--ops' if ops else '--depth'} does not go with --mixed")
    if ops and options.topology.ranks > 1:
        raise BadUsage("--ops times the ops of one rank; leave out --tp, --pp, --ep and --dp")
    if url is not None:
        from steelyard.bench.traffic import generate_traffic

        arriving = 0 if arrivals is None else parse_tokens(arrivals, "--arrivals")
        traffic = generate_traffic(url, model, api_key, options.batch, workload, sampling, arriving)
        return print_json(asdict(traffic)) if json else bench_text.print_traffic(traffic)
    if model is None:
        if not peaks:
            raise BadUsage("give a MODEL to time, or --url, --peaks or --read")
        return _measure_peaks(find_device(options), json, alone=True)

    other = None
    if against is not None:
        if ops:
            raise BadUsage("--ops is for one arm; leave out --against")
        device = find_device(options)
        threads = device.threads * options.topology.ranks
        other = other_arm(against, model, passed_on, workload, options.batch, not device.kernels.on_host, threads)
    arms = [steelyard_arm(model, passed_on), *([other] if other else [])]
    if save:
        refuse_unwritable(save)
        refuse_input(save, (name for arm in arms for name in _inputs(arm)), record.is_record)
    if peaks:
        _measure_peaks(find_device(options), json, alone=False)
    if other:
        with progress("Timing A B B A", 4 * rounds) as advance:
            comparison, runs = interleave(arms[0], other, rounds, lambda: advance(1))
        result = pooled(runs, comparison)
        op_times: dict[str, list[OpTime]] = {}
    else:
        result, op_times = _time(model, options, workload, sampling, random_weights, ops, passed_on)

    record.refuse_contradictions(result, "this measurement")
    if save:
        record.save(result, save)
    print_notes(f"flagged: {flag}" for flag in result.flags())
    if json:
        listed = {name: [asdict(time) for time in times] for name, times in op_times.items()}
        return print_json(result.summary() | ({"ops": listed} if ops else {}))
    bench_text.print_record(result)
    return bench_text.print_ops(op_times)


def _refuse_unused_flags(model: str | None, url: str | None, revision: str | None) -> None:
    flags.refuse_beside("read", allowed=("json", "markdown"))
    flags.refuse_without("read", "markdown")
    flags.refuse_beside("markdown", allowed=("read",))
    flags.refuse_beside("url", allowed=_FOR_A_SERVER)
    flags.refuse_without("url", "api_key")
    flags.refuse_without("url", "arrivals")
    flags.refuse_without("against", "rounds")
    if model is None:
        flags.refuse_beside("peaks", allowed=("device", "threads", "json"))
    elif url is None:
        flags.refuse_unused_revision(model, revision)


def _inputs(arm: "Arm") -> Iterator[str]:
    """Every name that an arm may read, with the draft that `--draft auto` would find for it."""
    from steelyard.planner.deployment import deployment_for
    from steelyard.planner.options import Options

    yield from arm.words
    if "auto" in arm.words and any(word.startswith("--draft") for word in arm.command):
        draft = deployment_for(arm.model, Options(device="cpu", draft="auto")).draft
        yield draft.name if draft else ""


def _flags(arguments: dict[str, Any]) -> list[str]:
    given = [
        (f"--{key.replace('_', '-')}", value)
        for key, values in arguments.items()
        for value in (values if isinstance(values, tuple) else [values])
        if value is not None and value is not False
    ]
    return [flag if value is True else f"{flag}={value}" for flag, value in given]


def _measure_peaks(device: "Device", json: bool, alone: bool) -> None:
    from steelyard.cli.bench_text import print_peaks
    from steelyard.planner.host import host_peaks
    from steelyard.planner.options import Options

    if not device.present or device.obstacles:
        raise BadUsage("; ".join(device.obstacles) or f"{device.name} is not in this machine, so it cannot be measured")
    peaks = device.peaks(fresh=True)
    if peaks.basis != "measured":
        raise Refused(f"{device.product} could not be measured; the probe needs about 2 GiB of free memory")
    if device.uuid and device.host_memory:
        peaks = replace(peaks, host=host_peaks(device, Options(), fresh=True))
    if json and alone:
        print_json({"device": device.name, "product": device.product, "peaks": asdict(peaks)})
    else:
        print_peaks(device, peaks, sys.stdout if alone else sys.stderr)


def _time(
    model: str,
    options: "Options",
    workload: "Workload",
    sampling: dict[str, Any],
    random_weights: bool,
    ops: bool,
    passed_on: list[str],
) -> "tuple[Record, dict[str, list[OpTime]]]":
    from steelyard.auditor.meters import meter_for
    from steelyard.bench.measure import Benchmark
    from steelyard.bench.random_weights import random_reader
    from steelyard.engine.load import prepare
    from steelyard.engine.ranks.launch import exec_worker_unless_driver
    from steelyard.planner.host import host_peaks

    exec_worker_unless_driver(options)
    if options.context is not None and options.context < workload.context:
        raise BadUsage(f"these phases need a --context of at least {workload.context}")
    # A draft gains nothing on random tokens, so there is none unless it is asked for.
    options = replace(options, context=options.context or workload.context, draft=options.draft or "off", images=False)
    if workload.mixed and not options.cache_tokens:
        cache_tokens = workload.mixed_cache_tokens(-(-options.batch // options.dp))
        options = replace(options, cache_tokens=max(cache_tokens, options.context or 0))
    prepared = prepare(model, options, "plan", stand_in=random_reader if random_weights else None)
    prepared.text_processor.require("generate")
    host = prepared.admission.peaks().host if prepared.admission.plan.host else None
    if host and host.link_basis == "assumed" and prepared.deployment.device.uuid:
        host_peaks(prepared.deployment.device, options, fresh=True)  # which keeps them, for the record's ceilings
    meter = None
    with suppress(Refused):  # the record then says that the memory is unknown
        if options.topology.ranks == 1:  # a meter sees only this process
            meter = meter_for(prepared.deployment.device)
    with load_with_progress(prepared) as engine, progress("Timing", workload.runs) as advance:
        benchmark = Benchmark(
            prepared, engine, workload, prepared.text_processor.defaults.with_options(sampling), random_weights
        )
        result = benchmark.record(shlex.join(["steelyard", "bench", model, *passed_on]), meter, lambda: advance(1))
        return result, benchmark.ops() if ops else {}
