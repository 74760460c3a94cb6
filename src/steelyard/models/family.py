"""What a family's file declares."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from steelyard.blocks.decoder import Decoder
from steelyard.models.config import Config
from steelyard.models.drafts import BorrowingDraft
from steelyard.models.gguf import Gguf


@dataclass(frozen=True)
class Family:
    """One architecture: how a config describes it, and the names that it goes by."""

    model_type: str
    describe: Callable[[Config], Decoder]
    defaults: Mapping[str, Any]  # those of its config class in `transformers`
    gguf: Gguf | tuple[Gguf, ...] = ()
    also: tuple[str, ...] = ()  # other model types with the same code
    wrapped_in: tuple[str, ...] = ()  # multimodal model types that have it as their text model
    gguf_as: str | None = None  # the family whose GGUF architecture this one is written under
    prediction_layer: Callable[[Config], BorrowingDraft] | None = None  # the first, which a checkpoint may store
    is_encoder: bool = False  # it embeds or reranks, and has no logits
    per_layer_config: bool = False  # `describe` reads that key
    attention_chunk_size: bool = False  # and that one
    modelopt_by_amax: bool = False  # what its configs call ModelOpt's NVFP4 is in its experts alone, scaled by amax
    # With `defaults`, these give the shapes of a released model, at which `steelyard models` judges the family.
    example: Mapping[str, Any] = field(default_factory=dict)

    @property
    def dialects(self) -> tuple[Gguf, ...]:
        return self.gguf if isinstance(self.gguf, tuple) else (self.gguf,)
