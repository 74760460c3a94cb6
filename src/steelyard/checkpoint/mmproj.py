"""The `mmproj` GGUF that holds a GGUF model's vision tower: the one that was named, or one that lies beside it."""

import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from steelyard.checkpoint import gguf_choice
from steelyard.checkpoint.files import Files, Folder, reading
from steelyard.checkpoint.gguf_header import read_table
from steelyard.checkpoint.join import Model
from steelyard.checkpoint.stored import Checkpoint
from steelyard.errors import Refused, Unreadable
from steelyard.models.config import Config
from steelyard.models.vision import MMPROJS
from steelyard.models.vision.mmproj import Translated

_PREFIX = "clip.vision."
_BEST_FIRST = ("BF16", "F16", "Q8_0")  # a tower is small, and F32 adds nothing to what was trained in 16 bits


class Found(NamedTuple):
    checkpoint: Checkpoint
    translated: Translated


def find_mmproj(model: Model, path: str | None) -> Found:
    if path is None:
        return _beside(model)
    file = Path(path).expanduser()
    with reading(path):
        file.stat()
    return _opened(Folder(file.parent), file.name, model)


def _beside(model: Model) -> Found:
    """The best of those that are the model's."""
    files = model.checkpoint.files
    stored = sorted((name for name in files.names if gguf_choice.is_mmproj(name)), key=lambda name: _rank(files, name))
    refusals = []
    for name in _meant_for(model, stored):
        try:
            return _opened(files, name, model)
        except Refused as refusal:
            refusals.append(str(refusal))
    unnamed = f"{files.origin} holds several models, and no mmproj is named after this one; give its own as --mmproj"
    raise Refused(refusals[0] if refusals else unnamed)


def _rank(files: Files, name: str) -> tuple[bool, int, str]:
    """One that is here already comes first."""
    places = (place for place, format in enumerate(_BEST_FIRST) if format in name.upper())
    return not files.is_here(name), next(places, len(_BEST_FIRST)), name


def _meant_for(model: Model, mmprojs: list[str]) -> list[str]:
    """A repository holds one model. A folder may hold any, and another's tower could fit this one's sizes."""
    files = model.checkpoint.files
    stems = {file: _letters(each.stem) for each in gguf_choice.quantizations(files) for file in each.files}
    own = stems.get(min(model.files, default=""))
    if namesakes := [name for name in mmprojs if own and _letters(gguf_choice.stem_of(name)) == own]:
        return namesakes
    return mmprojs if not isinstance(files, Folder) or set(stems.values()) <= {own} else []


def _letters(stem: str) -> str:
    return re.sub(r"mmproj|\.gguf$|-(ud|i1)[-.]$|[\W_]", "", stem.lower())


def _opened(files: Files, name: str, model: Model) -> Found:
    label = files.label(name)
    if files.offline and not files.is_here(name):
        raise Refused(f"{label} holds the vision tower, and is not downloaded")
    table, metadata = read_table(files, name)
    if table.damage:
        raise Unreadable(table.damage[0])
    whole = Config(metadata, label, from_gguf=True, names=table.tensors, headers=table.tensors)
    if not whole.flag("clip.has_vision_encoder"):
        raise Refused(f"{label} holds no vision tower")
    mmproj = MMPROJS[whole.choice(whole.first(f"{_PREFIX}projector_type", "clip.projector_type"), MMPROJS)]

    values = {key.removeprefix(_PREFIX): value for key, value in metadata.items()}
    keys = replace(whole, values=values, origin=f"{label}, under {_PREFIX}*")
    text = Config(model.checkpoint.settings, model.checkpoint.origin)
    is_as_wide = keys.count("projection_dim") == model.decoder.embedding.width
    if text.values["general.architecture"] not in mmproj.architectures or not is_as_wide:
        raise Refused(f"{label} is the vision tower of another model")
    return Found(Checkpoint(label, table, label, metadata, gguf=True), mmproj.read(keys, text))
