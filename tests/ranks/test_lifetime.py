"""How ranks start, and how they all end when one does."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import openai
import psutil
import pytest

import steelyard
from steelyard.backends.step import Span, Step
from steelyard.engine.load import prepare
from steelyard.planner.options import Options
from steelyard.planner.topology import Topology
from steelyard.spec.rank_ops import AllReduce
from steelyard.spec.state import Limits
from support.command import COMMAND
from support.command import steelyard as command
from support.rig import Rig

RUN = "--device", "cpu", "--context", "64", "--prompt-ids", "1,2,3", "--max-tokens", "8", "--json"


@pytest.fixture
def server(tiny_folder):
    """With its two ranks, after it has answered a request."""
    arguments = "serve", tiny_folder, "--device", "cpu", "--context", "64", "--tp", "2", "--port", "0", "--name", "m"
    process = subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    try:
        client = openai.OpenAI(base_url=f"{process.stdout.readline().split()[-1]}/v1", api_key="none")
        assert client.completions.create(model="m", prompt=[1, 2], max_tokens=5, logprobs=2).usage.total_tokens == 7
        yield process, psutil.Process(process.pid).children()
    finally:
        process.kill()


def own_ranks():
    return [child for child in psutil.Process().children() if "steelyard.cli.rank" in child.cmdline()]


def assert_gone(processes):
    _, alive = psutil.wait_procs(processes, timeout=5)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in alive)


def test_a_rank_that_dies_ends_an_idle_server_with_one_message(server):
    process, ranks = server
    next(rank for rank in ranks if rank.environ()["RANK"] == "1").kill()
    _, errors = process.communicate(timeout=10)
    assert process.returncode == 1
    messages = [line for line in errors.splitlines() if not line.startswith(("note:", "Loading"))]
    assert messages == ["steelyard: rank 1 was killed by SIGKILL; the other ranks were stopped"]
    assert_gone(ranks)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=lambda number: number.name)
def test_ranks_do_not_outlive_the_front(server, number):
    process, ranks = server
    process.send_signal(number)
    assert process.wait(10) == (-number if number == signal.SIGKILL else 0)
    assert len(ranks) == 2
    assert_gone(ranks)


def test_closing_an_engine_leaves_no_process(tiny_folder):
    with steelyard.load(tiny_folder, device="reference", context=64, tp=2):
        assert len(own_ranks()) == 2
    assert not own_ranks()


def test_a_death_in_the_middle_of_a_reply_releases_the_request(tiny_folder):
    with steelyard.load(tiny_folder, device="cpu", context=512, pp=2) as engine:
        pieces = engine.stream([1, 2, 3])
        next(pieces)
        min(own_ranks(), key=lambda rank: rank.environ()["RANK"]).kill()
        with pytest.raises(steelyard.Refused, match="rank 0 was killed"):
            list(pieces)
        scheduler = engine._runner.scheduler
        assert not scheduler.running and scheduler.pool.free == scheduler.pool.capacity
        assert not own_ranks()


def test_a_rank_that_cannot_load_ends_the_others(folder):
    prepared = prepare(folder, Options("cpu", context=64, tp=2))
    os.truncate(folder / "model.safetensors", (folder / "model.safetensors").stat().st_size - 1)
    with pytest.raises(steelyard.Refused, match=r"(?s)rank \d failed: .*model.safetensors is truncated"):
        prepared.load()
    assert not own_ranks()


def test_torchrun_starts_the_ranks(tiny_folder):
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"
    local = "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"
    arguments = "-m", "steelyard", "run", tiny_folder, *RUN, "--tp", "2"
    result = subprocess.run([*torchrun, *local, *arguments], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == command("run", tiny_folder, *RUN).json


def test_a_layout_that_is_not_torchruns_is_bad_usage(tiny_folder):
    started = {"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "4", "RANK": "0", "LOCAL_RANK": "0"}
    assert "torchrun started 4" in command("run", tiny_folder, *RUN, "--tp", 2, status=2, env=started).stderr


@pytest.mark.cuda
def test_nccl_with_one_rank():
    """It works on the arena, in order with the kernels on either side."""
    from steelyard.engine.ranks import link

    rig = Rig()
    x = rig.input(values := rig.rng.normal(0, 1, (200, 64)).astype(np.float32))
    rig.record.add(AllReduce(x, 1))
    out = rig.record.activate(x, "relu", x.axis)
    with rig.open("cuda", [out], Limits(200, 1, 200, 1)) as backend:
        backend.link = link.TorchLink(link.host_store()[0], "test", Topology(), 0, nccl=True, one_machine=True)
        for rows in (1, 200, 7):
            backend.run(Step(rows, [Span(range(rows), 0, range(7))], []))
            np.testing.assert_allclose(backend.read(out, rows), values[:rows].clip(0), rtol=1e-3, atol=1e-7)
        assert backend.link.from_last_rank(np.int32([[4, 5]])).tolist() == [[4, 5]]
        for group in backend.link._groups.values():
            group.shutdown()
