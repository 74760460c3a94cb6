"""How byte-level BPE splits text before it merges, by the names that a GGUF stores instead of the rules."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    """What the original tokenizer.json says and a GGUF leaves out."""

    patterns: tuple[str, ...]  # for Oniguruma; applied in turn, each to the pieces of the one before
    nfc: bool = False  # Unicode's composition comes first
    ignore_merges: bool = False  # a piece that is itself a token skips the merges
    adds_bos: bool = False  # for files without `add_bos_token`


def _any(*alternatives: str) -> str:
    return "|".join(alternatives)


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_WORD = _LEAD + r"\p{L}+"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_SIGNS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SIGNS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = _any(_CONTRACTION, _WORD, _THREE_DIGITS, _SIGNS, _SPACES)
_QWEN2 = _any(_CONTRACTION, _WORD, _DIGIT, _SIGNS, _SPACES)
_QWEN35 = _any(_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES)
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_TEKKEN = _any(*_CASED_WORDS, _DIGIT, _SIGNS_AND_SLASHES, _SPACES)
_GPT4O = _any(*(f"{word}{_CONTRACTION}?" for word in _CASED_WORDS), _THREE_DIGITS, _SIGNS_AND_SLASHES, _SPACES)
_UPPER_NOT_HAN = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER_NOT_HAN = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_KIMI_WORDS = (f"{_LEAD}{_UPPER_NOT_HAN}*{_LOWER_NOT_HAN}+", f"{_LEAD}{_UPPER_NOT_HAN}+{_LOWER_NOT_HAN}*")
_KIMI = _any(r"\p{Han}+", *(f"{word}{_CONTRACTION}?" for word in _KIMI_WORDS), _THREE_DIGITS, _SIGNS, _SPACES)
_SEED = _any(_CONTRACTION, _WORD, _DIGIT, r" ?[^\s\p{L}\p{N}\r\n]+", _SPACES)
_MINICPM5 = _any(_CONTRACTION, _WORD, r"\p{N}+", _SIGNS, _SPACES)
_BLOOM = r" ?[^(\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"

TRAILING_SPACES = r"(?<!\s)\s+$"  # as `\s+$`, on which a run of spaces takes the square of its length
_DEEPSEEK_SCRIPTS = r"[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_LETTERS = (  # those that have a case, with a few exceptions
    r"A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373"
    r"\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f"
    r"\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77"
    r"\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d"
    r"\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4"
    r"\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139"
    r"\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d"
    r"\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a"
    r"\uff41-\uff5a\x{10400}-\x{1044f}\x{104b0}-\x{104d3}\x{104d8}-\x{104fb}\x{10c80}-\x{10cb2}\x{10cc0}-\x{10cf2}"
    r"\x{118a0}-\x{118df}\x{1e900}-\x{1e943}"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[{_DEEPSEEK_LETTERS}]+",
    r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    TRAILING_SPACES,
    _DEEPSEEK_SCRIPTS,
    r"\p{N}+",
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, _DIGIT)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    r"[\u4e00-\u9fa5\u3040-\u30ff]+",
    _any(r"[!-/:-@\[-`{-~][A-Za-z]+", r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+", r" ?[\p{P}\p{S}]+[\r\n]*", _SPACES),
)

# Keyed by `tokenizer.ggml.pre`. Of several that fit a tokenizer, the first is the one that is written.
PRE_TOKENIZERS = {
    name: pre_tokenizer
    for names, pre_tokenizer in [
        (
            "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4",
            PreTokenizer((_GPT2,)),
        ),
        ("smollm starcoder refact command-r codeshell exaone minerva-7b mellum2", PreTokenizer((_DIGIT, _GPT2))),
        (
            "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2",
            PreTokenizer((_LLAMA3,), ignore_merges=True, adds_bos=True),
        ),
        ("smaug-bpe glm4 glm5", PreTokenizer((_LLAMA3,), ignore_merges=True)),
        ("dbrx chatglm-bpe", PreTokenizer((_LLAMA3,))),
        ("tekken pixtral", PreTokenizer((_TEKKEN,), ignore_merges=True, adds_bos=True)),
        ("qwen2 deepseek-r1-qwen", PreTokenizer((_QWEN2,), nfc=True)),
        ("stablelm2 megrez kormo f2llmv2 domyn-edge hunyuan solar-open grok-2", PreTokenizer((_QWEN2,))),
        ("bailingmoe bailingmoe2 llada-moe", PreTokenizer((_QWEN2,))),
        ("laguna", PreTokenizer((r"[^\n]+|\n+", _QWEN2))),
        ("qwen35", PreTokenizer((_QWEN35,), nfc=True)),
        ("gpt-4o llama4 kanana2 talkie minimax-m2", PreTokenizer((_GPT4O,))),
        ("inkling2", PreTokenizer((_GPT4O,), ignore_merges=True)),
        ("kimi-k2", PreTokenizer((_KIMI,), ignore_merges=True)),
        ("deepseek-llm", PreTokenizer(_DEEPSEEK_LLM)),
        ("deepseek-coder", PreTokenizer(_DEEPSEEK_CODER)),
        ("deepseek-v3 hunyuan-dense joyai-llm", PreTokenizer(_DEEPSEEK_V3)),
        ("seed-coder", PreTokenizer((_SEED,))),
        ("minicpm5", PreTokenizer((_THREE_DIGITS, _MINICPM5), ignore_merges=True)),
        ("ufakzeka", PreTokenizer((_any(_WORD, _DIGIT, _SIGNS, _SPACES),))),
        ("bloom poro-chat gpt3-finnish", PreTokenizer((_BLOOM,))),
        ("viking", PreTokenizer((_BLOOM, _DIGIT))),
        ("falcon", PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"))),
        ("default", PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"))),
    ]
    for name in names.split()
}
