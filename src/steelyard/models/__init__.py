"""The families. Each is one file in this package, with a `Family` at its top level."""

import pkgutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from importlib import import_module

from steelyard.blocks.decoder import Decoder
from steelyard.errors import Refused
from steelyard.models.config import Config
from steelyard.models.drafts import BorrowingDraft
from steelyard.models.family import Family
from steelyard.models.gguf import Gguf

_TOWERS = (
    r"^(model\.)?(visual|vision_tower|vision_model|vision_embedder|embed_vision|audio_tower|embed_audio"
    r"|multi_modal_projector|mm_projector|connector)\."
)
_OUTER_KEYS = ("tie_word_embeddings", "eos_token_id", "dtype", "torch_dtype")  # these overrule the text model's
_WRAPPED = (
    ((r"^model\.", "model.language_model."),),
    (("^", "language_model."),),
    ((r"^model\.", "model.text_model."),),
)


def _discovered(hint: object = None) -> Iterator[Family]:
    """Each family, imported on demand. Importing all takes longer than a plan, so files named as `hint` go first."""
    names = sorted(module.name for module in pkgutil.iter_modules(__path__) if not module.ispkg)
    for name in sorted(names, key=lambda name: not (isinstance(hint, str) and hint.startswith(name))):
        module = import_module(f"{__name__}.{name}")
        yield from (value for value in vars(module).values() if type(value) is Family)


def families() -> list[Family]:
    by_type = {family.model_type: family for family in _discovered()}
    return [by_type[model_type] for model_type in sorted(by_type)]


def _find(config: Config, key: str, names: Callable[[Family], Iterable[str]]) -> Family:
    wanted = config.values.get(key)
    for family in _discovered(wanted):
        if isinstance(wanted, str) and wanted in names(family):
            return family
    known = ", ".join(dict.fromkeys(name for family in families() for name in names(family)))
    raise config.refuse(key, f"one that Steelyard knows: {known}")


def describe(config: Config) -> tuple[Decoder, Config]:
    """The model, and the config of its text model with the family's name and defaults filled in."""
    family = _find(config, "model_type", lambda family: (family.model_type, *family.also, *family.wrapped_in))
    wrapped = config.values["model_type"] in family.wrapped_in
    text = _text_config(config) if wrapped and config.has("text_config") else config
    for each in (config, text):
        _refuse_shared_keys(each, family)
    text = text.with_defaults(**family.defaults).with_values(model_type=family.model_type)
    decoder = family.describe(text)
    if config.yarn and not decoder.trace.ropes:
        raise Refused(f"{config.origin}: --yarn scales RoPE, and the family {family.model_type} has none")
    if wrapped:
        spellings = tuple(spelling + prefix for spelling in ((), *decoder.spellings) for prefix in ((), *_WRAPPED))
        decoder = replace(decoder, ignored=(*decoder.ignored, _TOWERS), spellings=spellings)
    return decoder, text.with_defaults(**config.values)  # settings for generation may be among the outer keys


def family_of(config: Config) -> Family:
    """The family of a described model."""
    return _find(config, "model_type", lambda family: (family.model_type,))


def describe_prediction_layer(config: Config) -> BorrowingDraft | None:
    """The layer with which a described model could draft for itself, if its family has one."""
    family = family_of(config)
    return family.prediction_layer(config) if family.prediction_layer else None


def _text_config(config: Config) -> Config:
    """The config of a multimodal model's text model, whose layers take no setting from the keys around it."""
    text = config.section("text_config").values
    outer = {key: config.values[key] for key in _OUTER_KEYS if config.has(key)}
    inherited = {key: config.values.get(key) for key in ("quantization_config", "quantization")}
    return replace(config, values={**inherited, "text_config": text, **text, **outer})


def _refuse_shared_keys(config: Config, family: Family) -> None:
    """Refuse the keys that `transformers` reads for every model, in its masks, caches and base config."""
    config.require("is_causal", True, "only causal attention is supported")
    if config.has("attention_chunk_size") and not family.attention_chunk_size:
        raise config.refuse("attention_chunk_size", "null: this family has no chunked attention")
    if config.has("configuration_files"):
        raise config.refuse("configuration_files", "left out: save the config that it stands for as config.json")
    if config.values.get("per_layer_config") and not family.per_layer_config:
        raise config.refuse("per_layer_config", "empty: the layers of this family share one config")


def translate_gguf(metadata: Config, embedding_rows: int | None) -> tuple[Config, Callable[[str], str]]:
    """A GGUF's config as `transformers` would have it, and its name for each weight."""
    key = "general.architecture"
    family = _find(metadata, key, lambda family: (dialect.architecture for dialect in family.dialects))
    dialect = next(dialect for dialect in family.dialects if dialect.architecture == metadata.values[key])
    return dialect.config(metadata, family.model_type, embedding_rows), dialect.stored_name


def gguf_dialect(config: Config) -> Gguf | None:
    """The GGUF dialect in which a described model is written."""
    family = _find(config, "model_type", lambda family: (family.model_type,))
    if family.gguf_as:
        return gguf_dialect(config.with_values(model_type=family.gguf_as))
    return next(iter(family.dialects), None)
