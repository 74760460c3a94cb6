"""Results go to standard output; notes and progress go to standard error. Users' text is never markup."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from steelyard.engine.load import Prepared
    from steelyard.engine.loaded import LoadedModel

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\t\n"}


def printable(text: str) -> str:
    """Text with its control characters spelt out, since a terminal would obey them. Tabs and line ends stay."""
    return text.replace("\r\n", "\n").translate(_CONTROLS)


def print_json(value: Mapping[str, Any]) -> None:
    print(json.dumps(value, indent=2))


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print(f"note: {note}", file=sys.stderr)


def print_table(rows: Iterable[Iterable[str]], alignments: str) -> None:
    """Print rows in columns. `alignments` has a '<' or a '>' for each column."""
    cells = [list(row) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (f"{cell:{align}{width}}" for cell, align, width in zip(row, alignments, widths, strict=True))
        print(f"  {'   '.join(padded)}".rstrip())


def print_markdown(rows: Sequence[Sequence[str]]) -> None:
    def escaped(cell: str) -> str:
        return re.sub(r"([|<\\`])", r"\\\1", " ".join(cell.split()))

    header, *body = rows
    for row in (header, ["---"] * len(header), *body):
        print(f"| {' | '.join(map(escaped, row))} |")


def show_rate(rate: float | None) -> str:
    return "unknown" if rate is None else f"{rate:,.{1 if rate < 1000 else 0}f} tokens/s"


def show_bandwidth(bandwidth: float) -> str:
    return f"{bandwidth / 1e9:,.1f} GB/s"


@contextmanager
def progress(description: str, total: int, logged: bool = False) -> Iterator[Callable[[int], None]]:
    """A bar that vanishes when done, or one plain line where standard error is not a terminal.

    There, work that is `logged` adds a line for each tenth.
    """
    if not sys.stderr.isatty():
        print(description, file=sys.stderr)
        done = 0

        def log(amount: int) -> None:
            nonlocal done
            before = done
            done += amount
            if logged and 10 * done // total > 10 * before // total:
                print(f"  {done / total:.0%}", file=sys.stderr)

        yield log
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=total)
        yield lambda amount: bar.advance(task, amount)


def download_with_notes(prepared: "Prepared") -> "Prepared":
    early_notes = prepared.early_notes
    print_notes(early_notes)
    prepared = prepared.download()
    print_notes(note for note in prepared.admission.plan.notes if note not in early_notes)
    return prepared


def load_with_progress(prepared: "Prepared") -> "LoadedModel":
    from steelyard.units import show_bytes

    prepared = download_with_notes(prepared)
    plan = prepared.admission.plan
    weights = sum(rank.weights + rank.draft_lines.get("weights", 0) for rank in plan.sides)
    if vision := prepared.admission.vision:
        weights += sum(map(vision.program.weight_bytes, vision.model.formats))
    with progress(f"Loading {show_bytes(weights)} of weights on {plan.device}", weights) as advance:
        return prepared.load(advance)
