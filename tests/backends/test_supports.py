"""A kernel refuses, by name, any field that it has not heard of. The cases are generated from the ops' own classes."""

import dataclasses
from collections import defaultdict
from functools import cache

import pytest

from steelyard.backends.registry import REGISTRIES
from steelyard.checkpoint.catalogue import specimens
from steelyard.planner.support import distinct_ops
from steelyard.spec import ops
from steelyard.spec.formats import F16, F32, Format
from steelyard.spec.ops import Buffer, Rows
from steelyard.spec.program import Program, Trace
from steelyard.spec.state import Limits
from steelyard.spec.weights import Axis, LowRank, Weight

KERNELS = [
    pytest.param(kernel, id=f"{name}-{kind.__name__}")
    for name, registry in REGISTRIES.items()
    for kind, kernel in registry.kernels.items()
]


def program_of(*recorded):
    return Program(Trace.of(recorded), defaultdict(lambda: F32), F16, Limits(128, 1, 128, 1))


def parts(node, path=()):
    """Each dataclass within an op, itself included, with the fields and indices that lead to it."""
    if type(node) is tuple:
        for index, item in enumerate(node):
            yield from parts(item, (*path, index))
    elif dataclasses.is_dataclass(node) and not isinstance(node, Axis | Format):
        yield path, node
        for field in dataclasses.fields(node):
            yield from parts(getattr(node, field.name), (*path, field.name))


def replaced(node, path, new):
    if not path:
        return new
    step, *rest = path
    if isinstance(step, int):
        return (*node[:step], replaced(node[step], rest, new), *node[step + 1 :])
    return dataclasses.replace(node, **{step: replaced(getattr(node, step), rest, new)})


def dotted(path):
    return ".".join(step for step in path if isinstance(step, str))


@cache
def examples():
    """Ops by their class: one of each structure that a family records, and what only ranks, drafts and hosts add."""
    x = Buffer("x", Axis("hidden", 64), Rows.STEP)
    captured = Buffer("captured", Axis("layers", 2, 64), Rows.STEP, operand=True)
    recorded = [op for specimen in specimens() for op in distinct_ops(specimen.trace)]
    recorded += [ops.ClearUnlessLeader(x, 2), ops.AllReduce(x, 2), ops.AllGather(x, x), ops.Send((x,))]
    recorded += [ops.Receive((x,)), ops.Capture(x, 0, captured), ops.SumSquares(x, x), ops.SumGatedSquares(x, x, 2, x)]
    recorded += [ops.Handover((x,), (x,))]
    factor = Weight("factor", (x.axis, x.axis))
    recorded.append(ops.AddLowRank(captured, ((LowRank(1, factor, factor, 1.0),),), (x,)))
    recent = ops.recent_states("recent", x.axis)
    recorded += [ops.KeepRecent(recent, x), ops.RecallPrevious(recent, None, x)]
    recorded.append(ops.ScatterLogits(x, Weight("offsets", (x.axis,)), captured))
    recorded += [ops.MaskClusters(x, factor, 1, x), ops.SelectPath(x, factor, factor, 1, x)]
    recorded.append(ops.ConvolveBlock(x, factor, x, 0, False, x))
    recorded += [ops.PlaceImageRows(x, x, 0, x), ops.AddTableRows(x, factor, x)]
    recorded.append(ops.Calibrate(x=x, bias=factor, scale=factor, limits=(factor, factor), out=x))
    found = defaultdict(dict)
    for op in recorded:
        found[type(op)].setdefault(tuple(path for path, _ in parts(op)), op)
    return {kind: list(structures.values()) for kind, structures in found.items()}


@cache
def extended(kind):
    """The class as it would be after someone gave it one more field."""
    field = ("unheard_of", int, dataclasses.field(default=0, kw_only=True))
    return dataclasses.make_dataclass(kind.__name__, [field], bases=(kind,), frozen=True, eq=False)


def with_new_field(node, value):
    values = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return extended(type(node))(**values, unheard_of=value)


def refused(kernel, op):
    return {problem.path for problem in kernel.supports.check(op, program_of(op))}


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_new_field_anywhere_in_an_op_is_refused_unless_it_is_at_its_default(kernel):
    tried = 0
    for op in examples()[kernel.op]:
        before = refused(kernel, op)
        for path, node in parts(op):
            if any(dotted(path[:length]) in before for length in range(1, len(path) + 1)):
                continue  # the kernel refuses this part as a whole
            at_default = replaced(op, path, with_new_field(node, 0))
            in_use = replaced(op, path, with_new_field(node, 1))
            assert refused(kernel, at_default) == before
            assert refused(kernel, in_use) == before | {dotted((*path, "unheard_of"))}
            tried += 1
    assert tried


def listed_at(kernel, path):
    """The fields that a kernel lists for the part at `path`; None if it lists no such part."""
    accepts = kernel.supports
    for step in dotted(path).split(".") if path else ():
        accepts = accepts.listed.get(step)
        while hasattr(accepts, "inner"):
            accepts = accepts.inner
        if not hasattr(accepts, "listed"):
            return None
    return accepts.listed


def another(value):
    if isinstance(value, bool):
        return not value
    return value + 1 if isinstance(value, int | float) else "another"


@pytest.mark.parametrize("kernel", KERNELS)
def test_each_field_of_an_op_is_listed_or_refused(kernel):
    for op in examples()[kernel.op]:
        for path, node in parts(op):
            listed = listed_at(kernel, path)
            if listed is None:
                assert any(dotted(path[:length]) in refused(kernel, op) for length in range(1, len(path) + 1))
                continue
            for field in dataclasses.fields(node):
                if field.name not in listed:
                    changed = replaced(op, (*path, field.name), another(field.default))
                    assert dotted((*path, field.name)) in refused(kernel, changed)


@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_admission_names_the_op_the_field_and_the_value(name):
    registry = REGISTRIES[name]
    llama = next(specimen for specimen in specimens() if specimen.family == "llama")
    gate = next(op for op in llama.trace.ops if isinstance(op, ops.GatedLinear))
    assert registry.missing(program_of(gate)) == []
    (reason,) = registry.missing(program_of(dataclasses.replace(gate, activation="offset_swiglu")))
    assert reason.startswith(f"the {name} back end has no kernel for GatedLinear with activation = 'offset_swiglu'")


@pytest.mark.parametrize("name", REGISTRIES)
def test_an_op_without_a_kernel_is_refused_by_name(name):
    new_op = dataclasses.make_dataclass("Convolve3d", [("x", Buffer)], bases=(ops.Op,), frozen=True, eq=False)
    program = program_of(new_op(Buffer("x", Axis("hidden", 64), Rows.STEP)))
    assert REGISTRIES[name].missing(program) == [f"the {name} back end has no kernel for the op Convolve3d"]
