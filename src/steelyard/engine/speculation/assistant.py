"""The drafter for Gemma 4's assistants. `models/drafts/assistant.py` describes their passes."""

from collections.abc import Callable

from steelyard.backends.backend import Executor
from steelyard.backends.step import Span
from steelyard.engine.speculation.drafter import DraftToken, Proposal
from steelyard.engine.speculation.gaps import Gaps
from steelyard.engine.speculation.next_token import NextTokenDrafter
from steelyard.scheduler.batch import Batch
from steelyard.scheduler.kv_cache import KVCache
from steelyard.spec.program import DRAFT_CONTEXT, MODEL
from steelyard.spec.state import pages_for


class AssistantDrafter(NextTokenDrafter):
    """Runs every pass at the last position that the target has computed, whose keys it sees."""

    def __init__(self, executor: Executor, next_stamp: Callable[[], int], cache: KVCache) -> None:
        super().__init__(executor, next_stamp, Gaps(cache))
        self._cache = cache

    def _span(self, proposal: Proposal, last: DraftToken) -> Span:
        request = proposal.request
        end = request.num_computed_tokens
        span = Span([last.token], end - 1, request.block_table[: pages_for(end)], last.held)
        self._cache.show_windows(request, span)
        return span

    def follow(self, batch: Batch, crowded: bool) -> str:
        """It has no cache of its own, so a crowd leaves no gap."""
        return MODEL if crowded else DRAFT_CONTEXT
