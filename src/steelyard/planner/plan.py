"""The answer to `steelyard plan`."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from typing import Any

from steelyard.planner.ceiling import Ceiling
from steelyard.planner.choice import Choice
from steelyard.planner.ledger import Rank
from steelyard.spec.program import Task
from steelyard.units import show_bytes

# The keys of each of `layouts` in the JSON, besides `total`.
_SUMMARY = (
    *("device", "product", "format", "kv_dtype", "cards", "tp", "pp", "ep", "dp", "context", "batch", "cache_tokens"),
    *("admitted", "runnable", "missing_kernels", "budget", "max_context", "max_sequences", "ceiling"),
    *("command", "fewer_cards", "offload", "host"),
)


@dataclass(frozen=True)
class Split:
    """What a plan keeps off its device."""

    cpu_layers: int
    experts: int | None  # of each layer, where they are in host memory
    cached_experts: int | None  # how many of those the card has room for
    tables: str  # where the tables that are only read by rows are: device, host or disk
    disk_bytes: int

    def __str__(self) -> str:
        clauses = []
        if self.cpu_layers:
            clauses.append(f"the CPU runs {self.cpu_layers:,} layer{'s' * (self.cpu_layers > 1)}")
        if self.experts:
            cached = f"{self.cached_experts:,} of each layer's {self.experts:,} cached on the card"
            clauses.append(f"the experts are in host memory, with {cached}")
        if self.disk_bytes:
            clauses.append(f"{show_bytes(self.disk_bytes)} of embeddings are read from disk")
        elif self.tables == "host" and not self.cpu_layers:
            clauses.append("the embeddings are in host memory")
        return "; ".join(clauses)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A plan, with attributes as in its JSON. What a failed check or layout leaves unknown is None."""

    model: str
    task: Task | None = None  # what the model is for: generate, embed or rerank
    format: str | None
    device: str
    product: str
    command: str  # that asks for this plan
    admitted: bool = False
    runnable: bool = False
    reasons: list[str]
    choices: list[Choice] = field(default_factory=list)  # where it is refused: the least sacrifice first
    suggestion: str | None = None  # the command of the first choice that needs no other before it
    missing_kernels: list[str] = field(default_factory=list)
    notes: list[str]
    weights_anchored: bool
    basis: dict[str, str]
    stored_bytes: int | None
    budget: int
    threads: int
    kv_dtype: str
    cards: int
    tp: int
    pp: int
    ep: int
    dp: int
    context: int | None
    batch: int
    draft: str | None = None
    adapters: list[str] = field(default_factory=list)
    cache_tokens: int | None = None  # that one replica's sequences share
    max_context: int | None = None
    max_sequences: int | None = None  # with a whole context of cache each
    ranks: list[Rank] = field(default_factory=list)
    images_refused: str | None = None  # why it takes no images; None if it does
    image_tokens: int | None = None  # the most that one image becomes
    tile_tokens: int | None = None  # the most that its vision tower makes at once
    offload: Split | None = None
    host: Rank | None = None  # what is in host memory, where the plan offloads
    host_budget: int | None = None
    layouts: "list[Plan] | None" = None  # of a search: those that fit, fewest cards first
    ranking: bool = False  # `layouts` has one row for each kind of card
    fewer_cards: Choice | None = None  # in a row of a ranking: how few would do in 4 bits
    _ceiling: Callable[[], Ceiling] = field(default=Ceiling, repr=False, compare=False)
    quantize: str | None = None  # the command that writes a 4-bit model, if that alone would be enough

    @cached_property
    def ceiling(self) -> Ceiling:
        """The best possible speeds. They are worked out when first read, since that may measure a CPU."""
        return self._ceiling()

    @property
    def sides(self) -> list[Rank]:
        """Every ledger: those of the ranks, and then any of the host."""
        return [*self.ranks, self.host] if self.host else self.ranks

    @property
    def refusal(self) -> str:
        """The reasons as one message, with the choices."""
        heading = ["This fits:" if len(self.choices) == 1 else "These fit:"] if self.choices else []
        return "\n".join([*self.reasons, *heading, *map(str, self.choices)])

    def as_dict(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self) if field.repr}
        values |= {"ranks": [asdict(rank) for rank in self.ranks], "ceiling": asdict(self.ceiling)}
        values["choices"] = [asdict(choice) for choice in self.choices]
        values |= {name: values[name] and asdict(values[name]) for name in ("fewer_cards", "offload", "host")}
        if self.layouts is not None:
            values["layouts"] = [_summary(layout) for layout in self.layouts]
        return values


def _summary(plan: Plan) -> dict[str, Any]:
    summary = {key: value for key, value in plan.as_dict().items() if key in _SUMMARY}
    summary["total"] = max(rank.total for rank in plan.ranks)
    return summary
