"""The ops that choose among a draft's logits, against their reference twins, at a width of many threads' turns."""

import numpy as np

from steelyard.backends.step import Output, SamplingParams, Span, Step
from steelyard.spec import ops
from steelyard.spec.formats import DTYPES
from steelyard.spec.ops import Buffer, Rows
from steelyard.spec.state import Limits
from steelyard.spec.weights import Axis
from support.rig import Rig
from support.twins import read_steps, twin_results
from support.weights import stored

VOCABULARY = 5 * 1024 + 80
LIMITS = Limits(context=8, sequences=2, rows=8, outputs=8)
OUTPUTS = [Output(row, 1, SamplingParams(3.0 * (row > 3), key=row)) for row in (1, 2, 3, 5, 6, 7)]
STEPS = [Step(1, [Span(range(4), 0, [0]), Span(range(4, 8), 0, [1])], OUTPUTS)]


def of_outputs(rig, values):
    """Token t has values[t] exactly, as if each row were a text's last."""
    width = values.shape[1]
    out = Buffer("outputs", Axis("channels", width), Rows.OUTPUT)
    rig.record.add(ops.PoolRows(rig.input(values), "lasttoken", out))
    return out


def assert_logits_agree(rig, logits, device):
    ((expected,),) = twin_results(rig, [logits], STEPS, LIMITS)
    with rig.open(device, [logits], LIMITS) as backend:
        ((found,),) = read_steps(backend, [logits], STEPS)
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_a_path_among_candidates_that_tie_and_share_a_thread(kernels):
    rig = Rig()
    values = rig.rng.normal(0, 1, (8, VOCABULARY)).round()
    values[:, 7::1024] = 5
    logits = of_outputs(rig, values)
    hidden = of_outputs(rig, rig.rng.normal(0, 1, (8, 40)))
    codebooks = [
        rig.weight([VOCABULARY, 40], format, stored(rig.rng.normal(0, 0.7, (VOCABULARY, 40)), format))
        for format in ("BF16", "F32")
    ]
    rig.record.add(ops.SelectPath(hidden, *codebooks, 16, logits))
    assert_logits_agree(rig, logits, kernels)


def test_clusters_that_tie_and_entries_that_are_no_tokens(kernels):
    rig = Rig()
    logits = of_outputs(rig, rig.rng.normal(0, 1, (8, VOCABULARY)))
    scores = of_outputs(rig, rig.rng.normal(0, 4, (8, 80)).round())
    order = rig.rng.permutation(VOCABULARY)
    order[[0, 99]] = -1, 1 << 32
    tokens = rig.weight([VOCABULARY], "F32", order.view(np.uint8))
    rig.formats[tokens] = DTYPES["I64"]
    rig.record.add(ops.MaskClusters(scores, tokens, 9, logits))
    assert_logits_agree(rig, logits, kernels)
