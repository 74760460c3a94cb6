"""An operand that rotated matrices read is rotated by the op that writes it, once for all of them."""

from collections.abc import Iterator

from steelyard.backends.cuda.calls import Call, Launch, integer
from steelyard.backends.cuda.compiler import Kernel
from steelyard.backends.cuda.lowering.arguments import Arguments, ceil
from steelyard.backends.cuda.table import HEADS_AT_ONCE, MANY
from steelyard.spec import ops
from steelyard.spec.ops import Buffer


def _owed(own: Arguments, op: ops.Op) -> int:
    return own.program.rotation(op.buffers[-1]) if own.program.trace.writers.get(op.buffers[-1]) is op else 0


def fused(own: Arguments, op: ops.Op, bucket: int) -> int:
    """The rotation that the op's own kernel does. It can where one block of threads holds a whole rotation."""
    width = _owed(own, op)
    if width and isinstance(op, ops.Attend) and bucket != MANY:
        sharing = op.q.axis.parts // op.cache.heads.parts
        heads = min(sharing, HEADS_AT_ONCE), sharing % HEADS_AT_ONCE
        return 0 if any(count * op.cache.heads.width % width for count in heads) else width
    return width if isinstance(op, ops.Normalise) or (isinstance(op, ops.Gate) and bucket == MANY) else 0


def remaining(own: Arguments, op: ops.Op, bucket: int) -> Iterator[Call]:
    if _owed(own, op) and not fused(own, op, bucket):
        yield from rotate(own, op.buffers[-1])


def rotate(own: Arguments, x: Buffer) -> Iterator[Call]:
    if width := own.program.rotation(x):
        kernel = Kernel.of("hadamard", "rotate_rows", own.operand_type, width)
        arguments = own.live_rows(x), integer(x.width), own.pointer(x)
        yield Launch(kernel, lambda shape: (shape.rows, ceil(x.width, 8 * 128)), 128, arguments, overlaps=True)
