"""The plan beside live use: as JSON, and for Prometheus.

Counts of tokens, steps and pages give away the length of each prompt that passes. So they are the operator's, and any
other key is shown the server's load and its own requests.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from steelyard.auditor.meters import meter_for
from steelyard.errors import Refused
from steelyard.planner.ledger import LINES
from steelyard.server.access import Client
from steelyard.server.listing import ListedModel
from steelyard.server.model_manager import ModelManager
from steelyard.server.record import Record, Tokens
from steelyard.server.residency import Resident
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
}
_MEASURED = "What the process holds on the device, for all of its models, by the system's account."
_LOAD = ("running", "waiting", "page_tokens", "decode_tok_s")  # what every key may see


class _Account:
    """The requests that have ended, of one key or of all. `labels` are those that tell models apart."""

    def __init__(self, collect: Callable[[], Iterator[Metric]], labels: Sequence[str]) -> None:
        self.collect = collect
        self.tokens = defaultdict[str | None, Tokens](Tokens)  # by model
        self.registry = prometheus.CollectorRegistry()
        self.registry.register(self)
        self._labels = labels
        meaning = "Requests to generate, by how they ended."
        self._requests = prometheus.Counter("steelyard_requests", meaning, ["outcome", *labels], registry=self.registry)
        histogram = partial(prometheus.Histogram, labelnames=labels, buckets=_SECONDS, registry=self.registry)
        self._first_token = histogram("steelyard_first_token_seconds", "From arrival to the first text.")
        self._duration = histogram("steelyard_request_seconds", "From arrival to the last text.")

    def add(self, record: Record) -> None:
        model = [record.model or ""] if self._labels else []
        self._requests.labels(record.outcome, *model).inc()
        for histogram, seconds in ((self._first_token, record.first_token), (self._duration, record.last_token)):
            if seconds is not None:
                (histogram.labels(*model) if model else histogram).observe(seconds)
        tokens = self.tokens[record.model]
        tokens.prompt += record.tokens.prompt
        tokens.cached += record.tokens.cached
        tokens.completion += record.tokens.completion


class Status:
    def __init__(self, host: ModelManager) -> None:
        self._host = host
        self._meter = meter_for(host.first.source.device)
        self._labels = ["model"] if host.has_several else []
        prometheus.disable_created_metrics()
        self._everyone = _Account(partial(self._metrics, None), self._labels)
        prometheus.ProcessCollector(registry=self._everyone.registry)
        self._own: dict[Client, _Account] = {}

    def count(self, record: Record, client: Client) -> None:
        self._everyone.add(record)
        if not client.is_operator:
            self._account(client).add(record)

    def exposition(self, client: Client) -> bytes:
        return prometheus.generate_latest(self._account(client).registry)

    def live(self, client: Client | None, model: ListedModel) -> dict[str, Any] | None:
        """A loaded model's figures. Those that the client may not see are null; without a client, none is."""
        resident = self._host.residency.residents.get(model)
        if not resident:
            return None
        whole = self._whole(resident)
        if not client or client.is_operator:
            return whole
        own = self._account(client).tokens[model.name]
        return {name: value if name in _LOAD else None for name, value in whole.items()} | {
            "ceiling_tok_s": resident.model.ceiling(whole["running"] or 1, 0),
            "prompt_tokens": own.prompt - own.cached,
            "reused_tokens": own.cached,
            "generated_tokens": own.completion,
        }

    def _account(self, client: Client) -> _Account:
        if client.is_operator:
            return self._everyone
        if client not in self._own:
            self._own[client] = _Account(partial(self._metrics, client), self._labels)
        return self._own[client]

    def _whole(self, resident: Resident) -> dict[str, Any]:
        """Read while the engine runs, so figures may be a step apart."""
        model = resident.model
        stats = model.core.stats()
        measured = None
        with suppress(Refused):
            measured = self._meter.now() if len(model.plan.ranks) == 1 else None  # ranks are other processes
        return {
            "running": stats.running,
            "waiting": stats.waiting,
            "page_tokens": PAGE,
            "pages": {"held": stats.held_pages, "cached": stats.cached_pages, "free": stats.free_pages},
            "decode_tok_s": resident.stepper.rate,
            "ceiling_tok_s": model.ceiling(stats.running or 1, stats.mean_depth),
            "measured_bytes": measured,
            "draft_proposed_tokens": stats.draft.proposed,
            "draft_accepted_tokens": stats.draft.accepted,
            "draft_speed_up": stats.draft.speed_up,
            "steps": stats.steps,
            "prompt_tokens": stats.prompt_tokens,
            "reused_tokens": stats.reused_tokens,
            "generated_tokens": stats.generated_tokens,
            "preemptions": stats.preemptions,
        }

    def _metrics(self, client: Client | None) -> Iterator[Metric]:
        def label(model: ListedModel) -> list[str]:
            return [model.name] if self._labels else []

        figures = {model: live for model in self._host.listed if (live := self.live(client, model))}
        for kind, meanings in ((CounterMetricFamily, _COUNTS), (GaugeMetricFamily, _GAUGES)):
            for name, meaning in meanings.items():
                family = kind(f"steelyard_{name}", meaning, labels=self._labels)
                for model, live in figures.items():
                    if live[name] is not None:
                        family.add_metric(label(model), live[name])
                if family.samples:
                    yield family
        if measured := next((live["measured_bytes"] for live in figures.values()), None):
            yield GaugeMetricFamily("steelyard_measured_bytes", _MEASURED, measured)

        loaded = GaugeMetricFamily("steelyard_loaded", "Whether the model is loaded.", labels=self._labels)
        for model in self._host.listed:
            loaded.add_metric(label(model), model in figures)
        pages = GaugeMetricFamily("steelyard_pages", "Pages of the cache.", labels=["state", *self._labels])
        meaning = "The ledger of the first rank."
        planned = GaugeMetricFamily("steelyard_planned_bytes", meaning, labels=["line", *self._labels])
        for model, live in figures.items():
            for state, count in (live["pages"] or {}).items():
                pages.add_metric([state, *label(model)], count)
            for line in LINES:
                planned.add_metric([line, *label(model)], model.plan["ranks"][0][line])
        yield from (family for family in (loaded, pages, planned) if family.samples)
