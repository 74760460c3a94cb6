"""The table of 32-bit words that carries a step to kernels, and the results that come back.

    header    one `StepHeader`, then one `SpanKinds`
    spans     a `SpanEntry` for each span          (room for limits.sequences)
    outputs   an `OutputEntry` for each output     (room for limits.outputs)
    rows      a `RowEntry` for each live row, then one word: `Step.outputs_only`
    slots     for each live row, the slot of `Slots.after_rows` or -1; only in a program with recurrent state
    heap      block tables; penalties, then biases, as pairs of a token and a float to subtract; masks

In a program with adapters or images, two words come before each block table: whether its span has images, and the
number of its adapter.
Only the live part is written or uploaded. Whatever lies beyond the header's counts is garbage.
"""

import ctypes
from array import array
from collections.abc import Callable, Sequence
from functools import cache
from itertools import count, repeat
from struct import Struct as Format
from typing import TYPE_CHECKING, Annotated, Any

from steelyard.backends.abi import I32, U64, Float, Length, Struct
from steelyard.backends.step import MAX_BIASES, MAX_TOP_LOGPROBS, Logprobs, SampledToken, Step
from steelyard.spec.program import Program
from steelyard.spec.state import PAGE, pages_for

if TYPE_CHECKING:  # a plan needs the table's size, and should not wait for NumPy
    import numpy as np
    from numpy.typing import NDArray

WORD = 4  # bytes
DECODE_SPAN_ROWS = 8  # the most rows of a span that decodes: a token and its draft tokens


class StepHeader(Struct):
    rows: I32
    outputs: I32
    spans: I32
    number: I32


class SpanKinds(Struct):
    """The leading spans that decode, in at most `limits.outputs` rows. The others prefill, however short they are."""

    alignment = 16
    decode_spans: I32
    decode_rows: I32
    prefill_spans: I32
    longest_span: I32


class SpanEntry(Struct):
    alignment = 16
    first_row: I32
    rows: I32
    carried_step: I32  # the stamps that a carried token must bear
    carried_owner: I32
    window_table: I32  # the word at which its window's block table would begin, if that covered every position
    source_slot: I32  # these four are from its `Slots`
    own_slot: I32
    snapshot_slot: I32
    snapshot_rows: I32
    long_rope: I32
    second_type_from: I32
    padding: I32


class OutputEntry(Struct):
    row: I32
    owner: I32
    temperature: Float
    top_p: Float
    min_p: Float
    repetition: Float
    top_k: I32
    penalties: I32  # the first word of its penalties, which its biases follow
    penalty_count: I32
    bias_count: I32
    key: U64
    mask: I32  # the first word of its mask, or 0
    logprobs: I32  # how many top log-probabilities to give beside the token's own, or -1 for none at all
    forced: I32  # the token to take without sampling, or -1


class RowEntry(Struct):
    alignment = 16
    token: I32  # or -1 - n, for the token of the last step's output n, or the one that is held there
    position: I32
    block_table: I32  # its first word
    span: I32


class ResultEntry(Struct):
    """What a sampler on a device writes for one output."""

    token: I32
    step: I32
    owner: I32
    logprob: Float
    top_tokens: Annotated[tuple[I32, ...], Length(MAX_TOP_LOGPROBS)]
    top_logprobs: Annotated[tuple[Float, ...], Length(MAX_TOP_LOGPROBS)]


# For each back end's header.
STRUCTS = (StepHeader, SpanKinds, SpanEntry, OutputEntry, RowEntry, ResultEntry)
CONSTANTS = {"PAGE": PAGE, "MAX_TOP_LOGPROBS": MAX_TOP_LOGPROBS}


def _words(struct: type[Struct], count: int = 1) -> int:
    return count * ctypes.sizeof(struct) // WORD


def _packer(struct: type[Struct]) -> Callable[..., bytes]:
    """A function from a struct's fields, in order, to its bytes. It takes a fifth of the time of making the struct."""
    codes = "".join(kind.ctype._type_ for kind in struct.c_types.values())
    return Format(f"{codes}{ctypes.sizeof(struct) - Format(codes).size}x").pack


_pack_span = _packer(SpanEntry)
_pack_output = _packer(OutputEntry)
_pack_row = _packer(RowEntry)


class StepTable:
    """Where each section starts, in words, and how a step is written there."""

    def __init__(self, program: Program) -> None:
        limits = program.limits
        vocabulary = program.vocabulary
        self.spans = _words(StepHeader) + _words(SpanKinds)
        self.outputs = self.spans + _words(SpanEntry, limits.sequences)
        self.rows = self.outputs + _words(OutputEntry, limits.outputs)
        self._most_decode_rows = limits.outputs
        self._rolls = bool(program.windows)
        self._recurs = bool(program.trace.states)
        self._labelled = bool(program.trace.updates or program.trace.image_inputs)

        pairs = min(limits.context, vocabulary) + min(MAX_BIASES, vocabulary)
        heap = 2 * self._labelled + pages_for(limits.context) + 2 * pairs + -(-vocabulary // 32)
        self.words = self.rows + _words(RowEntry, limits.rows) + 1 + self._recurs * limits.rows
        self.words += limits.sequences * heap
        self.words += sum(map(limits.window_pages, program.windows))
        if limits.draft:  # every row that is verified has its biases; penalties and masks go a row at a time
            self.words += limits.outputs * 2 * min(MAX_BIASES, vocabulary)

    def write(self, step: Step, table: "NDArray[np.int32]") -> int:
        """Fill `table`, and return how many of its words are live."""
        header = StepHeader(rows=step.rows, outputs=len(step.outputs), spans=len(step.spans), number=step.number)
        _put(table, 0, bytes(header) + bytes(self.span_kinds(step)))
        after_rows = self.rows + _words(RowEntry, header.rows)
        table[after_rows] = step.outputs_only
        end = after_rows + 1
        if self._recurs:
            end = _put(table, end, _slots_after_rows(step, header.rows))
        end = self._write_spans(step, table, heap=end)
        return self._write_outputs(step, table, end)

    def span_kinds(self, step: Step) -> SpanKinds:
        lengths = [len(span.tokens) for span in step.spans]
        spans = 0
        rows = 0
        for length in lengths:
            if length > DECODE_SPAN_ROWS or rows + length > self._most_decode_rows:
                break
            spans += 1
            rows += length
        longest = max(lengths, default=0)
        return SpanKinds(decode_spans=spans, decode_rows=rows, prefill_spans=len(lengths) - spans, longest_span=longest)

    def _write_spans(self, step: Step, table: "NDArray[np.int32]", heap: int) -> int:
        """Write the spans, their rows and their block tables, and return the word after those."""
        entries = []
        rows: list[bytes] = []
        pages: list[int] = []
        for index, span in enumerate(step.spans):
            if self._labelled:
                pages += (bool(span.images), span.adapter)
            block_table = heap + len(pages)
            carry = span.held_tokens[0] if span.held_tokens else span.carry
            entries.append(
                _pack_span(
                    len(rows),
                    len(span.tokens),
                    carry.step if carry else 0,
                    carry.owner if carry else 0,
                    block_table + len(span.block_table) - span.first_window_page,
                    *span.slots[:4],
                    span.long_rope,
                    span.second_type_from,
                    0,
                )
            )
            if span.carry:
                rows.append(_pack_row(-1 - span.carry.output, span.start, block_table, index))
            else:
                tokens = [span.tokens[0], *(-1 - each.output for each in span.held_tokens)] if carry else span.tokens
                rows += map(_pack_row, tokens, count(span.start), repeat(block_table), repeat(index))
            pages += span.block_table
            if self._rolls:
                pages += span.window_table
        _put(table, self.spans, b"".join(entries))
        _put(table, self.rows, b"".join(rows))
        return _put(table, heap, array("i", pages).tobytes())

    def _write_outputs(self, step: Step, table: "NDArray[np.int32]", end: int) -> int:
        """Write the outputs, with their penalties, biases and masks on the heap at `end`. Returns its new end."""
        entries = []
        for output in step.outputs:
            params = output.params
            penalties = end
            mask = 0
            if params.penalized:
                end = _put_pairs(table, end, params.penalized, params.penalties)
            if params.bias:
                end = _put_pairs(table, end, list(params.bias), [-bias for bias in params.bias.values()])
            if params.mask is not None:
                mask = end
                end = _put(table, end, params.mask)
            entries.append(
                _pack_output(
                    output.row,
                    output.owner,
                    params.temperature,
                    params.top_p,
                    params.min_p,
                    params.repetition,
                    params.top_k,
                    penalties,
                    len(params.penalized),
                    len(params.bias),
                    params.key,
                    mask,
                    -1 if params.logprobs is None else params.logprobs,
                    -1 if params.forced is None else params.forced,
                )
            )
        _put(table, self.outputs, b"".join(entries))
        return end


def _slots_after_rows(step: Step, rows: int) -> bytes:
    slots = array("i", [-1]) * rows
    first_row = 0
    for span in step.spans:
        if span.slots.snapshot_rows or span.slots.rollback:
            for done, slot in span.slots.after_rows.items():
                slots[first_row + done - 1] = slot
        first_row += len(span.tokens)
    return slots.tobytes()


def _put(table: "NDArray[np.int32]", start: int, data: bytes) -> int:
    table.data.cast("B")[WORD * start : WORD * start + len(data)] = data
    return start + len(data) // WORD


def _put_pairs(table: "NDArray[np.int32]", start: int, tokens: Sequence[int], amounts: Sequence[float]) -> int:
    pairs = table[start : start + 2 * len(tokens)]
    pairs[0::2] = tokens
    pairs.view("float32")[1::2] = amounts
    return start + len(pairs)


@cache
def _result_dtype() -> "np.dtype[Any]":
    import numpy as np

    return np.dtype(ResultEntry)


def read_results(step: Step, results: "NDArray[np.uint8]") -> list[SampledToken]:
    """The sampled tokens in `results`, which holds a `ResultEntry` for each output."""
    entries = results[: ctypes.sizeof(ResultEntry) * len(step.outputs)].view(_result_dtype())
    columns = [entries[name].tolist() for name in ("token", "step", "owner")]
    counts = [output.params.logprobs for output in step.outputs]
    if counts.count(None) == len(counts):
        return list(map(SampledToken, *columns))
    most = max(wanted or 0 for wanted in counts)
    tops = map(zip, entries["top_tokens"][:, :most].tolist(), entries["top_logprobs"][:, :most].tolist())
    scores = [
        None if wanted is None else Logprobs(logprob, list(top)[:wanted])
        for wanted, logprob, top in zip(counts, entries["logprob"].tolist(), tops, strict=True)
    ]
    return list(map(SampledToken, *columns, scores))
