"""Tiny embedders and rerankers, saved as `sentence-transformers` saves them. `transformers` is their oracle."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers

from support import tiny

WORDS = [f"w{number}" for number in range(60)]
SPECIAL = ["[CLS]", "[PAD]", "[SEP]", "[UNK]"]  # the padding token is 1, as in RoBERTa
FRAMES = {
    "bert": {"single": "[CLS] $A [SEP]", "pair": "[CLS] $A [SEP] $B:1 [SEP]:1"},
    "xlm-roberta": {"single": "[CLS] $A [SEP]", "pair": "[CLS] $A [SEP] [SEP] $B [SEP]"},
    "qwen3": {"single": "$A [SEP]"},
}
SHAPE = {"vocab_size": 64, "hidden_size": 72, "intermediate_size": 100, "num_hidden_layers": 2, "pad_token_id": 1}
SHAPES = {
    "bert": {"num_attention_heads": 6, "max_position_embeddings": 600},
    "xlm-roberta": {"num_attention_heads": 3, "max_position_embeddings": 602, "type_vocab_size": 1},
    "qwen3": {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 600},
}
POOL = {
    "cls": lambda rows: rows[0],
    "lasttoken": lambda rows: rows[-1],
    "mean": lambda rows: rows.mean(0),
    "mean_sqrt_len_tokens": lambda rows: rows.sum(0) / len(rows) ** 0.5,
    "max": lambda rows: rows.max(0),
}


def text(words, seed=0):
    return " ".join(np.random.default_rng([seed, words]).choice(WORDS, words))


def write(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def modules(*kinds):
    paths = [f"{index}_{kind}" if index else "" for index, kind in enumerate(kinds)]
    return [
        {"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in zip(paths, kinds, strict=True)
    ]


@dataclass
class Saved:
    folder: Path
    model: torch.nn.Module
    tokenizer: tokenizers.Tokenizer
    pooling: str = ""
    normalizes: bool = False

    def forward(self, *texts, limit=600):
        self.tokenizer.enable_truncation(limit)
        encoding = self.tokenizer.encode(*texts)
        types = {"token_type_ids": torch.tensor([encoding.type_ids])} if any(encoding.type_ids) else {}
        return self.model(torch.tensor([encoding.ids]), **types)

    def vectors(self, texts, dimensions=None, limit=600):
        states = (self.forward(each, limit=limit).last_hidden_state[0].numpy() for each in texts)
        vectors = np.array([POOL[self.pooling](rows)[:dimensions] for rows in states])
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True) if self.normalizes else vectors

    def logits(self, query, documents, limit=600):
        return np.array([self.forward(query, each, limit=limit).logits.item() for each in documents])


def _saved(folder, family, auto, **options):
    config = transformers.AutoConfig.for_model(family, **SHAPE | SHAPES[family] | options)
    model = auto.from_config(config).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2:
            parameter.normal_(0, tiny.matrix_size(name, parameter), generator=generator)
        else:
            parameter.normal_(float(name.lower().endswith("norm.weight")), tiny.SPREAD, generator=generator)
    model.save_pretrained(folder)

    ids = {token: index for index, token in enumerate(SPECIAL + WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    tokenizer.add_special_tokens(SPECIAL)
    special = [(token, ids[token]) for token in SPECIAL]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(**FRAMES[family], special_tokens=special)
    tokenizer.enable_truncation(8)  # as real files have it, left over from training
    tokenizer.save(str(folder / "tokenizer.json"))
    return Saved(folder, model, tokenizer)


def embedder(folder, family="bert", pooling="mean", normalizes=True):
    saved = _saved(folder, family, transformers.AutoModel)
    write(folder / "modules.json", modules("Transformer", "Pooling", *["Normalize"] * normalizes))
    write(folder / "1_Pooling/config.json", {"embedding_dimension": SHAPE["hidden_size"], "pooling_mode": pooling})
    saved.pooling = pooling
    saved.normalizes = normalizes
    return saved


def reranker(folder, family="bert"):
    return _saved(folder, family, transformers.AutoModelForSequenceClassification, num_labels=1)


def error(actual, expected):
    """The largest relative error of a vector."""
    assert np.shape(actual) == np.shape(expected)
    return (np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()
