"""The CUDA back end's kernel table, and the sizes that its kernels and its plan share."""

from collections.abc import Iterator

from steelyard.backends.table import MIB, KernelTable
from steelyard.spec import ops
from steelyard.spec.formats import BF16, F16, F32, FLOATS, Format
from steelyard.spec.program import Program
from steelyard.spec.weights import Weight

FEW_ROWS = 64  # up to here products read the stored layout directly, and a step is one graph
MAX_HEAD_SIZE = 256
HEADS_AT_ONCE = 8  # query heads in one block of the few-rows attention kernel
ATTENTION_BLOCKS = 256  # that kernel cuts contexts into splits until it has about this many blocks
MAX_SPLITS = 32
ROW_GROUP = 8  # rows that a quantised layout interleaves

_EXPANDED_BYTES = 128 * MIB
_STAGING_BYTES = 16 * MIB
CUBLAS_BYTES = 32 * MIB  # what its manual advises from Hopper on

# Scratch regions. Loading stages its pieces in STAGING.
EXPANDED, UP, CUBLAS = "expanded", "up", "cublas"
PARTIALS, ARRIVALS, STAGING = "partials", "arrivals", "staging"


def operand_format(program: Program) -> Format:
    """BF16 models multiply in BF16. Any other weights become F16 in registers, for its three more bits."""
    formats = {program.formats[matrix] for op in program.trace.ops for matrix in op.matrices}
    return BF16 if formats == {BF16} else F16


def rows_within(nbytes: int, row_bytes: int, rows: int) -> int:
    """How many of a matrix's rows to take at once: all of them, or whole groups within `nbytes`."""
    return min(rows, max(nbytes // row_bytes // ROW_GROUP, 1) * ROW_GROUP)


def expanded_rows(matrix: Weight) -> int:
    return rows_within(_EXPANDED_BYTES, F16.nbytes(matrix.shape[-1]), matrix.shape[-2])


def staged_rows(program: Program, matrix: Weight) -> int:
    return rows_within(_STAGING_BYTES, program.row_bytes(matrix), matrix.shape[-2])


def attention_groups(op: ops.Attend) -> int:
    """Blocks that one row needs before any split."""
    kv_heads = op.cache.heads.parts
    return kv_heads * -(-op.q.axis.parts // kv_heads // HEADS_AT_ONCE)


def attention_splits(op: ops.Attend, rows: int) -> int:
    return max(1, min(MAX_SPLITS, ATTENTION_BLOCKS // (rows * attention_groups(op))))


class CudaTable(KernelTable):
    name = "cuda"
    on_host = False
    chunk = 2048
    shared_chunk = 512
    serving_batch = FEW_ROWS
    operand_bytes = 2
    ops = frozenset(
        {ops.Embed, ops.Normalise, ops.Project, ops.Gate, ops.Accumulate, ops.RotateAndStore, ops.Attend, ops.Sample}
    )
    matrix_formats = frozenset({*FLOATS, "Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K"})  # structs in formats.cuh
    cache_formats = frozenset({"F16", "BF16"})

    def unsupported_shapes(self, program: Program) -> Iterator[str]:
        widths = [matrix.shape[-1] for matrix in program.trace.matrices]
        widths += [buffer.width for buffer in program.trace.lifetimes if buffer.operand]
        yield from (f"a width of {width} (multiples of 8 run)" for width in widths if width % 8)
        for cache in program.trace.caches:
            if cache.heads.width % 8 or cache.heads.width > MAX_HEAD_SIZE:
                yield f"a head size of {cache.heads.width} (multiples of 8 up to {MAX_HEAD_SIZE} run)"

    def scratch(self, program: Program) -> dict[str, int]:
        operand = operand_format(program)
        quantised = [matrix for matrix in program.trace.matrices if program.formats[matrix].quantised]
        staging = max((staged_rows(program, matrix) * program.row_bytes(matrix) for matrix in quantised), default=0)
        sizes = {EXPANDED: 0, UP: 0, CUBLAS: 0, PARTIALS: 0, ARRIVALS: 0, STAGING: staging}

        def need(name: str, nbytes: int) -> None:
            sizes[name] = max(sizes[name], nbytes)

        for op in program.trace.ops:
            if isinstance(op, ops.Project | ops.Gate | ops.Accumulate) and program.capacity(op.x.rows) > FEW_ROWS:
                need(CUBLAS, CUBLAS_BYTES)
                for matrix in op.matrices:
                    if program.formats[matrix] != operand:
                        need(EXPANDED, operand.nbytes(expanded_rows(matrix) * matrix.shape[-1]))
                if isinstance(op, ops.Gate):
                    need(UP, operand.nbytes(program.capacity(op.x.rows) * op.out.width))
            elif isinstance(op, ops.Attend):
                need(PARTIALS, F32.nbytes(ATTENTION_BLOCKS * HEADS_AT_ONCE * (op.cache.heads.width + 2)))
                need(ARRIVALS, 4 * ATTENTION_BLOCKS)
        return sizes

    def runtime_bytes(self, program: Program) -> int:
        """The driver's context, cuBLAS's handle and code, our modules and the graphs: 600 MiB on an H100."""
        return 660 * MIB

    def arithmetic(self, format: Format) -> str:
        return "bf16"
