"""Measured allowances for memory outside the arena. They make up the `runtime` line of a plan."""

from importlib.util import find_spec
from pathlib import Path

from steelyard.checkpoint.stored import Checkpoint
from steelyard.checkpoint.tokenizer.files import SENTENCEPIECE, SERIALIZED, TEKKEN, VOCABULARY, vocabulary_file

DRIVER_BYTES = 64 << 20  # the interpreter of the process that drives several ranks
GRAMMAR_BYTES = (20 + 128) << 20  # the grammar engine's interpreter, and the cap on its workers together
REQUEST_BYTES = 96 << 20  # the cap on the bodies, prompts and unread replies that a server holds
RESPONSE_STORE_BYTES = 32 << 20  # the cap on the responses that a server stores for `previous_response_id`
TOKEN_CACHE_BYTES = 16 << 20  # the cap on the ids of the texts that chats have held
IMAGE_REQUEST_BYTES = 768 << 20  # added to `REQUEST_BYTES`, for bodies with images

MAX_IMAGE_PIXELS = 52_000_000  # a phone's largest photos have 50 million
DECODED_IMAGE_BYTES = 16 * MAX_IMAGE_PIXELS  # one is decoded at a time; WebP's decoder holds three more copies

NCCL_CHANNELS = 32  # the most that a communicator gets, where NCCL would take up to 64
_NCCL_CODE_BYTES = 200 << 20
_NCCL_COMMUNICATOR_BYTES = NCCL_CHANNELS * ((14 + 10) << 20)  # measured with one rank; estimated for a link's buffers

_RESIDENT_PER_STORED_BYTE = {SERIALIZED: 13, TEKKEN: 6, SENTENCEPIECE: 50, VOCABULARY: 21}


def tokenizer_bytes(checkpoint: Checkpoint) -> int:
    """Resident bytes of the tokenizer and its cache, from its stored size. Measured on 32,000 to 152,000 tokens."""
    if not checkpoint.gguf:
        source = vocabulary_file(checkpoint.files)
        return _RESIDENT_PER_STORED_BYTE[source] * checkpoint.files.size(source) + TOKEN_CACHE_BYTES if source else 0
    tokens = _list_length(checkpoint, "tokenizer.ggml.tokens")
    merges = _list_length(checkpoint, "tokenizer.ggml.merges")
    loaded = 350 * (tokens + (merges or 2 * tokens))  # SentencePiece's merges are derived, about two for a token
    return loaded + TOKEN_CACHE_BYTES if tokens else 0


def _list_length(checkpoint: Checkpoint, key: str) -> int:
    value = checkpoint.settings.get(key)
    return len(value) if isinstance(value, list) else 0


def server_bytes(vocabulary: int) -> int:
    """Host bytes of a server: HTTP libraries, open requests, stored responses, and the grammar engine and its index."""
    return (64 << 20) + REQUEST_BYTES + RESPONSE_STORE_BYTES + GRAMMAR_BYTES + 450 * vocabulary


def communicator_bytes(on_host: bool, nccl_communicators: int) -> int:
    """Bytes that one of several ranks holds on its device to reach the others: torch's on a host, NCCL's on a GPU."""
    if not on_host:
        return _NCCL_CODE_BYTES + nccl_communicators * _NCCL_COMMUNICATOR_BYTES if nccl_communicators else 0
    return (480 if _torch_is_built_for_cuda() else 200) << 20


def _torch_is_built_for_cuda() -> bool:
    torch = find_spec("torch")
    return bool(torch and torch.origin and Path(torch.origin).with_name("lib").joinpath("libtorch_cuda.so").exists())
