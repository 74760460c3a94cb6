"""A draft that is a whole, smaller model with the target's tokens."""

from dataclasses import dataclass, replace

from steelyard.blocks.decoder import Decoder
from steelyard.spec.program import DRAFT, Pass, Trace
from steelyard.spec.recorder import Recorder
from steelyard.spec.state import PagedCache
from steelyard.spec.tree import rebuilt
from steelyard.spec.weights import Weight


@dataclass(frozen=True)
class SmallModel:
    """One more pass, which reads only the step table."""

    decoder: Decoder
    max_tokens = None
    reads_target = False
    reads_kv_cache = False

    def record(self, target: Decoder, rec: Recorder) -> Trace:
        decoder = rebuilt(self.decoder, (PagedCache, Weight), _on_the_targets_pages, {})
        return Trace((target.forward(rec).model, Pass(DRAFT, decoder.trace.ops)))


def _on_the_targets_pages(node: PagedCache | Weight) -> PagedCache | Weight:
    """A draft's cache is filled late, through the target's block table, so it keeps every position."""
    return replace(node, may_roll=False) if isinstance(node, PagedCache) else node
