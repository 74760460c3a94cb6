"""The plan beside live use: as JSON, and for Prometheus."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from steelyard.auditor.meters import meter_for
from steelyard.errors import Refused
from steelyard.planner.ledger import LINES
from steelyard.server.host import Host
from steelyard.spec.state import PAGE

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_COUNTS = {
    "steps": "Steps run.",
    "prompt_tokens": "Tokens of prompts that were run.",
    "reused_tokens": "Tokens of prompts that the prefix cache held.",
    "generated_tokens": "Tokens generated.",
    "preemptions": "Times that a sequence gave up its pages.",
    "draft_proposed_tokens": "Tokens that a draft proposed.",
    "draft_accepted_tokens": "Those of them that were accepted.",
}
_GAUGES = {
    "running": "Sequences that hold a slot.",
    "waiting": "Sequences in the queue.",
    "decode_tok_s": "Tokens generated a second, over the last two seconds.",
    "ceiling_tok_s": "The most that the running sequences, or else one, could generate a second.",
    "draft_speed_up": "Of decoding so far, over the plain steps that were timed beside it.",
    "measured_bytes": "What the process holds on the device, by the system's account.",
}


class Status:
    def __init__(self, host: Host) -> None:
        self._host, self._meter = host, meter_for(host.resident.prepared.planner.device)
        prometheus.disable_created_metrics()
        self._registry = registry = prometheus.CollectorRegistry()
        registry.register(self)
        prometheus.ProcessCollector(registry=registry)
        self.requests = prometheus.Counter(
            "steelyard_requests", "Requests to generate, by how they ended.", ["outcome"], registry=registry
        )
        self.first_token, self.duration = (
            prometheus.Histogram(f"steelyard_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)
            for name, meaning in (("first_token", "From arrival to the first text."), ("request", "To the last."))
        )

    def live(self) -> dict[str, Any]:
        """Read while the engine runs, so figures may be a step apart."""
        resident = self._host.resident
        scheduler, measured = resident.runner.scheduler, None
        pool, depths = scheduler.pool, [request.cached for request in scheduler.running.copy()]
        with suppress(Refused):
            measured = self._meter.now() if len(resident.plan.ranks) == 1 else None  # ranks are other processes
        free, idle = pool.free, pool.idle
        return {
            "running": len(depths),
            "waiting": len(scheduler.waiting),
            "page_tokens": PAGE,
            "pages": {"held": pool.capacity - free, "cached": idle, "free": free - idle},
            "decode_tok_s": self._host.stepper.rate,
            "ceiling_tok_s": resident.ceiling(len(depths) or 1, sum(depths) / (len(depths) or 1)),
            "measured_bytes": measured,
            "draft_proposed_tokens": scheduler.speculated.proposed,
            "draft_accepted_tokens": scheduler.speculated.accepted,
            "draft_speed_up": scheduler.speculated.speed_up,
            **asdict(scheduler.counts),
        }

    def collect(self) -> Iterator[Metric]:
        live, rank = self.live(), self._host.resident.plan.ranks[0]
        for name, meaning in _COUNTS.items():
            yield CounterMetricFamily(f"steelyard_{name}", meaning, live[name])
        for name, meaning in _GAUGES.items():
            if live[name] is not None:
                yield GaugeMetricFamily(f"steelyard_{name}", meaning, live[name])
        yield _by_label("pages", "Pages of the cache.", "state", live["pages"])
        yield _by_label(
            "planned_bytes", "The ledger of the first rank.", "line", {line: getattr(rank, line) for line in LINES}
        )

    def exposition(self) -> bytes:
        return prometheus.generate_latest(self._registry)


def _by_label(name: str, meaning: str, label: str, values: dict[str, int]) -> Metric:
    family = GaugeMetricFamily(f"steelyard_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
