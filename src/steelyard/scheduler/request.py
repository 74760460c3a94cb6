"""One sequence, as the scheduler sees it."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from steelyard.backends.step import ImageTile
from steelyard.scheduler.pages import prefix_digests, root_digest
from steelyard.spec.state import PAGE


@dataclass(eq=False)
class Request:
    """A sequence's tokens, its limits, and what it holds of the KV cache."""

    tokens: list[int]  # the prompt, then each token that the engine has verified
    max_tokens: int  # 0 only computes the prompt
    needs_history: bool = False  # sampling reads every earlier token, so it has to wait for the step before
    masked: bool = False  # sampling may use masks, and a step has room for only one mask for each sequence
    reads_prompt_rows: bool = False  # the engine runs the head over each chunk of the prompt, before the next step
    indivisible: bool = False  # all of its prompt runs in one step, and none of it comes from the prefix cache
    second_type_from: int = 0  # as in `Span`
    adapter: int = 0  # as in `Span`; requests share no cached page unless it is equal
    images: Sequence[ImageTile] = ()  # as in `Span`
    pause_at: int | None = None  # no position from here on is computed, until this changes
    cache_salt: bytes = b""  # requests share cached pages and state snapshots only where it is equal
    branch_points: Sequence[int] = ()  # positions at which later prompts are likely to part from its prompt
    branch_tokens: Collection[int] = ()  # ids at which they are likely to part from its reply
    group: Hashable = field(default_factory=object)  # equal among the sequences of one API request
    group_size: int = 1  # the number of sequences in the group, submitted yet or not
    client: Hashable = None  # equal among the requests of one API key

    # Progress
    prompt_length: int = field(init=False)
    last_position: int = field(init=False)  # that it may ever compute. The last token of a reply is not computed
    num_computed_tokens: int = field(init=False, default=0)  # leading tokens whose keys and values are committed
    blocked: bool = field(init=False, default=False)  # its last token may not run yet; see `Scheduler.block`
    stops_overlap: bool = field(init=False, default=False)  # no step is launched while its last token is in flight
    preempted: bool = field(init=False, default=False)  # at least once
    cancelled: bool = field(init=False, default=False)  # set by `Scheduler.cancel`, from any thread
    finish_reason: str | None = field(init=False, default=None)

    # Its slot and its pages
    owner: int = field(init=False, default=0)  # its stamp while it holds a slot, a new one each time; otherwise 0
    block_table: list[int] = field(init=False, default_factory=list)
    num_cached_tokens: int = field(init=False, default=0)  # tokens of the prompt that came from the prefix cache
    matched_pages: int = field(init=False, default=0)  # the longest match in the prefix cache, resumable or not
    reply_branches: list[int] = field(init=False, default_factory=list)  # its reply's first pages with a branch token
    searched_pages: int = field(init=False, default=0)  # leading pages that were searched for those
    long_rope: bool = field(init=False, default=False)  # it takes LongRoPE's long factors
    short_until: int | None = field(init=False, default=None)  # the position from which it needs the long factors
    _digests: list[bytes] = field(init=False, default_factory=list)

    # Fair turns
    size: tuple[int, int] = field(init=False, default=(0, 0))  # the classes of its group's size and its prompt's length
    branches: list[tuple[Hashable, ...]] = field(init=False, default_factory=list)  # its ancestors in the fair queue
    admission: int = field(init=False, default=0)  # the number of admissions before its latest one
    admitted_length: int = field(init=False, default=0)  # the length of `tokens` at that admission
    passed_over: int | None = field(init=False, default=None)  # the first admission that it lacked the pages for

    # Speculation
    num_draft_computed_tokens: int = field(init=False, default=0)  # in a draft model's cache, if past a whole page
    drafts_from: int = field(init=False, default=0)  # it gets no room for draft tokens until it is this long

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.last_position = self.prompt_length + (self.max_tokens or 1) - 2

    @property
    def samples_singly(self) -> bool:
        """Whether the positions of its draft tokens are sampled one at a time, after the step that computes them."""
        return self.needs_history or self.masked

    @property
    def num_runnable_tokens(self) -> int:
        """Number of known tokens that could be computed now."""
        end = len(self.tokens) - self.blocked
        if self.pause_at is not None:
            end = min(end, self.pause_at)
        return end - self.num_computed_tokens

    def room_from(self, position: int) -> int:
        """Number of positions that it may compute from this one on: the one test of whether a token still fits."""
        end = self.last_position + 1
        if self.pause_at is not None:
            end = min(end, self.pause_at)
        if self.short_until is not None:
            end = min(end, self.short_until)
        if self.blocked:
            end = min(end, len(self.tokens) - 1)
        return end - position if end > position else 0

    @property
    def is_at_max_tokens(self) -> bool:
        return 0 < self.max_tokens == len(self.tokens) - self.prompt_length

    @property
    def may_grow(self) -> bool:
        """Whether it may come to need another page."""
        return len(self.block_table) * PAGE <= self.last_position

    @property
    def has_unread_rows(self) -> bool:
        """Whether the engine still needs its prompt's rows, so that no prefix hit may skip them."""
        return self.reads_prompt_rows and len(self.tokens) == self.prompt_length

    @property
    def reusable_pages(self) -> int:
        """Number of leading pages that it may take from the prefix cache. Its last token must run, for its logits."""
        return 0 if self.has_unread_rows or self.indivisible else (len(self.tokens) - 1) // PAGE

    @property
    def prompt_pages(self) -> int:
        """Number of pages that a later request with the same prompt could reuse."""
        return (self.prompt_length - 1) // PAGE

    def digest(self, page: int) -> bytes:
        """The hash that names one of its full pages in the prefix cache."""
        known = len(self._digests)
        if page >= known:
            previous = self._digests[-1] if known else root_digest(self.cache_salt, self.long_rope, self.adapter)
            # The page in which a tile starts, and so every later one, is named by its pixels too.
            starts = {tile.start // PAGE for tile in self.images if known < tile.start // PAGE <= page}
            for first, end in pairwise([known, *sorted(starts), page + 1]):
                previous += b"".join(tile.digest for tile in self.images if tile.start // PAGE == first)
                self._digests += prefix_digests(previous, self.tokens[first * PAGE : end * PAGE])
                previous = self._digests[-1]
        return self._digests[page]

    def digests(self, first: int, end: int) -> list[bytes]:
        """The hashes of its full pages from `first` up to `end`."""
        if first < end:
            self.digest(end - 1)
        return self._digests[first:end]

    def choose_rope(self, trained_context: int | None) -> None:
        """Take LongRoPE's factors for its present length. It must hold no page: the two kinds of keys never mix."""
        long_rope = trained_context is not None and len(self.tokens) > trained_context
        if long_rope != self.long_rope:
            self._digests.clear()
            self.matched_pages = 0
        self.long_rope = long_rope
        self.short_until = None if long_rope else trained_context

    def vacate(self) -> None:
        """Forget its slot and its pages, which the pools have taken back."""
        self.block_table = []
        self.num_computed_tokens = 0
        self.num_draft_computed_tokens = 0
        self.owner = 0
