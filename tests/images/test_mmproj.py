"""Towers in `mmproj` files, as llama.cpp's converter writes them: beside a local GGUF, and in a hub's repository."""

import json
import shutil

import gguf
import pytest
import tokenizers

import steelyard
from support import command, converter, hub, tiny
from support.headers import edit_config, edit_tensors
from support.locks import locked
from support.oracle import BOUNDS, QUANTIZED_BOUND
from support.seeing import FAMILIES, TEXT, asking, picture

pytestmark = [pytest.mark.slow, pytest.mark.nightly]

PHOTO = picture(97, 61)
MESSAGES = asking("Is ", PHOTO, " a cat?")
MODEL = "tiny-F32.gguf"
MMPROJ = "mmproj-F32.gguf"


def as_released(folder):
    """The converter wants a token for each row, and the names of released checkpoints."""

    def wrap_tower(tensors):
        for name in list(tensors):
            tensors[name.replace("vision_tower.", "vision_tower.vision_model.")] = tensors.pop(name)

    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(
        [f"z{chr(0x100 + number)}" for number in range(TEXT["vocab_size"] - tokenizer.get_vocab_size())]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "merges.txt").write_text("z \u0100")  # a GGUF must have one
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] == "gemma3":
        edit_tensors(folder, wrap_tower)
    if config["model_type"] == "idefics3":
        edit_config(folder, text_config=config["text_config"] | {"architectures": ["VLlama3ForCausalLM"]})
    if config["model_type"] == "gemma4_unified":
        edit_config(folder, audio_config={"audio_embed_dim": 8})
    path = folder / "config.json"
    path.write_text(path.read_text().replace("indexed_attention", "full_attention"))
    return folder


@pytest.fixture(scope="module")
def converted(seeing, shared_folder):
    """A folder for each family, with its model and its tower."""
    root = shared_folder / "mmproj"
    with locked(shared_folder / "mmproj.lock"):
        if not root.exists():
            jobs = [[root / "gemma4.source", root / "Q8_0.gguf", "--outtype=q8_0", "--mmproj"]]
            for family in FAMILIES:
                source = as_released(shutil.copytree(seeing(family).folder, root / f"{family}.source"))
                (root / family).mkdir()
                no_draft = ["--no-nextn"] if family in ("qwen3_5", "qwen4_exp") else []
                jobs.append([source, root / family / MODEL, "--outtype=f32", *no_draft])
                jobs.append([source, root / family / MMPROJ, "--outtype=f32", "--mmproj"])
            converter.convert_seeing(jobs)
    return root


def divergence(subject, model, device, **options):
    """A GGUF does not state the most tokens of an image, so the tiny processor's is given."""
    tokens = 64 if subject.family.startswith("qwen") else 70
    with steelyard.load(model, device=device, context=256, image_tokens=tokens, **options) as engine:
        return tiny.mean_kl(subject.logits(subject.inputs(MESSAGES, [PHOTO])), engine.logits(MESSAGES))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_converted_model_finds_its_tower_and_matches_transformers(seeing, converted, family):
    assert divergence(seeing(family), converted / family / MODEL, "reference") < BOUNDS["reference"]


def test_a_quantized_tower_is_named_by_its_path(seeing, converted, fast_device):
    mmproj = converted / "Q8_0.gguf"
    assert any(each.tensor_type.name == "Q8_0" and "attn_q" in each.name for each in gguf.GGUFReader(mmproj).tensors)
    assert divergence(seeing("gemma4"), converted / "gemma4" / MODEL, fast_device, mmproj=mmproj) < QUANTIZED_BOUND


def test_gemma_3_as_it_was_first_converted(seeing, converted, tmp_path):
    """The MLP's matrices had each other's names, and the vocabulary lacked the image's token."""

    def copy(name, rename=str, respell=str):
        reader = gguf.GGUFReader(converted / "gemma3" / name)
        writer = gguf.GGUFWriter(tmp_path / name, reader.fields["general.architecture"].contents())
        for key, field in list(reader.fields.items())[4:]:  # after the counts and the architecture
            value = list(map(respell, field.contents())) if key == "tokenizer.ggml.tokens" else field.contents()
            writer.add_key_value(key, value, field.types[0], field.types[-1] if field.types[1:] else None)
        for tensor in reader.tensors:
            writer.add_tensor(rename(tensor.name), tensor.data)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    copy(MMPROJ, rename=lambda name: name.replace("_up", "_down") if "_up" in name else name.replace("_down", "_up"))
    copy(MODEL, respell=lambda token: token.replace("<image_soft_token>", "<pad>"))
    assert divergence(seeing("gemma3"), tmp_path / MODEL, "reference") < BOUNDS["reference"]


def test_another_models_tower_is_never_taken(converted, tmp_path):
    def plan(**options):
        return steelyard.plan(tmp_path / MODEL, device="cpu", context=256, **options)

    shutil.copy(converted / "qwen3_vl" / MODEL, tmp_path)
    assert "--mmproj" in plan().images_refused
    for family, reason in (("gemma3", "of another model"), ("qwen3_5", "n_deepstack_layers")):
        shutil.copy(converted / family / MMPROJ, tmp_path)
        assert plan().admitted and reason in plan().images_refused and "images are off" in plan().notes[-1]
        with pytest.raises(steelyard.Refused, match=reason):
            plan(mmproj=tmp_path / MMPROJ)

    own = shutil.copy(converted / "qwen3_vl" / MMPROJ, tmp_path)
    assert plan().images_refused is None and MMPROJ in plan().notes[-1]
    assert MMPROJ in steelyard.check(tmp_path / MODEL).notes[-1]
    shutil.copy(tmp_path / MODEL, tmp_path / "other-F32.gguf")
    assert "several models" in plan().images_refused
    named = shutil.move(own, tmp_path / "mmproj-Tiny-f32.gguf")
    assert plan().images_refused is None
    named.write_bytes(named.read_bytes()[:-99])
    assert plan().admitted and "truncated" in plan().images_refused


def test_a_repositorys_tower_is_planned_pulled_and_removed_with_its_model(converted, tmp_path):
    folder = shutil.copytree(converted / "gemma4", tmp_path / "repository")
    shutil.copy(converted / "Q8_0.gguf", folder / "mmproj-Q8_0.gguf")
    PHOTO.save(tmp_path / "photo.png")
    with hub.serving({"org/seeing": folder}) as server:
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_CACHE": str(tmp_path / "hub")}
        env["XDG_CACHE_HOME"] = str(tmp_path)

        def steelyard_(verb, *arguments, offline="0"):
            return command.steelyard(
                verb, "org/seeing:F32", *arguments, "--json", env=env | {"HF_HUB_OFFLINE": offline}
            )

        def downloaded():
            return {path.name for path in (tmp_path / "hub").rglob("*.gguf")}

        flags = "--device=cpu", "--context=512"
        steelyard_("pull", *flags, "--no-images")
        assert downloaded() == {MODEL}
        assert "not downloaded" in steelyard_("plan", *flags, offline="1").json["images_refused"]
        steelyard_("pull", *flags)
        assert downloaded() == {MODEL, "mmproj-Q8_0.gguf"}
        ran = steelyard_("run", "Well?", "--image", tmp_path / "photo.png", "--max-tokens=1", *flags, offline="1")
        assert len(ran.json["prompt_token_ids"]) > 100
        steelyard_("rm", "--yes")
        assert not downloaded()
