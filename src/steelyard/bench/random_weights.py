"""Random weights, for timing a model that is not here. Speed depends on shapes and formats, not on meaning."""

import math
import zlib
from collections.abc import Callable
from functools import cache

import numpy as np

from steelyard.backends.backend import Read
from steelyard.backends.reference.decode import ELEMENT_DTYPES, Bytes, read_fields
from steelyard.spec.formats import F16, Format, Packing, Part, PartRole
from steelyard.spec.formats.gguf import BlockFormat
from steelyard.spec.formats.packed import INPUTS
from steelyard.spec.formats.rotated import BITS, group_bytes
from steelyard.spec.ops import Embed, GatedDeltaRule, HashNgrams, Route, SelectiveScan
from steelyard.spec.program import Program
from steelyard.spec.weights import Weight

_POOL_BLOCKS = 8191  # a prime, so that no two rows of a matrix are likely to be the same
_POOL_ELEMENTS = 32 * _POOL_BLOCKS - 1
_STD = 0.02
# Of an embedding that is not also the head. At _STD, what the layers add would drown it: every token would soon look
# the same to a router, and the few experts that they all chose would flatter the speed.
_EMBEDDING_STD = 16.0
_MULTIPLIER_STD = 2.0**40


def _encoded(values: object, format: Format) -> Bytes:
    return np.array(values, ndmin=1).astype(ELEMENT_DTYPES[format.name]).view(np.uint8)


def random_blocks(rng: np.random.Generator, format: BlockFormat, count: int, std: float) -> Bytes:
    """`count` blocks that use every code, with scales of both signs where they have one."""
    blocks = rng.integers(0, 256, (count, format.block_bytes), np.uint8)
    factors = rng.choice([-std, std], (count, 1))
    for scale in format.scales:
        stored = _encoded(scale.unit * (factors if scale.format == F16 else abs(factors)), scale.format)
        if scale.scattered:
            high_bytes = blocks[:, scale.offset + 1 : scale.offset + 8 : 2]
            high_bytes &= 0x0F
            high_bytes |= np.stack([stored << 4, stored & 0xF0], axis=2).reshape(count, 4)
        else:
            blocks[:, scale.offset : scale.offset + scale.format.block_bytes] = stored
    return blocks


def _pool(format: Format, mean: float, std: float) -> Bytes:
    """Whole blocks, or a packing's codes, to be repeated. Constants would not do: hardware multiplies them faster."""
    rng = np.random.default_rng(0)
    if isinstance(format, BlockFormat):
        return random_blocks(rng, format, _POOL_BLOCKS, std).reshape(-1)
    if isinstance(format, Packing):
        if format.codes.format.quantized:
            return _pool(format.codes.format, 0, 1)
        codes = rng.integers(0, 256, _POOL_ELEMENTS, np.uint8)
        are_floats = format.codes.format.name.startswith("F8")
        return codes & 0xBF if are_floats else codes  # without an exponent's top bit, none is NaN
    if format.rotation:
        largest_code = 2 ** BITS[format.name] - 1
        groups = rng.integers(0, 256, (_POOL_BLOCKS, group_bytes(format)), np.uint8)
        groups[:, :4] = _encoded(3.4 * std * np.array([1 / largest_code, -0.5]), F16)
        return groups.reshape(-1)
    return _encoded(rng.normal(mean, std, _POOL_ELEMENTS), format)


def _experts_pool(format: Format, experts: int) -> Bytes:
    """Entries of a table of experts by token. They take the experts in turn, so that a token's are all different."""
    return _encoded(np.arange(experts), format)


@cache
def _code_std(packing: Packing) -> float:
    if packing.codes.format.quantized:
        return 1.0
    stored = _pool(packing, 0, 0)[None, :3840]  # whole runs of fields of any width
    if packing.codes.fields:
        return float(read_fields(stored, packing.codes.fields).std())
    return float(stored.view(ELEMENT_DTYPES[packing.codes.format.name]).astype(np.float32).std())


def _group_index(packing: Packing, weight: Weight) -> Bytes:
    """Each column's group. As in a real checkpoint, the matrices that read one input have one order."""
    whole_width = weight.width * weight.axes[INPUTS].ranks
    order = np.random.default_rng(0).permutation(whole_width) if packing.act_order else np.arange(whole_width)
    groups = order[: weight.width] // (packing.scales.along(INPUTS).per or whole_width)
    return np.tile(groups.astype(np.int32), math.prod(weight.shape[:-2])).view(np.uint8)


def _table(packing: Packing, part: Part, weight: Weight, std: float) -> Bytes:
    """A part other than the codes. Any but the group index is all of one value."""
    if part.role is PartRole.GROUP_INDEX:
        return _group_index(packing, weight)
    if part.fields:
        return np.full(part.nbytes(weight), 0x77, np.uint8)  # zero points near the middle
    scale = std / _code_std(packing)
    middle_code = (2 ** (packing.bits or 0) - 1) / 2
    value = {PartRole.SCALES: scale, PartRole.ZEROS: 0, PartRole.OFFSETS: -scale * middle_code}.get(part.role, 1)
    return np.tile(_encoded(value, part.format), math.prod(part.shape(weight)))


def _repeat(pool: Bytes, start: int, into: Bytes) -> None:
    start %= len(pool)
    while len(into):
        count = min(len(into), len(pool) - start)
        into[:count] = pool[start : start + count]
        into = into[count:]
        start = 0


def random_reader(program: Program, tied: bool = False) -> Callable[[Weight], Read]:
    """Readers that stand in for a checkpoint's. A weight's bytes are the same in whatever pieces they are read."""
    trace = program.trace
    pool_of = cache(_pool)
    embeddings = set(trace.matrices) - {matrix for op in trace.ops for matrix in op.matrices}
    if tied:  # the head may be in another stage of a pipeline
        embeddings.discard(next((op.table for op in trace.ops if isinstance(op, Embed)), None))
    decay_rates = {op.decay.rate for op in trace.ops if isinstance(op, GatedDeltaRule | SelectiveScan)}
    multipliers = {op.rule.stored_multipliers for op in trace.ops if isinstance(op, HashNgrams)}
    experts_of = {op.router.by_token: op.scores.width for op in trace.ops if isinstance(op, Route)}

    def reader(weight: Weight) -> Read:
        format = program.formats[weight]
        mean = 1.0 if len(weight.axes) == 1 and not weight.name.endswith("bias") else 0.0
        if weight in decay_rates:  # a positive one would not decay
            mean = -mean
        std = _EMBEDDING_STD if weight in embeddings else _STD
        if weight in multipliers:  # small ones would hash every n-gram to the same few rows
            std = _MULTIPLIER_STD
        pool = _experts_pool(format, experts_of[weight]) if weight in experts_of else pool_of(format, mean, std)
        start = zlib.crc32(weight.name.encode()) * format.block_bytes  # by its name, so that a pipeline has the same

        def read(offset: int, into: Bytes) -> None:
            into = into.reshape(-1)
            if isinstance(format, Packing):
                into = _fill_tables(format, weight, std, offset, into)
            _repeat(pool, start + offset, into)

        return read

    return reader


def _fill_tables(packing: Packing, weight: Weight, std: float, offset: int, into: Bytes) -> Bytes:
    """Fill whatever of a read lies beyond the codes, and return the rest of it."""
    code_bytes = packing.codes.nbytes(weight)
    end = offset + len(into)
    if end <= code_bytes:
        return into
    start = max(offset, code_bytes)
    tables = np.concatenate([_table(packing, part, weight, std) for part in packing.parts[1:]])
    into[start - offset :] = tables[start - code_bytes : end - code_bytes]
    return into[: start - offset]
