"""A server that has fallen behind its engine joins a reply's pieces, and changes nothing else."""

from operator import attrgetter

import pytest

from steelyard.server import stepper

ASKED = {"stream": True, "max_tokens": 40, "temperature": 0, "stream_options": {"include_usage": True}}


@pytest.mark.parametrize("fields", [{}, {"logprobs": 1}, {"stop": "sort"}])
def test_joined_pieces_add_up_to_the_same_reply(server, monkeypatch, fields):
    def streamed():
        *chunks, last = server.complete("Hello", **ASKED, **fields)
        choices = [chunk.choices[0] for chunk in chunks]
        offsets = [offset for choice in choices if choice.logprobs for offset in choice.logprobs.text_offset]
        text = "".join(choice.text for choice in choices)
        return len(chunks), (text, offsets, choices[-1].finish_reason, last.usage.completion_tokens)

    monkeypatch.setattr(stepper, "_IS_READY", attrgetter("finished"))  # so that it is as far behind as can be
    with server.saying("Some words of one sort and another."):
        apart, expected = streamed()
        monkeypatch.setattr(stepper, "_CROWD", 1)
        joined, reply = streamed()
    assert reply == expected
    assert joined <= apart if "logprobs" in fields else joined <= 3 < apart
