"""Which of a folder's safetensors are the model, as `transformers` decides it, and what it would apply besides."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from steelyard.checkpoint.files import Files, stays_inside
from steelyard.checkpoint.safetensors import INDEX, INDEX_SUFFIX, SINGLE
from steelyard.errors import Unreadable

EXPLICIT_KEY = "transformers_weights"
ADAPTER_CONFIG = "adapter_config.json"

_PICKLED = (".bin", ".pt", ".pth")
_DISTRIBUTED_SHARD = re.compile(r"shard-\d{5}-model-\d{5}-of-\d{5}\.safetensors")
_NAMES_SHOWN = 3


def entry_file(files: Files, config: Mapping[str, Any]) -> str | None:
    """The one file, or the index, that `from_pretrained` would open."""
    name = config.get(EXPLICIT_KEY)
    if name is None:
        return next(filter(files.holds, (SINGLE, INDEX)), None)
    if not (isinstance(name, str) and name.endswith((".safetensors", INDEX_SUFFIX)) and stays_inside(name)):
        wanted = "a safetensors file or index in its folder"
        raise Unreadable(f"{files.label('config.json')}: {EXPLICIT_KEY} is {name!r:.80}; it must name {wanted}")
    return name


def weight_files(files: Files) -> list[str]:
    """The files whose names look like safetensors or pickled weights, partial downloads and renamed copies included."""
    return sorted(name for name in files.names if _is_safetensors(name) or name.endswith(_PICKLED))


def _is_safetensors(name: str) -> bool:
    return ".safetensors" in name and not name.endswith(".json")


def some_of(names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = len(ordered) - _NAMES_SHOWN
    return ", ".join(ordered[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def refuse_unopened(files: Files) -> None:
    """Refuse a folder with no entry file if it has weights, since they are in a form that is not read."""
    found = weight_files(files)
    if others := list(filter(_is_safetensors, found)):
        raise Unreadable(
            f"{files.origin} has neither {SINGLE} nor {INDEX}, only {some_of(others)}; "
            f"rename the model's file or index, or give its name as {EXPLICIT_KEY} in config.json"
        )
    if found:
        raise Unreadable(f"{files.origin} holds only pickled weights, which are never opened; convert to safetensors")


def why_absent(files: Files, entry: str, absent: set[str], unlisted: set[str]) -> str:
    """The reason for files that an index or a config names and that are not there, with any that are there instead."""
    source = f"{EXPLICIT_KEY} in config.json" if entry in absent else entry
    reason = f"{files.label(min(absent))} is missing, though {source} names it"
    if len(absent) > 1:
        reason += f" ({len(absent):,} of its files are missing)"
    if unlisted:
        reason += f"; the folder has {some_of(unlisted)} instead"
    return reason


def unapplied(files: Files, config: Mapping[str, Any]) -> list[str]:
    """A refusal for each file that `transformers` would let change the model, and that is not read here."""
    reasons = []
    if files.holds(ADAPTER_CONFIG):
        reasons.append(
            f"{files.label(ADAPTER_CONFIG)} declares a PEFT adapter, such as a LoRA; "
            "name its base model, in a folder that has no adapter, and give this folder as --adapter"
        )
    if shards := list(filter(_DISTRIBUTED_SHARD.fullmatch, files.names)):
        reasons.append(
            f"{files.label(min(shards))} is part of a distributed checkpoint, which is not read; "
            "load it with transformers and save it whole, in a folder of its own"
        )
    if versioned := config.get("configuration_files"):
        reasons.append(
            f"{files.label('config.json')}: configuration_files is {versioned!r:.80}, which chooses a config "
            "by the version of transformers; save the one that is meant as config.json, without that key"
        )
    return reasons


def unused_note(files: Files, used: str, read: Iterable[str]) -> list[str]:
    """Say which weights are the model, where there are others that a user could take for it."""
    if used.endswith(".gguf"):  # the choice among GGUFs has a note of its own
        others = {name for name in files.names if name.endswith((".safetensors", INDEX_SUFFIX))}
    else:
        others = {name for name in files.names if name.endswith((".safetensors", ".gguf")) and "/" not in name}
    others.difference_update(read)
    return [f"the weights are those of {used}, and not {some_of(others)}"] if others else []
