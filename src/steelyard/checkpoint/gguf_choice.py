"""Which of a repository's GGUF files a name means. The rules are those of llama.cpp's `-hf`."""

import re
from collections.abc import Collection
from typing import NamedTuple

from steelyard.checkpoint.files import Files, Folder
from steelyard.checkpoint.gguf_header import SPLIT, split_parts
from steelyard.errors import BadUsage

_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
# In a file's name: an importance matrix, a vision projector, or one of the kinds of draft head.
_NOT_A_MODEL = re.compile(r"imatrix|mmproj|mtp-|dflash-|eagle3-|dspark-")
_TYPE = re.compile(r"(UD-)?([IT]?Q|B?FP?|MXFP|NVFP)\d")  # as a type's name begins: Q4_0, IQ2_M, BF16, MXFP4
_TYPE_IN_NAME = re.compile(rf"(?<![a-z0-9]){_TYPE.pattern}+(_[a-z0-9]{{1,3}}(?![a-z0-9]))*(?![a-z0-9])", re.IGNORECASE)


class Quantization(NamedTuple):
    """One of a repository's GGUF models."""

    tag: str  # that chooses it: its type, or its whole name where the type would not do
    format: str | None  # its type, if the name has one
    stem: str  # the name before the type, which is the same for the types of one model
    files: list[str]  # several for a split set


def quantizations(files: Files) -> list[Quantization]:
    stored, models = _stored_and_models(files)
    found = []
    for name in models:
        last = _type_in(name)
        format = last[0].upper() if last else None
        tag = format if format and _tagged(models, format) == [name] else name.removesuffix(".gguf")
        found.append(Quantization(tag, format, stem_of(name), split_parts(stored[name])))
    return found


def _type_in(name: str) -> re.Match[str] | None:
    *_, last = None, *_TYPE_IN_NAME.finditer(_base(name))
    return last


def stem_of(name: str) -> str:
    last = _type_in(name)
    return _base(name)[: last.start()].lower() if last else _base(name)


def is_mmproj(name: str) -> bool:
    return name.endswith(".gguf") and "mmproj" in _base(name)


def smaller_quantizations(files: Files, used: Collection[str]) -> list[tuple[Quantization, int]]:
    """The smaller types of the model that has the `used` files, with the bytes that each saves; largest first."""
    whole = [each for each in quantizations(files) if all(map(files.holds, each.files))]
    current = next((each for each in whole if any(file in used for file in each.files)), None)
    if current is None:
        return []
    size = sum(map(files.listed_size, current.files))
    savings = [(each, size - sum(map(files.listed_size, each.files))) for each in whole if each.stem == current.stem]
    return sorted(((each, saving) for each, saving in savings if saving > 0), key=lambda pair: pair[1])


def files_meant(files: Files, tag: str) -> list[list[str]]:
    """The files of each GGUF that a tag may mean."""
    stored, models = _stored_and_models(files)
    return [split_parts(stored[name]) for name in _meant(stored, models, tag)]


def choose_gguf(files: Files, tag: str | None) -> tuple[str, list[str]]:
    """Choose a GGUF file. Returns it, with a note if there was another that the name might have meant."""
    stored, models = _stored_and_models(files)
    if tag is None:
        candidates = _usable(files, stored, models)
        chosen = _default(candidates, must_be_one_model=isinstance(files, Folder))
    else:
        candidates = _usable(files, stored, _meant(stored, models, tag))
        chosen = next(iter(candidates), None)

    how = "by its path" if isinstance(files, Folder) else f"as {files.origin}:TAG, with its type or its whole name"
    if chosen is None:
        for_tag = f" for {tag}" if tag else ""
        problem = "several GGUF files" if candidates else f"no GGUF model{for_tag}"
        raise BadUsage(f"{files.origin} holds {problem}; name one {how}: {', '.join(models or stored)}")
    if len(models if tag is None else candidates) < 2:
        return stored[chosen], []
    return stored[chosen], [f"of several GGUF files, {chosen} is used; name another {how}"]


def _stored_and_models(files: Files) -> tuple[dict[str, str], list[str]]:
    """A file for the name of each GGUF, and the names of those that are models."""
    # A split set goes by its name without the part's number. Any part opens the whole set.
    stored = {SPLIT.sub("", name): name for name in sorted(files.names) if name.endswith(".gguf")}
    models = [name for name in stored if not _NOT_A_MODEL.search(_base(name))]
    return stored, models


def _meant(stored: dict[str, str], models: list[str], tag: str) -> list[str]:
    whole_name = tag.removesuffix(".gguf") + ".gguf"
    if whole_name in stored:
        return [whole_name]
    return [name for name in stored if _base(name) == whole_name] or _tagged(models, tag.removesuffix(".gguf"))


def _base(name: str) -> str:
    return name.rpartition("/")[2]


def _usable(files: Files, stored: dict[str, str], models: list[str]) -> list[str]:
    """The models to choose among: offline, those that were downloaded."""
    here = [name for name in models if files.is_here(stored[name])] if files.offline else []
    return here or models


def _tagged(models: list[str], tag: str) -> list[str]:
    """The models whose name ends with the tag, or else has it as a word: Q4_K is not Q4_K_M, nor F16 BF16."""
    for after in (r"\.gguf$", "[-.]"):
        pattern = re.compile(f"(^|[-._/]){re.escape(tag)}{after}", re.IGNORECASE)
        if matches := list(filter(pattern.search, models)):
            return matches
    return []


def _default(models: list[str], must_be_one_model: bool) -> str | None:
    """The model to take without a tag.

    A repository holds one model in several types. A folder may hold anything, so there the names must show that.
    """
    if len(models) < 2:
        return next(iter(models), None)
    for tag in _DEFAULT_TAGS:
        for chosen in _tagged(models, tag):
            stem = chosen.upper().rpartition(tag)[0]
            types = [name.upper().removeprefix(stem) for name in models]
            if not must_be_one_model or all(map(_TYPE.match, types)):
                return chosen
    return None if must_be_one_model else models[0]
