"""The rates that ceilings are made from: a maker's, or this machine's own as measured."""

import json
import math
import os
import platform
import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

from steelyard.disk_cache import keep, recall

# A probe that shared its cores reads low, and the engine could later pass a ceiling made from it.
_QUIET_CPU_SHARE = 0.8
_BUSY_KEPT_S = 600


@dataclass(frozen=True)
class HostPeaks:
    """The rates of a card's host. Each basis is given, measured or assumed."""

    bandwidth: float  # bytes a second that its CPU reads
    bandwidth_basis: str
    link: float  # bytes a second that it can send to the card
    link_basis: str
    operations: Mapping[str, float]  # of its CPU, where that was measured


@dataclass(frozen=True)
class Peaks:
    bandwidth: float | None  # bytes a second
    operations: Mapping[str, float]  # dense, a second, by arithmetic; an unknown one is left out
    basis: str
    link: float | None = None  # bytes a second that one rank can send
    host: HostPeaks | None = None  # for a program that is offloaded

    def or_better(self, other: "Peaks") -> "Peaks":
        operations = {kind: max(rate, other.operations.get(kind, 0)) for kind, rate in self.operations.items()}
        return replace(self, bandwidth=max(self.bandwidth or 0, other.bandwidth or 0) or None, operations=operations)


def _key(device_id: str) -> str:
    return f"1 {platform.node()} {os.environ.get('STEELYARD_CPU_LEVEL')} {device_id}"


def _as_peaks(rates: Mapping[str, float]) -> Peaks:
    operations = dict(rates)
    return Peaks(operations.pop("bandwidth"), operations, "measured")


def cached_peaks(device_id: str) -> Peaks | None:
    """The peaks that were measured earlier. `device_id` is a CPU's thread count, or a GPU's UUID and perhaps "link"."""
    stored = recall("peaks", _key(device_id))
    if not stored:
        return None
    rates = json.loads(stored)
    expires_at = rates.pop("expires_at", math.inf)
    return _as_peaks(rates) if time.time() < expires_at else None


def measure_peaks(backend: str, device_id: str) -> Peaks | None:
    """Run a back end's probe in another process, which keeps its buffer out of this one. None where it fails."""
    command = [sys.executable, "-P", "-m", f"steelyard.backends.{backend}.probe", device_id]
    probe = subprocess.run(command, capture_output=True, check=False)
    if probe.returncode:
        return None
    rates = json.loads(probe.stdout)
    was_busy = rates.pop("cpu_share", 1) < _QUIET_CPU_SHARE  # a GPU's probe gives no share
    expiry = {"expires_at": time.time() + _BUSY_KEPT_S} if was_busy else {}
    keep("peaks", _key(device_id), json.dumps(rates | expiry).encode())
    return _as_peaks(rates)
