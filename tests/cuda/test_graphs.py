"""A step's graph has a shape that bounds it, and little of that shape is padding."""

import random
from types import SimpleNamespace

import pytest

import steelyard
from steelyard.backends.gpu.graph_shapes import decode_shapes, head_shapes, mixed_shapes
from steelyard.backends.step import Span, Step
from steelyard.backends.step_table import StepTable
from steelyard.engine.sampling import GenerationConfig
from steelyard.spec.state import Limits
from support import tiny


@pytest.mark.parametrize(
    "limits", [Limits(4096, 1, 2048, 16), Limits(4096, 256, 4096, 256), Limits(64, 5, 100, 40), Limits(1, 1, 1, 1)]
)
def test_the_smallest_graph_that_has_the_rows_bounds_every_other_count(limits):
    rng = random.Random(0)
    trace = SimpleNamespace(states=(), updates=(), image_inputs=())
    table = StepTable(SimpleNamespace(limits=limits, vocabulary=32, windows=(), trace=trace))
    for _ in range(200):
        lengths = rng.choices(rng.choice([[1], [1, 8], [1] * 30 + [9, 70, 700]]), k=rng.randint(1, limits.sequences))
        while sum(lengths) > limits.rows:
            lengths.pop()
        step = Step(1, [Span([0] * length, 0, ()) for length in lengths or [1]], [])
        kinds = table.span_kinds(step)
        shapes = ([] if kinds.prefill_spans else decode_shapes(limits)) + mixed_shapes(limits)
        shape = next((shape for shape in shapes if shape.rows >= step.rows), None)
        if not shape:
            assert limits.sequences < 32 and step.rows > 64
            continue
        counts = step.rows, len(step.spans), kinds.longest_span, kinds.decode_rows, kinds.prefill_spans
        assert all(count <= bound for count, bound in zip(counts, shape[: len(counts)], strict=True))
        assert kinds.decode_rows == sum(len(span.tokens) for span in step.spans[: kinds.decode_spans])
        assert shape.rows < 1.25 * step.rows + 64
    assert [*head_shapes(limits)][-1].rows == limits.outputs


@pytest.mark.cuda
def test_a_large_batch_with_prompts_among_its_replies_gets_what_each_gets_alone(tiny_folder):
    prompts = [tiny.tokens(3 + 7 * seed % 90, seed) for seed in range(400)]
    with steelyard.load(tiny_folder, device="cuda", context=128, batch=300) as engine:
        requests = [
            engine.core.prepare(prompt, GenerationConfig(4 + index % 23, presence_penalty=1e-4 * (index > 350)))
            for index, prompt in enumerate(prompts)
        ]
        with engine.core.running(*requests):
            for request in requests:
                engine.core.wait(request)
        for prompt, request in zip(prompts, requests, strict=True):
            rows = engine.logits(prompt + request.token_ids)[len(prompt) - 1 : -1]
            assert max(row.max() - row[token] for row, token in zip(rows, request.token_ids, strict=True)) < 0.03
