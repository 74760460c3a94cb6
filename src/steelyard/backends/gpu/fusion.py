"""Launches that do several consecutive ops at once, as in a step of one token, where a launch costs more than its work.

A fusion changes no plan and no admission: each of its ops has a kernel of its own, and the fusion only replaces their
launches. It is a function under `@Rule` or `@WideRule` in a module of `ops`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from steelyard.backends.gpu.context import GpuContext
from steelyard.spec.ops import Op

_LOOKAHEAD = 12  # ops that a rule sees


class Fusion(NamedTuple):
    ops: int  # how many it does
    calls: list[Any]  # of its back end's kind, as the context is


@dataclass(frozen=True)
class Rule:
    """Given some ops in order, it fuses the first few, or gives None."""

    fuse: Callable[[Any, Sequence[Op]], Fusion | None]


@dataclass(frozen=True)
class WideRule:
    """The same for a step of more tokens, where a pass over memory is saved. It is given the bucket."""

    fuse: Callable[[Any, Sequence[Op], int], Fusion | None]


_found = WeakKeyDictionary[GpuContext, dict[int, dict[Op, list[Any]]]]()


def fused_calls(ctx: GpuContext, modules: Sequence[ModuleType], bucket: int) -> dict[Op, list[Any]]:
    """The ops that the modules' rules take, with their calls. The last op of a fusion has them all."""
    found = _found.setdefault(ctx, {})
    if bucket not in found:
        kind = Rule if bucket == 1 else WideRule
        rules = [each for module in modules for each in vars(module).values() if isinstance(each, kind)]
        passes = ctx.program.trace.passes
        found[bucket] = {op: calls for each in passes for op, calls in _fuse(ctx, rules, each.ops, bucket)}
    return found[bucket]


def _fuse(
    ctx: GpuContext, rules: Sequence[Rule | WideRule], ops: Sequence[Op], bucket: int
) -> Iterator[tuple[Op, list[Any]]]:
    index = 0
    while index < len(ops):
        following = ops[index : index + _LOOKAHEAD]
        fusions = (
            rule.fuse(ctx, following) if isinstance(rule, Rule) else rule.fuse(ctx, following, bucket) for rule in rules
        )
        if fusion := next(filter(None, fusions), None):
            *others, last = following[: fusion.ops]
            yield from ((op, []) for op in others)
            yield last, fusion.calls
        index += fusion.ops if fusion else 1
