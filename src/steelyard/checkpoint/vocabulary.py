"""Whether two checkpoints mean the same by each token id."""

from steelyard.checkpoint.stored import Checkpoint
from steelyard.errors import Unreadable

_UNUSED = 5  # the type of a GGUF's padding


def tokens_of(checkpoint: Checkpoint) -> dict[int, str]:
    """Empty without a tokenizer. llama.cpp's converter writes SentencePiece's mark as a space in added tokens."""
    try:
        if checkpoint.gguf:
            spelt = checkpoint.settings.get("tokenizer.ggml.tokens", [])
            kinds = checkpoint.settings.get("tokenizer.ggml.token_type", [1] * len(spelt))
            tokens = {at: token for at, (token, kind) in enumerate(zip(spelt, kinds, strict=True)) if kind != _UNUSED}
        elif stored := checkpoint.files.json("tokenizer.json"):
            vocabulary = stored["model"]["vocab"]
            if isinstance(vocabulary, dict):
                tokens = {at: token for token, at in vocabulary.items()}
            else:
                tokens = {at: token for at, (token, _) in enumerate(vocabulary)}
            tokens |= {added["id"]: added["content"] for added in stored.get("added_tokens") or ()}
        else:
            return {}
        return {at: token.replace("\u2581", " ") for at, token in tokens.items()}
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise Unreadable(f"{checkpoint.name}: its tokenizer's vocabulary is malformed") from error


def difference(first: dict[int, str], second: dict[int, str], first_is: str, second_is: str) -> str | None:
    if not (differing := sorted(at for at in first.keys() | second.keys() if first.get(at) != second.get(at))):
        return None
    theirs, ours = (repr(tokens[differing[0]]) if differing[0] in tokens else "absent" for tokens in (first, second))
    return (
        f"{len(differing):,} of its tokens differ from the {second_is}'s; the first is {differing[0]:,}, "
        f"which is {theirs:.60} in the {first_is} and {ours:.60} in the {second_is}"
    )
