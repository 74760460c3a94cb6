"""Which back ends run each family in each format, found by asking their kernel registries."""

from collections.abc import Iterator
from dataclasses import dataclass

from steelyard.backends.registry import REGISTRIES
from steelyard.checkpoint.catalogue import formats, specimens
from steelyard.spec.formats import BF16, F16, F32, Format, Packing
from steelyard.spec.formats.rotated import rotated
from steelyard.spec.ops import Embed, Op
from steelyard.spec.program import Program, Trace
from steelyard.spec.state import Limits, PagedCache
from steelyard.spec.weights import Role, Weight

_LIMITS = Limits(context=8192, sequences=1, rows=512, outputs=1)


@dataclass(frozen=True)
class Support:
    """One family in one format."""

    family: str
    format: str
    container: str  # safetensors or GGUF
    planned: bool
    runs_on: list[str]  # the back ends whose kernels take it


def support() -> Iterator[Support]:
    every_format = list(formats())
    for specimen in specimens():
        distinct = distinct_ops(specimen.trace)
        backends = _runs_on(Trace.of(distinct), BF16, list(REGISTRIES))
        matmuls = Trace.of(op for op in distinct if op.matrices or isinstance(op, Embed))  # no other op has a format
        for container, format in every_format:
            planned = container != "GGUF" or specimen.gguf
            runs_on = _runs_on(matmuls, format, backends) if planned else []
            yield Support(specimen.family, format.name, container, planned, runs_on)


def _runs_on(trace: Trace, format: Format, backends: list[str]) -> list[str]:
    stored = {weight: format_of(weight, format) for weight in trace.weights}
    program = Program(trace, stored, F16, _LIMITS)
    return [name for name in backends if not REGISTRIES[name].missing(program)]


def distinct_ops(trace: Trace) -> list[Op]:
    """One op of each kind, with each of its settings, shapes and windows. Layers repeat."""
    distinct: dict[object, Op] = {}
    for op in trace.ops:
        settings = tuple(value for value in vars(op).values() if isinstance(value, int | float | str | None))
        shapes = tuple((weight.shape, weight.role) for weight in op.find(Weight))
        caches = tuple((cache.heads.width, cache.window, cache.ratio) for cache in op.find(PagedCache))
        distinct.setdefault((type(op), settings, shapes, caches), op)
    return list(distinct.values())


def format_of(weight: Weight, format: Format) -> Format:
    """How a weight is stored in a checkpoint of this format, as the usual quantizers choose."""
    if weight.role is Role.OTHER:
        return weight.usual_format or F32
    if isinstance(format, Packing):
        return format if weight.role is Role.LINEAR else BF16
    width = weight.shape[-1]
    if format.rotation:
        return BF16 if weight.role is Role.TABLE else rotated(format.name, width) or BF16
    return format if width % format.block == 0 else BF16
