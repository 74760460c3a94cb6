"""One ragged step, as the engine describes it to a back end, and the tokens that come back.

Decode, prefill and mixed steps are one kind. A step without spans runs only the head and the sampler, over the
residual that the last step left: that is how a whole prefill chunk gets logits, a few rows at a time.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from steelyard.spec.program import MODEL

MAX_BIASES = 1024
MAX_TOP_LOGPROBS = 20


@dataclass(slots=True)
class SamplingParams:
    """How to turn one row of logits into a token. The defaults are greedy."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition: float = 1.0  # the repetition penalty
    penalized: Sequence[int] = ()  # distinct tokens; each gets `repetition`, then loses its entry of `penalties`
    penalties: Sequence[float] = ()
    bias: Mapping[int, float] = field(default_factory=dict)
    mask: bytes | None = None  # a bit for each token that may be sampled, the lowest first, padded to 32-bit words
    key: int = 0  # 64 bits that fix the noise
    logprobs: int | None = None  # return the token's log-probability, and those of this many of the likeliest
    forced: int | None = None  # return this token, and sample none


class Logprobs(NamedTuple):
    """Log-probabilities under the model's own logits, before penalties, bias, mask and temperature."""

    logprob: float  # of the token that was sampled or forced
    top_logprobs: list[tuple[int, float]]


class SampledToken(NamedTuple):
    """A token, stamped with the step and the owner that it was sampled for. It is -1 if the logits were not finite."""

    token: int
    step: int
    owner: int
    logprobs: Logprobs | None = None


class Carry(NamedTuple):
    """An output of the last step that the host has not read yet, and the stamps that it must bear."""

    output: int
    step: int
    owner: int


class Slots(NamedTuple):
    """The slots from which a span reads its recurrent state, and to which it writes it."""

    source: int = -1  # -1 stands for zeros
    own: int = 0  # gets the state after the last row
    snapshot: int = -1  # gets the state after `snapshot_rows` rows, if that is not 0
    snapshot_rows: int = 0
    # With draft tokens: these get the state after each row but the last. A snapshot of such a row is one of them.
    rollback: tuple[int, ...] = ()

    @property
    def after_rows(self) -> dict[int, int]:
        """The slot other than `own` that gets the state after each number of rows, where there is one."""
        kept = dict(enumerate(self.rollback, 1))
        return kept | {self.snapshot_rows: self.snapshot} if self.snapshot_rows else kept


_FRESH = Slots()


@dataclass(frozen=True, eq=False, slots=True)
class ImageTile:
    """What the vision tower takes at once of an image in a prompt."""

    positions: Sequence[int]  # of the rows that its features replace; other tokens may lie among them
    digest: bytes  # of its pixels
    indivisible: bool  # its rows see one another, so no span may end within it
    pixels: Any  # bytes, as [y][x][colour]

    @property
    def start(self) -> int:
        return self.positions[0]

    @property
    def end(self) -> int:
        return self.positions[-1] + 1

    def overlaps(self, span: "Span") -> bool:
        return self.end > span.start and self.start < span.start + len(span.tokens)


@dataclass(slots=True)
class Span:
    """Consecutive tokens of one sequence, the first of them at position `start`."""

    tokens: Sequence[int]
    start: int
    block_table: Sequence[int]  # the KV cache's pages for every position up to the last token
    carry: Carry | None = None  # stands for the span's one token; only for a back end that overlaps steps
    first_window_page: int = 0  # the index in the sequence of the first page of `window_table`
    window_table: Sequence[int] = ()  # in sliding-window caches, all the pages that the rows can see
    slots: Slots = _FRESH
    num_draft_tokens: int = 0  # at the end of `tokens`
    long_rope: bool = False  # the sequence is past the trained length, so every position takes LongRoPE's long factors
    second_type_from: int = 0  # the position from which an encoder's tokens are of the second type; 0 if none is
    adapter: int = 0  # the number of the one that applies to its rows; 0 for the base model
    images: Sequence[ImageTile] = ()  # all those of its sequence, in order
    held_tokens: Sequence[Carry] = ()  # stand for its draft tokens. They bear the same stamps


@dataclass(slots=True)
class Output:
    """A row of the step that gets logits and a token."""

    row: int
    owner: int
    params: SamplingParams


@dataclass(slots=True)
class Step:
    """One run of a pass. Its rows are the tokens of its spans, in order."""

    number: int
    spans: Sequence[Span]
    outputs: Sequence[Output]
    pass_name: str = MODEL
    # Its outputs have rising rows, and no later step or pass reads its residual. So other rows may stop early.
    outputs_only: bool = False
    # Its results are also held as if they were outputs from this one on, which is past any that a step has. Later
    # steps can carry them from there. Only for a back end that holds tokens, and only within `Limits.results`.
    held_from: int | None = None

    @property
    def rows(self) -> int:
        return sum([len(span.tokens) for span in self.spans])
