"""Whether `--device auto` takes a GPU whose driver Steelyard has not run on. `steelyard selftest` is the judge."""

import json
import signal
import subprocess
import sys
from dataclasses import replace
from typing import NamedTuple

from steelyard.disk_cache import keep, recall
from steelyard.planner.deployment import Deployment
from steelyard.planner.devices import Device
from steelyard.planner.excerpt import Excerpt, excerpt
from steelyard.planner.options import Options
from steelyard.planner.planner import plan_without_advice
from steelyard.planner.topology import Topology

_FOLDER = "selftests"
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)


class Verdict(NamedTuple):
    """What a self-test found of one model's kernels, on one device and driver."""

    fault: str | None
    speedup: float | None = None  # over the CPU, measured where the GPU is integrated


def excerpt_of(deployment: Deployment) -> Excerpt:
    (stage,) = deployment.stages(Topology())
    return excerpt(stage.trace, stage.formats)


def _key(deployment: Deployment, options: Options) -> str:
    device = deployment.device
    return repr((1, device.uuid, device.software_versions, options.cache_format.name, excerpt_of(deployment).kinds))


def keep_verdict(deployment: Deployment, options: Options, verdict: Verdict) -> None:
    keep(_FOLDER, _key(deployment, options), json.dumps(verdict).encode())


def _recalled(deployment: Deployment, options: Options) -> Verdict | None:
    stored = recall(_FOLDER, _key(deployment, options))
    return Verdict(*json.loads(stored)) if stored else None


def _tested(deployment: Deployment, options: Options, name: str) -> Verdict:
    """Run the self-test in another process, which a driver may crash or hang. It keeps its own verdict."""
    given = {"revision": options.revision, "format": options.format, "threads": options.threads}
    flags = [f"--{flag}={value}" for flag, value in (given | {"kv-dtype": options.kv_dtype}).items() if value]
    command = [sys.executable, "-P", "-m", "steelyard", "selftest", "--json", *flags, "--", name]
    test = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, check=False)
    if verdict := _recalled(deployment, options):
        return verdict
    if test.returncode < 0 or not test.stdout:
        verdict = Verdict(f"its self-test ended with status {test.returncode}")
        if -test.returncode in _CRASHES:
            keep_verdict(deployment, options, verdict)
        return verdict
    answer = json.loads(test.stdout)  # it was refused for now, or it could not write to the cache
    return Verdict(next(iter(answer["reasons"]), None), answer.get("speedup"))


def with_best_device(deployment: Deployment, options: Options, name: str, only_planning: bool) -> Deployment:
    """The deployment on its device's `untried` GPU if that passes, or else as it is. Either way a note says why."""
    cpu = deployment.device
    gpu = cpu.untried
    assert gpu

    def on(device: Device, note: str) -> Deployment:
        return replace(deployment, device=replace(device, notes=(note, *device.notes), untried=None))

    def passing_over(why: str) -> Deployment:
        return on(cpu, f"using the CPU, not {gpu.product}: {why}")

    on_gpu = replace(deployment, device=gpu)
    plan = plan_without_advice(on_gpu, options)[1].plan
    if not plan.admitted:
        return passing_over(plan.reasons[0])
    verdict = _recalled(on_gpu, options)
    using = f"using {gpu.product} through {gpu.platform.label}"
    if not verdict and only_planning:
        faster = " and it is faster than the CPU" * gpu.is_integrated
        return on(gpu, f"{using}, if at the first load this model's kernels match their twins there{faster}")
    verdict = verdict or _tested(on_gpu, options, name)
    if verdict.fault:
        return passing_over(f"{verdict.fault}; please send us what `steelyard selftest` prints")
    if not gpu.is_integrated:
        return on(gpu, f"{using}: this model's kernels have matched their twins there")
    speed = f"{verdict.speedup or 0:.2f} times as fast as the CPU"
    if (verdict.speedup or 0) <= 1:
        return passing_over(f"it measured {speed}; --device {gpu.backend} uses it anyway")
    return on(gpu, f"{using}: this model's kernels have matched their twins there, and it measured {speed}")
