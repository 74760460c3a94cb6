"""What an audit finds."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

# Sizes at which engines have been seen to switch kernels, and so layouts.
STEP_SIZES = (*range(1, 18), 63, 64, 65, 513)


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str
    bytes: int | None = None
    paths: tuple[str, ...] = ()
    size: int | None = None  # of the step or the run at which it appeared

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


@dataclass(frozen=True)
class Line:
    name: str
    planned_bytes: int
    measured_bytes: int


@dataclass(frozen=True)
class AfterStep:
    rows: int
    weight_copies: int  # the most copies of any one weight
    weight_bytes: int
    grown_bytes: int  # since the step before, by the system's account


@dataclass(frozen=True)
class EngineAudit:
    ok: bool
    planned_bytes: int
    measured_bytes: int
    unaccounted_bytes: int  # measured beyond the plan
    duplicated_bytes: int
    leaked_bytes: int
    findings: list[Finding]
    lines: list[Line]
    steps: list[AfterStep]
    exercised: list[str]
    notes: list[str]
    ranks: "list[EngineAudit]" = field(default_factory=list)  # where there are several; the rest is then their sum
    host_lines: list[Line] = field(default_factory=list)  # of an offloaded model, whose `lines` are the card's

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "EngineAudit":
        kinds = {"findings": Finding, "lines": Line, "steps": AfterStep}
        listed: dict[str, Any] = {name: [kind(**each) for each in values[name]] for name, kind in kinds.items()}
        return cls(**values | listed)


def sum_over_ranks(ranks: list[EngineAudit]) -> EngineAudit:
    def total(name: str, parts: Iterable[object] = ranks) -> int:
        return sum(getattr(part, name) for part in parts)

    return replace(
        ranks[0],
        ok=all(rank.ok for rank in ranks),
        planned_bytes=total("planned_bytes"),
        measured_bytes=total("measured_bytes"),
        unaccounted_bytes=total("unaccounted_bytes"),
        duplicated_bytes=total("duplicated_bytes"),
        leaked_bytes=total("leaked_bytes"),
        findings=[
            replace(finding, message=f"on rank {index}, {finding.message}")
            for index, rank in enumerate(ranks)
            for finding in rank.findings
        ],
        lines=[
            Line(per_rank[0].name, total("planned_bytes", per_rank), total("measured_bytes", per_rank))
            for per_rank in zip(*(rank.lines for rank in ranks), strict=True)
        ],
        steps=[
            AfterStep(
                per_rank[0].rows,
                max(step.weight_copies for step in per_rank),
                total("weight_bytes", per_rank),
                total("grown_bytes", per_rank),
            )
            for per_rank in zip(*(rank.steps for rank in ranks), strict=True)
        ],
        ranks=ranks,
    )


@dataclass(frozen=True)
class ModelAudit:
    """The audit of a PyTorch model. A tie is one storage under several names, and is no finding."""

    ok: bool
    total_bytes: int  # each storage once
    duplicated_bytes: int
    findings: list[Finding]
    ties: list[Finding] = field(default_factory=list)
    appeared: list[Finding] = field(default_factory=list)  # every storage that a run left behind

    def __str__(self) -> str:
        summary = f"{self.total_bytes:,} bytes held, {self.duplicated_bytes:,} of them duplicated"
        return "\n".join([summary, *(f"  {each}" for each in (*self.findings, *self.ties, *self.appeared))])
