"""What else a plan can be asked: other layouts, other formats, other devices, and with less to go on."""

import json
import shlex

import pytest

import steelyard
from support import command, tiny
from support.headers import config_only

GIB = 1 << 30


def test_a_config_alone_or_with_an_index_is_planned_and_says_so(tmp_path):
    tiny.save(tiny.build(), tmp_path, max_shard_size="200KB")
    anchored = steelyard.plan(tmp_path, device="h100")
    assert (anchored.weights_anchored, anchored.basis["weights"]) == (True, "anchored")
    for removed, joins in (("*.safetensors", True), ("*.index.json", False)):
        for path in tmp_path.glob(removed):
            path.unlink()
        plan = steelyard.plan(tmp_path, device="h100")
        assert (plan.admitted, plan.weights_anchored, plan.basis["weights"]) == (True, False, "derived")
        assert (plan.stored_bytes, plan.ranks) == (anchored.stored_bytes, anchored.ranks)
        assert "not anchored" in plan.notes[0]
        assert steelyard.check(tmp_path).ok == joins
        with pytest.raises(steelyard.Refused, match="holds no weights"):
            steelyard.load(tmp_path, device="cpu")


def test_an_index_alone_is_still_joined_by_name(tmp_path):
    config_only(tmp_path, "llama", num_hidden_layers=1)
    (tmp_path / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"model.norm.weight": "a", "x": "a"}})
    )
    check = steelyard.check(tmp_path)
    assert ("lm_head.weight" in check.missing, check.unexpected) == (True, ["x"])
    assert not steelyard.plan(tmp_path, device="h100").admitted


def test_search_lists_what_fits_fewest_cards_first(tmp_path):
    folder = config_only(tmp_path, "mixtral", num_hidden_layers=8)  # 22 GiB
    asked = {"device": "h100", "memory": "10.5GiB", "context": 4096}
    best = steelyard.plan(folder, search=True, **asked)
    cards = [layout.cards for layout in best.layouts]
    assert (best.cards, cards[0], cards == sorted(cards)) == (3, 3, True)
    assert {(4, 1, 1), (4, 1, 4), (2, 2, 1), (1, 4, 1)} <= {(each.tp, each.pp, each.ep) for each in best.layouts}
    for layout in best.layouts[:4]:
        alone = steelyard.plan(folder, tp=layout.tp, pp=layout.pp, ep=layout.ep, **asked)
        assert (alone.admitted, alone.ranks, alone.ceiling) == (True, layout.ranks, layout.ceiling)
    assert not any(steelyard.plan(folder, **asked | two).admitted for two in ({"tp": 2}, {"pp": 2}))
    hopeless = steelyard.plan(folder, search=True, **asked | {"memory": "100MiB"})
    assert (hopeless.admitted, hopeless.layouts) == (False, [])


def test_a_model_too_large_for_one_card_is_offered_more(tmp_path):
    refused = steelyard.plan(config_only(tmp_path, "mixtral"), device="h100", context=4096)
    assert refused.reasons[0].startswith("weights is short by")
    assert command.steelyard(*shlex.split(refused.choices[-1].command)[1:], "--json").json["cards"] == 2


def test_a_card_that_is_sold_in_two_sizes_is_not_guessed(tiny_folder):
    with pytest.raises(steelyard.Refused, match=r"did you mean rtx-4060-ti-8gb or rtx-4060-ti-16gb\?"):
        steelyard.plan(tiny_folder, device="RTX 4060 Ti")


# Bits a weight of Llama 3.1 8B, from the table in llama.cpp's tools/quantize/README.md.
@pytest.mark.parametrize(
    ("mix", "bits"),
    [
        ("Q3_K_S", 3.6429),
        ("Q3_K_M", 3.9960),
        ("Q3_K_L", 4.2979),
        ("q4_k_s", 4.6672),
        ("Q4_K_M", 4.8944),
        ("Q5_K_S", 5.5704),
        ("Q5_K_M", 5.7036),
    ],
)
def test_a_mix_has_the_size_that_llama_quantize_gives_it(mix, bits, tmp_path):
    folder = config_only(tmp_path, "llama", intermediate_size=14336, num_key_value_heads=8, vocab_size=128256)
    parameters = 8_030_261_248
    plan = steelyard.plan(folder, device="h100", format=mix)
    assert (plan.format, round(8 * plan.stored_bytes / parameters, 4)) == (mix.upper(), bits)


def test_a_reserve_is_held_back_from_the_budget(tiny_folder):
    budgets = [steelyard.plan(tiny_folder, device="h100", memory="10GiB", reserve=r).budget for r in ("1GiB", "10%", 0)]
    assert budgets == [9 * GIB, 9 * GIB, 10 * GIB]
    with pytest.raises(steelyard.Refused, match="leaves nothing"):
        steelyard.plan(tiny_folder, device="h100", reserve="1TiB")


@pytest.mark.parametrize(("format", "stored_bytes"), [("Q4_K_M", 103_668_480), ("q8_0", 143_025_408)])
def test_what_if_gives_the_size_of_llama_quantizes_file(format, stored_bytes, tmp_path):
    """SmolLM2-135M, whose rows are mostly not whole K-quant blocks."""
    shape = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    config_only(tmp_path, "llama", **shape, num_hidden_layers=30, vocab_size=49152, tie_word_embeddings=True)
    plan = steelyard.plan(tmp_path, device="h100", format=format)
    assert (plan.ranks[0].weights, plan.basis["weights"], plan.weights_anchored) == (stored_bytes, "estimated", False)


def test_a_users_own_devices(tiny_folder, tmp_path):
    path = tmp_path / "fleet.toml"
    path.write_text('[old]\nmemory = "2 GiB"\n[h100]\nmemory = "3 GiB"\ncuda_capability = "9.0"')
    old, new = (steelyard.plan(tiny_folder, devices=path, device=name) for name in ("old", "H100"))
    assert (old.budget, old.admitted, old.runnable, old.basis["runtime"]) == (2 * GIB, True, False, "estimated")
    assert (new.budget, new.runnable) == (3 * GIB, True)
    with pytest.raises(steelyard.Refused, match="old, h100"):
        steelyard.plan(tiny_folder, device=path)
