"""A quantization: planned to the byte, then run a layer at a time."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from steelyard.backends.layout import lay_out
from steelyard.backends.reference.functions import Floats
from steelyard.checkpoint.join import Model, join
from steelyard.checkpoint.locate import locate
from steelyard.checkpoint.reformat import formats_as
from steelyard.checkpoint.retrieval import require_task
from steelyard.engine.text_processor import TextProcessor
from steelyard.engine.weight_loader import weights_of
from steelyard.errors import BadUsage, Refused
from steelyard.output.destination import Destination
from steelyard.planner.devices import Device, find_device
from steelyard.planner.options import Options
from steelyard.planner.quantizable import obstacles_to_quantizing
from steelyard.planner.topology import Topology
from steelyard.quantizer import output, texts
from steelyard.quantizer.folder import folder_target
from steelyard.quantizer.gguf_file import gguf_target
from steelyard.quantizer.hessians import LayerHessians
from steelyard.quantizer.memory import Peak, peak_of, refuse_shortfall
from steelyard.quantizer.source import Source
from steelyard.quantizer.sweep import layer_programs, sweep
from steelyard.quantizer.target import Target
from steelyard.quantizer.writer import Writer
from steelyard.spec import ops
from steelyard.spec.formats import rotated

FORMATS = ("R4", "R8", "Q8_0", "Q6_K", "Q4_K_M", "Q4_0")
CALIBRATION_TOKENS = 16_384
MAX_CALIBRATION_TOKENS = 1 << 20
_EXACT_ENOUGH = ("R8", "Q8_0")  # that calibration is not worth its time unless asked for


@dataclass(frozen=True)
class Job:
    model: Model
    destination: Destination
    format: str
    target: Target
    texts: Sequence[Sequence[int]]
    device: Device
    peak: Peak
    notes: Sequence[str]

    @property
    def weights(self) -> int:
        return sum(weight.elements for weight in self.target.formats)

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.target.nbytes / self.weights

    def run(self, progress: Callable[[int], None]) -> None:
        """Write the output. `progress` is given the number of weights in each piece that is written."""
        with (
            output.staged(self.destination, self.target, _refuse_unless_whole) as write,
            weights_of(self.model, Topology(), 0, lambda nbytes: None) as reader,
            np.errstate(over="ignore", invalid="ignore"),  # what is not finite is refused by name
        ):
            source = Source(self.model, reader)
            source.refuse_damage()
            for offset, data in self.target.fixed():
                write(offset, data)
            writer = Writer(source, self.target, write, progress)
            lengths = [len(text) for text in self.texts]
            residuals = self._embedded(source)
            for program in layer_programs(self.model, lengths):
                inputs = sweep(program, self.device, reader, residuals, lengths)
                writer.write_layer(program.trace, LayerHessians(program.trace, source, inputs))
            writer.write_rest()

    def _embedded(self, source: Source) -> Floats:
        embed = self.model.trace.ops[0]
        tokens = [token for text in self.texts for token in text]
        assert isinstance(embed, ops.Embed)
        residuals = np.empty((len(tokens), embed.out.width), np.float32)
        for row, token in zip(residuals, tokens, strict=True):
            row[:] = source.rows(embed.table, token, 1)[0] * np.float32(embed.scale)
        return residuals


def plan_job(
    name: str, out: str, format: str, options: Options, calibration: str | None, tokens: int | None, overwrite: bool
) -> Job:
    """Plan a quantization, from the headers and the tokenizer alone."""
    if format.upper() not in FORMATS:
        raise BadUsage(f"format is {format!r}; it must be one of {', '.join(FORMATS).replace('R', 'r')}")
    if tokens is not None and tokens > MAX_CALIBRATION_TOKENS:
        raise BadUsage(f"calibration-tokens is {tokens:,}; the limit is {MAX_CALIBRATION_TOKENS:,}")
    if calibration is not None and tokens == 0:
        raise BadUsage("--calibration-tokens 0 would use none of --calibration; leave out one of them")
    if calibration == "":
        raise BadUsage("--calibration is empty; it must name a file")
    path = Path(os.path.realpath(os.path.expanduser(out)))  # noqa: PTH111 (which never raises)
    if not (out and path.name):
        raise BadUsage(f"the output is {out!r}; it must name a file or a folder")
    device = find_device(options)
    if not device.present:
        raise BadUsage(f"{options.device} is a card to plan for; use the device auto, cpu, cuda, vulkan or reference")
    if device.obstacles:
        raise Refused("\n".join(device.obstacles))
    format = format.upper()
    model = _source(name, options)
    if model.config.from_mlx:  # its weights are split and shifted in ways that neither writer undoes
        raise Refused(f"{name} was quantized by MLX; quantize the model that it was made from")
    formats = formats_as(model, format, format)
    text_processor = TextProcessor.read(model)
    if obstacle := next(obstacles_to_quantizing(model, name, format, formats), None):
        raise Refused(obstacle)
    if format in rotated.BITS:
        target = folder_target(model, formats)
    else:
        target = gguf_target(model, formats, format, text_processor)
    destination, kept = output.destination_of(path, model, target, calibration, overwrite)

    if tokens is None:
        tokens = 0 if format in _EXACT_ENOUGH and not calibration else CALIBRATION_TOKENS
    encoded = texts.calibration(text_processor, calibration, tokens, model.decoder.context)
    lengths = [len(text) for text in encoded]
    kernels = device.kernels
    programs = layer_programs(model, lengths)
    if obstacles := [what for program in programs for what in kernels.missing(program)]:
        raise Refused(obstacles[0])
    peak = peak_of(model, {program: lay_out(program, kernels) for program in programs}, kernels)
    refuse_shortfall(peak, device, options)

    notes = [*model.checkpoint.notes, *device.notes, *target.notes]
    if kept:
        names = ", ".join(kept[:5]) + (", ..." if len(kept) > 5 else "")
        notes.append(f"your own files in {out} stay as they are, and the model will use any that it reads: {names}")
    if any(model.formats[weight].quantized for weight in model.trace.matrices):
        notes.append(f"{name} is quantized already, and the two errors add up; start from the original if you can")
    if encoded and not text_processor.tokenizer:
        notes.append(f"{name} has no tokenizer, so it is calibrated on random tokens")
    elif sum(lengths) < tokens:
        notes.append(f"the calibration text has only {sum(lengths):,} tokens; {tokens:,} would do better")
    model.checkpoint.files.refuse_if_any_changed()  # the config and tokenizer must belong with the headers
    return Job(model, destination, format, target, encoded, device, peak, notes)


def _source(name: str, options: Options) -> Model:
    checkpoint = locate(name, options.revision)
    check, model = join(checkpoint)
    if model and model.spare_head and model.stored:
        for file in {checkpoint.table.tensors[model.spare_head].file, model.stored[model.decoder.embedding][0].file}:
            checkpoint.files.path(file)
        check, model = join(checkpoint, compare_all=True)
    if model is None:
        raise Refused("\n".join(check.reasons))
    require_task(name, model.decoder.task, "generate")
    if not model.stored:
        raise Refused(f"{name} holds no weights, so it can be planned but not quantized")
    return model


def _refuse_unless_whole(path: Path) -> None:
    check, _ = join(locate(path))
    if not check.ok:
        raise Refused(f"the output does not pass its check, so it is discarded: {check.reasons[0]}")
