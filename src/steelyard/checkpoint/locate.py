"""From what the user typed to a checkpoint's headers."""

import os
import re
from dataclasses import replace
from pathlib import Path

from steelyard.checkpoint import safetensors, weight_set
from steelyard.checkpoint.files import Files, Folder, reading
from steelyard.checkpoint.stored import Checkpoint, Table
from steelyard.errors import BadUsage, Unreadable

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(.+))?", re.ASCII)
_HUB_PAGE = re.compile(r"(?:https?://)?(?:huggingface|hf)\.co/([\w.-]+/[\w.:-]+)", re.ASCII)
_CONFIG = "config.json"
# Values of general.type that are not "model".
_GGUF_KINDS = {
    "adapter": "a LoRA adapter, not a model; name its base model, and give this as --adapter",
    "imatrix": "an importance matrix, not a model",
    "mmproj": "a vision or audio projector, not a model",
}


def locate(model: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    name = os.fspath(model)
    if not name:
        raise BadUsage("the model's name is empty")
    path = Path(name).expanduser() if name.startswith("~/") else Path(name)
    with reading(name):
        is_folder = path.is_dir()
        is_file = path.is_file()
    if is_folder:
        return open_model(name, Folder(path), None)
    if is_file:
        if path.suffix in (".safetensors", ".json", ".bin", ".pt", ".pth"):
            raise BadUsage(f"{name} is not a GGUF file; name the folder that holds config.json and the safetensors")
        return _open_gguf(name, Folder(path.parent), path.name)
    repo, tag = split_hub_id(name)
    from steelyard.checkpoint.hub import Repository

    return open_model(name, Repository(repo, revision), tag)


def split_hub_id(name: str) -> tuple[str, str | None]:
    """The repository and the tag in a name that is no file or folder."""
    if page := _HUB_PAGE.match(name):
        raise Unreadable(f"{name} is an address; name the model by its hub id, {page[1]}")
    hub_id = _HUB_ID.fullmatch(name)
    if not hub_id or hub_id[1].endswith(".gguf"):
        from steelyard.checkpoint.hub_cache import closest_repository

        close = closest_repository(name.partition(":")[0])
        hint = f"; did you mean {close}?" if close else ""
        raise Unreadable(f"{name}: no such file or folder, and not a hub id (org/name, or org/name:Q4_K_M){hint}")
    return hub_id[1], hub_id[2]


def open_model(name: str, files: Files, tag: str | None) -> Checkpoint:
    """Open a folder's or a repository's model. Safetensors come before a GGUF, unless a tag asks for one."""
    has_gguf = any(file.endswith(".gguf") for file in files.names)
    if tag is not None and not has_gguf:
        raise Unreadable(f"{files.origin} holds no GGUF file; leave out ':{tag}'")
    if tag is None and (not has_gguf or _has_safetensors_model(files)):
        return _open_safetensors(name, files)
    from steelyard.checkpoint.gguf_choice import choose_gguf

    file, notes = choose_gguf(files, tag)
    if tag is None:
        notes += weight_set.unused_note(files, file, ())
    return replace(_open_gguf(name, files, file), notes=notes)


def _has_safetensors_model(files: Files) -> bool:
    """Whether there are safetensors to load. A repository of GGUFs often has only the original's config or index."""
    if not any(file.endswith(".safetensors") for file in files.names):
        return False
    return weight_set.entry_file(files, files.json(_CONFIG) or {}) is not None


def _open_safetensors(name: str, files: Files) -> Checkpoint:
    config = files.json(_CONFIG)
    if reasons := weight_set.unapplied(files, config or {}):
        return Checkpoint(name, Table(files, damage=reasons), files.label(_CONFIG), {})
    entry = weight_set.entry_file(files, config or {})
    if entry is None:
        weight_set.refuse_unopened(files)
    if config is None:
        raise Unreadable(f"{files.label(_CONFIG)} is missing")
    config.pop(weight_set.EXPLICIT_KEY, None)  # it is about this folder, and must not pass to a quantized copy
    checkpoint = Checkpoint(name, Table(files), files.label(_CONFIG), config)
    if entry is None:
        return replace(checkpoint, listed={})

    is_index = entry.endswith(safetensors.INDEX_SUFFIX) and files.holds(entry)
    weight_map = safetensors.read_index(files, entry) if is_index else None
    shards = sorted(set(weight_map.values())) if weight_map else [entry]
    present = list(filter(files.holds, shards))
    unlisted = set(weight_set.weight_files(files)).difference(shards)
    if weight_map and not present and not unlisted:  # an index alone, which can be planned
        return replace(checkpoint, listed=weight_map)
    if absent := set(shards).difference(present):
        checkpoint.table.damage.append(weight_set.why_absent(files, entry, absent, unlisted))
    if not present:
        return replace(checkpoint, settings={})
    safetensors.read_headers(checkpoint.table, present)
    return replace(checkpoint, notes=weight_set.unused_note(files, entry, shards))


def _open_gguf(name: str, files: Files, file: str) -> Checkpoint:
    from steelyard.checkpoint.gguf_header import read_table

    table, metadata = read_table(files, file)
    kind = metadata.get("general.type")
    if isinstance(kind, str) and kind in _GGUF_KINDS:
        table.damage.append(f"{files.label(file)} is {_GGUF_KINDS[kind]}")
        return Checkpoint(name, table, files.label(file), {}, gguf=True)
    return Checkpoint(name, table, files.label(file), metadata, gguf=True)
