"""LoRA adapters: the op that applies them, and how a matmul that has them is recorded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from steelyard.spec.ops.base import Buffer, Op, Rows
from steelyard.spec.ops.elementwise import Activate
from steelyard.spec.ops.linear import GatedLinear, LinearAdd, Project
from steelyard.spec.weights import Linear, LowRank
from steelyard.spec.work import Load, Work

if TYPE_CHECKING:
    from steelyard.spec.program import Program


@dataclass(frozen=True, eq=False)
class AddLowRank(Op):
    """outs[i] += update(x), in each row by that one of updates[i] which is of its span's adapter, if any is."""

    x: Buffer
    updates: tuple[tuple[LowRank, ...], ...]
    outs: tuple[Buffer, ...]

    @property
    def largest_rank(self) -> int:
        return max(update.rank for update in self.find(LowRank))

    def partial_sums(self) -> dict[Buffer, int]:
        return dict.fromkeys(self.outs, self.updates[0][0].a.axes[-1].ranks)

    def count(self, work: Work, program: "Program", load: Load) -> None:
        """The cost where every row has the first adapter."""
        for update in self.find(LowRank):
            for weight in (update.a, update.b) if update.adapter == 1 else ():
                work.read += program.weight_bytes(weight)
                work.operations[program.formats[weight]] += 2 * load.rows * weight.elements


def takes_adapters(op: Op) -> bool:
    """Whether `with_adapters_apart` can take an op apart."""
    return isinstance(op, Project | LinearAdd | GatedLinear) and op.rows is Rows.STEP


def with_adapters_apart(op: Op) -> Iterator[Op]:
    """The op itself; or, if its linears have updates, ops with the same result in which none has."""
    if not op.find(LowRank):
        yield op
    elif isinstance(op, Project):
        yield replace(op, linears=tuple(map(_plain, op.linears)))
        yield _add_updates(op.x, op.linears, op.outs)
    elif isinstance(op, LinearAdd):
        yield replace(op, linear=_plain(op.linear))
        yield _add_updates(op.x, [op.linear], [op.residual])
    else:
        assert isinstance(op, GatedLinear)
        gate = Buffer("gate", op.gate.outputs, op.rows)
        up = Buffer("up", op.up.outputs, op.rows)
        yield from with_adapters_apart(Project(op.x, (op.gate, op.up), (gate, up)))
        yield Activate(gate, op.activation, op.out, op.limit, up=up)


def _plain(linear: Linear) -> Linear:
    return replace(linear, updates=())


def _add_updates(x: Buffer, linears: Sequence[Linear], outs: Sequence[Buffer]) -> AddLowRank:
    adapted = {out: linear.updates for linear, out in zip(linears, outs, strict=True) if linear.updates}
    return AddLowRank(x, tuple(adapted.values()), tuple(adapted))
