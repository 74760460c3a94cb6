"""One layer's weights, from the source's values to the output's bytes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from steelyard.backends.reference.decode import DTYPES
from steelyard.backends.reference.functions import Floats
from steelyard.errors import Refused
from steelyard.quantizer import balance, feedback
from steelyard.quantizer.moments import Moment, Observed
from steelyard.quantizer.output import Write
from steelyard.quantizer.source import Source
from steelyard.quantizer.target import Target
from steelyard.spec.formats import Format
from steelyard.spec.ops import Buffer
from steelyard.spec.program import Trace
from steelyard.spec.weights import Weight


@dataclass
class Writer:
    source: Source
    target: Target
    write: Write
    progress: Callable[[int], None]  # is told of each value
    # By a weight and its expert: what its last outputs are divided by, and their offset.
    _divisors: dict[tuple[Weight, int], tuple[Floats, float]] = field(default_factory=dict)

    def plain(self, weights: Iterable[Weight]) -> None:
        """With every error costing the same."""
        for weight in weights:
            for expert in _experts(weight):
                self._matrix(weight, expert)

    def layer(self, layer: Trace, observed: Observed, left: dict[Weight, Format]) -> None:
        """Last op first: a matrix is rounded only once its rows have been scaled for the matrix after it.

        What it writes is taken out of `left`. Layers may share a vector.
        """
        for buffer, readers in reversed(layer.readers.items()):
            for expert, moment in observed.moments(buffer):
                matrices = [(each, one) for each in readers for one in (_experts(each) if expert is None else [expert])]
                self._round(layer, buffer, matrices, moment, expert or 0)
        own = [weight for weight in layer.weights if left.pop(weight, None)]
        self.plain(weight for weight in own if weight not in layer.matrices)

    def _round(
        self, layer: Trace, buffer: Buffer, matrices: Sequence[tuple[Weight, int]], moment: Moment, expert: int
    ) -> None:
        summed, scales = moment.finish(), None
        if not np.isfinite(summed.diagonal()).all():
            raise Refused(
                f"{self.source.model.checkpoint.name}: what {matrices[0][0].name.format(expert)} reads is not finite "
                "on the calibration text; try --device cpu, or --calibration-tokens 0"
            )
        rotation = self.target.formats[matrices[0][0]].rotation
        if rotation and (maker := balance.maker_of(buffer, layer)):
            scales = balance.channel_scales(summed, self._column_power(matrices))
            summed /= scales
            summed /= scales[:, None]
            self._divisors |= {(weight, expert): (scales, maker.offset) for weight in maker.weights}
        factor = feedback.factorise(summed, moment.rows, rotation)
        for weight, one in matrices:
            self._matrix(weight, one, scales, factor)

    def _column_power(self, matrices: Sequence[tuple[Weight, int]]) -> Floats:
        pieces = (rows for matrix in matrices for _, rows in self._pieces(*matrix))
        return np.sum([np.einsum("rc,rc->c", rows, rows) for rows in pieces], 0)

    def _pieces(self, weight: Weight, expert: int) -> Iterator[tuple[int, Floats]]:
        """Rows with the first one's number, divided for what reads their outputs."""
        height, whole = weight.shape[-2] if len(weight.axes) > 1 else 1, self.target.interleaved.get(weight, 1)
        step = max(1, feedback.ROWS_AT_ONCE // whole) * whole
        for first in range(0, height, step):
            rows = self.source.rows(weight, expert * height + first, min(step, height - first))
            if own := self._divisors.get((weight, expert)):
                outputs = height if len(weight.axes) > 1 else weight.elements
                divisors, offset = np.pad(own[0], (outputs - len(own[0]), 0), constant_values=1), np.float32(own[1])
                rows = (
                    rows / divisors[first : first + step, None] if height > 1 else (rows + offset) / divisors - offset
                )
            yield expert * height + first, rows

    def _matrix(self, weight: Weight, expert: int, scales: Floats | None = None, factor: Floats | None = None) -> None:
        format = self.target.formats[weight]
        for first, rows in self._pieces(weight, expert):
            rows = self.target.arranged(weight, rows if scales is None else rows * scales)
            if format.name != "F32" and np.abs(rows).max() > feedback.LARGEST:
                name = f"{self.source.model.checkpoint.name}: the tensor {weight.name.format(expert)}"
                raise Refused(f"{name} holds values too large for the 16-bit scales of {format.name}")
            stored = feedback.quantise(rows, format, factor) if format.quantised else rows.astype(DTYPES[format.name])
            self.write(self.target.offsets[weight] + first * format.nbytes(weight.shape[-1]), stored.tobytes())
            self.progress(rows.size)
        self._divisors.pop((weight, expert), None)


def _experts(weight: Weight) -> range:
    return range(weight.elements // int(np.prod(weight.shape[-2:])))
