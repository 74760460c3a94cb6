"""A benchmark's record: the raw samples, with all that is needed to judge them later.

docs/benchmarking.md specifies the file. Every version that was ever written must stay readable.
"""

import hashlib
import json
import statistics
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, is_dataclass
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from steelyard.bench.ratio import Ratio, ratio_of
from steelyard.checkpoint.files import parse_object, reading
from steelyard.errors import Refused, Unreadable
from steelyard.output.files import write_file
from steelyard.quantizer.plain_text import read_plain_text

FORMAT_VERSION = 2  # it added the mixed load. A record without one is written as version 1, which more releases read
FLAG_BELOW = 0.95  # of the floor
PHASES = ("prefill", "decode", "mixed")

_SKIPPED = {"tok_s": None, "ceiling_tok_s": None}  # how a summary shows a phase that was not run
_LARGEST = 1e30
_PACKAGE = Path(__file__).parents[1]
_SOURCES = (".py", ".c", ".h", ".cuh", ".slang")


@dataclass(frozen=True)
class Phase:
    """Prefill or decode. Its tokens and times are those of one run, and its work is that run's on the busiest rank."""

    tokens: int
    seconds: list[float]
    read_bytes: float
    operations: float
    passes: int  # over the weights, at the least
    floor_s: float | None  # from the ceiling's model of the device

    @property
    def tok_s(self) -> float:
        return statistics.median(self.tokens / seconds for seconds in self.seconds)

    @property
    def ceiling_tok_s(self) -> float | None:
        return self.tokens / self.floor_s if self.floor_s else None

    @property
    def flagged(self) -> bool:
        return statistics.median(self.seconds) < FLAG_BELOW * (self.floor_s or 0)

    def tokens_each(self, batch: int) -> int:
        return self.tokens // batch


@dataclass(frozen=True)
class MixedPhase(Phase):
    """Requests of many lengths, all offered at once. Its `tokens`, and so its rate, count only the replies."""

    requests: int
    prompt_tokens: int

    def tokens_each(self, batch: int) -> int:
        return self.tokens // self.requests


@dataclass(frozen=True)
class Identity:
    name: str
    family: str
    formats: list[str]  # of its matrices, most bytes first
    weight_bytes: int
    random_weights: bool
    sha256: str  # of every weight's name, format and shape, and samples of the stored bytes


@dataclass(frozen=True)
class Machine:
    """What one rank has."""

    device: str
    product: str
    threads: int
    peaks_basis: str
    bandwidth: float | None  # what the ceilings used
    operations: dict[str, float]
    hard_bandwidth: float | None  # what cannot be exceeded
    hard_operations: float | None
    cache_bytes: int  # this much of each pass may never come from memory


@dataclass(frozen=True)
class Host:
    """The host's side of an offloaded model."""

    split: str  # in words
    planned_bytes: int
    bandwidth: float  # what the ceilings used, as the next is
    link: float
    assumed_hit_rate: float | None  # of the expert cache, by the ceilings
    hit_rate: float | None  # while decoding


@dataclass(frozen=True)
class Against:
    """Tokens a second by phase, of neighbouring runs of the record's own arm (A) and another (B)."""

    arm: str
    a_tok_s: dict[str, list[float]]
    b_tok_s: dict[str, list[float]]
    tokens_agree: bool | None  # None where an arm gives no tokens

    @property
    def ratios(self) -> dict[str, Ratio]:
        return {phase: ratio_of(rates, self.b_tok_s[phase]) for phase, rates in self.a_tok_s.items()}


@dataclass(frozen=True)
class Record:
    format_version: int
    date: str
    command: str
    code_sha256: str
    model: Identity
    machine: Machine
    batch: int
    depth: int
    kv_dtype: str
    prefill: Phase | None
    decode: Phase | None
    greedy_token_ids: list[int]
    planned_bytes: int
    measured_bytes: int | None
    against: Against | None = None
    layout: str | None = None  # of several ranks, such as "TP 2, DP 2"
    mixed: MixedPhase | None = None
    host: Host | None = None

    @property
    def phases(self) -> dict[str, Phase]:
        return {name: phase for name in PHASES if (phase := getattr(self, name))}

    @property
    def current(self) -> bool:
        return self.code_sha256 == code_digest()

    def contradictions(self) -> Iterator[str]:
        """Each way in which the record claims a rate above the machine's hard peak. Such a record is refused."""
        machine = self.machine
        for name, phase in self.phases.items():
            seconds = min(phase.seconds)
            claims = (
                ("read", phase.read_bytes - phase.passes * machine.cache_bytes, machine.hard_bandwidth, 1e9, "GB/s"),
                ("computed", phase.operations, machine.hard_operations, 1e12, "TOP/s"),
            )
            for verb, amount, peak, scale, unit in claims:
                if peak and amount / seconds > peak:
                    rates = f"{amount / seconds / scale:,.4g} {unit}, above the hard peak of {peak / scale:,.4g}"
                    yield f"its {name} would have {verb} {rates}"

    def flags(self) -> Iterator[str]:
        """Each phase that beats its floor. The floor may be what is wrong, so the record is kept as it is."""
        for name, phase in self.phases.items():
            if phase.floor_s and phase.flagged:
                share = statistics.median(phase.seconds) / phase.floor_s
                cause = "the routing may favour the cached experts" if self.host else "the model may fit in cache"
                yield f"{name} took {share:.2f} of its floor; {cause}, or a peak was measured low"

    def summary(self) -> dict[str, Any]:
        """The stored fields, with what follows from them."""
        values: dict[str, Any] = asdict(self) | {"flags": list(self.flags()), "current": self.current}
        for name in PHASES:
            phase = self.phases.get(name)
            rates = {"tok_s": phase and phase.tok_s, "ceiling_tok_s": phase and phase.ceiling_tok_s}
            values[name] = (values[name] or {}) | rates
        if self.against:
            values["against"] |= {phase: asdict(ratio) for phase, ratio in self.against.ratios.items()}
        return values


@cache
def code_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(path for path in _PACKAGE.rglob("*") if path.suffix in _SOURCES):
        digest.update(
            f"{path.relative_to(_PACKAGE).as_posix()}\0".encode() + hashlib.sha256(path.read_bytes()).digest()
        )
    return digest.hexdigest()


def refuse_contradictions(record: Record, label: object) -> None:
    if contradictions := list(record.contradictions()):
        raise Refused(f"{label} contradicts itself, and is refused: {'; '.join(contradictions)}")


def save(record: Record, path: Path) -> None:
    write_file(path, json.dumps(asdict(record), indent=1).encode() + b"\n")


def is_record(path: Path) -> bool:
    with suppress(Refused):
        return bool(read(path))
    return False


def read(path: Path) -> Record:
    """Read a record from a file or a pipe."""
    with reading(path), path.open("rb") as file:
        text = read_plain_text(file, str(path))
    return parse(parse_object(text, str(path)), path)


def parse(values: dict[str, Any], path: object) -> Record:
    version = values.get("format_version")
    if version is None:
        raise Unreadable(f"{path} is not a benchmark record: it has no format_version")
    version = _typed(int, version, f"{path}: format_version")
    if not 1 <= version <= FORMAT_VERSION:
        raise Unreadable(
            f"{path} has format version {version}, and this Steelyard reads up to version {FORMAT_VERSION}"
        )
    skipped = {name: None for name in PHASES if values.get(name) == _SKIPPED}
    record: Record = _typed(Record, values | skipped, str(path))
    if not record.phases or not all(p.tokens and p.seconds and min(p.seconds) > 0 for p in record.phases.values()):
        raise Unreadable(f"{path} needs a phase with tokens, and times above zero")
    if record.mixed and not record.mixed.requests:
        raise Unreadable(f"{path}: mixed has no requests")
    if record.against:
        for phase, a_rates in record.against.a_tok_s.items():
            b_rates = record.against.b_tok_s.get(phase, [])
            if len(a_rates) != len(b_rates) or len(a_rates) < 2 or min(a_rates + b_rates) <= 0:
                raise Unreadable(f"{path}: against needs two or more pairs of rates above zero")
    refuse_contradictions(record, path)
    return record


def _typed(kind: Any, value: Any, where: str) -> Any:
    """Convert a JSON value to the annotation `kind`, or refuse it. Every number must be finite and not negative."""
    if get_origin(kind) is UnionType:
        required = next(option for option in get_args(kind) if option is not NoneType)
        return None if value is None else _typed(required, value, where)
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        return kind(
            **{each.name: _typed(each.type, value.get(each.name), f"{where}: {each.name}") for each in fields(kind)}
        )
    if get_origin(kind) is list and isinstance(value, list):
        return [_typed(get_args(kind)[0], item, where) for item in value]
    if get_origin(kind) is dict and isinstance(value, dict):
        return {key: _typed(get_args(kind)[1], item, f"{where}: {key}") for key, item in value.items()}
    if kind in (int, float):
        if type(value) in (int, kind) and 0 <= value < _LARGEST:
            return value
    elif type(value) is kind:
        return value
    raise Unreadable(f"{where} is missing" if value is None else f"{where} is not valid: {value!r:.60}")
