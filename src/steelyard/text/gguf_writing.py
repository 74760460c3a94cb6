"""A tokenizer as a GGUF's metadata."""

import json
import re
from collections.abc import Collection
from typing import Any

import numpy as np
import tokenizers
from gguf import TokenType

from steelyard.errors import Refused
from steelyard.text import byte_bpe
from steelyard.text.gguf import ROLES, TEMPLATE_KEY, from_gguf
from steelyard.text.sentencepiece_bpe import SPACE
from steelyard.text.tokenizer import Tokenizer

# Any two of the known splittings differ on it.
_PROBE = "It's 12345.678, I'LL say:\n\n  camelCase a/b;/\r\n\t(cafe\u0301) नमस्ते 你好，世界 🙂   end  "  # noqa: RUF001


def tokenizer_keys(tokenizer: Tokenizer | None, rows: int, end_ids: Collection[int], origin: str) -> dict[str, Any]:
    """`rows` is the embedding's length, to which the tokens are padded."""
    if tokenizer is None:
        return {"tokenizer.ggml.model": "none"}
    backend, problem = tokenizer.backend, f"{origin}: a GGUF cannot hold its tokenizer"
    model = json.loads(backend.to_str())["model"]
    if model["type"] != "BPE":
        raise Refused(f"{problem}, which is {model['type']} and not BPE; use --format r4")
    own = _tokens(backend, model, rows)
    if model["byte_fallback"]:
        own |= _sentencepiece(tokenizer, model, own["tokens"])
    elif name := _splitting(backend, model):
        own |= {"model": "gpt2", "pre": name, "merges": [" ".join(pair) for pair in model["merges"]]}
    else:
        raise Refused(f"{problem}, which splits text as none of {', '.join(byte_bpe.SPLITTINGS)} do; use --format r4")
    own |= _roles(tokenizer, end_ids, rows)

    keys = {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    sources = tokenizer.template.sources if tokenizer.has_chat_template else {}
    keys |= {TEMPLATE_KEY if name == "default" else f"{TEMPLATE_KEY}.{name}": text for name, text in sources.items()}
    if not (read := from_gguf(keys, origin)) or read.encode(_PROBE) != tokenizer.encode(_PROBE):
        raise Refused(f"{problem}: read back, it would give other tokens; use --format r4")
    return keys


def _tokens(backend: tokenizers.Tokenizer, model: dict[str, Any], rows: int) -> dict[str, Any]:
    added, tokens, kinds = backend.get_added_tokens_decoder(), [], []
    for index in range(rows):
        token, kind = backend.id_to_token(index), TokenType.NORMAL
        if token is None:
            token, kind = f"[PAD{index}]", TokenType.UNUSED
        elif model["byte_fallback"] and token == model["unk_token"]:
            kind = TokenType.UNKNOWN
        elif model["byte_fallback"] and re.fullmatch("<0x[0-9A-F]{2}>", token):
            kind = TokenType.BYTE
        elif index in added:
            kind = TokenType.CONTROL if added[index].special else TokenType.USER_DEFINED
            token = token.replace(SPACE, " ") if model["byte_fallback"] and not added[index].special else token
        tokens.append(token)
        kinds.append(kind)
    return {"tokens": tokens, "token_type": np.array(kinds, np.int32)}


def _sentencepiece(tokenizer: Tokenizer, model: dict[str, Any], tokens: list[str]) -> dict[str, Any]:
    """A piece's score is the place of the first merge that makes it."""
    ranks = {left + right: rank for rank, (left, right) in reversed([*enumerate(model["merges"])])}
    scores = np.array([-ranks.get(token, len(model["merges"])) for token in tokens], np.float32)
    spaced = tokens[tokenizer.encode_exactly("a")[0]].startswith(SPACE)
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": spaced}


def _splitting(backend: tokenizers.Tokenizer, model: dict[str, Any]) -> str | None:
    def pieces(splitter: tokenizers.Tokenizer) -> list[str]:
        text = splitter.normalizer.normalize_str(_PROBE) if splitter.normalizer else _PROBE
        return [piece for piece, _ in splitter.pre_tokenizer.pre_tokenize_str(text)] if splitter.pre_tokenizer else []

    alike = [
        name for name, way in byte_bpe.SPLITTINGS.items() if pieces(byte_bpe.build({}, [], way)) == pieces(backend)
    ]
    return min(alike, key=lambda name: byte_bpe.SPLITTINGS[name].whole_words != model["ignore_merges"], default=None)


def _roles(tokenizer: Tokenizer, end_ids: Collection[int], rows: int) -> dict[str, Any]:
    named = {role: tokenizer.named.get(f"{name}_token") for name, role in ROLES.items()}
    ids = {
        role: index
        for role, text in named.items()
        if text and (index := tokenizer.backend.token_to_id(text)) is not None
    }
    marked, bare = tokenizer.encode("a"), tokenizer.encode_exactly("a")
    ids |= {"bos": marked[0]} if marked[0] != bare[0] else {}
    others = sorted(index for index in end_ids if index != ids.get("eos"))
    ids |= dict(zip([role for role in ("eos", "eot", "eom") if role not in ids], others, strict=False))
    flags = {"add_bos_token": marked[0] != bare[0], "add_eos_token": marked[-1] != bare[-1]}
    return {f"{role}_token_id": index for role, index in ids.items() if 0 <= index < rows} | flags
