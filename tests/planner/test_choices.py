"""What a refusal offers. The commands are run as they are written."""

import json
import random
import shlex
from collections import Counter

import pytest

import steelyard
from steelyard.backends.cuda import discovery
from steelyard.cli.plan import plan as plan_command
from steelyard.planner.cards import builtin_cards
from steelyard.planner.devices import find_device
from steelyard.planner.options import Options
from steelyard.server.listing import Source
from steelyard.units import parse_bytes, show_bytes
from support import command, nvml, tiny
from support.headers import config_only

LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}


@pytest.fixture
def planned(capsys):
    """Runs a `steelyard plan` command in this process, which must be admitted, and gives its JSON."""

    def run(line):
        program, subcommand, *arguments = shlex.split(line)
        assert (program, subcommand) == ("steelyard", "plan")
        assert plan_command.main([*arguments, "--json"], standalone_mode=False) == 0, line
        return json.loads(capsys.readouterr().out)

    return run


def test_every_choice_is_admitted_and_runs_on_a_card_as_it_is_sold(tmp_path, planned):
    wide = {"num_hidden_layers": 4, "hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
    folders = [
        config_only(tmp_path / "it's a $model; dense", "llama", **wide, max_position_embeddings=131072),
        config_only(tmp_path / "sparse", "mixtral", num_hidden_layers=4),
    ]
    rng = random.Random(0)
    offered = Counter()
    for _ in range(40):
        asked = {
            "device": rng.choice(["rtx-3060", "rtx-4060", "rtx-4090", "l4"]),
            "context": rng.choice([None, 100, 5000, 32768, 65536, 131072]),
            "batch": rng.choice([1, 1, 7, 300]),
            "kv_dtype": rng.choice([None, None, "int8"]),
            **rng.choice([{}, {}, {"tp": 2}, {"tp": 5}, {"pp": 2}, {"draft": "ngram"}]),
            **rng.choice([{}, {}, {"memory": "3GiB"}, {"reserve": "50%"}, {"cache_tokens": 1 << 20}, {"depth": 90}]),
        }
        refused = steelyard.plan(rng.choice(folders), **asked)
        assert (0 < len(refused.choices) <= 3) != refused.admitted, asked
        cards = [choice.cards for choice in refused.choices]
        assert cards == sorted(cards)
        assert len({choice.command for choice in refused.choices}) == len(cards)
        for choice in refused.choices:
            plan = planned(choice.command)
            assert (plan["runnable"], plan["cards"], plan["format"]) == (True, choice.cards, choice.format), asked
            assert plan["budget"] <= builtin_cards()[asked["device"]].memory
            assert plan["batch"] <= asked["batch"] and choice.summary
            offered.update(word for word in ("context", "cache in", "weights", "cards") if word in choice.summary)
    assert len(offered) == 4 and min(offered.values()) >= 3


def test_the_least_sacrifice_comes_first(tmp_path):
    folder = config_only(tmp_path, "llama", num_hidden_layers=8, max_position_embeddings=131072)  # 128 KiB a token
    refused = steelyard.plan(folder, device="rtx-4070", context="64k")
    shorter, smaller, more = refused.choices
    assert shorter.summary == f"a context of {refused.max_context // 1024 * 1024:,} tokens"
    assert (smaller.summary, more.summary) == ("the cache in int8", "2 cards (TP 2)")
    assert refused.suggestion == shorter.command


def test_a_smaller_cache_that_is_not_enough_alone_still_buys_context(tmp_path, planned):
    folder = config_only(tmp_path, "llama", num_hidden_layers=8, max_position_embeddings=131072)
    refused = steelyard.plan(folder, device="rtx-4060", context="128k", format="Q4_K_M", reserve="1GiB")
    shorter, smaller, _ = (planned(choice.command) for choice in refused.choices)
    assert (smaller["kv_dtype"], smaller["cards"], "--reserve 1GiB" in smaller["command"]) == ("int8", 1, True)
    assert smaller["context"] > 1.8 * shorter["context"]


@pytest.mark.slow
@pytest.mark.parametrize("card", ["h100", "rtx-4090"])
def test_a_70b_for_far_too_many_users_is_offered_real_cards_and_fewer_bits(card, tmp_path, planned):
    refused = steelyard.plan(config_only(tmp_path, "llama", **LLAMA_70B), device=card, context="128k", batch=256)
    plans = [planned(choice.command) for choice in refused.choices]
    assert [plan["format"] for plan in plans] == ["Q4_K_M", "BF16", "BF16"]
    assert plans[-1]["batch"] == 256
    assert all(plan["budget"] == builtin_cards()[card].memory for plan in plans)


@pytest.mark.parametrize(
    ("asked", "summary"),
    [
        ({"kv_dtype": "f32"}, "the cache in f16"),
        ({"tp": 5}, "one rank"),
        ({"draft": "it"}, "no draft"),
    ],
)
def test_a_setting_that_cannot_run_is_mended(asked, summary, tiny_folder, tmp_path, planned):
    if "draft" in asked:
        asked = {"draft": config_only(tmp_path, "no_such_family")}
    (choice,) = steelyard.plan(tiny_folder, device="cpu", **asked).choices
    assert (choice.summary, planned(choice.command)["runnable"]) == (summary, True)


def test_a_budget_that_is_too_small_is_raised_and_other_hardware_is_not_offered(tiny_folder, planned):
    (choice,) = steelyard.plan(tiny_folder, device="cpu", context=256, memory="1MiB").choices
    plan = planned(choice.command)
    assert 0 <= plan["budget"] - plan["ranks"][0]["total"] < 1 << 20 and "MiB" in choice.command


def test_only_the_gpus_of_this_machine_are_offered(tmp_path, monkeypatch, planned):
    folder = config_only(tmp_path, "llama", num_hidden_layers=8)  # 3.5 GiB
    monkeypatch.setattr(discovery, "find_spec", lambda name: True)
    monkeypatch.setattr("steelyard.planner.admission.find_spec", lambda name: True)
    gpus = [nvml.FakeGpu(f"GPU-{number}", free=3900 << 20) for number in range(2)]
    for count, last in ((1, "on the CPU"), (2, "2 cards (TP 2)")):
        nvml.install(monkeypatch, *gpus[:count])
        choices = steelyard.plan(folder, device="cuda", context=2048, offload=False).choices
        assert last in [choice.summary for choice in choices]
        assert max(choice.cards for choice in choices if "--device all" not in choice.command) == count
        if count == 2:
            assert [planned(each.command)["budget"] for each in choices if each.summary == last] == [3900 << 20]


@pytest.mark.slow
def test_the_commands_that_run_is_offered_generate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = tiny.save(tiny.build(**tiny.WIDE), tmp_path / "my model")
    memory = steelyard.plan(source, device="cpu", context=1024).ranks[0].total - (1 << 20)
    prompt = ["--prompt-ids", "1,2,3", "--max-tokens", "2"]
    refusal = command.steelyard(
        "run", source, "--device", "cpu", "--context", 1024, "--memory", memory, *prompt, status=1
    )
    lines = [shlex.split(line)[1:] for line in refusal.stderr.splitlines() if line.startswith("    steelyard")]
    assert [line[0] for line in lines].count("quantize") == 1 and len(lines) == 4
    for line in lines:
        command.steelyard(*line, *(prompt if line[0] == "run" else []))


@pytest.mark.parametrize("memory", ["1.3GiB", "2GB", "512MiB", "1234567891"])
def test_a_choice_spells_the_budget_as_it_was_typed(memory):
    assert (
        Options(memory=parse_bytes(memory, "memory")).command_line("plan", "m") == f"steelyard plan m --memory {memory}"
    )


def test_a_server_is_refused_for_the_one_context_that_its_cache_must_hold(tiny_folder):
    options = Options(device="cpu", context=4 << 20, batch=16, memory=1 << 30)
    alone = steelyard.plan(tiny_folder, device="cpu", context=4 << 20, memory="1GiB")
    with pytest.raises(steelyard.Refused, match=f"it needs {show_bytes(alone.ranks[0].kv_cache)}"):
        Source(str(tiny_folder), options, find_device(options)).admit()
