"""Holds a family's description against a tiny model of that family in `transformers`."""

import inspect
import json
import math

import pytest
import torch
import transformers

import steelyard
from steelyard.checkpoint.join import join
from steelyard.checkpoint.locate import locate
from steelyard.models import describe
from steelyard.models.config import Config
from steelyard.spec.weights import Axis

TINY = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}


def build(model_type, auto=transformers.AutoModelForCausalLM, **options):
    return auto.from_config(transformers.AutoConfig.for_model(model_type, **options)).eval().requires_grad_(False)


def assert_joins(model, folder, unused=()):
    """In both forms that `transformers` saves: the original release's, and its own. Returns our model.

    Every unused tensor must contain one of the words in `unused`.
    """
    for original in (False, True):
        model.save_pretrained(folder / str(original), save_original_format=original)
        check, ours = join(locate(folder / str(original)))
        assert check.ok, check.reasons
        assert all(any(word in name for word in unused) for name in check.unused), check.unused
        loaded = steelyard.plan(folder / str(original), device="h100", context=64).ranks[0].weights
        assert loaded == check.stored_bytes - check.unused_bytes
    assert all(declared(axis) for weight in ours.trace.weights for axis in weight.axes)
    return ours


def declared(axis: Axis):
    return all(map(declared, axis.pieces)) if axis.pieces else axis.split is not None


def assert_same_defaults(model_type, **given):
    """A config that leaves keys out describes what one with `transformers`' defaults written in describes."""
    full = json.loads(transformers.AutoConfig.for_model(model_type, **given).to_json_string(use_diff=False))
    bare, bare_config = describe(Config({"model_type": model_type} | given, "config"))
    written, written_config = describe(Config(full, "config"))
    assert bare_config.values.get("eos_token_id") == written_config.values.get("eos_token_id")
    assert repr(bare.trace.ops) == repr(written.trace.ops)
    assert (bare.context, bare.tied) == (written.context, written.tied)


def run_for_cache(model, tokens):
    """The cache that `transformers` has after one sequence of `tokens`."""
    return model(input_ids=torch.arange(tokens)[None] % 100, use_cache=True).past_key_values


def assert_keeps_keys_and_values(model, ours, tokens=48):
    """Layer by layer. A full window keeps one position less there, since the next token brings its own."""
    layers = [layer for layer in run_for_cache(model, tokens).layers if getattr(layer, "keys", None) is not None]
    kept = [layer.keys.numel() + layer.values.numel() for layer in layers]
    caches = [cache for cache in ours.trace.caches if not cache.sensitive]  # an indexer's keys are kept apart
    positions = [min(tokens, cache.window - 1) if cache.window else tokens for cache in caches]
    assert kept == [n * cache.heads.parts * sum(cache.plane_sizes) for n, cache in zip(positions, caches, strict=True)]


def state_elements(state):
    return math.prod(axis.size for axis in state.axes)


def transformers_has(model_type):
    """A machine with a GPU may have an older `transformers` than CI's, without a type or with other keys for it."""
    changed = model_type.startswith(("glm5_next", "mimo_v2_flash", "minimax_m3_vl", "qwen4"))
    is_older = tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27)
    return model_type in transformers.CONFIG_MAPPING and not (changed and is_older)


def skip_unless_transformers_has(model_type):
    if not transformers_has(model_type):
        pytest.skip(f"this version of transformers has no {model_type}")
    if model_type == "granitemoehybrid":
        norm = transformers.models.granitemoehybrid.modeling_granitemoehybrid.GraniteMoeHybridRMSNormGated
        if "group_size" not in inspect.signature(norm).parameters:
            pytest.skip("this version of transformers takes one norm over all of Granite 4's groups")
