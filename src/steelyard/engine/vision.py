"""Runs the vision tower on each tile as a step reaches it, and gives the text model's pass its rows."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from steelyard.backends.backend import Backend, Executor
from steelyard.backends.step import ImageTile, Output, SampledToken, SamplingParams, Span, Step
from steelyard.blocks.vision import PROJECT
from steelyard.checkpoint.vision import Vision
from steelyard.models.vision.common import COLOURS
from steelyard.spec.ops import Buffer
from steelyard.spec.program import DRAFT
from steelyard.spec.state import pages_for

Floats = NDArray[np.float32]


class TowerRunner:
    """Turns a tile's pixels into a row of features for each of its tokens."""

    def __init__(self, vision: Vision, backend: Backend) -> None:
        self.backend = backend
        self.runs = 0
        self._vision = vision
        self._tower = vision.sight.tower
        self._buffers = {name: buffer for each in backend.program.trace.passes for name, buffer in each.outputs.items()}
        # The last tile's are kept: a cached prefix may end within it, and a recurrent model may cut a step there.
        self.kept = np.zeros((vision.sight.tile_tokens, vision.inputs["features"].width), np.float32)
        self._kept_digest = b""

    def features(self, tile: ImageTile) -> Floats:
        if tile.digest != self._kept_digest:
            self._kept_digest = b""
            self._project(self._encode(tile))
            self._kept_digest = tile.digest
            self.runs += 1
        return self.kept[: len(tile.positions)]

    def blank_tile(self) -> ImageTile:
        """A tile of the planned size, at the start of a prompt."""
        sight = self._vision.sight
        rows = next(rows for rows in range(math.isqrt(sight.tile_tokens), 0, -1) if sight.tile_tokens % rows == 0)
        side = self._tower.patch * self._tower.merge
        pixels = np.zeros((rows * side, sight.tile_tokens // rows * side, COLOURS), np.uint8)
        return ImageTile(range(sight.tile_tokens), b"blank", bool(sight.looks_ahead), pixels)

    def _encode(self, tile: ImageTile) -> int:
        """Run the transformer, and return the number of patches."""
        tower = self._tower
        height, width = (edge // tower.patch for edge in tile.pixels.shape[:2])
        places = np.indices((height // tower.merge, width // tower.merge, tower.merge, tower.merge)).reshape(4, -1)
        rows, columns = places[:2] * tower.merge + places[2:]
        count = len(rows)

        patches = tile.pixels.reshape(height, tower.patch, width, tower.patch, COLOURS)[rows, :, columns]
        self._write("pixels", self._normalized(patches))
        if tower.positions and tower.by_axis:
            ones = np.ones(count)
            self._write("taps", np.stack([columns, ones, tower.positions.axes[0].width + rows, ones], 1))
        elif tower.positions:
            side = math.isqrt(tower.positions.shape[0])
            self._write("taps", _bilinear_taps(_stretched(rows, height, side), _stretched(columns, width, side), side))
        if tower.rope:
            shifts = np.stack([columns, rows] if tower.by_axis else [rows, columns], 1) - np.arange(count)[:, None]
            self._write("shifts", shifts.repeat(len(tower.rope.frequencies) // 2, 1))
        self.backend.run(Step(0, [Span([0] * count, 0, range(pages_for(count)), images=[tile])], []))
        return count

    def _normalized(self, patches: NDArray[np.uint8]) -> Floats:
        """The embedding's inputs, from [patch][y][x][colour]. Bytes are moved first, since floats are larger."""
        planes = patches.transpose(0, 3, 1, 2).reshape(len(patches), COLOURS, 1, -1).copy()
        mean, deviation = np.array([self._vision.mean, self._vision.deviation], np.float32)[..., None, None]
        rows = np.zeros((len(patches), self._tower.embedding.inputs.size), np.float32)
        values = rows[:, : self._tower.frames * planes[0].size].reshape(len(rows), COLOURS, self._tower.frames, -1)
        np.subtract(planes, mean, out=values)
        values /= deviation
        return rows

    def _project(self, patches: int) -> None:
        projectors = self._tower.projectors
        tokens = patches // self._tower.merge**2
        for number, projector in enumerate(projectors):
            squares = self.backend.read(self._buffers[f"patches {number}"], patches)
            squares = squares.reshape(tokens, patches // tokens, -1)
            if projector.merging == "mean":
                squares = squares.mean(1)
            elif projector.merging == "channels":
                squares = squares.swapaxes(1, 2)
            self._write(f"merged {number}", squares.reshape(tokens, -1))
        params = SamplingParams()
        self.backend.run(Step(0, [], [Output(row, 0, params) for row in range(tokens)], PROJECT))
        for number, piece in enumerate(np.split(self.kept[:tokens], len(projectors), 1)):
            piece[:] = self.backend.read(self._buffers[f"features {number}"], tokens)

    def _write(self, name: str, rows: NDArray[np.generic]) -> None:
        self.backend.copy_in(self._buffers[name], np.ascontiguousarray(rows, np.float32))


def _stretched(places: NDArray[np.int64], count: int, side: int) -> Floats:
    """Where each of `count` places falls among `side`, with the first and the last of both aligned."""
    return (places * (side - 1) / max(1, count - 1)).astype(np.float32)


def _bilinear_taps(rows: Floats, columns: Floats, side: int) -> Floats:
    """The index and the weight of the four entries of a square table that lie around each point."""
    taps = []
    for row in (np.floor(rows), np.floor(rows) + 1):
        for column in (np.floor(columns), np.floor(columns) + 1):
            index = np.minimum(row, side - 1) * side + np.minimum(column, side - 1)
            taps += [index, (1 - abs(rows - row)) * (1 - abs(columns - column))]
    return np.stack(taps, 1)


class SeeingExecutor(Executor):
    """A text model's back end, to which each step first gives what its rows need of their images."""

    def __init__(self, vision: Vision, text: Backend, tower: Backend) -> None:
        self.program = text.program
        self.overlaps = text.overlaps
        self.holds_tokens = text.holds_tokens
        self.widens_f16_cache = text.widens_f16_cache
        self.tower = TowerRunner(vision, tower)
        self._text = text
        self._sight = vision.sight
        self._inputs = vision.inputs
        self._indexed_run = vision.indexed_run
        self._rope_axes = np.zeros(self._inputs["shifts"].width if "shifts" in self._inputs else 0, np.intp)
        for axis, section in list(enumerate(self._sight.rope_sections))[1:]:
            self._rope_axes[axis : 3 * section : 3] = axis

    def launch(self, step: Step) -> Callable[[], list[SampledToken]]:
        reading = [span for span in step.spans if span.images or not self._text.skips_text_inputs]
        if reading and step.pass_name != DRAFT:
            self._write_inputs(step)
            if self._sight.embedded_as is not None:
                step = replace(step, spans=list(map(self._embedded, step.spans)))
        return self._text.launch(step)

    def run(self, step: Step) -> list[SampledToken]:
        return self.launch(step)()

    def _embedded(self, span: Span) -> Span:
        if not any(tile.overlaps(span) for tile in span.images):
            return span
        swapped = {self._sight.token_id: self._sight.embedded_as or 0}
        return replace(span, tokens=[swapped.get(token, token) for token in span.tokens])

    def _write_inputs(self, step: Step) -> None:
        has_images = any(tile.overlaps(span) for span in step.spans for tile in span.images)
        wanted = {name: buffer for name, buffer in self._inputs.items() if has_images or name != "features"}
        inputs = {name: np.zeros((step.rows, buffer.width), np.float32) for name, buffer in wanted.items()}
        first = 0
        for span in step.spans:
            end = first + len(span.tokens)
            if span.images:
                self._fill(span, {name: rows[first:end] for name, rows in inputs.items()})
            first = end
        for name, rows in inputs.items():
            self._text.copy_in(self._inputs[name], rows)

    def _fill(self, span: Span, inputs: dict[str, Floats]) -> None:
        """Write one span's rows of each input."""
        for tile in span.images:
            if not tile.overlaps(span):
                continue
            rows = np.array(tile.positions) - span.start
            (tokens,) = np.nonzero((rows >= 0) & (rows < len(span.tokens)))
            rows = rows[tokens]
            inputs["is_image"][rows] = 1
            inputs["features"][rows] = self.tower.features(tile)[tokens]
            if tile.indivisible:
                assert tile.end <= span.start + len(span.tokens), "the scheduler ends no span within such a tile"
                inputs["ahead"][rows, 0] = tile.end - 1 - span.start - rows
        positions = span.start + np.arange(len(span.tokens))
        if "shifts" in inputs:
            inputs["shifts"][:] = self._shifts(span.images, positions)
        if "run_shifts" in inputs:
            inputs["run_shifts"][:] = self._shifts(span.images, positions - positions % self._indexed_run)

    def _shifts(self, images: Sequence[ImageTile], positions: NDArray[np.int64]) -> Floats:
        """M-RoPE's position for each pair, less the token's own. A tile takes only as many as its longer edge has."""
        shifts = np.zeros((len(positions), 3), np.float32)  # of time, row and column
        side = self._sight.tower.patch * self._sight.tower.merge
        for tile in images:
            height, width = (edge // side for edge in tile.pixels.shape[:2])
            shifts[positions >= tile.end] += max(height, width) - height * width
            if positions[0] < tile.end and positions[-1] >= tile.start:
                within = (positions >= tile.start) & (positions < tile.end)
                tokens = positions[within] - tile.start
                shifts[within] += np.stack([0 * tokens, *divmod(tokens, width)], 1) - tokens[:, None]
        return shifts[:, self._rope_axes]

    def read(self, buffer: Buffer, rows: int) -> Floats:
        return self._text.read(buffer, rows)

    def make_resident(self) -> None:
        self._text.make_resident()
        self.tower.backend.make_resident()

    def close(self) -> None:
        with ExitStack() as closing:
            closing.callback(self._text.close)
            closing.callback(self.tower.backend.close)
