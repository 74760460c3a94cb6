"""Benchmarks on the terminal, and as the table of the docs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from steelyard.bench import record as records
from steelyard.bench.ops import OpTime
from steelyard.bench.record import Against, Host, Phase, Record
from steelyard.cli.terminal import print_json, print_markdown, print_table, show_bandwidth, show_rate
from steelyard.errors import Unreadable
from steelyard.planner.devices import Device
from steelyard.planner.peaks import Peaks
from steelyard.units import show_bytes

if TYPE_CHECKING:
    from steelyard.bench.traffic import Spread, Traffic


def _share(phase: Phase) -> str:
    return f"{phase.tok_s / phase.ceiling_tok_s:.0%}" if phase.ceiling_tok_s else "unknown"


def print_record(record: Record) -> None:
    machine = record.machine
    model = record.model
    setting = [machine.product, *([record.layout] if record.layout else [])]
    if machine.device not in ("cuda", "vulkan") or record.host:
        setting.append(f"{machine.threads} threads{' a rank' if record.layout else ''}")
    name = f"{model.name} with random weights" if model.random_weights else model.name
    print(f"{name} on {', '.join(setting)}: batch {record.batch}, depth {record.depth:,}\n")
    rows = [("", "tokens", "runs", "median", f"ceiling ({machine.peaks_basis})", "share")]
    for name, phase in record.phases.items():
        rates = show_rate(phase.tok_s), show_rate(phase.ceiling_tok_s), _share(phase)
        rows.append((name, f"{phase.tokens_each(record.batch):,}", str(len(phase.seconds)), *rates))
    print_table(rows, "<>>>>>")
    if mixed := record.mixed:
        print(
            f"\n  {mixed.requests:,} requests, with {mixed.prompt_tokens:,} tokens of prompts that the rate leaves out"
        )
    measured = show_bytes(record.measured_bytes) if record.measured_bytes else "unknown"
    print(f"\n  memory: {measured} measured, {show_bytes(record.planned_bytes)} planned")
    if record.host:
        _print_host(record.host)
    if record.against:
        _print_comparison(record.against)


def _print_host(host: Host) -> None:
    print(f"  host: {show_bytes(host.planned_bytes)} planned; {host.split}")
    print(f"  the ceilings read it at {show_bandwidth(host.bandwidth)}, and its link at {show_bandwidth(host.link)}")
    if host.assumed_hit_rate is not None:
        measured = "unknown" if host.hit_rate is None else f"{host.hit_rate:.0%}"
        print(f"  hit rate: {measured} measured, {host.assumed_hit_rate:.0%} assumed")


def print_ops(phases: Mapping[str, Sequence[OpTime]]) -> None:
    def microseconds(seconds: float | None) -> str:
        return "unknown" if seconds is None else f"{1e6 * seconds:,.0f}"

    for name, times in phases.items():
        print()
        rows = [(f"one {name} step", "calls", "time, µs", "floor, µs", "lost, µs", "limit")]
        for time in times:
            figures = map(microseconds, (time.seconds, time.floor_s, time.lost_s))
            rows.append((time.op, str(time.calls), *figures, time.limit or ""))  # type: ignore[arg-type]
        print_table(rows, "<>>>><")


def print_peaks(device: Device, peaks: Peaks, file: TextIO) -> None:
    rates = [show_bandwidth(peaks.bandwidth or 0)]
    rates += [f"{kind} {rate / 1e12:,.3g} TOP/s" for kind, rate in peaks.operations.items()]
    if peaks.host:
        rates += [f"its host {show_bandwidth(peaks.host.bandwidth)}", f"their link {show_bandwidth(peaks.host.link)}"]
    print(f"{device.product}: {', '.join(rates)}; kept for later plans", file=file)


def _print_comparison(comparison: Against) -> None:
    print(f"\n  A is this, and B is {comparison.arm}\n")
    rows = [("", "A", "B", "A / B", "95% interval", "")]
    for name, each in comparison.ratios.items():
        interval = f"{each.interval[0]:.3f} to {each.interval[1]:.3f}"
        rows.append(
            (name, show_rate(each.a_tok_s), show_rate(each.b_tok_s), f"{each.ratio:.3f}", interval, each.verdict)
        )
    print_table(rows, "<>>>><")
    agreement = {True: "agree", False: "differ", None: "were not compared: an arm gives none"}
    print(f"\n  greedy tokens {agreement[comparison.tokens_agree]}")


def show_saved(paths: Sequence[Path], json: bool, markdown: bool) -> None:
    files = []
    for path in paths:
        files += sorted(path.glob("*.json")) if path.is_dir() else [path]
    if not files:
        raise Unreadable(f"{paths[0]} holds no records (*.json)")
    saved = {file: records.read(file) for file in files}
    if json:
        summaries = [{"file": str(file)} | record.summary() for file, record in saved.items()]
        print_json(summaries[0] if len(paths) == 1 and not paths[0].is_dir() else {"records": summaries})
    elif markdown:
        header = ["Model", "Format", "Phase", "Tokens", "Batch", "Depth", "Tokens/s", "Ceiling", "Share"]
        if any(record.against for record in saved.values()):
            header += ["Other arm", "Ratio (95% interval)"]
        print_markdown([header, *(row[: len(header)] for record in saved.values() for row in _rows(record))])
    else:
        for file, record in saved.items():
            print_record(record)
            code = "describes today's code" if record.current else "was made by other code than today's"
            print(f"  {file}, of {record.date}, {code}")
            for flag in record.flags():
                print(f"  flagged: {flag}")
            print()


def _rows(record: Record) -> list[list[str]]:
    model = record.model
    ratios = record.against.ratios if record.against else {}
    compared = {
        name: (f"{each.b_tok_s:,.1f}", "{:.2f} ({:.2f} to {:.2f})".format(each.ratio, *each.interval))
        for name, each in ratios.items()
    }
    subject = Path(model.name).name.removesuffix(".gguf")
    if model.random_weights:
        subject = f"Shapes of {subject}"
    if record.layout:
        subject += f", {record.layout}"
    if record.host:
        subject += f", offloaded from {show_bytes(record.planned_bytes)}"
    formats = ", ".join(model.formats)
    if record.kv_dtype != "f16":
        formats += f"; {record.kv_dtype} cache"
    return [
        [
            *(subject, formats, name),
            *(f"{count:,}" for count in (phase.tokens_each(record.batch), record.batch, record.depth)),
            *(show_rate(rate).removesuffix(" tokens/s") for rate in (phase.tok_s, phase.ceiling_tok_s)),
            f"{_share(phase)} (flagged)" if phase.flagged else _share(phase),
            *compared.get(name, ("", "")),
        ]
        for name, phase in record.phases.items()
    ]


def print_traffic(traffic: "Traffic") -> None:
    def spread(name: str, seconds: "Spread | None") -> tuple[str, str, str]:
        if seconds is None:
            return name, "unknown", ""
        return name, f"{1000 * seconds.median:,.1f} ms", f"median; 99th percentile {1000 * seconds.p99:,.1f} ms"

    cached = "" if traffic.cached_tokens is None else f" ({traffic.cached_tokens:,} cached)"
    print(f"{traffic.model} at {traffic.url}: {traffic.requests:,} requests, {traffic.clients:,} at a time")
    print(f"{traffic.prompt_tokens:,} tokens in{cached}, {traffic.completion_tokens:,} out, {traffic.seconds:,.2f} s\n")
    rate = "throughput", show_rate(traffic.tok_s), f"decode ceiling {show_rate(traffic.ceiling_tok_s)}"
    rows = [rate, spread("first token", traffic.first_token_s), spread("between tokens", traffic.between_tokens_s)]
    if traffic.arrivals:
        rows.append(spread(f"{traffic.arrivals:,} arrivals answered", traffic.arrival_s))
    print_table(rows, "<><")
