"""Guesses that the text goes on as it did the last time that it ended this way."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from steelyard.engine.speculation.drafter import Drafter, Worth
from steelyard.scheduler.drafting import Offer
from steelyard.scheduler.request import Request

_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 32)  # of the endings that are looked for
_CHARACTERS = 0x110000


class Ngram(Drafter):
    """Tokens are kept as the characters of a string, which Python searches quickly. A kind is how long the match is."""

    def __init__(self) -> None:
        self._texts = WeakKeyDictionary[Request, str]()

    def guess(self, offers: Sequence[Offer], worth: Worth) -> None:
        for offer in offers:
            tokens, text = offer.request.tokens, self._texts.get(offer.request, "")
            text = self._texts[offer.request] = text + "".join(
                chr(token % _CHARACTERS) for token in tokens[len(text) :]
            )
            matched, after = 0, len(text) - 1
            for length in _LENGTHS:  # a longer ending cannot have come later than a shorter one did
                if (found := text.rfind(text[-length:], 0, after)) < 0:
                    break
                matched, after = length, found + length
            for index in range(offer.most if matched else 0):
                token = tokens[after + index % (len(tokens) - after)]  # past the end, the repetition goes on
                offer.guesses.append((token, min(matched + index, _LENGTHS[-1]).bit_length()))
