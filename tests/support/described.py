"""Random checkpoints made from our own description, for a machine whose `transformers` lacks the family."""

import json

import numpy as np
import safetensors.numpy

import steelyard
from steelyard.models import describe
from steelyard.models.config import Config
from steelyard.spec.formats import DTYPES
from steelyard.spec.weights import RmsNorm


def save_described(config, folder):
    """Returns an oracle for `tiny.logits`: the `reference` back end, which other tests hold against `transformers`."""
    rng = np.random.default_rng(0)
    decoder, _ = describe(Config(config, "config.json", names=["model.embed_tokens.weight"]))  # named as described
    means = {norm.scale: 1 - norm.offset for op in decoder.trace.ops for norm in op.find(RmsNorm)}
    tensors = {}
    for weight in decoder.trace.weights:
        if weight.usual_format == DTYPES["I64"]:  # the multipliers of a hash
            tensors[weight.name] = rng.integers(0, 2**40, weight.shape)
            continue
        if len(weight.shape) > 1:
            values = rng.normal(0, weight.width**-0.5, weight.shape)
        else:
            values = rng.normal(means.get(weight, "norm" in weight.name or "scal" in weight.name), 0.2, weight.shape)
        for index, each in enumerate(values if "{}" in weight.name else [values]):
            tensors[weight.name.replace("{}", str(index))] = each.astype(np.float32)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return Reference(folder)


class Reference:
    def __init__(self, folder):
        self.folder = folder

    def logits(self, ids):
        with steelyard.load(self.folder, device="reference", context=len(ids), kv_dtype="f32") as engine:
            return engine.logits(ids)
