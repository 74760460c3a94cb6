"""steelyard selftest"""

import math
import platform
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click
from click import option

from steelyard.cli import flags
from steelyard.cli.terminal import print_json, print_notes, print_table, progress
from steelyard.errors import BadUsage, DeviceLost, Refused

if TYPE_CHECKING:
    from steelyard.auditor.selftest import Case
    from steelyard.auditor.twins import Match
    from steelyard.planner.devices import Device


@click.command(epilog=flags.MODEL_HELP)
@click.argument("model", required=False)
@option("--format", metavar="NAME", help="Test MODEL as if quantized so, such as Q4_K_M.")
@option("--kv-dtype", metavar="TYPE", help="The type of MODEL's cache: f16 (default), bf16, f32, int8 or fp8.")
@option("--threads", type=int, metavar="N", help="CPU threads against which an integrated GPU is timed.")
@flags.revision
@flags.json
def selftest(model: str | None, json: bool, **arguments: Any) -> int:
    """Check the Vulkan kernels on this GPU, and print a report.

    Each kernel runs on random weights beside its twin in NumPy. With a MODEL, only its kernels do, at its own
    sizes; none of it is downloaded. `--device auto` remembers that answer.
    """
    from steelyard.planner.devices import find_device
    from steelyard.planner.options import Options

    if model is None and (given := next((name for name, value in arguments.items() if value), None)):
        raise BadUsage(f"--{given.replace('_', '-')} goes with a MODEL")
    options = Options.read(device="vulkan", **arguments)
    device = find_device(options)
    if device.obstacles:
        raise Refused("\n".join(device.obstacles))
    print_notes(device.notes)

    from steelyard.auditor.selftest import MOST_ROWS, Case, every_case, speedup_over_cpu
    from steelyard.auditor.twins import program_of
    from steelyard.bench.random_weights import random_reader
    from steelyard.planner.deployment import deployment_for
    from steelyard.planner.vetting import Verdict, excerpt_of, keep_verdict

    speedup = None
    if model is None:
        matches, faults = _match(device, list(every_case(device)), "every kernel")
    else:
        deployment = deployment_for(model, options, device)
        excerpt = excerpt_of(deployment)
        program = program_of(excerpt, options.cache_format, MOST_ROWS)
        if missing := device.kernels.missing(program):
            raise Refused("\n".join(missing))
        matches, faults = _match(device, [Case(deployment.name, program)], "this model's kernels")
        if device.is_integrated and not faults:
            speedup = speedup_over_cpu(device, excerpt, options.cache_format, random_reader)
        keep_verdict(deployment, options, Verdict(next(iter(faults), None), speedup))

    machine = _describe(device)
    if json:
        listed = [asdict(match) | {"error": match.error if match.error < math.inf else None} for match in matches]
        print_json({"ok": not faults, "reasons": faults, "speedup": speedup, "machine": machine, "kernels": listed})
    else:
        _print_report(machine, matches, faults, speedup)
    return 1 if faults else 0


def _match(device: "Device", cases: "list[Case]", what: str) -> "tuple[list[Match], list[str]]":
    """The matches, and a sentence for each fault. A driver that fails is a fault too."""
    from steelyard.auditor.selftest import worst_matches
    from steelyard.bench.random_weights import random_reader

    begun: list[str] = []
    with progress(f"Testing {what} on {device.product}", len(cases), logged=len(cases) > 1) as advance:

        def begin(case: "Case") -> None:
            advance(bool(begun))
            begun.append(case.name)

        try:
            matches = worst_matches(device, cases, random_reader, begin)
        except (RuntimeError, DeviceLost) as error:
            return [], [f"with {begun[-1]}, {error}"]
    return matches, [str(match) for match in matches if not match.ok]


def _describe(device: "Device") -> dict[str, str]:
    from importlib.metadata import version

    from steelyard.backends.vulkan.physical import physical_device

    assert device.uuid
    system = f"{platform.system()} {platform.release()}, {platform.machine()}"
    return {"steelyard": version("steelyard"), "system": system} | physical_device(device.uuid).describe()


def _print_report(machine: dict[str, str], matches: "list[Match]", faults: list[str], speedup: float | None) -> None:
    print_table(list(machine.items()), "<<")
    print()
    rows = [(it.ops, it.stored, f"{it.error:.1e}", str(it.rows), "ok" if it.ok else "WRONG") for it in matches]
    print_table([("op", "format", "worst error", "at rows", ""), *rows], "<<>><")
    print()
    if speedup:
        print(f"It is {speedup:.2f} times as fast as the CPU.")
    print("\n".join(f"Failed: {fault}" for fault in faults) or "Every kernel matches its twin.")
