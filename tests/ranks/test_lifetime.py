"""How ranks start, and how they all end when one does."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import openai
import psutil
import pytest

import steelyard
from steelyard.engine.load import prepare
from steelyard.planner.options import Options
from support.command import COMMAND
from support.command import steelyard as command
from support.headers import edit_config
from support.inside import executor_of
from support.tiers import slow_unless

RUN = "--device", "cpu", "--context", "64", "--prompt-ids", "1,2,3", "--max-tokens", "8", "--json"


@pytest.fixture
def server(tiny_folder, layout):
    """With its two ranks, after it has answered a request. Replicas start sooner, since they import no torch."""
    arguments = "serve", tiny_folder, "--device", "cpu", "--context", "64", layout, "2", "--port", "0", "--name", "m"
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


def listening_addresses(processes):
    connections = [each for process in processes for each in process.net_connections("inet")]
    return {each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "number", "fate"),
    [
        ("--tp", signal.SIGKILL, "was killed by SIGKILL"),
        ("--dp", signal.SIGSTOP, "stalled: its process has been stopped for 5 seconds"),
    ],
    ids=["dies", "stalls"],
)
def test_a_lost_rank_ends_an_idle_server_with_one_message(server, number, fate):
    process, ranks = server
    assert listening_addresses([psutil.Process(process.pid), *ranks]) == {"127.0.0.1"}
    next(rank for rank in ranks if rank.environ()["RANK"] == "1").send_signal(number)
    _, errors = process.communicate(timeout=30)
    assert process.returncode == 1
    logged, *messages = [line for line in errors.splitlines() if not line.startswith(("note:", "Loading"))]
    assert " 200 POST /v1/completions model=m " in logged
    assert messages == [f"steelyard: rank 1 {fate}; the other ranks were stopped"]
    assert_gone(ranks)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["--dp"])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=lambda number: number.name)
def test_ranks_do_not_outlive_the_driver(server, number):
    process, ranks = server
    process.send_signal(number)
    assert process.wait(10) == (-number if number == signal.SIGKILL else 0)
    assert len(ranks) == 2
    assert_gone(ranks)


@pytest.mark.slow
def test_closing_an_engine_leaves_no_process(tiny_folder):
    with steelyard.load(tiny_folder, device="reference", context=64, dp=2):
        assert len(own_ranks()) == 2
    assert not own_ranks()


@pytest.mark.filterwarnings("ignore:.*share each GPU")
@pytest.mark.parametrize("layout", slow_unless(lambda layout: layout == "pp", ["pp", "tp", "dp"]))
def test_a_death_in_the_middle_of_a_reply_releases_the_request(lasting_ranks, tiny_folder, fast_device, layout):
    """On a GPU, the other rank is left waiting inside a graph."""
    with steelyard.load(tiny_folder, device=fast_device, context=2048, **{layout: 2}) as engine:
        workers = executor_of(engine).workers
        pieces = engine.stream([1, 2, 3])
        next(pieces)
        workers._children[0].kill()
        with pytest.raises(steelyard.Refused, match="rank 0 was killed by SIGKILL; the other ranks were stopped"):
            list(pieces)
        stats = engine.core.stats()
        assert not stats.running and not stats.held_pages
        assert not any(rank.is_alive() for rank in workers._children.values())
        assert workers.lost.result(timeout=5)


@pytest.mark.slow
def test_a_rank_that_cannot_load_ends_the_others(folder):
    prepared = prepare(folder, Options("cpu", context=64, tp=2))
    edit_config(folder, rms_norm_eps=0.1)
    with pytest.raises(steelyard.Refused, match=r"(?s)rank \d failed: .*config.json has changed"):
        prepared.load()
    assert not own_ranks()


@pytest.mark.slow
def test_torchrun_starts_the_ranks(tiny_folder):
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"
    local = "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"
    arguments = "-m", "steelyard", "run", tiny_folder, *RUN, "--tp", "2"
    result = subprocess.run([*torchrun, *local, *arguments], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == command("run", tiny_folder, *RUN).json


@pytest.mark.slow
def test_ranks_that_a_launcher_started_on_one_machine_listen_on_loopback_only(tiny_folder):
    """The launcher shares no store. Rank 1 starts late, so that the driver is found waiting for it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def start(rank):
        site = {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "RANK": rank, "LOCAL_RANK": rank, "MASTER_PORT": port}
        environment = os.environ | {"MASTER_ADDR": "127.0.0.1"} | {name: str(value) for name, value in site.items()}
        return psutil.Popen([*COMMAND, "run", tiny_folder, *RUN, "--tp", "2"], env=environment)

    started = [start(0)]
    try:
        while not (addresses := listening_addresses(started[0].children())):
            assert started[0].poll() is None
            time.sleep(0.1)
        assert addresses | listening_addresses(started) == {"127.0.0.1"}
        started.append(start(1))
        assert [process.wait(60) for process in started] == [0, 0]
    finally:
        for process in started:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def test_a_layout_that_is_not_torchruns_is_bad_usage(tiny_folder):
    started = {"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "4", "RANK": "0", "LOCAL_RANK": "0"}
    assert "torchrun started 4" in command("run", tiny_folder, *RUN, "--tp", 2, status=2, env=started).stderr
