"""A tokenizer from a GGUF's metadata."""

from collections.abc import Mapping
from typing import Any, TypeVar

import tokenizers
from tokenizers import processors

from steelyard.errors import Refused
from steelyard.text import byte_bpe, sentencepiece_bpe
from steelyard.text.blame import blaming
from steelyard.text.sentencepiece_bpe import Prefix
from steelyard.text.template import ChatTemplate
from steelyard.text.tokenizer import Tokenizer

T = TypeVar("T")

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = _TOKEN_TYPES = range(1, 7)

TEMPLATE_KEY = "tokenizer.chat_template"
# A template's name for a token, and GGUF's, which is spelled this way in the format.
ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# A GGUF has no generation_config.json, and few name every end token, so llama.cpp also knows them by their text.
_END_TOKENS = frozenset(
    {"</s>", "<|endoftext|>", "<|end_of_text|>", "<\uff5cend▁of▁sentence\uff5c>", "<eos>", "[EOS]"}
    | {"<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<end_of_turn>", "<EOT>", "[EOT]"}
    | {"<|fim_pad|>", "<fim_pad>", "<|fim_repo|>", "<|repo_name|>", "<reponame>", "<|file_sep|>"}
)


def from_gguf(metadata: Mapping[str, Any], origin: str) -> Tokenizer | None:
    """`metadata` holds Python scalars, lists for arrays of strings, and NumPy arrays for arrays of numbers."""
    with blaming(origin):
        model = _scalar(metadata, "model", str)
        if model in (None, "none", "no_vocab"):
            return None
        if model not in _BUILDERS:
            raise Refused(f"{origin}: tokenizer.ggml.model {model!r} is not supported; known: {', '.join(_BUILDERS)}")
        table = _Table(metadata, origin)
        backend = _BUILDERS[model](table)
        names = {f"{name}_token": table.tokens[i] for name, role in ROLES.items() if (i := table.id_of(role)) >= 0}
        template = ChatTemplate(table.templates, names, origin) if table.templates else None
        return Tokenizer(backend, template, table.end_ids(), origin, names)


class _Table:
    """What every kind of tokenizer stores alike: tokens, their types and roles, and templates."""

    def __init__(self, metadata: Mapping[str, Any], origin: str) -> None:
        self.metadata, self.origin = metadata, origin
        self.tokens = _array(metadata, "tokens", str)
        if not self.tokens:
            raise ValueError("tokenizer.ggml.tokens is empty")
        self.types = self.column("token_type", int, default=_NORMAL)
        if strange := set(self.types).difference(_TOKEN_TYPES):
            raise ValueError(f"tokenizer.ggml.token_type holds the unknown type {min(strange)}")
        self.templates = _templates(metadata)
        for role in (*ROLES.values(), *_END_ROLES):  # a token with a role is special, whatever its stored type
            if (token_id := self.id_of(role)) >= 0 and self.types[token_id] in (_NORMAL, _UNUSED):
                self.types[token_id] = _CONTROL

    def column(self, name: str, kind: type[T], default: T) -> list[T]:
        if f"tokenizer.ggml.{name}" not in self.metadata:
            return [default] * len(self.tokens)
        values = _array(self.metadata, name, kind)
        if len(values) != len(self.tokens):
            raise ValueError(f"tokenizer.ggml.{name} has {len(values)} entries for {len(self.tokens)} tokens")
        return values

    def id_of(self, role: str) -> int:
        """The id of the token with this role, or -1."""
        token_id = _scalar(self.metadata, f"{role}_token_id", int)
        if token_id is None or token_id in (-1, 2**32 - 1):  # how older converters wrote "none"
            return -1
        if not 0 <= token_id < len(self.tokens):
            raise ValueError(f"tokenizer.ggml.{role}_token_id is {token_id}, but there are {len(self.tokens)} tokens")
        return token_id

    def of_type(self, *types: int) -> dict[str, int]:
        return {self.tokens[token_id]: token_id for token_id, kind in enumerate(self.types) if kind in types}

    def vocabulary(self) -> dict[str, int]:
        """Unused tokens only pad the table to the embedding's size. Left out, they decode to nothing."""
        return self.of_type(_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _BYTE)

    def flag(self, name: str, default: bool) -> bool:
        value = _scalar(self.metadata, name, bool)
        return default if value is None else value

    def end_ids(self) -> set[int]:
        # Only among added tokens: in Qwen's vocabulary, `</s>` is an ordinary piece of HTML.
        by_text = {i for token, i in self.of_type(_UNKNOWN, _CONTROL, _USER_DEFINED).items() if token in _END_TOKENS}
        return by_text | {token_id for role in _END_ROLES if (token_id := self.id_of(role)) >= 0}

    def add_special_tokens(self, backend: tokenizers.Tokenizer, bos_by_default: bool) -> None:
        for special, tokens in ((True, self.of_type(_UNKNOWN, _CONTROL)), (False, self.of_type(_USER_DEFINED))):
            backend.add_tokens([tokenizers.AddedToken(token, special=special, normalized=False) for token in tokens])
        before = ["bos"] if self.flag("add_bos_token", bos_by_default) and self.id_of("bos") >= 0 else []
        after = ["eos"] if self.flag("add_eos_token", False) and self.id_of("eos") >= 0 else []
        backend.post_processor = processors.TemplateProcessing(
            single=[*before, "$A", *after], special_tokens=[(role, self.id_of(role)) for role in before + after]
        )


def _byte_level(table: _Table) -> tokenizers.Tokenizer:
    name = _scalar(table.metadata, "pre", str)
    if name is None or name not in byte_bpe.SPLITTINGS:
        problem = "is missing, so the file needs converting again" if name is None else f"{name!r} is not supported"
        raise Refused(f"{table.origin}: tokenizer.ggml.pre {problem}; known: {', '.join(byte_bpe.SPLITTINGS)}")
    splitting = byte_bpe.SPLITTINGS[name]
    backend = byte_bpe.build(table.vocabulary(), _array(table.metadata, "merges", str), splitting)
    table.add_special_tokens(backend, bos_by_default=splitting.adds_bos)
    return backend


def _sentencepiece(table: _Table) -> tokenizers.Tokenizer:
    if not table.flag("add_space_prefix", True):
        prefix = Prefix.NEVER
    elif "[INST]" in table.of_type(_CONTROL) or " [INST]" in table.templates.get("default", ""):
        prefix = Prefix.START_IF_MISSING  # no key records Mistral's convention, but its tokens or template show it
    else:
        prefix = Prefix.EVERY_RUN
    scores = table.column("scores", float, default=0.0)
    piece_scores = {piece: scores[token_id] for piece, token_id in table.of_type(_NORMAL).items()}
    backend = sentencepiece_bpe.build(
        table.vocabulary(), piece_scores, next(iter(table.of_type(_UNKNOWN)), None), prefix
    )
    table.add_special_tokens(backend, bos_by_default=True)
    return backend


_BUILDERS = {"gpt2": _byte_level, "llama": _sentencepiece}


def _templates(metadata: Mapping[str, Any]) -> dict[str, str]:
    sources = {}
    for key, source in metadata.items():
        if key == TEMPLATE_KEY or key.startswith(f"{TEMPLATE_KEY}."):
            if not isinstance(source, str):
                raise ValueError(f"{key} must be text")
            if source:
                sources[key[len(TEMPLATE_KEY) + 1 :] or "default"] = source
    return sources


def _scalar(metadata: Mapping[str, Any], name: str, kind: type[T]) -> T | None:
    value = metadata.get(f"tokenizer.ggml.{name}")
    if value is not None and type(value) is not kind:
        raise ValueError(f"tokenizer.ggml.{name} must be of type {kind.__name__}, not {type(value).__name__}")
    return value


def _array(metadata: Mapping[str, Any], name: str, kind: type[T]) -> list[T]:
    values: Any = metadata.get(f"tokenizer.ggml.{name}")
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list) or set(map(type, values)) - {kind}:
        raise ValueError(f"tokenizer.ggml.{name} must be an array of {kind.__name__}")
    return list(values)
