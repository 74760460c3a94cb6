"""A checkpoint's vision tower, joined with its stored tensors; and what it adds to the text model's pass."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

from steelyard.blocks.vision import Tower
from steelyard.checkpoint.expected import Matcher
from steelyard.checkpoint.join import Check, Model, Spell, listed
from steelyard.checkpoint.stored import Checkpoint
from steelyard.errors import BadUsage, Refused
from steelyard.models.config import Config
from steelyard.models.vision import SIGHTS
from steelyard.models.vision.common import COLOURS, Sight, StoredAs
from steelyard.spec import ops
from steelyard.spec.formats import BF16, F16, FLOATS
from steelyard.spec.ops import Buffer, Op, Rows
from steelyard.spec.program import Program, Trace
from steelyard.spec.state import Limits
from steelyard.spec.weights import Axis, Weight

_PILLOW_FILTERS = 5  # the highest number of one


class Source(NamedTuple):
    """What is read for a weight that is then rearranged."""

    weight: Weight  # a row for each of its tensors
    how: StoredAs


@dataclass(frozen=True, eq=False)
class Vision:
    sight: Sight
    model: Model  # with formats and tensors for the tower's weights only
    rearranged: Mapping[Weight, Source]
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
            if self.indexed_run:
                axes["run_shifts"] = axes["shifts"]
        return {name: Buffer(name, axis, Rows.STEP) for name, axis in axes.items()}

    @cached_property
    def indexed_run(self) -> int:
        """The tokens that share a key in the text model's indexer, or 0 if it has none."""
        return next((op.cache.ratio for op in self.model.trace.ops if isinstance(op, ops.PoolIndexKeys)), 0)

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
        if isinstance(op, ops.PoolIndexKeys):
            return replace(op, shifts=self.inputs.get("shifts"), run_shifts=self.inputs.get("run_shifts"))
        if isinstance(op, ops.PagedAttention) and (op.cache.window or self.sight.looks_ahead == "everywhere"):
            return replace(op, ahead=self.inputs.get("ahead"))
        return op


def has_tower(model: Model) -> bool:
    """Whether a checkpoint comes with a vision tower, which may still be refused."""
    checkpoint = model.checkpoint
    if checkpoint.gguf:
        from steelyard.checkpoint.gguf_choice import is_mmproj

        return not model.recipe and any(map(is_mmproj, checkpoint.files.names))
    return not model.recipe and checkpoint.settings.get("vision_config") is not None


def join_vision(model: Model, most_tokens: int, mmproj: str | None = None) -> Vision:
    """Raises `Refused`, with the reason that a user who sends an image is to be told."""
    checkpoint = model.checkpoint
    if mmproj and (model.recipe or not checkpoint.gguf):
        raise BadUsage(f"--mmproj is for a GGUF that generates text, which {checkpoint.name} is not")
    if not (mmproj or has_tower(model)):
        hint = "; if it has an mmproj file, give that as --mmproj" if checkpoint.gguf else ""
        raise Refused(f"this model reads text only{hint}")
    if checkpoint.gguf:
        from steelyard.checkpoint.mmproj import find_mmproj  # which a plan of safetensors need not wait for

        checkpoint, translated = find_mmproj(model, mmproj)
        model_type = translated.model_type
        config = Config(translated.config, checkpoint.origin, from_gguf=True)
        processor = Config(translated.processor, checkpoint.origin)
        spell = translated.stored_name
    else:
        config = Config(checkpoint.settings, checkpoint.origin)
        if (model_type := config.values["model_type"]) not in SIGHTS:
            raise Refused(f"the vision tower of {model_type} is not supported, only those of {', '.join(SIGHTS)}")
        processor = _processor(checkpoint)
        spell = partial(_stored_name, checkpoint)
    sight = SIGHTS[model_type](config, processor, model.decoder.embedding.axes[1], most_tokens)

    processor = sight.processor
    for key in ("do_resize", "do_rescale", "do_normalize"):
        processor.require(key, True, "every image is resized, rescaled and normalized")
    scale = processor.number("rescale_factor", 1 / 255)
    rearranged = dict(_rearranged(sight))
    return Vision(
        sight,
        _joined(replace(model, checkpoint=checkpoint), sight.tower, rearranged, spell),
        rearranged,
        [each / scale for each in processor.numbers("image_mean", COLOURS, above=-1)],
        [each / scale for each in processor.numbers("image_std", COLOURS)],
        processor.count("resample", least=0, most=_PILLOW_FILTERS),
    )


def with_tower_checked(check: Check, model: Model) -> Check:
    """A text model's check, in which the tensors of a tower that can run are no longer `unused`."""
    if not has_tower(model):
        return check
    try:
        tower = join_vision(model, most_tokens=1).model
    except Refused as refusal:
        return replace(check, notes=[*check.notes, f"it takes no images: {refusal}"])
    if model.checkpoint.gguf:
        return replace(check, notes=[*check.notes, f"its vision tower, {tower.checkpoint.name}, is whole"])
    used = {_stored_name(model.checkpoint, weight.name) for weight in tower.formats}
    unused = [name for name in check.unused if name not in used]
    tensors = model.checkpoint.table.tensors
    nbytes = sum(tensors[name].nbytes for name in unused) if check.weights_anchored else None
    return replace(check, unused=unused, unused_bytes=nbytes)


def _processor(checkpoint: Checkpoint) -> Config:
    files = checkpoint.files
    whole = Config(files.json("processor_config.json") or {}, files.label("processor_config.json"))
    if whole.has("image_processor"):
        return whole.section("image_processor")
    name = "preprocessor_config.json"
    if (values := files.json(name)) is None:
        raise Refused(f"{files.label(name)} is missing, which says how to prepare an image")
    return Config(values, files.label(name))


def _rearranged(sight: Sight) -> Iterator[tuple[Weight, Source]]:
    tower = sight.tower
    kernel = (COLOURS, *[tower.frames] * (tower.frames > 1), tower.patch, tower.patch)
    convolution = StoredAs((tower.embedding.outputs.size, *kernel))
    for weight, how in {tower.embedding.matrix: convolution, **sight.stored}.items():
        tensors = Axis("tensors", len(how.suffixes))
        yield weight, Source(replace(weight, axes=(tensors, Axis("values", math.prod(how.shape)))), how)


def _joined(model: Model, tower: Tower, rearranged: Mapping[Weight, Source], spell: Spell) -> Model:
    matcher = Matcher(model.checkpoint)
    formats = {}
    for weight in tower.trace.weights:
        name = spell(weight.name)
        source, how = rearranged.get(weight) or (weight, StoredAs(weight.shape))
        found = {matcher.plain(source, name + suffix, how.shape) or BF16 for suffix in how.suffixes}
        formats[source] = formats[weight] = format = found.pop()
        # Only a GGUF's blocks hold their own scales, and only whole rows of them can be moved.
        keeps_rows = how.shape == weight.shape and math.prod(how.axes) <= math.prod(weight.shape[:-1])
        if found or not (format.name in FLOATS or (model.checkpoint.gguf and keeps_rows)):
            matcher.mismatched.setdefault(name, f"is {format.name}, which is not supported there")
    shapes = [f"{name} {how}" for name, how in matcher.mismatched.items()]
    for kind, items in {"missing": matcher.missing, "mismatched": shapes}.items():
        if items:
            raise Refused(f"the vision tower has {listed(kind, items)}")
    return Model(model.checkpoint, model.config, model.decoder, formats, matcher.stored, None)


def _stored_name(checkpoint: Checkpoint, name: str) -> str:
    """Versions of `transformers` differ in the modules that they put around a tower."""
    names = (name, name.replace("tower.vision_model.", "tower."))
    spellings = (prefix + each for each in names for prefix in ("", "model."))
    return next((each for each in spellings if each in checkpoint.names), name)
