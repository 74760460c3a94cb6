"""Plans of models that are larger than their card. The figures are worked out by hand, from the configs."""

import json
import shlex
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

import steelyard
from steelyard.backends import host_resources
from steelyard.backends.cpu.registry import CpuRegistry
from steelyard.backends.cuda import discovery
from steelyard.backends.cuda.registry import CudaRegistry
from steelyard.backends.layout import HOST_KERNELS
from steelyard.cli.plan import plan as plan_command
from steelyard.cli.plan_text import print_plan
from steelyard.planner import devices, host
from steelyard.planner.deployment import deployment_for
from steelyard.planner.ledger import LINES
from steelyard.planner.options import Options
from steelyard.planner.peaks import Peaks
from steelyard.planner.planning import make_plan
from steelyard.planner.serving import serving_batch
from steelyard.server.residency import must_leave
from steelyard.spec.ops import FusedMoe
from steelyard.spec.program import Offload, Space
from support import nvml

GIB = 1 << 30
LAYERS = 8
WIDTH = 2048
SHAPE = {
    "dtype": "bfloat16",
    "hidden_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 32_000,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": False,
}
EXPERTS = {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
DENSE = {"model_type": "qwen3", "intermediate_size": 65_536}
EXPERT_BYTES = 2 * 3 * WIDTH * 768  # 9 GiB in all
TABLE_BYTES = 2 * 32_000 * WIDTH
CARD = {"device": "h100", "memory": "4GiB", "host_memory": "32GiB"}


@pytest.fixture
def folder(tmp_path):
    def write(config):
        (tmp_path / "config.json").write_text(json.dumps(SHAPE | config))
        return tmp_path

    return write


@pytest.fixture
def gpu(monkeypatch):
    """Makes this a machine with a card of 4 GiB, and so much host memory."""

    def of_the_cpu(name):
        return Peaks(50e9, {}, "measured") if name.isdecimal() else None

    def install(host_memory, free=4 * GIB):
        monkeypatch.setattr(discovery, "find_spec", lambda name: True)
        nvml.install(monkeypatch, nvml.FakeGpu("GPU-1", free=free))
        monkeypatch.setattr(host_resources, "available_memory", lambda: host_memory)
        monkeypatch.setattr(devices, "cached_peaks", of_the_cpu)
        monkeypatch.setattr(host, "cached_peaks", of_the_cpu)

    return install


def split_fits(path, plan, **split):
    options = Options.read(**CARD, context=plan.context, offload=Offload(**split))
    return make_plan(deployment_for(path, options), options).plan.admitted


def test_experts_go_to_the_host_and_the_rest_of_the_card_caches_them(folder):
    path = folder(EXPERTS)
    plan = steelyard.plan(path, **CARD)
    (card,) = plan.ranks
    slots = plan.offload.cached_experts
    assert plan.admitted and plan.offload.cpu_layers == 0
    assert plan.host.weights == LAYERS * 128 * EXPERT_BYTES
    assert card.weights + plan.host.weights == steelyard.plan(path, device="h100").ranks[0].weights
    assert card.expert_cache >= LAYERS * slots * EXPERT_BYTES > 0
    assert not split_fits(path, plan, expert_slots=slots + 1)
    for side in (card, plan.host):
        assert side.total == sum(getattr(side, line) for line in LINES)
    assert f"{slots} of each layer's 128" in plan.notes[0] and f"{plan.ceiling.decode_tok_s:.1f}" in plan.notes[0]


def test_the_default_context_is_32k_and_a_batch_shares_one(folder):
    plan = steelyard.plan(folder(EXPERTS), **CARD, batch=4)
    assert (plan.context, plan.cache_tokens) == (32_768, 32_768)
    assert plan.ranks[0].kv_cache == 32_768 * LAYERS * 2 * 4 * 128 * 2
    assert steelyard.plan(folder(EXPERTS), **CARD, context="64k").context == 65_536


def test_a_dense_model_gives_the_cpu_as_few_layers_as_it_can(folder):
    path = folder(DENSE)
    plan = steelyard.plan(path, **CARD, context=4096)
    layers = plan.offload.cpu_layers
    assert plan.admitted and (plan.host.layers, plan.ranks[0].layers) == (layers, LAYERS - layers)
    assert plan.host.kv_cache == 4096 * layers * 2 * 4 * 128 * 2
    assert not split_fits(path, plan, layers=layers - 1, tables=Space.HOST)


def test_a_table_goes_first_and_to_disk_if_the_host_is_small(folder):
    path = folder(DENSE | {"vocab_size": 1_000_000, "intermediate_size": 1024})
    memory = steelyard.plan(path, device="h100", context=4096).ranks[0].total - GIB
    on_host, on_disk = (
        steelyard.plan(path, device="h100", memory=memory, context=4096, host_memory=size) for size in ("32GiB", "3GiB")
    )
    assert on_host.admitted and on_disk.admitted
    assert (on_host.offload.tables, on_host.offload.cpu_layers, on_host.host.weights) == ("host", 0, 2_000_000 * WIDTH)
    assert (on_disk.offload.tables, on_disk.offload.disk_bytes, on_disk.host.weights) == ("disk", 2_000_000 * WIDTH, 0)


def test_a_cpu_that_is_short_leaves_a_large_table_on_disk_and_keeps_to_its_budget(folder, gpu):
    gpu(32 * GIB)
    path = folder(DENSE | {"vocab_size": 1_000_000, "intermediate_size": 1024})
    plan = steelyard.plan(path, device="cpu", memory="5GiB", context=4096)
    assert plan.admitted and plan.offload.disk_bytes == 2_000_000 * WIDTH
    needed = sum(side.total for side in plan.sides)
    assert not steelyard.plan(path, device="cpu", memory=needed - 1, context=4096).admitted


def test_a_host_that_cannot_hold_every_expert_takes_layers(folder):
    plan = steelyard.plan(folder(EXPERTS), device="h100", memory="9GiB", host_memory="6GiB", context=4096)
    assert plan.admitted and plan.offload.cpu_layers and plan.offload.experts is None


def test_a_plan_that_fits_is_the_same_with_a_host(folder):
    def plan(**more):
        return steelyard.plan(folder(EXPERTS), device="h100", memory="11GiB", **more)

    assert plan(host_memory="32GiB").as_dict() | {"command": ""} == plan().as_dict() | {"command": ""}
    assert plan().context < 131_072 and plan().host is None


def test_a_batch_whose_cache_is_all_that_does_not_fit_is_refused(folder):
    plan = steelyard.plan(folder(EXPERTS), device="h100", memory="12GiB", host_memory="32GiB", context="32k", batch=64)
    assert plan.host is None and plan.reasons[0].startswith("kv_cache is short")


def test_the_ceilings_count_the_host_and_the_link(folder):
    plan = steelyard.plan(folder(EXPERTS), **CARD, host_bandwidth="40GB/s", link_bandwidth="10GB/s", prompt=4096)
    ceiling = plan.ceiling
    missed = 1 - plan.offload.cached_experts / 128
    on_card_s = (plan.ranks[0].weights - TABLE_BYTES) / 3350e9
    assert ceiling.hit_rate == pytest.approx(1 - missed)
    assert 1 / ceiling.decode_tok_s == pytest.approx(on_card_s + missed * LAYERS * 8 * EXPERT_BYTES / 40e9, rel=1e-3)
    assert ceiling.first_token_s == pytest.approx(missed * plan.host.weights / 10e9)
    assert (ceiling.decode_limit, ceiling.prefill_limit, ceiling.host.link_basis) == ("host", "link", "given")


def test_layers_on_the_cpu_add_their_time_to_the_cards(folder):
    plan = steelyard.plan(folder(DENSE), **CARD, context=4096)
    seconds = (plan.host.weights - TABLE_BYTES) / 80e9 + plan.ranks[0].weights / 3350e9
    assert 1 / plan.ceiling.decode_tok_s == pytest.approx(seconds, rel=1e-3)
    assert plan.ceiling.host.bandwidth_basis == "assumed"


def test_a_prompt_streams_the_cpus_layers_unless_the_card_cannot_read_their_cache(folder):
    plan = steelyard.plan(folder(DENSE), **CARD, context=4096, prompt=64, link_bandwidth="10GB/s")
    assert plan.ceiling.prefill_limit == "link"
    assert 64 / plan.ceiling.prefill_tok_s == pytest.approx((plan.host.weights - TABLE_BYTES) / 10e9, rel=1e-3)
    assert plan.ranks[0].kv_bytes_per_token == plan.ranks[0].layers * 2 * 4 * 128 * 2
    assert steelyard.plan(folder(DENSE), **CARD, context=4096, kv_dtype="int8").ceiling.prefill_tok_s is None


def test_this_machine_offloads_unless_told_not_to(folder, gpu):
    gpu(32 * GIB)
    path = folder(EXPERTS)
    plan = steelyard.plan(path, device="cuda")
    assert (plan.host_budget, plan.ceiling.host.bandwidth, plan.ceiling.host.link) == (32 * GIB, 50e9, 32e9)
    (step,) = plan.ceiling.decode_stages
    assert step.host_s == pytest.approx(step.host_read_bytes / (50e9 + 32e9), rel=0.05)
    (step,) = steelyard.plan(path, device="cuda", batch=8, cache_tokens=4096, context=4096).ceiling.decode_stages
    assert step.host_s == pytest.approx((step.host_read_bytes - LAYERS * 4 * EXPERT_BYTES) / 50e9, rel=0.05)  # 4 guests
    refused = steelyard.plan(path, device="cuda", offload=False)
    assert refused.host is None and refused.reasons[0].startswith("weights is short")
    assert all("--no-offload" in choice.command for choice in refused.choices)


def test_a_gpu_whose_memory_is_the_hosts_does_not_offload(folder, gpu):
    gpu(8 * GIB, free=nvml.NOT_SUPPORTED)
    plan = steelyard.plan(folder(EXPERTS), device="cuda")
    assert not plan.admitted and plan.host is None


def test_a_small_host_is_refused_and_a_larger_one_is_offered(folder):
    path = folder(EXPERTS)
    plan = steelyard.plan(path, device="rtx-3060", memory="4GiB", host_memory="2GiB", context=4096)
    assert not plan.admitted and "on the host weights is short" in plan.reasons[0]
    words = shlex.split(plan.choices[0].command)
    offered = words[words.index("--host-memory") + 1]
    assert steelyard.plan(path, device="rtx-3060", memory="4GiB", host_memory=offered, context=4096).admitted
    assert f"--host-memory {offered}" in steelyard.plan(path, device="rtx-3060", memory="4GiB", context=4096).notes[-1]


def test_what_is_not_built_is_refused_by_name(folder, gpu, monkeypatch):
    gpu(32 * GIB)
    path = folder(EXPERTS)
    assert "several ranks cannot offload" in steelyard.plan(path, **CARD, tp=2).reasons[-1]
    monkeypatch.delitem(HOST_KERNELS.kernels, FusedMoe)
    assert "the cpu back end has no kernel for the op FusedMoe" in steelyard.plan(path, device="cuda").reasons


def test_a_search_with_a_host_begins_with_one_card(folder):
    path = folder(EXPERTS)
    rows = steelyard.plan(path, device="h100", memory="4GiB", host_memory="32GiB", search=True).layouts
    assert rows[0].cards == 1 and rows[0].offload and not any(row.offload for row in rows[1:])


def test_the_json_and_the_page_show_the_host(folder, tmp_path):
    flags = ["--device=h100", "--memory=4GiB", "--host-memory=32GiB", "--link-bandwidth=25GB/s", "--json"]
    result = CliRunner().invoke(plan_command, [str(folder(EXPERTS)), *flags, f"--html={tmp_path}/plan.html"])
    plan = json.loads(result.stdout)
    assert plan["host"].keys() == plan["ranks"][0].keys()
    assert plan["command"].endswith("--host-memory 32GiB --link-bandwidth 25GB/s")
    assert f"{plan['host']['weights']:,} bytes" in (tmp_path / "plan.html").read_text()


def test_the_text_states_what_it_assumes(folder, capsys):
    print_plan(steelyard.plan(folder(EXPERTS), **CARD))
    assert "80.0 GB/s   assumed" in (text := capsys.readouterr().out) and "expert_cache" in text and "hit rate" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"host_bandwidth": "80"}, "host-bandwidth is '80'"),
        ({"link_bandwidth": "32Gb/s"}, "a small b means bits"),
        ({"device": "cpu", "host_memory": "8GiB"}, "does not go with --device cpu"),
        ({"offload": "no"}, "True or False"),
        ({"offload": False, "host_memory": "8GiB"}, "does not go with --no-offload"),
    ],
)
def test_a_mistaken_setting_is_named(arguments, message):
    with pytest.raises(steelyard.Refused, match=message):
        Options.read(**arguments)


def test_a_server_gives_an_offloaded_model_a_small_batch(folder):
    options = Options.read(**CARD, batch=64)
    assert serving_batch(deployment_for(folder(EXPERTS), options), options) == 8


def test_a_server_empties_the_card_for_an_offloaded_model_and_shares_the_host():
    def listed(kernels, planned, on_host=0):
        source = SimpleNamespace(options=Options(), device=SimpleNamespace(is_integrated=False, kernels=kernels))
        return SimpleNamespace(source=source, planned_bytes=planned, budget=10, host_bytes=on_host, host_budget=30)

    small = listed(CudaRegistry(), 1)
    offloaded = listed(CudaRegistry(), 9, on_host=20)
    older, newer = listed(CpuRegistry(), 7), listed(CpuRegistry(), 6)
    assert must_leave(offloaded, [older, small, newer]) == [small, older]
    assert must_leave(small, [older, offloaded]) == []
    assert must_leave(older, [small, offloaded]) == [offloaded]
