"""A checkpoint's vision tower, joined with its stored tensors; and what it adds to the text model's pass."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from steelyard.checkpoint.expected import Matcher
from steelyard.checkpoint.join import Model, listed
from steelyard.checkpoint.stored import Checkpoint
from steelyard.errors import Refused
from steelyard.models.config import Config
from steelyard.models.vision import SIGHTS
from steelyard.models.vision.common import COLOURS, Sight
from steelyard.spec import ops
from steelyard.spec.formats import BF16, F16
from steelyard.spec.ops import Buffer, Op, Rows
from steelyard.spec.program import Program, Trace
from steelyard.spec.state import Limits
from steelyard.spec.weights import Axis, Weight

_PILLOW_FILTERS = 5  # the highest number of one


@dataclass(frozen=True, eq=False)
class Vision:
    sight: Sight
    model: Model  # with formats and tensors for the tower's weights only
    mean: list[float]  # of each colour's bytes, which the tower takes less this and over the deviation
    deviation: list[float]
    resample: int  # Pillow's filter

    @cached_property
    def program(self) -> Program:
        """The tower, for one tile at a time. Its rows are patches, so it has limits and an arena of its own."""
        tower = self.sight.tower
        patches = self.sight.tile_tokens * tower.merge**2
        return Program(tower.trace, self.model.formats, F16, Limits(patches, 1, patches, self.sight.tile_tokens))

    @cached_property
    def inputs(self) -> dict[str, Buffer]:
        """The buffers of the text model's pass that the host writes. For a row of plain text, zeros will do."""
        axes = {
            "is_image": Axis("is_image", 1),
            "features": Axis("features", len(self.sight.tower.projectors), self.model.decoder.embedding.width),
        }
        if self.sight.looks_ahead:
            axes["ahead"] = Axis("ahead", 1)
        if self.sight.rope_sections:
            axes["shifts"] = Axis("pairs", len(self.model.trace.ropes[0].frequencies))
        return {name: Buffer(name, axis, Rows.STEP) for name, axis in axes.items()}

    def added_to(self, trace: Trace) -> Trace:
        """The trace with a pass for the model that takes the rows of images too."""
        model = trace.model
        embed = model.ops[0]
        assert isinstance(embed, ops.Embed)
        head = next(index for index, op in enumerate(model.ops) if op.rows is Rows.OUTPUT)
        places = [1, *model.layer_starts[1:], head][: len(self.sight.tower.projectors)]
        changed = list(map(self._reading_inputs, model.ops))
        for piece, place in reversed(list(enumerate(places))):
            changed.insert(
                place, ops.PlaceImageRows(self.inputs["is_image"], self.inputs["features"], piece, embed.out)
            )
        starts = tuple(start + sum(place <= start for place in places) for start in model.layer_starts)
        model = replace(model, ops=tuple(changed), outputs={**model.outputs, **self.inputs}, layer_starts=starts)
        return Trace((model, *trace.passes[1:]))

    def _reading_inputs(self, op: Op) -> Op:
        if isinstance(op, ops.RopeAndCache):
            return replace(op, shifts=self.inputs.get("shifts"))
        return replace(op, ahead=self.inputs.get("ahead")) if isinstance(op, ops.PagedAttention) else op


def join_vision(model: Model, most_tokens: int) -> Vision:
    """Raises `Refused`, with the reason that a user who sends an image is to be told."""
    checkpoint = model.checkpoint
    config = Config(checkpoint.settings, checkpoint.origin)
    if checkpoint.gguf:
        raise Refused("a GGUF's vision projector (mmproj) is not supported; use the model's safetensors")
    if not config.has("vision_config") or model.recipe:
        raise Refused("this model reads text only")
    if (model_type := config.values["model_type"]) not in SIGHTS:
        raise Refused(f"the vision tower of {model_type} is not supported, only those of {', '.join(SIGHTS)}")
    sight = SIGHTS[model_type](config, _processor(checkpoint), model.decoder.embedding.axes[1], most_tokens)

    processor = sight.processor
    for key in ("do_resize", "do_rescale", "do_normalize"):
        processor.require(key, True, "every image is resized, rescaled and normalized")
    scale = processor.number("rescale_factor", 1 / 255)
    return Vision(
        sight,
        _joined(model, sight),
        [each / scale for each in processor.numbers("image_mean", COLOURS, above=-1)],
        [each / scale for each in processor.numbers("image_std", COLOURS)],
        processor.count("resample", least=0, most=_PILLOW_FILTERS),
    )


def _processor(checkpoint: Checkpoint) -> Config:
    files = checkpoint.files
    whole = Config(files.json("processor_config.json") or {}, files.label("processor_config.json"))
    if whole.has("image_processor"):
        return whole.section("image_processor")
    name = "preprocessor_config.json"
    if (values := files.json(name)) is None:
        raise Refused(f"{files.label(name)} is missing, which says how to prepare an image")
    return Config(values, files.label(name))


def _joined(model: Model, sight: Sight) -> Model:
    checkpoint = model.checkpoint
    tower = sight.tower
    matcher = Matcher(checkpoint)
    kernel = (COLOURS, *[tower.frames] * (tower.frames > 1), tower.patch, tower.patch)
    formats = {}
    for weight in tower.trace.weights:
        name = next(filter(matcher.stores, _spellings(weight)), weight.name)
        shape = (weight.shape[0], *kernel) if weight is tower.embedding.matrix else None
        formats[weight] = matcher.plain(weight, name, shape) or BF16
    shapes = [f"{name} {how}" for name, how in matcher.mismatched.items()]
    for kind, items in {"missing": matcher.missing, "mismatched": shapes}.items():
        if items:
            raise Refused(f"the vision tower has {listed(kind, items)}")
    if narrow := next((weight for weight, format in formats.items() if format.block_bytes < F16.block_bytes), None):
        raise Refused(f"a quantized vision tower is not supported, and {narrow.name} is {formats[narrow].name}")
    return Model(checkpoint, model.config, model.decoder, formats, matcher.stored, None)


def _spellings(weight: Weight) -> Iterator[str]:
    """Versions of `transformers` differ in the modules that they put around a tower."""
    for name in (weight.name, weight.name.replace("tower.vision_model.", "tower.")):
        yield from (name, f"model.{name}")
