import numpy as np
import pytest
import tokenizers
from text.samples import byte_level_metadata, from_folder, ggml, stream, texts
from tokenizers import decoders, normalizers, pre_tokenizers
from transformers import LlamaTokenizer, Qwen2Tokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter, generate_merges
from transformers.models.qwen3_5.tokenization_qwen3_5 import Qwen3_5Tokenizer

from steelyard.errors import Refused, Unreadable
from steelyard.text.gguf_writing import tokenizer_keys
from steelyard.text.load import from_gguf
from steelyard.text.tokenizer import Tokenizer

# As Mistral NeMo's tokenizer.json has it.
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BYTES_ONLY = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


@pytest.fixture(scope="module")
def trained():
    """Trained without any splitting, so its merges cross every boundary and a wrong split changes the ids."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer, backend.decoder = BYTES_ONLY, decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=1500, initial_alphabet=BYTES_ONLY.alphabet(), show_progress=False
    )
    backend.train_from_iterator(texts(1500, seed=1), trainer)
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    backend.add_tokens(["<think>"])
    return backend


def original_splitting(pre):
    if pre == "gpt-2":
        return normalizers.Sequence([]), pre_tokenizers.ByteLevel(add_prefix_space=False), False
    if pre in ("llama-bpe", "tekken"):
        pattern = TEKKEN if pre == "tekken" else TikTokenConverter().pattern
        split = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
        return normalizers.Sequence([]), pre_tokenizers.Sequence([split, BYTES_ONLY]), True
    backend = (Qwen3_5Tokenizer if pre == "qwen35" else Qwen2Tokenizer)().backend_tokenizer
    return backend.normalizer, backend.pre_tokenizer, False


@pytest.mark.parametrize("pre", ["gpt-2", "llama-bpe", "tekken", "qwen2", "deepseek-r1-qwen", "qwen35"])
def test_byte_level_ids_equal_the_original(trained, pre):
    original = tokenizers.Tokenizer.from_str(trained.to_str())
    original.normalizer, original.pre_tokenizer, original.model.ignore_merges = original_splitting(pre)
    tokenizer = from_gguf(byte_level_metadata(original, pre), "model.gguf")
    for text in texts(400, extra=["<|im_end|>", "<think>", "[PAD]"]):
        assert tokenizer.encode(text) == original.encode(text).ids, text


@pytest.mark.parametrize("pre", ["gpt-2", "llama-bpe", "tekken", "qwen2", "qwen35", None])
def test_a_splitting_is_written_by_its_name(trained, pre):
    original = tokenizers.Tokenizer.from_str(trained.to_str())
    if pre:
        original.normalizer, original.pre_tokenizer, original.model.ignore_merges = original_splitting(pre)
        assert tokenizer_keys(Tokenizer(original, None, [], "m"), 1600, [], "m")["tokenizer.ggml.pre"] == pre
    else:
        with pytest.raises(Refused, match="splits text as none of"):
            tokenizer_keys(Tokenizer(original, None, [], "m"), 1600, [], "m")


def test_sentencepiece_is_written_with_scores_that_give_its_merges(spm):
    vocabulary = {spm.id_to_piece(i): i for i in range(spm.vocab_size())}
    merges = generate_merges(vocabulary, {piece: spm.get_score(i) for piece, i in vocabulary.items()})
    original = LlamaTokenizer(vocabulary, merges, add_bos_token=True).backend_tokenizer
    keys = tokenizer_keys(Tokenizer(original, None, [2], "m", {"unk_token": "<unk>"}), len(vocabulary), [2], "m")
    assert [keys[f"tokenizer.ggml.{role}_token_id"] for role in ("unknown", "bos", "eos")] == [0, 1, 2]
    tokenizer = from_gguf(keys, "m")
    for text in texts(300):
        assert tokenizer.encode(text) == [1, *spm.encode(text)], text


def test_smollm_ids_equal_the_original(smollm_folder):
    original = tokenizers.Tokenizer.from_file(str(smollm_folder / "tokenizer.json"))
    tokenizer, from_json = from_gguf(byte_level_metadata(original, "smollm"), "model.gguf"), from_folder(smollm_folder)
    for text in texts(400, extra=["<|im_end|>"]):
        assert tokenizer.encode(text) == from_json.encode(text) == original.encode(text).ids, text


@pytest.mark.parametrize("has_scores", [True, False])
def test_sentencepiece_ids_equal_the_original(spm, spm_metadata, has_scores):
    if not has_scores:
        spm_metadata |= ggml(scores=np.full(spm.vocab_size(), -1000, np.float32))
    tokenizer = from_gguf(spm_metadata, "model.gguf")
    for text in ["", *texts(600)]:
        assert tokenizer.encode(text) == [1, *spm.encode(text)], text


def test_llama_2_prefixes_a_space_after_special_tokens(spm, spm_metadata):
    ids = from_gguf(spm_metadata, "model.gguf").encode("the</s><s>quick")
    assert ids == [1, *spm.encode("the"), 2, 1, *spm.encode("quick")]


@pytest.mark.parametrize(
    ("metadata", "add_prefix_space"),
    [({"tokenizer.chat_template": "{{ ' [INST] ' }}"}, True), (ggml(add_space_prefix=False), False)],
)
def test_other_space_conventions_equal_transformers(spm, spm_metadata, metadata, add_prefix_space):
    vocabulary = {spm.id_to_piece(i): i for i in range(spm.vocab_size())}
    merges = generate_merges(vocabulary, {piece: spm.get_score(i) for piece, i in vocabulary.items()})
    oracle = LlamaTokenizer(vocabulary, merges, legacy=False, add_prefix_space=add_prefix_space)
    tokenizer = from_gguf(spm_metadata | metadata | ggml(add_bos_token=False), "model.gguf")
    for text in texts(300, extra=["<s>", "</s>"]):
        assert tokenizer.encode(text) == oracle.encode(text, add_special_tokens=False), text


def test_one_bos(spm, spm_metadata):
    template = {"tokenizer.chat_template": "{{ bos_token + messages[0].content }}"}
    tokenizer = from_gguf(spm_metadata | template, "model.gguf")
    chat = tokenizer.encode_chat([{"role": "user", "content": "the"}])
    assert chat == tokenizer.encode("<s>the") == tokenizer.encode("the") == [1, *spm.encode("the")]


def test_bos_and_eos_flags(spm, spm_metadata):
    tokenizer = from_gguf(spm_metadata | ggml(add_bos_token=False, add_eos_token=True), "model.gguf")
    assert tokenizer.encode("the") == [*spm.encode("the"), 2]


def test_named_templates(spm, spm_metadata):
    templates = {"tokenizer.chat_template": "the", "tokenizer.chat_template.tool_use": "quick"}
    tokenizer = from_gguf(spm_metadata | templates | {"tokenizer.chat_templates": ["tool_use"]}, "model.gguf")
    assert tokenizer.encode_chat([{"role": "user", "content": ""}], tools=[{}]) == spm.encode("quick")


def test_end_ids_and_what_is_shown(trained):
    start, end, think = map(trained.token_to_id, ["<|im_start|>", "<|im_end|>", "<think>"])
    metadata = byte_level_metadata(trained, "qwen2") | ggml(eom_token_id=start)
    metadata["tokenizer.ggml.tokens"].append("</s>")  # an ordinary piece, as it is for Qwen
    metadata["tokenizer.ggml.token_type"] = np.append(metadata["tokenizer.ggml.token_type"], 1)
    tokenizer = from_gguf(metadata, "model.gguf")
    assert tokenizer.end_ids == {start, end}
    assert stream(tokenizer, [end, think, think + 1, think + 2]) == ["", "<think>", "", "</s>", ""]


@pytest.mark.parametrize("metadata", [{}, ggml(model="none"), ggml(model="no_vocab")])
def test_no_tokenizer(metadata):
    assert from_gguf(metadata, "model.gguf") is None


@pytest.mark.parametrize(
    ("fields", "error", "cause"),
    [
        ({"model": "rwkv"}, Refused, "model 'rwkv' is not supported"),
        ({"pre": "default"}, Refused, "pre 'default' is not supported"),
        ({"pre": None}, Refused, "pre is missing"),
        ({"model": np.arange(3)}, Unreadable, "model must be of type str"),
        ({"tokens": np.arange(3)}, Unreadable, "tokens must be an array of str"),
        ({"tokens": []}, Unreadable, "tokens is empty"),
        ({"token_type": np.ones(3, np.int32)}, Unreadable, "token_type has 3 entries"),
        ({"tokens": ["a"], "token_type": np.array([9])}, Unreadable, "unknown type 9"),
        ({"merges": None}, Unreadable, "merges must be an array"),
        ({"merges": ["ab"]}, Unreadable, "merge 'ab'"),
        ({"merges": ["z z"]}, Unreadable, "merge 'z z'"),
        ({"eos_token_id": 10**6}, Unreadable, "eos_token_id is 1000000"),
        ({"add_bos_token": "yes"}, Unreadable, "add_bos_token must be of type bool"),
    ],
)
def test_bad_metadata_is_named(trained, fields, error, cause):
    with pytest.raises(error, match=rf"^model\.gguf: .*{cause}") as caught:
        from_gguf(byte_level_metadata(trained, "qwen2") | ggml(**fields), "model.gguf")
    assert caught.type is error
