"""A plan in words and rows, for the terminal and the page alike."""

from typing import NamedTuple

from steelyard.cli.terminal import show_bandwidth, show_rate
from steelyard.planner.allowances import MAX_IMAGE_PIXELS
from steelyard.planner.ledger import LINES, Rank
from steelyard.planner.plan import Plan
from steelyard.planner.topology import Topology
from steelyard.units import show_bytes

_BASES = {
    "anchored": "anchored to headers",
    "derived": "derived from the config",
    "measured": "measured allowance",
    "estimated": "estimated",
}
_MOST_BARS = 16

LAYOUT_ALIGN = "><>>>>>><"
CARD_ALIGN = "><<<>>>><<"


class Bar(NamedTuple):
    """A ledger to draw against its budget."""

    label: str
    rank: Rank
    budget: int
    scale: int  # the bytes that fill the bar


def topology_of(plan: Plan) -> Topology:
    return Topology(plan.tp, plan.pp, plan.ep, plan.dp)


def layout_of(plan: Plan) -> str:
    return "offloaded" if plan.offload else str(topology_of(plan))


def _shares_cache(plan: Plan) -> bool:
    return bool(plan.cache_tokens and plan.context and plan.cache_tokens * plan.dp < plan.batch * plan.context)


def setting(plan: Plan) -> str:
    where = f"{plan.cards} x {plan.device} ({topology_of(plan)})" if plan.cards > 1 else plan.device
    sequences = f"{plan.batch:,} sequence{'s' * (plan.batch > 1)}"
    if not plan.context:
        return f"on {where}"
    if plan.task != "generate":
        return f"on {where}: to {plan.task} texts of up to {plan.context:,} tokens"
    shared = _shares_cache(plan)
    cache = f"sharing {plan.cache_tokens:,} tokens of {plan.kv_dtype} cache" if shared else f"{plan.kv_dtype} cache"
    return f"on {where}: {sequences} of {plan.context:,} tokens, {cache}"


def verdict(plan: Plan) -> str:
    if not plan.admitted:
        return f"Refused: {plan.refusal}"
    if plan.runnable:
        return "Admitted."
    first, *others = plan.missing_kernels
    more = f" (and {len(others)} more, listed by --json)" if others else ""
    return f"Admitted, for another engine to run: {first}{more}."


def runs(plan: Plan) -> str:
    """Whether Steelyard runs a plan, in a few words."""
    if plan.runnable:
        return "yes"
    if plan.missing_kernels[0].startswith("Steelyard has no back end"):
        return "no back end"
    if topology_of(plan).sharing_experts > 1:
        return "no shared experts"
    return "no kernel" if "has no kernel" in plan.missing_kernels[0] else "no"


def fullest(plan: Plan) -> Rank:
    return max(plan.ranks, key=lambda rank: rank.total)


def ledger_rows(plan: Plan) -> list[tuple[str, ...]]:
    rank = fullest(plan)
    where = ", on each rank" if plan.pp == 1 else f", on the fullest rank ({plan.ranks.index(rank)})"
    return _rows_of(plan, rank, plan.budget, where if plan.cards > 1 else "")


def host_rows(plan: Plan) -> list[tuple[str, ...]]:
    assert plan.host and plan.host_budget is not None
    return _rows_of(plan, plan.host, plan.host_budget)


def _rows_of(plan: Plan, rank: Rank, budget: int, where: str = "") -> list[tuple[str, ...]]:
    lines = []
    for line in LINES:
        if line in ("expert_cache", "vision") and not getattr(rank, line):
            continue
        lines.append((line, getattr(rank, line), _BASES[plan.basis[line]]))
        if line == "weights" and rank.adapters:
            lines.append(("  adapters", rank.adapters, ""))
        if line == "draft":
            lines += [(f"  {name}", nbytes, "") for name, nbytes in rank.draft_lines.items() if nbytes]
    lines += [("total", rank.total, f"{rank.total / max(budget, 1):.0%} of the budget{where}"), ("budget", budget, "")]
    return [(line, show_bytes(nbytes), f"{nbytes:,}", remark) for line, nbytes, remark in lines]


def bars(plan: Plan) -> list[Bar]:
    scale = max(plan.budget, fullest(plan).total)
    if plan.host is None:
        return [Bar(label, rank, plan.budget, scale) for label, rank in _labelled_ranks(plan)]
    assert plan.host_budget is not None
    on_host = Bar("host", plan.host, plan.host_budget, max(plan.host_budget, plan.host.total))
    return [Bar("card", fullest(plan), plan.budget, scale), on_host]


def _labelled_ranks(plan: Plan) -> list[tuple[str, Rank]]:
    """The ranks to draw, with labels. Where they are many, one stands for each pipeline stage."""
    stage_ranks = len(plan.ranks) // plan.pp
    if len(plan.ranks) <= _MOST_BARS or stage_ranks == 1:
        return [(f"rank {index}", rank) for index, rank in enumerate(plan.ranks)]
    return [
        (f"ranks {first}-{first + stage_ranks - 1}", plan.ranks[first])
        for first in range(0, len(plan.ranks), stage_ranks)
    ]


def limit_rows(plan: Plan) -> list[tuple[str, ...]]:
    ceiling = plan.ceiling

    def bound(limit: str | None, case: str) -> str:
        whose = "CPU" if plan.offload and plan.offload.cpu_layers else "device"
        return f"{case}, bound by {limit}" if limit else f"the {whose}'s peak for it is unknown"

    prefill = show_rate(ceiling.prefill_tok_s), bound(ceiling.prefill_limit, f"{ceiling.prompt:,} a prompt")
    if plan.task != "generate":
        return [("longest text", f"{plan.max_context:,} tokens", ""), ("prefill ceiling", *prefill)]
    first_token = "unknown" if ceiling.first_token_s is None else f"{1000 * ceiling.first_token_s:,.1f} ms"
    growth = f"the cache grows {fullest(plan).kv_bytes_per_token:,} bytes a token"
    whole = f"each with a whole context of {plan.context:,} tokens"
    scaled = f"to which one of up to {MAX_IMAGE_PIXELS:,} pixels is scaled"
    if _shares_cache(plan):
        whole += "; more can share a cache"

    def decode(total: float | None, each: float | None, limit: str | None, case: str) -> tuple[str, str]:
        if plan.batch > 1 and total:
            case = f"for all {plan.batch:,} together, {show_rate(each)} for each user; {case}"
        return show_rate(total), bound(limit, case)

    shallow = ceiling.decode_tok_s, ceiling.user_decode_tok_s, ceiling.decode_limit
    full = ceiling.full_context_decode_tok_s, ceiling.full_context_user_decode_tok_s, ceiling.full_context_decode_limit
    return [
        ("largest context", f"{plan.max_context:,} tokens", growth),
        ("most sequences", f"{plan.max_sequences:,}", whole),
        *([("largest image", f"{plan.image_tokens:,} tokens", scaled)] if plan.image_tokens else []),
        ("decode ceiling", *decode(*shallow, f"at depth {ceiling.depth:,}")),
        ("", *decode(*full, "at full context")),
        ("prefill ceiling", *prefill),
        ("first token, at best", first_token, bound(ceiling.first_token_limit, "one such prompt")),
        *_assumption_rows(plan),
    ]


def _assumption_rows(plan: Plan) -> list[tuple[str, ...]]:
    """What the ceilings of an offloaded model rest on."""
    ceiling = plan.ceiling
    if not (plan.host and ceiling.host):
        return []
    host = ceiling.host
    rows: list[tuple[str, ...]] = [
        ("host's bandwidth", show_bandwidth(host.bandwidth), f"{host.bandwidth_basis}; see --host-bandwidth"),
        ("link's bandwidth", show_bandwidth(host.link), f"{host.link_basis}; see --link-bandwidth"),
    ]
    if ceiling.hit_rate is not None:
        rows.append(("hit rate", f"{ceiling.hit_rate:.0%}", "assumed: the share of the experts that the card caches"))
    return rows


def compared(plan: Plan) -> str:
    """What every row of a search or a ranking is for."""
    sequences = f"{plan.batch:,} sequence{'s' * (plan.batch > 1)}"
    return f"in {plan.format}, for {sequences} of {plan.context:,} tokens with {plan.kv_dtype} cache"


def layout_rows(layouts: list[Plan]) -> list[tuple[str, ...]]:
    """The rows of a search, under two rows of headings."""
    rows: list[tuple[str, ...]] = [
        ("", "", "fullest", "largest", "sequences", "decode ceiling", "", "prefill", "Steelyard"),
        ("cards", "layout", "rank", "context", _at_context(layouts[0]), "each user", "total", "ceiling", "runs it"),
    ]
    for plan in layouts:
        place = str(plan.cards), layout_of(plan), show_bytes(fullest(plan).total)
        rows.append((*place, *_capacities(plan), _rate(plan.ceiling.prefill_tok_s), runs(plan)))
    return rows


def card_rows(layouts: list[Plan]) -> list[tuple[str, ...]]:
    """The rows of a ranking, under two rows of headings."""
    context = _at_context(layouts[0])
    rows: list[tuple[str, ...]] = [
        ("", "", "", "", "largest", "sequences", "ceiling", "ceiling", "Steelyard", "fewer"),
        ("cards", "device", "layout", "format", "context", context, "each user", "total", "runs it", "cards"),
    ]
    for plan in layouts:
        layout = layout_of(plan) if plan.cards > 1 or plan.offload else ""
        fewer = plan.fewer_cards.summary if plan.fewer_cards else ""
        capacities = _capacities(plan, in_ranking=True)
        rows.append((str(plan.cards), plan.device, layout, plan.format or "", *capacities, runs(plan), fewer))
    return rows


def _at_context(plan: Plan) -> str:
    return f"of {plan.context:,}"


def _capacities(plan: Plan, in_ranking: bool = False) -> tuple[str, ...]:
    rates = _rate(plan.ceiling.user_decode_tok_s), _rate(plan.ceiling.decode_tok_s)
    if plan.task != "generate":
        rates = "", _rate(plan.ceiling.prefill_tok_s) if in_ranking else ""  # a search has a column for prefill
    return f"{plan.max_context:,}", f"{plan.max_sequences:,}", *rates


def _rate(rate: float | None) -> str:
    return show_rate(rate).removesuffix(" tokens/s")
