"""Steps that take a recurrence through slots and snapshots."""

from steelyard.backends.step import Slots, Span, Step
from steelyard.spec.state import Limits

SLOT_LIMITS = Limits(context=1024, sequences=3, rows=300, outputs=1)

# Each step's spans, as the number of rows and the slots. Snapshots are slots 3 to 6.
_STEPS = [
    [(1, Slots(-1, 0)), (2, Slots(-1, 2, 3, 1))],
    [(1, Slots(0, 0))],
    [(3, Slots(2, 2)), (70, Slots(0, 0, 4, 28)), (1, Slots(3, 1))],
    [(1, Slots(1, 1, 5, 1)), (1, Slots(4, 2)), (1, Slots(0, 0))],
    [(17, Slots(5, 0, 5, 17)), (33, Slots(-1, 1))],
    [(199, Slots(5, 2, 6, 2)), (96, Slots(1, 1, 3, 64)), (5, Slots(0, 0))],
    [(2, Slots(6, 0)), (9, Slots(2, 2)), (4, Slots(3, 1))],
    # Draft tokens, and then a step from the state after each row.
    [(4, Slots(0, 3, rollback=(0, 4, 5))), (3, Slots(1, 6, 2, 2, rollback=(1, 2)))],
    [(1, Slots(0, 0)), (2, Slots(4, 4)), (1, Slots(5, 5))],
    [(1, Slots(3, 3)), (1, Slots(1, 1)), (2, Slots(2, 2))],
]


def slot_steps(rng):
    steps = []
    for number, shapes in enumerate(_STEPS):
        spans = [Span(rng.integers(0, 50, rows).tolist(), 0, [], slots=slots) for rows, slots in shapes]
        steps.append(Step(number, spans, []))
    return steps
