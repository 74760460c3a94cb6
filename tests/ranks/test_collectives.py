"""Collectives in CUDA graphs: NCCL's with one rank, and a stand-in's between ranks that share the card."""

from collections import Counter
from contextlib import closing
from dataclasses import replace

import ml_dtypes
import numpy as np
import psutil
import pytest

import steelyard
from steelyard.backends.collective import Collective, Kind
from steelyard.backends.registry import REGISTRIES
from steelyard.backends.step import Output, SamplingParams, Span, Step
from steelyard.engine.load import prepare
from steelyard.engine.opening import open_backend
from steelyard.planner.deployment import deployment_for
from steelyard.planner.devices import find_device
from steelyard.planner.options import Options
from steelyard.planner.planning import make_plan
from steelyard.planner.topology import Topology
from steelyard.spec import ops
from steelyard.spec.ops import Buffer
from steelyard.spec.state import Limits
from steelyard.spec.weights import Axis
from support import tiny
from support.cuda_programs import context_of
from support.inside import executor_of
from support.oracle import BOUNDS, assert_engine_matches
from support.rig import Rig

pytestmark = pytest.mark.filterwarnings("ignore:.*share each GPU")


@pytest.fixture
def lone_nccl(monkeypatch):
    """One NCCL rank that runs every collective: it is alone in each group, and is its own neighbour in a pipeline."""
    from steelyard.engine.ranks import communicator, nccl

    class Lone(nccl.NcclCommunicator):
        def enqueue(self, collective, rows, stream):
            self.enqueued[collective.kind, collective.format.name] += 1
            self._pipeline = self._groups[1]
            self._stage = -1 if collective.kind is Kind.SEND else 1
            if collective.kind is Kind.SEND:  # to itself, NCCL sends only in a group with the receive
                nccl.nccl.group_start()
            super().enqueue(replace(collective, ranks=1), rows, stream)
            if collective.kind is Kind.RECEIVE:
                nccl.nccl.group_end()

    for name in (*nccl._ON_LOOPBACK, "NCCL_RUNTIME_CONNECT"):
        monkeypatch.setenv(name, "")
    monkeypatch.setenv("NCCL_MAX_CTAS", str(nccl.NCCL_CHANNELS))
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "^lo")  # as a cluster may have set it
    store, _ = communicator.start_store()
    with closing(Lone(store, Topology(), 0, {1}, find_device(Options("cuda")).uuid, one_machine=True)) as lone:
        lone.enqueued = Counter()
        yield lone


@pytest.fixture
def launches(monkeypatch):
    """Counts the host's launches of graphs and of kernels."""
    from steelyard.backends.cuda.driver import cu

    counts = Counter()

    def count(name, real):
        monkeypatch.setattr(cu, name, lambda *arguments: (counts.update([name]), real(*arguments))[1])

    count("cuGraphLaunch", cu.cuGraphLaunch)
    count("cuLaunchKernelEx", cu.cuLaunchKernelEx)
    return counts


@pytest.mark.parametrize(
    ("family", "format", "rows", "narrowed"),
    [("llama", "F16", 2, True), ("llama", "F16", 1, False), ("mixtral", "BF16", 2, True), ("mixtral", "F16", 2, False)],
)
def test_which_sums_travel_in_bf16(saved, family, format, rows, narrowed):
    options = Options("h100", context=64, batch=2, tp=2, format=format)
    program = make_plan(deployment_for(saved[family], options), options).of_rank(1).program
    ctx = context_of(program)
    calls = [call for op in program.trace.ops for call in REGISTRIES["cuda"].lower(ctx, op)[rows]]
    embeddings, *blocks, logits = [call.format.name for call in calls if isinstance(call, Collective)]
    assert (embeddings, blocks, logits) == ("F32", ["BF16" if narrowed else "F32"] * 4, "F32")


@pytest.mark.cuda
def test_nccl_runs_in_order_with_the_kernels_and_never_rounds_the_residual(lone_nccl):
    """Steps of 1 to 64 rows replay graphs, and that of 200 is launched op by op."""
    rig = Rig()
    residuals = rig.rng.normal(0, 100, (200, 64)).astype(np.float32)
    shares = rig.rng.normal(0, 1, (200, 64)).astype(np.float32)
    x = rig.input(residuals)
    share = rig.input(shares)
    norm = rig.norm(64)
    rig.record.add(ops.ClearUnlessLeader(x, 1))
    rig.record.add(ops.NormalizeAdd(share, norm, x))
    rig.record.add(ops.AllReduce(x, 1))
    plain = rig.input(np.zeros_like(residuals))
    rig.record.add(ops.NormalizeAdd(share, norm, plain))
    received = Buffer("received", x.axis, x.rows)
    rig.record.add(ops.Send((x,)))
    rig.record.add(ops.Receive((received,)))
    gathered = Buffer("gathered", Axis("unpadded", 61), x.rows)
    rig.record.add(ops.AllGather(received, gathered))

    with rig.open("cuda", [plain, gathered], Limits(200, 1, 200, 1), communicator=lone_nccl) as backend:
        for rows in (1, 200, 7, 33):
            backend.run(Step(rows, [Span(range(rows), 0, range(7))], []))
            added = backend.read(plain, rows)
            expected = residuals[:rows] + (added.astype(ml_dtypes.bfloat16).astype(np.float32) if rows > 1 else added)
            np.testing.assert_allclose(backend.read(gathered, rows), expected[:, :61], rtol=2e-7, atol=1e-6)
    lone_nccl.check()
    assert {kind for kind, _ in lone_nccl.enqueued} == set(Kind)
    listening = [each for each in psutil.Process().net_connections("inet") if each.status == psutil.CONN_LISTEN]
    assert {each.laddr.ip for each in listening} == {"127.0.0.1"}


@pytest.mark.cuda
def test_with_nccl_a_decode_step_is_one_graph(lone_nccl, launches, tiny_folder):
    prepared = prepare(tiny_folder, Options("cuda", context=64, batch=4, tp=2))

    def connect(backend):
        backend.device_communicator = lone_nccl

    with closing(open_backend(prepared.deployment, prepared.admission, 0, print, connect=connect)) as backend:
        captured = lone_nccl.enqueued.copy()
        assert set(captured) == {(Kind.ALL_REDUCE, "F32"), (Kind.ALL_REDUCE, "BF16"), (Kind.ALL_GATHER, "F32")}
        for rows in (1, 3):
            launches.clear()
            spans = [Span([row], 0, [row]) for row in range(rows)]
            tokens = backend.run(Step(rows, spans, [Output(row, 7, SamplingParams()) for row in range(rows)]))
            assert [(each.token >= 0, each.step, each.owner) for each in tokens] == [(True, rows, 7)] * rows
            assert launches == {"cuGraphLaunch": 1}
        assert lone_nccl.enqueued == captured


@pytest.mark.cuda
@pytest.mark.parametrize("layout", [{"tp": 2}, {"pp": 2}], ids=str)
def test_ranks_that_share_a_card_exchange_through_the_host(tiny_folder, layout):
    """Without the stand-in, which the ranks of `lasting_ranks` have."""
    asked = {"device": "cuda", "context": 128, "batch": 2}
    with steelyard.load(tiny_folder, **asked) as one, steelyard.load(tiny_folder, **asked, **layout) as two:
        assert executor_of(two).overlaps == ("tp" in layout)
        assert_engine_matches(two, one.logits, BOUNDS["cuda"], tiny.tokens(90), 8)
