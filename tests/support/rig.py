"""A hand-recorded program on one back end, without a checkpoint or an engine."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from steelyard.backends.layout import lay_out
from steelyard.backends.registry import REGISTRIES
from steelyard.planner.devices import find_device
from steelyard.planner.options import Options
from steelyard.spec.formats import F16
from steelyard.spec.program import Offload, Program, ShardPosition
from steelyard.spec.recorder import Recorder
from steelyard.spec.weights import Axis, Linear, RmsNorm, Weight
from support.packed import ALL_KINDS, packing_of, random_packed
from support.weights import format_named, random_stored, stored


class Rig:
    """Makes random weights and inputs for the ops that a test records with `record`, then opens a back end."""

    def __init__(self, seed=0, fp8_activations=False):
        """Formats declare no type for their inputs unless asked to, since the twin does not round them to FP8."""
        self.fp8_activations = fp8_activations
        self.rng = np.random.default_rng(seed)
        self.record = Recorder()
        self.formats = {}
        self.data = {}

    def weight(self, axes, format, data):
        weight = Weight(f"w{len(self.data)}", tuple(Axis("axis", n) if isinstance(n, int) else n for n in axes))
        self.formats[weight] = packing_of(format) if format in ALL_KINDS else format_named(format, weight.shape[-1])
        if format in ALL_KINDS and not self.fp8_activations:
            self.formats[weight] = replace(self.formats[weight], activations=None)
        self.data[weight] = data.reshape(-1)
        return weight

    def vector(self, size, format="F32", mean=0.0):
        return self.weight([size], format, stored(self.rng.normal(mean, 0.4, size), format))

    def norm(self, size, format="F32"):
        return RmsNorm(self.vector(size, format, mean=1.0), 1e-5)

    def matrix(self, axes, format, row_norm=1):
        """A random matrix in any format, or with three axes a stack of experts."""
        shape = tuple(axis if isinstance(axis, int) else axis.size for axis in axes)
        size = row_norm * shape[-1] ** -0.5
        if format not in ALL_KINDS:
            return self.weight(axes, format, random_stored(self.rng, shape, format, size))
        experts = [random_packed(self.rng, shape[-2:], format, size)[0] for _ in np.ndindex(shape[:-2])]
        data = b"".join(expert[part].tobytes() for part in experts[0] for expert in experts)
        return self.weight(axes, format, np.frombuffer(data, np.uint8))

    def linear(self, outputs, inputs, format, bias=None):
        return Linear(self.matrix([outputs, inputs], format), self.vector(outputs, bias) if bias else None)

    def input(self, values, axis=None):
        """A buffer whose row for token t is values[t]."""
        return self.record.embed(self.weight([len(values), axis or values.shape[1]], "F32", stored(values, "F32")))

    def noise(self, axis, tokens=513, spread=1):
        """An input of any width, though a table's must be a multiple of 8 on CUDA."""
        axis = Axis("x", axis) if isinstance(axis, int) else axis
        padding = Axis("padding", 8 - axis.size % 8)
        padded = self.input(self.rng.normal(0, spread, (tokens, axis.size + padding.size)))
        return self.record.split(padded, axis, padding)[0]

    def finish(self, *results):
        return self.record.finish(**{f"result_{index}": result for index, result in enumerate(results)})

    def reader(self, weight):
        return lambda offset, into: np.copyto(into, self.data[weight][offset : offset + len(into)])

    @contextmanager
    def open(self, device, results, limits, cache_format=F16, threads=2, shard=None, offload=None, communicator=None):
        trace = self.finish(*results)
        program = Program(trace, self.formats, cache_format, limits, shard or ShardPosition(), offload or Offload())
        missing = REGISTRIES[device].missing(program)
        assert not missing, missing[0]
        found = find_device(Options(device, threads=threads), only_planning=True)
        backend = found.new_backend(program, lay_out(program, REGISTRIES[device]))
        backend.device_communicator = communicator
        try:
            backend.open(self.reader)
            yield backend
        finally:
            backend.close()
