"""A model that is loaded, with what requests need of it."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from steelyard.chat.layer import ChatLayer
from steelyard.engine.load import Prepared
from steelyard.engine.loaded import LoadedModel
from steelyard.engine.retrieval import Retriever
from steelyard.text.detokenizer import TokenBytes


class ServedModel:
    def __init__(self, name: str, prepared: Prepared, load: Callable[[Prepared], LoadedModel] = Prepared.load) -> None:
        self.name = name
        self.prepared = prepared
        self.text_processor = prepared.text_processor
        self.plan = prepared.admission.plan
        peaks = prepared.admission.peaks()  # before the load, which may leave a probe no room
        self._engine = load(prepared)
        self.core = self._engine.core
        self.context = self.core.limits.context
        self._roofline = prepared.admission.roofline(peaks)
        self.core.make_resident()  # now, and not in the middle of a reply
        # Where the checkpoint asks for no sampling of its own, the temperature is the APIs' default.
        defaults = self.text_processor.defaults
        self.chat = ChatLayer(
            self.text_processor, self.context, replace(defaults, temperature=defaults.temperature or 1.0)
        )

    def close(self) -> None:
        self._engine.close()
        self.chat.close()

    def ceiling(self, sequences: int, depth: float) -> float | None:
        if not self._roofline.peaks.bandwidth:
            return None
        seconds, _ = self._roofline.decode(-(-sequences // self.plan.dp), depth)
        return sequences / seconds

    @cached_property
    def retriever(self) -> Retriever:
        return Retriever(self.text_processor, self.core.program)

    @cached_property
    def every_token(self) -> TokenBytes:
        return self.text_processor.need_tokenizer("text").token_bytes(shown=None)
