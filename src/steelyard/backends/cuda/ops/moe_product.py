"""Either of the experts' two matmuls with what follows it, as every kernel takes them."""

from enum import IntEnum
from typing import NamedTuple

from steelyard.backends.abi import I32, Float, Struct
from steelyard.backends.cuda.common.structs import Activation, Linear, Operand
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import instantiated
from steelyard.backends.cuda.ops.moe_pairs import RESULTS
from steelyard.backends.gpu.structs import GATED_ACTIVATIONS
from steelyard.spec import ops
from steelyard.spec.ops import Buffer
from steelyard.spec.weights import Weight


class Factors(IntEnum):
    """Where the weight rows of one output are."""

    APART = 0  # a gate's and up's, in two matrices or in the two halves of one
    INTERLEAVED = 1  # those two as neighbours
    SINGLE = 2  # it has only one


CONSTANTS = {factors.name: factors.value for factors in Factors}


class ExpertProduct(Struct):
    """out[place] = activation(gate(x)) * up(x), or with a single factor activation(gate(x))."""

    gate: Linear
    up: Linear  # which is `gate` where there is one matrix
    outputs: I32
    limit: Float
    gate_cap: Float
    up_cap: Float
    out: Operand


class ProductKind(NamedTuple):
    """The arguments of the C++ template of this name."""

    inner: bool  # it is the first matmul
    by_place: bool  # its operand has a row for each place, and not the step's rows
    factors: Factors
    activation: Activation
    limited: bool
    weighs_input: bool
    out_type: str
    soft_capped: bool = False

    def __str__(self) -> str:
        return instantiated("ProductKind", self)


class Product(NamedTuple):
    """What a lowering knows of one matmul."""

    x: Buffer
    matrices: tuple[Weight, Weight]
    kind: ProductKind
    struct: ExpertProduct
    operand: Operand  # x, or its copies for each place
    permuted: bool  # its columns are sorted: see moe_act_order.py

    @property
    def weight_rows(self) -> int:
        return self.struct.outputs * (1 if self.kind.factors is Factors.SINGLE else 2)

    @property
    def width(self) -> int:
        return self.matrices[0].shape[-1]


def inner_product(ctx: Context, op: ops.FusedMoe) -> Product:
    gate = op.inner[0]
    up = op.inner[-1]
    permuted = gate.matrix in ctx.sorted_matrices
    operand = ctx.operand(op.x)
    if permuted:
        operand.data = ctx.address(RESULTS)  # which has the same shape, and is free until the second matmul
    kind = ProductKind(
        inner=True,
        by_place=permuted,
        factors=Factors.SINGLE if not op.gated else Factors.INTERLEAVED if op.interleaved else Factors.APART,
        activation=GATED_ACTIVATIONS[op.activation],
        limited=op.limit is not None,
        weighs_input=op.weighs_input,
        out_type=ctx.operand_type(op.activated),
        soft_capped=bool(op.soft_caps),
    )
    struct = ExpertProduct(
        gate=ctx.linear(gate),
        up=ctx.linear(up),
        outputs=op.down.inputs.size,
        limit=op.limit or 0,
        out=ctx.operand(op.activated),
    )
    if op.soft_caps:
        struct.gate_cap, struct.up_cap = op.soft_caps
    return Product(op.x, (gate.matrix, up.matrix), kind, struct, operand, permuted)


def down_product(ctx: Context, op: ops.FusedMoe) -> Product:
    kind = ProductKind(
        False, True, Factors.SINGLE, Activation.IDENTITY, limited=False, weighs_input=False, out_type="Bf16"
    )
    down = ctx.linear(op.down)
    results = Operand(data=ctx.address(RESULTS), scale=1, inverse_scale=1)
    struct = ExpertProduct(gate=down, up=down, outputs=op.out.width, out=results)
    matrix = op.down.matrix
    permuted = matrix in ctx.sorted_matrices
    return Product(op.activated, (matrix, matrix), kind, struct, ctx.operand(op.activated), permuted)
