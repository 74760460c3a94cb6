"""Token ids to text, one token at a time.

The library's `DecodeStream` works on text, so it cannot tell a broken character from an unfinished one: it holds
both back, decodes all that it holds again at each step, and has no flush. Here tokens become bytes first.
"""

import codecs
import re
from collections.abc import Collection, Sequence
from itertools import islice

import tokenizers

from steelyard.checkpoint.tokenizer.description import LETTER_OF_BYTE

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_LONGEST_CHARACTER = 4  # in UTF-8 bytes, and so in tokens
_BYTE_OF_LETTER = {ord(letter): byte for byte, letter in LETTER_OF_BYTE.items()}
_LETTERS = frozenset(LETTER_OF_BYTE.values())


class TokenBytes:
    """The bytes that each token adds to a text. Shared by all streams, and looked up on demand to save memory.

    Special tokens add none, but for those spelt as one of `shown`; or for all, if that is None.
    """

    def __init__(self, backend: tokenizers.Tokenizer, shown: Collection[str] | None = ()) -> None:
        self._backend = backend
        added = backend.get_added_tokens_decoder()
        self._added = frozenset(added)
        self._special = frozenset(
            at for at, token in added.items() if token.special and shown is not None and token.content not in shown
        )
        # A decoder can be any nesting of steps, so ask what it does instead of what it is.
        decoder = backend.decoder
        self._byte_level = decoder is not None and decoder.decode(["Ã©"]) == "é"
        self._byte_fallback = decoder is not None and decoder.decode(["<0x41>"]) == "A"
        self._neighbour = backend.token_to_id("a")

    def is_visible(self, token_id: int) -> bool:
        return token_id not in self._special and self._backend.id_to_token(token_id) is not None

    def after(self, previous: int | None, token_id: int) -> bytes | None:
        """The bytes of a token that follows the visible token `previous`, or opens the text. None if it is hidden."""
        token = self._backend.id_to_token(token_id)
        return None if token is None or token_id in self._special else self._bytes(previous, token_id, token)

    def spelling(self, token_id: int) -> bytes:
        """Of any token, special or not, in the middle of a text."""
        token = self._backend.id_to_token(token_id)
        return self._bytes(self._neighbour, token_id, token) if token else b""

    def _bytes(self, previous: int | None, token_id: int, token: str) -> bytes:
        if self._byte_level:
            if token_id in self._added or not _LETTERS.issuperset(token):
                return token.encode()
            return token.translate(_BYTE_OF_LETTER).encode("latin-1")
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        # SentencePiece drops the space that opens a text, so a later token is decoded behind its neighbour.
        context = [] if previous is None else [previous]
        whole, before = (
            self._backend.decode(ids, skip_special_tokens=False) for ids in ([*context, token_id], context)
        )
        return whole[len(before) :].encode()


class Detokenizer:
    """The text that generated tokens add to a prompt."""

    def __init__(self, token_bytes: TokenBytes, prompt_ids: Sequence[int]) -> None:
        self._token_bytes = token_bytes
        self._unfinished = b""  # the start of a character
        self._previous: int | None = None
        # A prompt given as ids may end inside a character.
        tail = list(islice(filter(token_bytes.is_visible, reversed(prompt_ids)), _LONGEST_CHARACTER))
        for token_id in reversed(tail):
            self.push(token_id)

    def copy(self) -> "Detokenizer":
        twin = Detokenizer(self._token_bytes, ())
        twin._previous = self._previous
        twin._unfinished = self._unfinished
        return twin

    def push(self, token_id: int) -> str:
        """The characters that this token completes. Special tokens and ids past the table give none."""
        piece = self._token_bytes.after(self._previous, token_id)
        if piece is None:
            return ""
        self._previous = token_id
        data = self._unfinished + piece
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        return text

    def flush(self) -> str:
        """U+FFFD if the stream ended inside a character."""
        data, self._unfinished = self._unfinished, b""
        return data.decode(errors="replace")
