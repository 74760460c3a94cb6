"""Holds a reply to a grammar, through llguidance."""

import re
from collections.abc import Collection

import llguidance

from steelyard.errors import BadUsage, Refused
from steelyard.text.detokenizer import TokenBytes
from steelyard.text.tokenizer import Tokenizer

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_SPECIAL = b"\xff"  # how llguidance marks a token that matches no text
_LEAD = "\x02"  # takes the space that SentencePiece puts before a text


class _Vocabulary:
    """The tokens as the reply's own decoder spells them, so that the grammar judges the very text that is shown."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, token_bytes: TokenBytes, size: int, end_ids: Collection[int]) -> None:
        self._tokenizer, self._lead = tokenizer, len(tokenizer.encode_exactly(_LEAD))
        self.special_token_ids = [at for at in range(size) if at in end_ids or not token_bytes.is_visible(at)]
        self.tokens = [token_bytes.spelling(at) for at in range(size)]
        for at in self.special_token_ids:
            self.tokens[at] = _SPECIAL + f"<[{at}]>".encode()
        self._single = {spelling[0]: at for at, spelling in enumerate(self.tokens) if len(spelling) == 1}
        self.eos_token_id = min(end_ids)

    def __call__(self, text: bytes) -> list[int]:
        """The tokens that the model would expect for text that a grammar forces, where they spell it exactly."""
        ids = self._tokenizer.encode_exactly(_LEAD + text.decode())[self._lead :]
        if b"".join(self.tokens[at] for at in ids) == text:
            return ids
        return [self._single[byte] for byte in text if byte in self._single]


class Matcher:
    """One reply's place in a grammar. `mask` has a bit for each token that may come next."""

    def __init__(self, matcher: llguidance.LLMatcher, mask_bytes: int) -> None:
        self._matcher = matcher
        self.mask = matcher.compute_bitmask()[:mask_bytes]  # the library's has a spare bit, and so perhaps a word

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy(), len(self.mask))

    def consume(self, token: int) -> bool:
        """True if nothing can follow it."""
        matcher = self._matcher
        if matcher.consume_token(token) and not matcher.is_stopped():
            self.mask = matcher.compute_bitmask()[: len(self.mask)]
        if matcher.is_error():
            raise Refused(f"the reply could not be held to its schema: {_first_line(matcher)}")
        return matcher.is_stopped()


class Grammars:
    """Indexes a vocabulary, which takes up to a second."""

    def __init__(self, tokenizer: Tokenizer, token_bytes: TokenBytes, size: int, end_ids: Collection[int]) -> None:
        if not (end_ids := [token for token in end_ids if 0 <= token < size]):
            raise Refused("this model names no end-of-text token, without which a schema cannot be enforced")
        vocabulary = llguidance.TokenizerWrapper(_Vocabulary(tokenizer, token_bytes, size, end_ids))
        self._tokenizer = llguidance.LLTokenizer(vocabulary, eos_token=sorted(end_ids))
        self._mask_bytes = 4 * -(-size // 32)

    def start(self, lark: str, subject: str) -> Matcher:
        matcher = llguidance.LLMatcher(self._tokenizer, lark, log_level=0, limits=_LIMITS)
        started = Matcher(matcher, self._mask_bytes)
        if matcher.is_error():
            raise BadUsage(f"{subject} cannot be enforced: {_first_line(matcher)}")
        return started


def _first_line(matcher: llguidance.LLMatcher) -> str:
    """Without its place in our grammar, which the user has never seen."""
    return re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error().partition("\n")[0])[:300]
