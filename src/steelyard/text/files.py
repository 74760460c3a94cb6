"""A tokenizer from `tokenizer.json` and the files beside it."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import tokenizers

from steelyard.errors import Unreadable
from steelyard.text.blame import blaming
from steelyard.text.template import ChatTemplate
from steelyard.text.tokenizer import Tokenizer

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)

_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

Read = Callable[[str], str | None]


def from_files(read: Read, origin: str) -> Tokenizer | None:
    """`read` gives the text of one of `TOKENIZER_FILES`, or None where the checkpoint lacks it.

    As in transformers, the post-processor of tokenizer.json decides on BOS, and `add_bos_token` is ignored.
    """
    text = read("tokenizer.json")
    if text is None:
        return None
    with blaming(f"{origin}/tokenizer.json"):
        backend = tokenizers.Tokenizer.from_str(text)

    config = _read_object(read, "tokenizer_config.json", origin)
    with blaming(f"{origin}/tokenizer_config.json"):
        backend.add_tokens(_added_tokens(config))
        named, unnamed = _special_tokens(config)
    if "added_tokens_decoder" not in config:  # that key replaced the older file, which may be stale beside it
        older = _read_object(read, "special_tokens_map.json", origin)
        with blaming(f"{origin}/special_tokens_map.json"):
            older_named, older_unnamed = _special_tokens(older)
        named, unnamed = named | older_named, unnamed + older_unnamed
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens([token for token in (*named.values(), *unnamed) if token.content not in known])

    variables = {role: token.content for role, token in named.items()}
    sources = _template_sources(read, config, origin)
    eos_id = backend.token_to_id(variables["eos_token"]) if "eos_token" in variables else None
    end_ids = [] if eos_id is None else [eos_id]
    return Tokenizer(backend, ChatTemplate(sources, variables, origin) if sources else None, end_ids, origin, variables)


def _read_object(read: Read, name: str, origin: str) -> dict[str, Any]:
    text = read(name)
    with blaming(f"{origin}/{name}"):
        value = {} if text is None else json.loads(text)
        if not isinstance(value, dict):
            raise ValueError("it must hold a JSON object")
    return value


def _added_tokens(config: Mapping[str, Any]) -> list[tokenizers.AddedToken]:
    by_id = config.get("added_tokens_decoder") or {}
    if not isinstance(by_id, dict) or not all(key.isdecimal() for key in by_id):
        raise ValueError("added_tokens_decoder must map ids to tokens")
    return [_token(by_id[key], f"added_tokens_decoder[{key}]") for key in sorted(by_id, key=int)]


def _special_tokens(config: Mapping[str, Any]) -> tuple[dict[str, tokenizers.AddedToken], list[tokenizers.AddedToken]]:
    """The tokens that templates know by a name such as `bos_token`, and the other special ones."""
    named = {
        key: value for key, value in config.items() if key in _ROLES or (key.endswith("_token") and type(value) is str)
    }
    unnamed = []
    for key in ("additional_special_tokens", "extra_special_tokens"):
        match config.get(key):
            case dict(more):
                named |= more
            case list(more):
                unnamed += [_token(value, key) for value in more if value != ""]
            case other if other is not None:
                raise ValueError(f"{key} must be a list of tokens")
    return {key: _token(value, key) for key, value in named.items() if value not in (None, "")}, unnamed


def _token(value: object, key: str) -> tokenizers.AddedToken:
    if isinstance(value, str):
        return tokenizers.AddedToken(value, special=True)
    if isinstance(value, dict) and isinstance(value.get("content"), str) and value["content"]:
        return tokenizers.AddedToken(value["content"], **{flag: value[flag] for flag in _TOKEN_FLAGS if flag in value})
    raise ValueError(f"{key} must be a token's text, or an object with that text as its 'content'")


def _template_sources(read: Read, config: Mapping[str, Any], origin: str) -> dict[str, str]:
    if source := read("chat_template.jinja"):
        return {"default": source}
    name, entry = "tokenizer_config.json", config.get("chat_template")
    if not entry:  # transformers reads this last file for processors only, so it must not override the others
        name = "chat_template.json"
        entry = _read_object(read, name, origin).get("chat_template")
    if isinstance(entry, list) and all(isinstance(item, dict) and isinstance(item.get("name"), str) for item in entry):
        entry = {item["name"]: item.get("template") for item in entry}
    match entry:
        case None | "":
            return {}
        case str():
            return {"default": entry}
        case dict() if all(isinstance(source, str) for source in entry.values()):
            return entry
    raise Unreadable(f"{origin}/{name}: chat_template must be text, or a list of named templates")
