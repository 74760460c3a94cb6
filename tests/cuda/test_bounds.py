"""What `backends/bounds.py` does with an op or a field that it has not heard of. Nothing here needs CUDA."""

from dataclasses import dataclass, fields, replace

import numpy as np
import pytest

from steelyard.backends.bounded_fields import KNOWN_FIELDS
from steelyard.backends.bounds import ActivationBounds, Magnitude
from steelyard.backends.cuda.precision import choose_precision
from steelyard.backends.registry import REGISTRIES
from steelyard.spec import ops
from steelyard.spec.formats import BF16, F16
from steelyard.spec.ops import Buffer
from steelyard.spec.program import Trace
from support.cuda_programs import every_op


class UnitWeights:
    def vector(self, weight):
        return np.ones(weight.elements, np.float32)

    def magnitude(self, matrix, norm):
        return Magnitude(1.0, 1.0)


@dataclass(frozen=True, eq=False)
class Amplify(ops.Op):
    """An op that bounds.py has not heard of. It changes x, which is not its last buffer."""

    x: Buffer
    out: Buffer


def precision_after(change):
    """The type of the cache and of the attention's result, where `change` maps each op to those that replace it."""
    program = every_op()
    program = replace(program, trace=Trace.of(new for op in program.trace.ops for new in change(op)))
    precision = choose_precision(program, ActivationBounds(program, UnitWeights()))
    attention = next(op for op in program.trace.ops if isinstance(op, ops.PagedAttention))
    return precision.cache(attention.cache), precision.operand(attention.out).format


def test_every_field_that_a_kernel_takes_is_known():
    for op, kernel in REGISTRIES["cuda"].kernels.items():
        taken = kernel.supports.listed.keys() & {field.name for field in fields(op)}
        assert taken <= set(KNOWN_FIELDS.get(op, "").split()), f"backends/bounds.py needs a rule for {op.__name__}"


def test_every_known_field_exists():
    for kind, known in KNOWN_FIELDS.items():
        assert set(known.split()) <= {field.name for field in fields(kind)}


@pytest.mark.filterwarnings("error")
def test_known_ops_stay_in_f16():
    assert precision_after(lambda op: [op]) == (F16, F16)


def test_an_unknown_field_warns_and_widens_what_its_op_touches(monkeypatch):
    monkeypatch.setitem(KNOWN_FIELDS, ops.RopeAndCache, KNOWN_FIELDS[ops.RopeAndCache].replace("v_norm_eps", ""))

    def change(op):
        return [replace(op, v_norm_eps=1e-6) if isinstance(op, ops.RopeAndCache) else op]

    with pytest.warns(UserWarning, match=r"no rule for RopeAndCache\.v_norm_eps"):
        assert precision_after(change) == (BF16, BF16)


def test_an_unknown_op_warns_and_widens_every_buffer_that_it_touches():
    def change(op):
        return [op, Amplify(op.out, op.q)] if isinstance(op, ops.PagedAttention) else [op]

    with pytest.warns(UserWarning, match="no rule for Amplify"):
        assert precision_after(change) == (F16, BF16)
