"""`--draft auto`: the best draft that is already on this machine."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

from steelyard.checkpoint.draft import names_its_target, needs_target
from steelyard.checkpoint.join import Model
from steelyard.checkpoint.locate import locate
from steelyard.checkpoint.vocabulary import tokens_of
from steelyard.errors import Refused
from steelyard.planner.draft import Draft, draft_from, own_draft

MOST_LOOKED_AT = 200
_SMALLER = 4  # times, at least, for a model to be worth a draft's steps


def _candidates(target: Model) -> Iterator[Path]:
    """The models beside the target and in the hub's cache. They are paths, never hub ids, so nothing is fetched."""
    location = Path(target.checkpoint.name).expanduser()
    cache = Path(HF_HUB_CACHE)
    if location.exists():
        beside = Path(os.path.abspath(location)).parent  # noqa: PTH100 (a link's neighbours, not those of its target)
        yield from sorted(beside.glob("*.gguf"))
        yield from sorted(config.parent for config in beside.glob("*/config.json"))
    yield from sorted(cache.glob("models--*/snapshots/*/**/*.gguf"))
    yield from sorted(config.parent for config in cache.glob("models--*/snapshots/*/config.json"))


def _stored_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in (path.glob("*.safetensors") if path.is_dir() else [path]))


def search(target: Model, as_if: str | None) -> Draft:
    """A draft made for the target, else its prediction layer, else the smallest model with its tokens, else `ngram`."""
    most = sum(format.weight_bytes(weight) for weight, format in target.formats.items()) // _SMALLER
    tokens = tokens_of(target.checkpoint)
    sizes = {}
    found = None
    for path in islice(_candidates(target), MOST_LOOKED_AT):
        with suppress(OSError):
            sizes[path] = _stored_bytes(path)
    for path in sorted((path for path in sizes if sizes[path]), key=sizes.__getitem__):
        with suppress(Refused):
            wanted = not found and sizes[path] <= most and bool(tokens)
            if not (wanted or path.is_dir() or "mtp" in path.name.lower()):
                continue
            checkpoint = locate(path)
            if names_its_target(checkpoint):
                why = "it was made for a model of this one's shape"
                return replace(draft_from(checkpoint, target, tokens), chosen=why)
            if wanted and not needs_target(checkpoint) and tokens_of(checkpoint):
                why = "it is the smallest model here with the same tokens"
                found = replace(draft_from(checkpoint, target, tokens), chosen=why)
    with suppress(Refused):
        if own := own_draft(target, as_if):
            return replace(own, chosen="it is the model's own prediction layer")
    why = "no draft for it, and no model of a quarter the size with its tokens, is beside it or in the hub's cache"
    return found or Draft(chosen=why)
