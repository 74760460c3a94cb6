"""A checkpoint's tokenizer, whichever kind of file it came from."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import tokenizers

from steelyard.errors import BadUsage, Refused
from steelyard.text.detokenizer import Detokenizer, TokenBytes
from steelyard.text.template import ChatTemplate


class Tokenizer:
    """Turns prompts and chats into token ids, and starts the streams that turn ids back into text."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        template: ChatTemplate | None,
        end_ids: Iterable[int],
        origin: str,
        named: Mapping[str, str] | None = None,
    ) -> None:
        # Settings left over from training would silently cut or pad a prompt.
        backend.no_truncation()
        backend.no_padding()
        self.backend = backend
        self._template = template
        self._token_bytes = TokenBytes(backend)
        self._origin = origin
        self.end_ids = frozenset(end_ids)
        self.named = named or {}  # tokens by their roles, such as bos_token
        self.has_chat_template = template is not None

    @property
    def template(self) -> ChatTemplate:
        if self._template is None:
            raise Refused(f"{self._origin} has no chat template; give it a raw prompt instead")
        return self._template

    def encode(self, text: str) -> list[int]:
        """A raw prompt, with the special tokens that the checkpoint puts around one."""
        encoding = self._encode(text, add_special_tokens=True)
        ids: list[int] = encoding.ids
        # The mask marks the tokens that were added, not those that the text spelled out.
        repeats_bos = encoding.special_tokens_mask[:2] == [1, 0] and ids[0] == ids[1]
        return ids[1:] if repeats_bos else ids

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], **template_variables: Any) -> list[int]:
        """A chat, ready for the assistant's turn. The template writes every special token, BOS included."""
        return self.encode_exactly(self.template.render(messages, template_variables))

    def encode_exactly(self, text: str) -> list[int]:
        """With no token added."""
        return self._encode(text, add_special_tokens=False).ids

    def token_bytes(self, shown: Collection[str] | None) -> TokenBytes:
        return TokenBytes(self.backend, shown)

    def decoder(self, prompt_ids: Sequence[int] = ()) -> Detokenizer:
        """A stream for the tokens that follow `prompt_ids`."""
        return Detokenizer(self._token_bytes, prompt_ids)

    def _encode(self, text: str, add_special_tokens: bool) -> tokenizers.Encoding:
        if not isinstance(text, str):
            raise BadUsage(f"a prompt must be text, not {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise BadUsage(
                f"the prompt is not valid Unicode: it holds the lone surrogate U+{ord(text[error.start]):04X}"
            ) from None
        try:
            # Unlike `encode`, this lets other threads run.
            return self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0]
        except Exception as error:  # the library raises nothing narrower
            raise Refused(f"the tokenizer of {self._origin} cannot encode this prompt: {error}") from None
