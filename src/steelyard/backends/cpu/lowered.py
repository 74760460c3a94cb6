"""A program as an array of native calls, with every address resolved once."""

import ctypes

from steelyard.backends.cpu.context import LoweringContext
from steelyard.backends.cpu.registry import CpuRegistry
from steelyard.backends.cpu.structs import Call, Context, OpArgs
from steelyard.backends.layout import STEP
from steelyard.backends.step_table import WORD, StepTable


class LoweredProgram:
    """A call for each op of a program. It must not outlive the arena or the thread pool."""

    def __init__(self, library: ctypes.CDLL, pool: int, ctx: LoweringContext) -> None:
        self._library = library
        table = ctx.address(STEP)
        sections = StepTable(ctx.program)
        self._context = Context(
            pool=pool,
            table=table,
            header=table,
            spans=table + WORD * sections.spans,
            outputs=table + WORD * sections.outputs,
            rows=table + WORD * sections.rows,
        )
        kernels = CpuRegistry().kernels
        # The calls hold only addresses: this list keeps the arguments alive.
        self._args: list[OpArgs | None] = [kernels[type(op)].lower(ctx, op) for op in ctx.program.trace.ops]
        self._calls = (Call * len(self._args))()
        for call, args in zip(self._calls, self._args, strict=True):
            if args is not None:
                call.function = ctypes.cast(getattr(library, args.function), ctypes.c_void_p)
                call.args = ctypes.addressof(args)

    def call(self, args: OpArgs) -> None:
        """Run an op that is none of the program's own."""
        getattr(self._library, args.function)(ctypes.byref(self._context), ctypes.byref(args))

    def run(self, first: int, end: int) -> None:
        """Run the ops from `first` up to `end` on the step that the table holds."""
        while first < end:  # once, unless the step is so long that it returns early to let Python handle signals
            first = self._library.run_step(ctypes.byref(self._context), self._calls, first, end)
