"""A small program that needs the same kernels as a model: one layer of each kind, and a short vocabulary."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any, NamedTuple

from steelyard.spec.formats import Format
from steelyard.spec.ops import Embed, Op
from steelyard.spec.program import Trace
from steelyard.spec.state import PagedCache
from steelyard.spec.tree import rebuilt
from steelyard.spec.weights import Axis, Weight

VOCABULARY = 512


class Excerpt(NamedTuple):
    trace: Trace
    formats: Mapping[Weight, Format]

    @property
    def kinds(self) -> list[str]:
        return _kinds(self.trace.ops, self.formats)


def kind_of(op: Op) -> str:
    """An op's type and its switches, with those of its parts. Its sizes and factors are left out."""

    def is_switch(name: str, value: object) -> bool:
        return name != "name" and (value is None or isinstance(value, bool | str))

    parts = (node for node in op.nodes if not isinstance(node, Weight | Axis))
    settings = (f"{name}={value}" for node in parts for name, value in _fields(node) if is_switch(name, value))
    return " ".join([type(op).__name__, *settings])


def _fields(node: Any) -> Iterable[tuple[str, object]]:
    return ((name, getattr(node, name)) for name in node.__dataclass_fields__)


def _kinds(ops: Iterable[Op], formats: Mapping[Weight, Format]) -> list[str]:
    """Each op's kind, with the shapes and formats for which its kernels are compiled."""

    def stored(op: Op) -> list[object]:
        weights = [(weight.shape, formats[weight].name) for weight in op.find(Weight)]
        return [*weights, *((cache.heads.parts, cache.head_size) for cache in op.find(PagedCache))]

    return [f"{kind_of(op)} {stored(op)}" for op in ops]


def excerpt(trace: Trace, formats: Mapping[Weight, Format]) -> Excerpt:
    """Of the model's own pass. The last layer is always kept, with the head."""
    model = trace.model
    stretches = [model.ops[start:end] for start, end in pairwise((0, *model.layer_starts, len(model.ops)))]
    seen = set(_kinds(stretches[-1], formats))
    kept = []
    for ops in stretches[:-1]:
        kinds = _kinds(ops, formats)
        if not seen.issuperset(kinds):
            seen.update(kinds)
            kept.append(ops)
    ops = tuple(chain(*kept, stretches[-1]))

    vocabularies = {op.table.axes[0] for op in ops if isinstance(op, Embed)}

    def shortened(axis: Axis) -> Axis:
        return replace(axis, parts=VOCABULARY, width=1) if axis in vocabularies else axis

    copies: dict[int, Any] = {}
    short = Trace.of(rebuilt(ops, Axis, shortened, copies))
    return Excerpt(short, {copies[id(weight)]: formats[weight] for weight in Trace.of(ops).weights})
