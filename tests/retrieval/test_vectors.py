"""Vectors and scores from Python, against `transformers`."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch

import steelyard
from steelyard.backends.cuda.precision import choose_precision
from steelyard.cli.page import write_page
from steelyard.planner.deployment import deployment_for
from steelyard.planner.devices import find_device
from steelyard.planner.options import Options
from steelyard.planner.question import Question
from steelyard.spec.formats import F16
from support import command, retrieval, tiny
from support.bounds import bounds_of
from support.retrieval import error, text

BOUNDS = {"reference": 1e-4, "cpu": 3e-3}  # `cpu` keeps keys and values in 16 bits
SETTINGS = {"reference": {"kv_dtype": "f32"}, "cpu": {}}
TEXTS = [text(5), text(590), "", text(33), "w1 [PAD] w2 unknown", text(300), text(301)]  # 590 is more than a chunk


def load(saved, device="cpu", **options):
    return steelyard.load(saved.folder, device=device, threads=1, **SETTINGS[device], **options)


@pytest.mark.parametrize(
    ("family", "pooling", "normalizes"),
    [
        ("bert", "mean", True),
        ("bert", "max", False),
        ("xlm-roberta", "cls", True),
        ("xlm-roberta", "mean_sqrt_len_tokens", False),
        ("qwen3", "lasttoken", True),
        ("qwen3", "mean", False),
    ],
)
def test_vectors_are_those_of_transformers(family, pooling, normalizes, tmp_path):
    saved = retrieval.embedder(tmp_path, family, pooling, normalizes)
    expected = saved.vectors(TEXTS)
    for device, bound in BOUNDS.items():
        with load(saved, device) as engine:
            vectors = engine.embed(TEXTS)
            assert error(vectors, expected) < bound
            assert error(engine.embed(TEXTS[:1], dimensions=9), saved.vectors(TEXTS[:1], 9)) < bound
            if device == "cpu":  # alone, and for a decoder from its prefix cache
                assert all(np.array_equal(engine.embed(each), row) for each, row in zip(TEXTS, vectors, strict=True))


@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
def test_scores_are_those_of_transformers(family, tmp_path):
    saved = retrieval.reranker(tmp_path, family)
    documents = [text(words) for words in (1, 7, 40, 560)]
    expected = 1 / (1 + np.exp(-saved.logits(text(9), documents)))
    for device, bound in BOUNDS.items():
        with load(saved, device) as engine:
            assert engine.rerank(text(9), documents) == pytest.approx(expected, abs=bound / 4)


@pytest.mark.parametrize("limit", [20, 21])
def test_a_long_pair_is_refused_or_cut_as_tokenizers_cuts_it(reranker, limit):
    documents = [text(words, seed=1) for words in (1, 8, 9, 10, 15, 16, 30, 31)]
    with load(reranker, "reference", context=limit) as engine:
        for words in (2, 9, 15, 30):
            expected = 1 / (1 + np.exp(-reranker.logits(text(words), documents, limit)))
            assert engine.rerank(text(words), documents, truncate=True) == pytest.approx(expected, abs=1e-5)
        with pytest.raises(
            steelyard.Refused, match=f"document 5 has at least 22 tokens and the maximum context length is {limit}"
        ):
            engine.rerank(text(3), documents[:4] + documents[:1] + documents[5:])


def test_a_long_text_is_refused_unless_it_may_be_cut(embedder):
    texts = [text(598), text(599), text(50_000)]
    with pytest.warns(match="takes texts of up to 600 tokens"), load(embedder, context=4096) as engine:
        with pytest.raises(
            steelyard.Refused, match="input 1 has at least 601 tokens and the maximum context length is 600"
        ):
            engine.embed(texts)
        assert error(engine.embed(texts, truncate=True), embedder.vectors(texts)) < BOUNDS["cpu"]


def test_many_texts_share_steps_and_keep_their_order(embedder):
    texts = [text(1 + seed % 7, seed) for seed in range(20)]
    with load(embedder) as engine:
        vectors = engine.embed(iter(texts * 55))
        assert error(vectors, np.tile(embedder.vectors(texts), (55, 1))) < BOUNDS["cpu"]
        assert engine.core.stats().steps < 25
        assert engine.embed([]).shape == (0, 72)


def test_misuse_is_refused_by_name(embedder, tiny_folder):
    with load(embedder) as engine, steelyard.load(tiny_folder, context=32) as chat:
        for call, named in [
            (lambda: engine.generate("w1"), "is an embedding model, and this needs a model that generates"),
            (lambda: engine.logits("w1"), "is an embedding model"),
            (lambda: engine.rerank("w1", ["w2"]), "needs a reranker"),
            (lambda: chat.embed([[1]]), "needs an embedding model"),
            (lambda: engine.embed("w1", dimensions=73), "from 1 to 72"),
            (lambda: engine.embed("w1", prompt_name="query"), "no prompt named 'query'"),
            (lambda: engine.embed([[1, 64]]), "64 is not a token id"),
            (lambda: engine.embed([[]]), "input 0 is empty"),
            (lambda: engine.embed(["w1", None]), "input 1 must be text"),
        ]:
            with pytest.raises(steelyard.Refused, match=named):
                call()


def test_a_gguf_with_a_pooling_type_embeds(tmp_path, monkeypatch):
    def with_pooling(writer, model):
        writer.add_string("tokenizer.ggml.model", model)
        writer.add_pooling_type(gguf.PoolingType.LAST)

    monkeypatch.setattr(gguf.GGUFWriter, "add_tokenizer_model", with_pooling)
    model = tiny.build("qwen3")
    ids = tiny.tokens(40)
    with steelyard.load(tiny.save_gguf(model, tmp_path / "m.gguf"), context=64) as engine:
        last = model.model(torch.tensor([ids])).last_hidden_state[0, -1].numpy()
        assert error(engine.embed([ids])[0], last / np.linalg.norm(last)) < BOUNDS["cpu"]


def test_a_gpu_would_hold_all_of_a_reranker_in_f16(reranker):
    """An activation with no bound is held in BF16, which loses a score's third digit."""
    with load(reranker, "reference") as engine:
        backend = engine.core.local_backend
        precision = choose_precision(backend.program, bounds_of(backend))
    assert {operand.format for operand in precision.operands.values()} == {F16}


@pytest.mark.cuda
@pytest.mark.parametrize(("family", "pooling"), [("bert", "mean"), ("xlm-roberta", "cls"), ("qwen3", "lasttoken")])
def test_vectors_and_scores_on_a_gpu(family, pooling, tmp_path, monkeypatch):
    monkeypatch.setattr(retrieval, "SHAPE", retrieval.SHAPE | {"hidden_size": 96, "intermediate_size": 104})
    saved = retrieval.embedder(tmp_path / "embedder", family, pooling, True)
    with steelyard.load(saved.folder, device="cuda") as engine:
        assert error(engine.embed(TEXTS), saved.vectors(TEXTS)) < BOUNDS["cpu"]
        assert error(engine.embed(TEXTS[:1]), saved.vectors(TEXTS[:1])) < BOUNDS["cpu"]
    if family == "qwen3":
        return
    saved = retrieval.reranker(tmp_path / "reranker", family)
    documents = [text(words) for words in (1, 7, 40, 560)]
    expected = 1 / (1 + np.exp(-saved.logits(text(9), documents)))
    with steelyard.load(saved.folder, device="cuda") as engine:
        assert engine.rerank(text(9), documents) == pytest.approx(expected, abs=BOUNDS["cpu"] / 4)


def test_auto_passes_over_a_gpu(embedder):
    gpu = replace(find_device(Options("h100")), present=True)
    assert deployment_for(embedder.folder, Options("cuda"), gpu).device is gpu
    device = deployment_for(embedder.folder, Options("auto"), gpu).device
    assert device.backend == "cpu" and "using the CPU" in device.notes[0]
    assert "one rank only" in steelyard.plan(embedder.folder, device="cpu", tp=2).refusal


def test_a_plan_has_only_a_prefill_ceiling(embedder, tmp_path):
    plans = [steelyard.plan(embedder.folder, device="h100", batch=batch) for batch in (1, 64)]
    assert plans[0].task == "embed" and plans[0].ceiling.decode_tok_s is None
    assert plans[0].ceiling.prefill_tok_s == plans[1].ceiling.prefill_tok_s > 0
    write_page(tmp_path / "plan.html", Question.read(embedder.folder, {"device": "h100"}, search=False).answer())
    page = (tmp_path / "plan.html").read_text()
    assert "this prefill" in page and "this decode" not in page


@pytest.mark.slow
@pytest.mark.alone
def test_an_audit_is_clean(reranker):
    report = command.steelyard("audit", reranker.folder, "--device", "cpu", "--json").json
    assert (report["ok"], report["findings"]) == (True, [])
