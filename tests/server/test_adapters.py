"""Adapters on a server: each is a model of its own to clients, and all share one base."""

import numpy as np
import ollama
import pytest

from support import chat, tiny
from support.lora import Lora
from support.serving import NAME, serving

PROMPT = tiny.tokens(40)


def test_each_adapter_answers_under_its_own_name_from_one_base(tmp_path):
    model = tiny.build()
    base, other = (chat.add_tokenizer(tiny.save(model, tmp_path / name)) for name in ("base", "other"))
    first, second = Lora(model), Lora(model, rank=4, alpha=4, seed=1)
    adapters = (str(first.save(tmp_path / "law")), str(second.save_gguf(tmp_path / "sql.gguf")))
    oracles = {NAME: model, "law": first.merged, "sql": second.merged}

    with serving(base, adapter=adapters, swappable=[other]) as server:

        def ask(name):
            """Gives the number of the prompt's tokens that were cached."""
            reply = server.complete(PROMPT, model=name, max_tokens=1, temperature=0, logprobs=0)
            logits = tiny.logits(oracles[name], PROMPT)[-1]
            expected = logits.max() - np.logaddexp.reduce(logits)
            assert reply.choices[0].logprobs.token_logprobs == [pytest.approx(expected, abs=0.01)]
            assert reply.model == name
            return reply.usage.prompt_tokens_details.cached_tokens

        def names():
            return [card.id for card in server.client.models.list()]

        assert names() == list(oracles)
        assert [card.model for card in ollama.Client(server.url).list().models] == [
            f"{name}:latest" for name in oracles
        ]
        assert list(map(ask, oracles)) == [0, 0, 0]
        assert list(map(ask, oracles)) == [32, 32, 32]
        assert server.http.get("/plan?model=law").json()["loaded"] == [NAME]

        server.http.post("/admin/model", json={"model": "other"}).raise_for_status()
        assert names() == ["other"]
        server.http.post("/admin/model", json={"model": NAME}).raise_for_status()
        assert ask("sql") == 0
