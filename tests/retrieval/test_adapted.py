"""LoRA adapters on embedders and rerankers, against `peft`."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

import steelyard
from support import retrieval
from support.retrieval import error, text
from support.serving import NAME, serving

peft = pytest.importorskip("peft")

TEXTS = [text(5), text(70), text(33)]
BOUND = 3e-3


def adapted(saved, folder, modules):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=modules, init_lora_weights=False)
    model = peft.get_peft_model(copy.deepcopy(saved.model), config).eval().requires_grad_(False)
    model.save_pretrained(folder)
    return replace(saved, folder=folder, model=model)


@pytest.mark.parametrize(("family", "pooling"), [("bert", "mean"), ("qwen3", "lasttoken")])
def test_an_embedder_gives_each_adapter_s_vectors(family, pooling, tmp_path):
    """BERT's linears include its pooler's, which no vector passes through."""
    base = retrieval.embedder(tmp_path / "base", family, pooling)
    tuned = adapted(base, tmp_path / "law", "all-linear")
    assert error(tuned.vectors(TEXTS), base.vectors(TEXTS)) > 10 * BOUND
    with steelyard.load(base.folder, device="cpu", threads=1, adapter=tuned.folder) as engine:
        assert error(engine.embed(TEXTS), tuned.vectors(TEXTS)) < BOUND
        assert error(engine.embed(TEXTS, adapter=False), base.vectors(TEXTS)) < BOUND


def test_a_reranker_gives_its_adapter_s_scores(reranker, tmp_path):
    tuned = adapted(reranker, tmp_path, ["query", "value"])
    with steelyard.load(reranker.folder, device="cpu", threads=1, adapter=tuned.folder) as engine:
        for adapter, oracle in ((None, tuned), (False, reranker)):
            expected = 1 / (1 + np.exp(-oracle.logits(text(9), TEXTS)))
            assert engine.rerank(text(9), TEXTS, adapter=adapter) == pytest.approx(expected, abs=BOUND)
    assert abs(tuned.logits(text(9), TEXTS) - reranker.logits(text(9), TEXTS)).max() > 10 * BOUND


def test_an_adapter_that_was_trained_for_another_pooling_is_refused(embedder, tmp_path):
    adapted(embedder, tmp_path, ["query"])
    retrieval.write(tmp_path / "modules.json", retrieval.modules("Transformer", "Pooling", "Normalize"))
    retrieval.write(tmp_path / "1_Pooling/config.json", {"pooling_mode": "mean"})
    assert steelyard.plan(embedder.folder, device="cpu", adapter=tmp_path).admitted
    retrieval.write(tmp_path / "1_Pooling/config.json", {"pooling_mode": "cls"})
    with pytest.raises(steelyard.Refused, match=r"pooling of .* is 'cls', .* is 'mean'"):
        steelyard.load(embedder.folder, device="cpu", adapter=tmp_path)


def test_a_server_embeds_under_an_adapter_s_name(embedder, tmp_path):
    tuned = adapted(embedder, tmp_path / "law", ["query", "value"])
    with serving(embedder.folder, adapter=(str(tuned.folder),)) as server:
        for name, oracle in (("law", tuned), (NAME, embedder)):
            reply = server.client.embeddings.create(model=name, input=TEXTS)
            assert reply.model == name
            assert error(np.array([each.embedding for each in reply.data]), oracle.vectors(TEXTS)) < BOUND
