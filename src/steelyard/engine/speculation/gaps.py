"""The gaps that a crowd leaves in the cache of a draft that cannot fill them later."""

from collections.abc import Sequence

from steelyard.engine.speculation.drafter import Proposal
from steelyard.scheduler.batch import Entry
from steelyard.scheduler.kv_cache import KVCache
from steelyard.scheduler.request import Request
from steelyard.spec.state import PAGE, pages_for


class Gaps:
    """The pages with rows that the target has run and the draft has not. A sequence that has one gets no drafts."""

    def __init__(self, cache: KVCache) -> None:
        self._cache = cache
        self._pages: set[int] = set()

    def record(self, entry: Entry, skipped: bool) -> None:
        """Note whether the draft runs an entry's rows. A page that it runs from the start loses any earlier gap."""
        span = entry.span
        if skipped:
            self._pages.update(span.block_table[span.start // PAGE :])
        else:
            self._pages.difference_update(span.block_table[pages_for(span.start) :])

    def of(self, request: Request) -> set[int]:
        return self._pages.intersection(request.block_table[: pages_for(request.num_computed_tokens)])

    def draftable(self, proposals: Sequence[Proposal]) -> list[Proposal]:
        """The proposals of sequences without gaps.

        The others' gaps leave the prefix cache, or a popular prefix would keep every later reply from its drafts.
        """
        whole = []
        for proposal in proposals:
            if gaps := self.of(proposal.request):
                self._cache.unpublish(proposal.request, gaps)
            else:
                whole.append(proposal)
        return whole
