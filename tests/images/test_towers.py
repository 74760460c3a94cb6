"""Images through the engine: against `transformers`, in the prefix cache, in batches, and in the plan."""

import copy
import shutil

import numpy as np
import peft
import pytest
import torch

import steelyard
from steelyard.api.options import read_request
from steelyard.spec.program import Offload
from support import command, tiny
from support.headers import edit_tensors
from support.oracle import BOUNDS
from support.seeing import FAMILIES, asking, picture

WIDE = picture(97, 41)
TALL = picture(30, 120, seed=1)


def reply(engine, messages):
    """Log-probabilities too, so that any change in what the model saw shows."""
    found = engine.generate(messages, max_tokens=4, temperature=0, logprobs=True)
    return found.token_ids, found.logprobs


@pytest.mark.parametrize("family", FAMILIES)
def test_prompts_and_logits_match_transformers(seeing, family, device):
    subject = seeing(family)
    messages = asking("Is ", WIDE, " more like this one, do you think? ", TALL, "Tell me.")
    inputs = subject.inputs(messages, [WIDE, TALL])
    expected = subject.logits(inputs)
    with steelyard.load(subject.folder, device=device, context=512, batch=2) as engine:
        ids = engine._layer.prompt_ids(read_request(messages, {}))
        assert ids == inputs["input_ids"][0].tolist()
        assert tiny.mean_kl(expected, engine.logits(messages)) < BOUNDS[device]
        assert tiny.mean_kl(expected, engine.logits(ids)) > 10 * BOUNDS["cpu"]


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_the_prefix_cache_knows_the_pixels_and_a_batch_changes_nothing(seeing, family):
    other = WIDE.copy()
    other.paste("red", (0, 0, 20, 20))
    question = "What does this picture show, in a word or two?"
    chats = [asking(image, question) for image in (WIDE, other, TALL)] + [asking("Hello"), asking("x" * 30, WIDE)]
    with steelyard.load(seeing(family).folder, device="cpu", context=256, batch=4) as engine:
        alone = []
        for chat in chats:
            engine.core.reset_prefix_cache()
            alone.append(reply(engine, chat))
        assert alone[0] != alone[1]
        engine.core.reset_prefix_cache()
        together = engine.generate(chats, max_tokens=4, temperature=0, logprobs=True)
        assert [(each.token_ids, each.logprobs) for each in together] == alone

        runs = engine.core.tower.runs
        assert [reply(engine, chat) for chat in chats[:3]] == alone[:3]
        reply(engine, [*chats[0], {"role": "assistant", "content": "A cat."}, *asking("Sure?")])
        assert engine.core.tower.runs == runs


def test_a_reply_goes_on_from_the_positions_of_its_image(seeing, fast_device):
    subject = seeing("qwen3_vl")
    messages = asking(WIDE, "Well?")
    expected = subject.model.generate(**subject.inputs(messages, [WIDE]), max_new_tokens=8, do_sample=False)
    with steelyard.load(subject.folder, device=fast_device, context=256, draft="ngram") as engine:
        assert engine.generate(messages, max_tokens=8, temperature=0).token_ids == expected[0, -8:].tolist()


def test_text_is_the_same_with_the_tower_and_cannot_spell_an_image(seeing):
    folder = seeing("qwen3_vl").folder
    replies = []
    for images in (True, False):
        with steelyard.load(folder, device="cpu", context=256, images=images) as engine:
            replies.append(reply(engine, asking("Say <|image_pad|>")))
            if images:
                prompt = engine.generate(asking("<|image_pad|>", picture(16, 16)), max_tokens=1).prompt_token_ids
                assert prompt.count(seeing("qwen3_vl").token_id) == 4
            else:
                with pytest.raises(steelyard.Refused, match="--no-images"):
                    reply(engine, asking(WIDE))
    assert replies[0] == replies[1]


@pytest.mark.parametrize("family", ["qwen3_vl", "mistral3"])
def test_an_image_is_scaled_to_the_planned_tokens(seeing, family):
    subject = seeing(family)
    with steelyard.load(subject.folder, device="cpu", context=256, image_tokens=6) as engine:
        for size in ((300, 200), (900, 9), (7, 3), (1, 1)):
            prompt = engine.generate(asking(picture(*size)), max_tokens=1).prompt_token_ids
            assert 1 <= prompt.count(subject.token_id) <= 6


def test_the_tower_is_a_line_of_the_plan_and_gives_way(seeing):
    subject = seeing("gemma3")

    def plan(**more):
        return steelyard.plan(subject.folder, **{"device": "cpu", "context": 256} | more)

    tower = sum(each.nbytes for name, each in subject.model.named_parameters() if "language" not in name)
    (rank,) = plan().ranks
    (alone,) = plan(images=False).ranks
    assert (plan().images_refused, plan().tile_tokens, alone.vision) == (None, 49, 0)
    assert rank.vision > tower and rank.weights == alone.weights
    assert steelyard.plan(seeing("idefics3").folder, device="cpu").image_tokens == (3 * 3 + 1) * 16
    tight = plan(memory=rank.total - 1)
    assert tight.admitted and tight.ranks == [alone] and "images are off" in tight.notes[-1]
    assert plan(device="h100").images_refused is None
    assert "one rank" in plan(pp=2).images_refused


def test_a_tower_that_is_not_whole_leaves_the_text_model(seeing, tmp_path):
    folder = shutil.copytree(seeing("mistral3").folder, tmp_path / "model")
    edit_tensors(folder, lambda tensors: tensors.pop(next(name for name in tensors if "ln_pre" in name)))
    plan = steelyard.plan(folder, device="cpu")
    assert plan.admitted and "1 missing tensor: vision_tower.ln_pre.weight" in plan.images_refused


@pytest.mark.filterwarnings("ignore:the card is full")
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_layers_on_the_cpu_get_the_rows_and_positions_of_an_image(seeing, family, fast_device):
    subject = seeing(family)
    with steelyard.load(subject.folder, device=fast_device, context=256, offload=Offload(layers=2)) as engine:
        for messages, images in ((asking(WIDE, "Well?"), [WIDE]), (asking("Is ", TALL, " taller?"), [TALL])):
            expected = subject.logits(subject.inputs(messages, images))
            assert tiny.mean_kl(expected, engine.logits(messages)) < BOUNDS[fast_device]


def test_an_adapter_of_the_text_model_applies_to_an_images_rows_too(seeing, tmp_path, fast_device):
    subject = copy.deepcopy(seeing("qwen3_5"))
    config = peft.LoraConfig(r=8, target_modules=r".*language_model.*\.(q|v|down)_proj", init_lora_weights=False)
    messages = asking(WIDE, "Well?")
    inputs = subject.inputs(messages, [WIDE])
    base = subject.logits(inputs)
    torch.manual_seed(0)
    peft.get_peft_model(subject.model, config).requires_grad_(False).save_pretrained(tmp_path)
    with steelyard.load(subject.folder, device=fast_device, context=256, adapter=tmp_path) as engine:
        found = engine.logits(messages)
    assert tiny.mean_kl(subject.logits(inputs), found) < BOUNDS[fast_device] < tiny.mean_kl(base, found) / 4


def test_an_offloaded_model_keeps_its_tower_in_host_memory(seeing):
    def plan(**more):
        return steelyard.plan(seeing("qwen3_vl").folder, device="h100", context=64, host_memory="8GiB", **more)

    (whole,) = plan(images=False).ranks
    assert plan(memory=whole.total).offload is None and "does not fit" in plan(memory=whole.total).images_refused
    tight = plan(memory=whole.total - whole.weights // 6)
    assert tight.offload.cpu_layers and tight.images_refused is None
    assert tight.host.vision and not tight.ranks[0].vision


def test_check_lists_a_tower_as_unused_only_if_it_cannot_run(seeing, tmp_path):
    for family in FAMILIES:
        assert [name for name in steelyard.check(seeing(family).folder).unused if "ngram" not in name] == []
    folder = shutil.copytree(seeing("gemma3").folder, tmp_path / "model")
    (folder / "preprocessor_config.json").unlink()
    check = steelyard.check(folder)
    assert check.ok and check.unused_bytes and "preprocessor_config.json is missing" in check.notes[-1]


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.alone])])
def test_run_takes_an_image_and_the_audit_is_clean(seeing, tmp_path, device):
    folder = seeing("qwen3_vl").folder
    WIDE.save(tmp_path / "wide.png")
    flags = f"--device={device}", "--context=128", "--json"
    ran = command.steelyard("run", folder, "Well?", "--image", tmp_path / "wide.png", "--max-tokens=1", *flags).json
    assert np.count_nonzero(np.equal(ran["prompt_token_ids"], seeing("qwen3_vl").token_id)) == 5 * 12
    lines = {line["name"]: line for line in command.steelyard("audit", folder, *flags).json["lines"]}
    assert lines["vision"]["measured_bytes"] == pytest.approx(lines["vision"]["planned_bytes"], abs=65536)


def test_a_prediction_layer_drafts_beside_the_tower_and_changes_no_token(seeing, tmp_path, fast_device):
    def add_layer(tensors):
        last = {name.partition("layers.2.")[2]: each for name, each in tensors.items() if "layers.2." in name}
        tensors |= {f"mtp.layers.0.{name}": each.clone() for name, each in last.items()}
        for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            tensors[f"mtp.{name}.weight"] = last["input_layernorm.weight"].clone()
        tensors["mtp.fc.weight"] = last["self_attn.o_proj.weight"].clone()

    folder = shutil.copytree(seeing("qwen3_5").folder, tmp_path / "model")
    edit_tensors(folder, add_layer)
    replies = []
    for draft in ("off", "mtp"):
        with steelyard.load(folder, device=fast_device, context=256, draft=draft) as engine:
            replies.append(engine.generate(asking(WIDE, "Well?"), max_tokens=12, temperature=0))
    assert replies[0].token_ids == replies[1].token_ids and replies[1].draft
