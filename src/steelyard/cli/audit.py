"""steelyard audit"""

import sys
from dataclasses import asdict
from itertools import groupby
from typing import TYPE_CHECKING, Any

import click

from steelyard.cli import flags
from steelyard.cli.terminal import download_with_notes, print_json, print_notes, print_table
from steelyard.units import show_bytes

if TYPE_CHECKING:
    from steelyard.auditor.report import EngineAudit, Line


@click.command(epilog=flags.MODEL_HELP)
@flags.model
@flags.plan
@flags.json
def audit(model: str, json: bool, **arguments: Any) -> int:
    """Load a plan, and prove it byte by byte.

    Exercises every path, and holds the memory that the system measures against the plan. It touches all
    that is planned, so give a --context or --memory that this machine can spare.
    """
    from steelyard.auditor.engine import audit_engine
    from steelyard.engine.load import prepare
    from steelyard.engine.ranks.launch import exec_worker_unless_driver
    from steelyard.planner.options import Options

    flags.refuse_unused_revision(model, arguments["revision"])
    options = Options.read(**arguments)
    exec_worker_unless_driver(options)
    prepared = download_with_notes(prepare(model, options, command="audit"))
    plan = prepared.admission.plan
    report = audit_engine(prepared, lambda what: print(f"Exercising {what}", file=sys.stderr))
    print_notes(report.notes)
    if json:
        print_json(
            {"model": model, "device": plan.device, "context": plan.context, "batch": plan.batch} | asdict(report)
        )
    else:
        ranks = f", summed over {len(report.ranks)} ranks" if report.ranks else ""
        print(f"{model} on {plan.device}: {plan.batch:,} x {plan.context:,} tokens{ranks}\n")
        _print_report(report)
    return 0 if report.ok else 1


def _print_lines(side: str, lines: "list[Line]") -> None:
    rows = [(side, "planned", "measured", "difference")]
    for line in lines:
        planned = line.planned_bytes
        measured = line.measured_bytes
        difference = f"{'-' if measured < planned else '+'}{show_bytes(abs(measured - planned))}"
        rows.append((line.name, f"{planned:,}", f"{measured:,}", difference))
    print_table(rows, "<>>>")
    print()


def _print_report(report: "EngineAudit") -> None:
    _print_lines("card" if report.host_lines else "", report.lines)
    if report.host_lines:
        _print_lines("host", report.host_lines)
    steps = [("tokens in a step", "copies of a weight", "weight bytes")]
    for (copies, nbytes), alike in groupby(report.steps, lambda step: (step.weight_copies, step.weight_bytes)):
        steps.append((_ranges([step.rows for step in alike]), str(copies), f"{nbytes:,}"))
    print_table(steps, "<>>")
    print()
    for finding in report.findings:
        print(f"  {finding}")
    if report.ok:
        print("Clean: within the plan, nothing held twice, nothing leaked, nothing stale read.")
    else:
        print(f"\n{len(report.findings):,} finding{'s' * (len(report.findings) > 1)}.")


def _ranges(counts: list[int]) -> str:
    """Write ascending numbers as ranges, such as "1-3, 7"."""
    runs: list[list[int]] = []
    for count in counts:
        if runs and count == runs[-1][-1] + 1:
            runs[-1].append(count)
        else:
            runs.append([count])
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
