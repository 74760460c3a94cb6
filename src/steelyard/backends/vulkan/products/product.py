"""One launch's worth of a product, as `matvec` and `matmul` are both told it. See product.slang."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Annotated, NamedTuple

from steelyard.backends.abi import U32, Float, Length, Pointer, Struct
from steelyard.backends.gpu.structs import Activation, ConstIntPtr, FloatPtr, Vector
from steelyard.backends.layout import Key
from steelyard.backends.vulkan import formats
from steelyard.backends.vulkan.context import Context
from steelyard.backends.vulkan.formats.planes import Planes, planes_of
from steelyard.backends.vulkan.launch import ceil_div
from steelyard.spec.ops import Buffer, Router
from steelyard.spec.weights import Linear

MOST_TARGETS = 3


class Result(IntEnum):
    """What becomes of a product's sums."""

    STORED = 0
    ADDED = 1
    ACTIVATED = 2
    GATE_OF_TWO = 3  # matrices, the gate's and up's
    GATE_OF_HALVES = 4  # of one matrix
    GATE_OF_NEIGHBOURS = 5  # rows of one matrix
    GATED_BY_STORED = 6  # the gate's values are where the result goes


class Routing(IntEnum):
    """How a product's tokens find their matrices."""

    DENSE = 0
    EACH_PAIR = 1  # a tile is one row with one of its experts
    SUMMED_PAIRS = 2  # a tile is one row, and its result is the sum over its experts
    SORTED_PAIRS = 3  # a tile is some pairs with the same expert


CONSTANTS = formats.CONSTANTS | {member.name: member.value for enum in (Result, Routing) for member in enum}


ChoicePtr = Annotated[int, Pointer("Choice")]


class Target(Struct):
    """A matrix, with the place of its results."""

    planes: Planes
    bias: Vector
    result: FloatPtr
    rows: U32  # of one expert
    results: U32  # for one token


class ProductView(Struct):
    targets: Annotated[tuple[Target, ...], Length(MOST_TARGETS)]
    live_rows: ConstIntPtr
    routes: ChoicePtr
    limit: Float


class Experts(NamedTuple):
    """What a product over experts adds to a dense one."""

    routing: Routing
    routes: Buffer
    number: int  # of experts
    top_k: int
    input_per_pair: bool = False  # and not per row
    weighs_input: bool = False
    weighs_result: bool = False
    chooses_by: tuple[Router, Key] | None = None  # for one row: the launch finds its routes in these logits

    def most_tiles(self, rows: int, tile_tokens: int) -> int:
        """Of sorted pairs, whatever the routing."""
        pairs = rows * self.top_k
        return min(pairs, (pairs + self.number * (tile_tokens - 1)) // tile_tokens)


@dataclass(frozen=True)
class Product:
    """The products of x with some linears. Each has its own `outs`, unless they make one gate."""

    x: Buffer
    linears: tuple[Linear, ...]
    outs: tuple[Key, ...]
    result: Result = Result.STORED
    activation: Activation = Activation.IDENTITY
    limit: float | None = None
    experts: Experts | None = None

    @property
    def width(self) -> int:
        return self.linears[0].matrix.width

    @property
    def routing(self) -> Routing:
        return self.experts.routing if self.experts else Routing.DENSE

    @property
    def rows(self) -> list[int]:
        """The rows that are multiplied for each out."""
        rows = [linear.outputs.size for linear in self.linears]
        return [sum(rows)] if self.result is Result.GATE_OF_TWO else rows

    def coding(self, ctx: Context) -> str:
        """That of its first matrix, and after `by_format` that of all."""
        return ctx.stacks[self.linears[0].matrix].coding

    def by_format(self, ctx: Context) -> Iterator["Product"]:
        """The same, as products whose matrices have one format each."""
        places: dict[str, list[int]] = {}
        for index, linear in enumerate(self.linears):
            places.setdefault(ctx.stacks[linear.matrix].coding, []).append(index)
        if len(places) == 1:
            yield self
        elif self.result is Result.GATE_OF_TWO:
            yield replace(self, linears=self.linears[:1], result=Result.STORED)
            yield replace(self, linears=self.linears[1:], result=Result.GATED_BY_STORED)
        else:
            for indices in places.values():
                linears = tuple(self.linears[index] for index in indices)
                yield replace(self, linears=linears, outs=tuple(self.outs[index] for index in indices))

    def grid(self, block_rows: int, tile_tokens: int, rows: int) -> tuple[int, int]:
        blocks = sum(ceil_div(each, block_rows) for each in self.rows)
        if self.experts and self.routing is Routing.SORTED_PAIRS:
            return blocks, self.experts.most_tiles(rows, tile_tokens)
        if self.experts and self.routing is Routing.EACH_PAIR:
            return blocks, rows * self.experts.top_k
        return blocks, ceil_div(rows, tile_tokens)

    def view(self, ctx: Context) -> ProductView:
        in_one_matrix = self.result in (Result.GATE_OF_HALVES, Result.GATE_OF_NEIGHBOURS)
        outs = self.outs * 2 if self.result is Result.GATE_OF_TWO else self.outs
        targets = tuple(
            Target(
                planes=planes_of(ctx, linear.matrix),
                bias=ctx.vector(linear.bias),
                result=ctx.address(out),
                rows=linear.outputs.size,
                results=linear.outputs.size // (2 if in_one_matrix else 1),
            )
            for linear, out in zip(self.linears, outs, strict=True)
        )
        limit = math.inf if self.limit is None else self.limit
        view = ProductView(targets=targets, live_rows=ctx.live_rows(self.x), limit=limit)
        if self.experts:
            view.routes = ctx.address(self.experts.routes)
        return view

    def defines(self, ctx: Context) -> dict[str, str | int]:
        experts = self.experts
        tokens_are_pairs = self.routing in (Routing.EACH_PAIR, Routing.SORTED_PAIRS)
        return {
            **formats.defines(self.coding(ctx), ctx.program.rotation(self.x)),
            "WIDTH": self.width,
            "TARGETS": len(self.outs),
            "BIASED": int(any(linear.bias for linear in self.linears)),
            "RESULT": self.result.name,
            "ACTIVATION": self.activation.name,
            "ROUTING": self.routing.name,
            "TOP_K": experts.top_k if experts else 1,
            "TOKENS_PER_INPUT": experts.top_k if experts and tokens_are_pairs and not experts.input_per_pair else 1,
            "WEIGHS_INPUT": int(bool(experts and experts.weighs_input)),
            "WEIGHS_RESULT": int(bool(experts and experts.weighs_result)),
        }
