"""What images add to a pass, against the reference twins. The host writes these ops' inputs."""

import numpy as np
import pytest

from steelyard.backends.layout import Holds
from steelyard.backends.step import ImageTile, Span, Step
from steelyard.spec import ops
from steelyard.spec.ops import Buffer, Rows
from steelyard.spec.rope import Rope, plain_frequencies
from steelyard.spec.state import Limits, PagedCache
from steelyard.spec.weights import Axis
from support.rig import Rig
from support.twins import TOLERANCE, assert_twins, error
from support.weights import stored

LIMITS = Limits(context=320, sequences=2, rows=352, outputs=2)
TILE = ImageTile([0], b"", False, None)  # a back end asks only whether a span has any


def inputs_for(rng, text_rows, image_rows, width, pairs):
    """A span of text, and then one whose middle half is an image."""
    rows = text_rows + image_rows
    image = slice(text_rows + image_rows // 4, rows - image_rows // 4)
    inputs = {
        "taps": np.stack([rng.integers(5, size=(rows, 4)), rng.random((rows, 4))], 2).reshape(rows, 8),
        "is_image": np.zeros((rows, 1)),
        "features": rng.normal(size=(rows, 2 * width)),
        "shifts": rng.integers(-30, 30, (rows, pairs)),
        "ahead": np.zeros((rows, 1)),
    }
    inputs["is_image"][image] = 1
    inputs["ahead"][image, 0] = np.arange(image.stop - image.start)[::-1]
    inputs["shifts"][:text_rows] = 0
    return {name: values.astype(np.float32) for name, values in inputs.items()}


@pytest.mark.parametrize(("size", "window"), [(72, None), (256, 48)])
def test_placed_rows_with_their_own_positions_see_ahead(kernels, size, window):
    rig = Rig()
    heads = Axis("heads", 2, size)
    rope = Rope(plain_frequencies(size, 100))
    steps = [
        Step(1, [Span(range(text), 0, [0]), Span(range(image), 0, range(1, 11), images=[TILE])], [])
        for text, image in ((1, 4), (20, 40), (3, 300))
    ]
    written = [inputs_for(rig.rng, *(len(it.tokens) for it in step.spans), heads.size, size // 2) for step in steps]
    inputs = {name: Buffer(name, Axis(name, rows.shape[1]), Rows.STEP) for name, rows in written[0].items()}

    x = rig.noise(heads)
    rig.record.add(ops.AddTableRows(inputs["taps"], rig.matrix([5, heads], "BF16", row_norm=9), x))
    placed = [rig.noise(heads) for _ in range(2)]
    for piece, each in enumerate(placed):
        rig.record.add(ops.PlaceImageRows(inputs["is_image"], inputs["features"], piece, each))
    q = rig.noise(heads)
    cache = PagedCache("cache", heads, window, may_roll=False)
    rig.record.add(ops.RopeAndCache(q, rig.noise(heads), x, None, None, rope, cache, shifts=inputs["shifts"]))
    attended = Buffer("attended", heads, Rows.STEP, operand=True)
    rig.record.add(ops.PagedAttention(q, cache, size**-0.5, attended, ahead=inputs["ahead"]))
    results = [x, *placed, q, attended]

    def run(device):
        with rig.open(device, [*results, *inputs.values()], LIMITS) as backend:
            for step, values in zip(steps, written, strict=True):
                for span in backend.layout.spans(Holds.SCRATCH):
                    backend.fill(span, 0xFFFFFFFF)
                for name, rows in values.items():
                    if backend.skips_text_inputs and name != "taps":
                        rows = rows.copy()
                        rows[: len(step.spans[0].tokens)] = np.nan
                    backend.copy_in(inputs[name], rows)
                backend.run(step)
                yield from (backend.read(result, step.rows) for result in results)

    errors = [error(found, wanted) for found, wanted in zip(list(run(kernels)), list(run("reference")), strict=True)]
    assert np.max(errors) < TOLERANCE, errors


def test_calibration_of_floats_and_of_operands(kernels):
    rig = Rig()
    limits = tuple(rig.weight([1], "BF16", stored(np.array([each]), "BF16")) for each in (-0.5, 1.5))
    x = rig.noise(72)
    clipped = Buffer("clipped", x.axis, Rows.STEP, operand=True)
    rig.record.add(ops.Calibrate(x=rig.record.normalize(x, rig.norm(72)), limits=limits, out=clipped))
    rig.record.add(ops.Calibrate(x=x, gain=3, bias=rig.vector(72), scale=rig.vector(72, "F16"), out=x))
    assert_twins(rig, kernels, [clipped, x], row_counts=[1, 65])
