"""A plan as one self-contained web page, which fetches nothing. `page.html` is its template."""

import base64
import hashlib
import re
from pathlib import Path

import jinja2

from steelyard.cli import page_rows
from steelyard.cli import plan_words as words
from steelyard.cli.page_charts import memory_charts, roofline_chart
from steelyard.cli.terminal import show_rate
from steelyard.output.files import write_file
from steelyard.planner.ledger import LINES
from steelyard.planner.planning import Admission
from steelyard.units import show_bytes

_TITLE_END = ": a Steelyard plan</title>"
_HEAD_BYTES = 8192


def write_page(path: Path, admission: Admission) -> None:
    plan = admission.plan
    rows = plan.layouts or []
    charts = []
    roofline = None
    if admission.estimator and not plan.host:  # an offloaded plan fills its card at any context, and has two roofs
        charts = memory_charts(plan, admission.estimator)
        roofline = roofline_chart(plan, admission.estimator, admission.device)
    script = _own_file(".js")
    page = _template().render(
        plan=plan,
        groups=page_rows.by_cards(rows),
        fastest=page_rows.fastest(rows),
        picks=page_rows.picks(rows) if plan.ranking and rows else [],
        memory_charts=charts,
        roofline=roofline,
        style=_own_file(".css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    write_file(path, f"{page.strip()}\n".encode(errors="replace"))


def is_page(path: Path) -> bool:
    """Whether a file is a plan's page, by the title that every one has."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    return head.startswith(b"<!DOCTYPE html>") and _TITLE_END.encode() in head


def _template() -> jinja2.Template:
    """The template, which escapes all that it prints but what it marks `safe`."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["bytes"] = show_bytes
    environment.filters["arguments"] = _arguments
    environment.filters["commas"] = "{:,}".format
    environment.filters["percent"] = lambda part, whole: f"{part / whole:.3%}"
    environment.filters["rate"] = lambda rate: show_rate(rate).removesuffix(" tokens/s")
    return environment.from_string(_own_file(".html"), {"words": words, "lines": LINES, "show_rate": show_rate})


def _arguments(command: str) -> list[str]:
    """A command cut where it is best broken across lines: before the model, and before each flag."""
    program, verb, rest = command.split(" ", 2)
    return [f"{program} {verb}", *re.split(" (?=--)", rest)]


def _own_file(suffix: str) -> str:
    return Path(__file__).with_suffix(suffix).read_text(encoding="utf-8")
