"""From what the user typed to a checkpoint's headers."""

import os
import re
from pathlib import Path

from steelyard.checkpoint import safetensors
from steelyard.checkpoint.files import Files, Folder, reading
from steelyard.checkpoint.stored import Checkpoint
from steelyard.errors import BadUsage, Unreadable

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w./-]+))?", re.ASCII)
_HUB_PAGE = re.compile(r"(?:https?://)?(?:huggingface|hf)\.co/([\w.-]+/[\w.:-]+)", re.ASCII)


def locate(model: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    name = os.fspath(model)
    if not name:
        raise BadUsage("the model's name is empty")
    path = Path(name).expanduser() if name.startswith("~/") else Path(name)
    with reading(name):
        is_folder, is_file = path.is_dir(), path.is_file()
    if is_folder:
        return _choose(name, Folder(path), None)
    if is_file:
        if path.suffix in (".safetensors", ".json", ".bin", ".pt", ".pth"):
            raise BadUsage(f"{name} is not a GGUF file; name the folder that holds config.json and the safetensors")
        return _open_gguf(name, Folder(path.parent), path.name)
    if page := _HUB_PAGE.match(name):
        raise Unreadable(f"{name} is an address; name the model by its hub id, {page[1]}")
    hub_id = _HUB_ID.fullmatch(name)
    if not hub_id or hub_id[1].endswith(".gguf"):
        raise Unreadable(f"{name}: no such file or folder, and not a hub id (org/name, or org/name:Q4_K_M)")
    from steelyard.checkpoint.hub import Repository

    return _choose(name, Repository(hub_id[1], revision), hub_id[2])


def _choose(name: str, files: Files, tag: str | None) -> Checkpoint:
    def holds(*suffixes: str) -> bool:
        return any(file.endswith(suffixes) for file in files.names)

    if tag is not None or not files.names & {safetensors.SINGLE, safetensors.INDEX}:
        if holds(".gguf"):
            return _open_gguf(name, files, _choose_gguf(files, tag))
        if tag is not None:
            raise Unreadable(f"{files.origin} holds no GGUF file; leave out ':{tag}'")
        if holds(".safetensors"):
            raise Unreadable(f"{files.origin} has neither {safetensors.SINGLE} nor {safetensors.INDEX}")
        if holds(".bin", ".pt", ".pth"):
            raise Unreadable(
                f"{files.origin} holds only pickled weights, which are never opened; convert to safetensors"
            )
    config = files.json("config.json")
    if config is None:
        raise Unreadable(f"{files.label('config.json')} is missing")
    table, listed = safetensors.read_table(files)
    return Checkpoint(name, table, files.label("config.json"), config, listed=listed)


def _choose_gguf(files: Files, tag: str | None) -> str:
    from steelyard.checkpoint.gguf_header import SPLIT

    models = {
        SPLIT.sub("", file): file for file in sorted(files.names) if file.endswith(".gguf") and "mmproj" not in file
    }
    # The tag ends the name, so that Q4_K does not match Q4_K_M, nor F16 match BF16.
    ending = re.compile(rf"(^|[-._/]){re.escape((tag or '').removesuffix('.gguf'))}\.gguf$", re.IGNORECASE)
    matches = [model for model in models if tag is None or ending.search(model)]
    if len(matches) != 1:
        problem = "several GGUF files" if matches else f"no GGUF model{f' for {tag}' if tag else ''}"
        how = "by its path" if isinstance(files, Folder) else f"as {files.origin}:TAG, with the end of its name"
        raise BadUsage(f"{files.origin} holds {problem}; name one {how}: {', '.join(matches or models)}")
    return models[matches[0]]


def _open_gguf(name: str, files: Files, file: str) -> Checkpoint:
    from steelyard.checkpoint.gguf_header import read_table

    table, metadata = read_table(files, file)
    return Checkpoint(name, table, files.label(file), metadata, gguf=True)
