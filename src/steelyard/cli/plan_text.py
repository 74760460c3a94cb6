"""A plan on the terminal."""

from itertools import accumulate

from steelyard.cli import plan_words as words
from steelyard.cli.terminal import print_table
from steelyard.planner.ledger import LINES, Rank
from steelyard.planner.plan import Plan
from steelyard.units import show_bytes

_BAR_WIDTH = 48
_GLYPHS = dict(zip(LINES, "█▄▓▞▒▚▀░", strict=True))  # distinct without colour


def _bar(rank: Rank, scale: int) -> str:
    bar = ""
    for line, end in zip(LINES, accumulate(getattr(rank, line) for line in LINES), strict=True):
        bar = bar.ljust(round(_BAR_WIDTH * end / scale), _GLYPHS[line])
    return bar.ljust(_BAR_WIDTH, "·")


def _print_ledger(rows: list[tuple[str, ...]]) -> None:
    print_table(((f"{_GLYPHS.get(line, ' ')} {line}", *figures) for line, *figures in rows), "<>><")
    print()


def _print_ranking(plan: Plan, rows: list[Plan]) -> None:
    print(f"{plan.model} {words.compared(plan)}\n")
    print_table(words.card_rows(rows), words.CARD_ALIGN)
    phase = "decoding" if plan.task == "generate" else "prefill"
    print(f"\nCeilings are bounds on {phase}, in tokens/s. --context, --batch and --format set what is compared.")
    print(f"For a row's whole plan, give its device and layout:\n  {plan.command}")


def print_plan(plan: Plan) -> None:
    if plan.ranking and plan.layouts:
        _print_ranking(plan, plan.layouts)
        return
    if plan.ranks:
        print(f"{plan.model} {words.setting(plan)}\n")
        _print_ledger(words.ledger_rows(plan))
        if plan.host:
            print("and on its host:\n")
            _print_ledger(words.host_rows(plan))
        bars = [
            (label, _bar(rank, scale), show_bytes(rank.total), "over budget" if rank.total > budget else "")
            for label, rank, budget, scale in words.bars(plan)
        ]
        print_table(bars, "<<><")
        print()
        print_table(words.limit_rows(plan), "<><")
        print()
    elif plan.stored_bytes:
        print(f"{plan.model} stores {plan.stored_bytes:,} bytes ({show_bytes(plan.stored_bytes)})")
    if plan.layouts:
        print(f"Layouts {words.compared(plan)}; ceilings are in tokens/s\n")
        print_table(words.layout_rows(plan.layouts), words.LAYOUT_ALIGN)
        print()
    print(words.verdict(plan))
