"""A layer's experts on the device, as if they were all that it had. So the usual kernels run on them unchanged.

A view moves the weights to the layer's slots or to the transit area, and the routes to `SLOT_ROUTES`. There a pair has
its expert's index in the view, or else looks like a pair of another rank's.
"""

from dataclasses import replace
from typing import NamedTuple

from steelyard.backends.layout import Key, Layout, Region
from steelyard.backends.matrices import Stack
from steelyard.backends.offload import experts
from steelyard.backends.offload.experts import SLOT_ROUTES
from steelyard.spec.ops import FusedMoe
from steelyard.spec.program import Program
from steelyard.spec.weights import Weight


class View(NamedTuple):
    capacity: int  # in experts
    layout: Layout
    stacks: dict[Weight, Stack]  # of the op's matrices


def of_slots(program: Program, layout: Layout, op: FusedMoe) -> View:
    return _view(
        program, layout, op, experts.slots_of(program, op.down.matrix), {op.routes: layout.regions[SLOT_ROUTES]}
    )


def of_transit(program: Program, layout: Layout, op: FusedMoe) -> View:
    return in_area(program, layout, op, experts.UNBORROWED, experts.batch_of(program).experts)


def in_area(program: Program, layout: Layout, op: FusedMoe, area: str, count: int, routes: str = SLOT_ROUTES) -> View:
    """Room for `count` experts of any layer, from the start of a region."""
    regions: dict[Key, Region] = {op.routes: layout.regions[routes]}
    region = replace(layout.regions[area], nbytes=0)
    for weight in op.find(Weight):
        region = replace(region, offset=region.slice.stop, nbytes=count * experts.room_in_batch(program, weight))
        regions[weight] = region
    return _view(program, layout, op, count, regions)


def _view(program: Program, layout: Layout, op: FusedMoe, count: int, moved: dict[Key, Region]) -> View:
    matrices = op.matrices if count else ()
    stacks = {matrix: Stack.of(experts.resized(matrix, count), program.formats[matrix]) for matrix in matrices}
    return View(count, replace(layout, regions=layout.regions | moved), stacks)
