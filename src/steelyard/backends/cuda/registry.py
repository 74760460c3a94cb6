"""The CUDA back end as a plan sees it, and the lowering of an op through its kernel."""

from collections.abc import Iterable, Iterator

from steelyard.backends.cuda import transpose, weights
from steelyard.backends.cuda.buckets import SMALL_M_ROWS, buckets_up_to
from steelyard.backends.cuda.common import act_order, hadamard
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import Call
from steelyard.backends.cuda.ops import last_layer
from steelyard.backends.gpu.fusion import fused_calls
from steelyard.backends.gpu.graph_shapes import decode_shapes, joins_head, mixed_shapes
from steelyard.backends.kernel import MIB, KernelRegistry, Scratch
from steelyard.backends.offload import streaming
from steelyard.spec.formats import F32, Format
from steelyard.spec.ops import GatedLinear, LinearAdd, Op, Project
from steelyard.spec.program import Program, Space

_CUBLAS_BYTES = 48 * MIB
_SECOND_PROGRAM_BYTES = 16 * MIB
_FEW_GRAPHS = 10
_GRAPH_BYTES_AN_OP = 6 << 10


class CudaRegistry(KernelRegistry):
    name = "cuda"
    package = "steelyard.backends.cuda.ops"
    space = Space.DEVICE
    chunk = 2048
    sparse_chunk = 4096
    streaming_chunk = 8192
    offloads = frozenset({"layers", "expert_slots", "tables"})
    streams_layers = True
    shared_chunk = 512
    shared_seconds = 0.032
    serving_batch = 64
    largest_serving_batch = 256
    operand_bytes = 2

    def lower(self, ctx: Context, op: Op) -> dict[int, list[Call]]:
        """An op's calls, for each bucket that the program's limits allow."""
        return {bucket: self._lower(ctx, op, bucket) for bucket in buckets_up_to(ctx.program.capacity(op.rows))}

    def _lower(self, ctx: Context, op: Op, bucket: int) -> list[Call]:
        before, after = act_order.around(ctx, op, bucket)
        before = [*last_layer.before(ctx, op, bucket), *before]
        return [*before, *self._own_calls(ctx, op, bucket), *hadamard.after(ctx, op, bucket), *after]

    def _own_calls(self, ctx: Context, op: Op, bucket: int) -> Iterable[Call]:
        if op in (fused := fused_calls(ctx, self.modules, bucket)):
            return fused[op]
        return self.kernels[type(op)].lower(ctx, op, bucket)

    def common_scratch(self, program: Program) -> Iterator[Scratch]:
        yield weights.staging_scratch(program)
        yield from transpose.staging_scratch(program)
        yield weights.MAGNITUDE
        yield from streaming.scratch(program)

    def runtime_bytes(self, program: Program) -> int:
        """On an H100 the driver's context, our modules and a few graphs take 530 MiB, and with cuBLAS 595 or more."""
        graphs = len(decode_shapes(program.limits)) + len(mixed_shapes(program.limits))
        if joins_head(program):
            graphs += len(decode_shapes(program.limits))
        fixed = 612 * MIB + _needs_cublas_on_every_card(program) * _CUBLAS_BYTES
        return fixed + max(0, graphs - _FEW_GRAPHS) * len(program.trace.ops) * _GRAPH_BYTES_AN_OP

    def runtime_bytes_beside(self, program: Program, first: Program) -> int:
        """A second program has modules and graphs of its own, and may be the only one to need cuBLAS."""
        starts_cublas = _needs_cublas_on_every_card(program) and not _needs_cublas_on_every_card(first)
        return _SECOND_PROGRAM_BYTES + starts_cublas * _CUBLAS_BYTES

    def host_runtime_bytes(self, program: Program) -> int:
        """The interpreter, the driver and its libraries, and a load's pieces. With an H100 they take 450 MiB."""
        return 768 * MIB

    def arithmetic(self, format: Format) -> str:
        return "bf16"


def _needs_cublas_on_every_card(program: Program) -> bool:
    """Whether a large step multiplies by F32 weights, which Hopper's own matmul does not take."""
    matmuls = (op for op in program.trace.ops if isinstance(op, Project | LinearAdd | GatedLinear))
    large = (op for op in matmuls if program.capacity(op.rows) > SMALL_M_ROWS)
    return any(program.formats[matrix] == F32 for op in large for matrix in op.matrices)
