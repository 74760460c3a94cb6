"""Compares the ways to run a model: the layouts of one card (`--search`), or every card (`--device all`)."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, takewhile

from steelyard.errors import BadUsage
from steelyard.planner import capacity
from steelyard.planner.choice import Choice
from steelyard.planner.deployment import Deployment
from steelyard.planner.devices import Device
from steelyard.planner.options import Options
from steelyard.planner.plan import Plan
from steelyard.planner.planner import plan_deployment
from steelyard.planner.planning import Admission, make_plan
from steelyard.planner.search import MOST_CARDS, Candidate, Degrees, admitted_layouts

COMPARED_CONTEXT = 8192  # where none is given: a model's own, often 128k, would make the cache decide every row
FOUR_BITS = "Q4_K_M"  # the smaller format that most models can be downloaded in


def rank_layouts(deployment: Deployment, options: Options, kept: Degrees) -> Admission:
    """The plan of the first layout that fits, with all that do in its `layouts`."""
    compared, notes = _at_one_context(deployment, options)
    layouts = admitted_layouts(Candidate(deployment, compared), kept)
    rows = [make_plan(layout.deployment, layout.options) for layout in layouts]
    if row := _offloaded_row(Candidate(deployment, compared)):
        rows.append(row)
    rows.sort(key=lambda row: (row.plan.cards, not row.plan.runnable))
    if rows:
        return _with_rows(rows, notes)
    alone = plan_deployment(deployment, options)
    if alone.plan.admitted:  # at a shorter context
        return _with_rows([alone], [])
    where = "on this machine" if deployment.device.present else f"on up to {MOST_CARDS} cards"
    return _without_rows(alone, f"{_no_layout(kept)} fits {where}")


def rank_cards(deployment: Deployment, options: Options, kept: Degrees, cards: Sequence[Device]) -> Admission:
    """The plan on the best card, with one row in its `layouts` for each card on which the model fits."""
    compared, notes = _at_one_context(deployment, options)
    rows = []
    too_small = []
    for card in cards:
        asked = Candidate(replace(deployment, device=card), replace(compared, device=card.name))
        if row := _row(asked, kept):
            rows.append(row)
        else:
            too_small.append(card.name)
    if rows:
        rows.sort(key=lambda row: _place_in_ranking(row.plan))
        if too_small:
            notes.append(f"{_no_layout(kept)} fits on up to {MOST_CARDS} cards of {', '.join(too_small)}")
        best = _with_rows(rows, notes)
    else:
        largest = max(cards, key=lambda card: (not card.unsupported, card.memory))
        refused = plan_deployment(replace(deployment, device=largest), replace(compared, device=largest.name))
        best = _without_rows(refused, f"{_no_layout(kept)} fits on up to {MOST_CARDS} cards of any kind")
    return replace(best, plan=replace(best.plan, ranking=True))


def _at_one_context(deployment: Deployment, options: Options) -> tuple[Options, list[str]]:
    """The options with the context at which every row is weighed, and a note if the user did not choose it."""
    if options.context or deployment.model is None:
        return options, []
    context = min(capacity.context_limit(deployment, options), max(COMPARED_CONTEXT, options.timed_tokens))
    return replace(options, context=context), [f"every row is for a context of {context:,} tokens; see --context"]


def _row(asked: Candidate, kept: Degrees) -> Admission | None:
    """The plan on the fewest of one card, in the first layout that Steelyard runs if there is one."""
    try:
        asked.options.budget(asked.deployment.device.memory)
    except BadUsage:  # the reserve is all of this card
        return None
    if row := _offloaded_row(asked):
        return row
    layouts = _on_fewest_cards(asked, kept)
    first = next(layouts, None)
    if first is None:
        return None
    row = make_plan(first.deployment, first.options)
    if not row.plan.runnable and not first.deployment.device.unsupported:
        runnable = next((layout for layout in layouts if not layout.verdict().unsupported), first)
        row = make_plan(runnable.deployment, runnable.options)
    return replace(row, plan=replace(row.plan, fewer_cards=_in_four_bits(asked, kept, row.plan)))


def _offloaded_row(asked: Candidate) -> Admission | None:
    """The plan on one card with its host, where the card alone is too small."""
    split = asked.offloaded()
    return make_plan(split.deployment, split.options, asked.options) if split else None


def _on_fewest_cards(asked: Candidate, kept: Degrees) -> Iterator[Candidate]:
    layouts = admitted_layouts(asked, kept)
    if first := next(layouts, None):
        yield from chain([first], takewhile(lambda layout: layout.cards == first.cards, layouts))


def _in_four_bits(asked: Candidate, kept: Degrees, row: Plan) -> Choice | None:
    """The same card in 4 bits, where that takes fewer of it."""
    if row.cards == 1:
        return None
    for layout in _on_fewest_cards(asked.in_format(FOUR_BITS), kept):
        if layout.cards >= row.cards:
            break
        runnable = not layout.verdict().unsupported
        if runnable or not row.runnable:
            command = layout.options.command_line("plan", layout.deployment.name)
            return Choice(f"{layout.cards} in {FOUR_BITS}", command, layout.cards, FOUR_BITS, runnable)
    return None


def _no_layout(kept: Degrees) -> str:
    flags = " ".join(f"--{name} {degree}" for name, degree in kept.items())
    return f"no layout with {flags}" if kept else "no layout"


def _place_in_ranking(plan: Plan) -> tuple[int, bool, float]:
    return plan.cards, not plan.runnable, -(plan.ceiling.user_decode_tok_s or plan.ceiling.prefill_tok_s or 0)


def _with_rows(rows: Sequence[Admission], notes: Sequence[str]) -> Admission:
    first = rows[0]
    of_rows = dict.fromkeys(note for row in rows if row is first or not row.plan.offload for note in row.plan.notes)
    plan = replace(first.plan, layouts=[row.plan for row in rows], notes=[*of_rows, *notes])
    return replace(first, plan=plan)


def _without_rows(refused: Admission, reason: str) -> Admission:
    reasons = [*refused.plan.reasons, reason] if refused.plan.ranks else refused.plan.reasons
    return replace(refused, plan=replace(refused.plan, layouts=[], reasons=reasons))
