"""The FP8 KV cache: its rounding against torch's, attention over it, and what happens past its range."""

import numpy as np
import pytest
import torch

import steelyard
from steelyard.backends.step import Span, Step
from steelyard.spec.formats import FP8
from steelyard.spec.rope import Rope, plain_frequencies
from steelyard.spec.state import Limits, pages_for
from support import tiny
from support.rig import Rig
from support.twins import assert_close, record_attention

LIMITS = Limits(context=320, sequences=1, rows=300, outputs=1)


def record_round_trip(rig, values):
    """In a window of one token, attention gives back each row's own value as the cache holds it."""
    zeros = np.zeros_like(values)
    size = values.shape[1]
    return record_attention(rig, zeros, zeros, values, size, Rope([0.0] * (size // 2)), window=1)[1]


def round_trip(device, values):
    rig = Rig()
    out = record_round_trip(rig, values)
    with rig.open(device, [out], Limits(32, 1, 32, 1), FP8) as backend:
        backend.run(Step(0, [Span(range(len(values)), 0, [0], window_table=[0])], []))
        return backend.read(out, len(values))


def assert_rounds_as_torch(device):
    held = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()
    ties = (held + np.append(held[1:], np.float32(480))) / 2
    magnitudes = np.stack([held, np.nextafter(ties, 0), ties, np.nextafter(ties, 464)])
    values = np.concatenate([magnitudes, -magnitudes], axis=1)
    expected = torch.from_numpy(values).to(torch.float8_e4m3fn).float().numpy()
    np.testing.assert_array_equal(round_trip(device, values), expected)


def test_every_value_and_every_tie_rounds_as_in_torch(level):
    assert_rounds_as_torch("cpu")


def test_so_it_does_on_the_reference():
    assert_rounds_as_torch("reference")


def test_a_value_past_the_range_is_not_clipped(level):
    values = np.array([[465, -465, 481, 1e30, np.inf, -np.inf, np.nan, 1]], np.float32)
    assert np.isnan(round_trip("cpu", values)[0]).tolist() == [True] * 7 + [False]


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(9, 3, 64), (5, 1, 24), (2, 2, 200)])
def test_attention_equals_the_twin(level, heads, kv_heads, size):
    rig = Rig()
    q, k, v = (rig.rng.normal(0, 1.3, (300, count * size)) for count in (heads, kv_heads, kv_heads))
    _, out = record_attention(rig, q, k, v, size, Rope(plain_frequencies(size, 1e4)))
    pages = range(pages_for(300))
    steps = [Step(start, [Span(range(start, end), start, pages)], []) for start, end in ((0, 7), (7, 298), (298, 300))]
    assert_close(rig, [out], steps, LIMITS, 0.005, FP8)


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_a_model_that_overflows_it_gives_no_token(device, tmp_path):
    model = tiny.build(**tiny.WIDE)
    model.model.layers[0].self_attn.v_proj.weight.data *= 1000
    folder = tiny.save(model, tmp_path)
    with (
        steelyard.load(folder, device=device, context=64, kv_dtype="fp8") as engine,
        pytest.raises(steelyard.Refused, match="overflowed the fp8 KV cache, which holds nothing above 448"),
    ):
        engine.generate(tiny.tokens(20), max_tokens=1)
    with steelyard.load(folder, device=device, context=64, kv_dtype="int8") as engine:
        assert engine.generate(tiny.tokens(20), max_tokens=1).token_ids
