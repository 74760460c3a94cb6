"""Random stored weights in any format."""

import gguf
import numpy as np

from steelyard.backends.reference.decode import DTYPES, GGUF_BLOCKS, decode
from steelyard.bench.random_weights import random_blocks
from steelyard.spec.formats import FLOATS, rotated
from steelyard.spec.formats.gguf import BLOCK_FORMATS

# The most used block formats: each 16-bit scale's offset, and its value for weights of unit size.
_COMMON = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"]
SCALES = {name: {scale.offset: scale.unit for scale in BLOCK_FORMATS[name].scales} for name in _COMMON}
GGUF_FORMATS = [*DTYPES, *SCALES]
# The others, which tests/cpu/test_formats.py and tests/cuda/test_gguf_decoders.py have.
RARER_GGUF_FORMATS = [name for name in GGUF_BLOCKS if name not in _COMMON]
ROTATED = list(rotated.BITS)


def format_named(name, width=256):
    if name in ROTATED:
        return rotated.rotated(name, width)
    return FLOATS.get(name) or BLOCK_FORMATS[name]


def stored(values, name):
    """The bytes of `values` in a float format, or one that `gguf` can quantize to."""
    values = np.ascontiguousarray(values, np.float32)
    if name in DTYPES:
        return values.astype(DTYPES[name]).view(np.uint8)
    return gguf.quantize(values, gguf.GGMLQuantizationType[name])


def random_stored(rng, shape, name, size=1.0):
    """Weights of about `size` RMS. Quantized ones use every code and sub-scale, and scales of both signs."""
    if name in DTYPES:
        return stored(rng.standard_normal(shape, np.float32) * size, name)
    format = format_named(name, shape[-1])
    if format.rotation:
        return _random_rotated(rng, shape, format, size)
    if name not in SCALES:
        return random_blocks(rng, format, np.prod(shape) // format.block, size).reshape(*shape[:-1], -1)
    blocks = rng.integers(0, 256, (np.prod(shape) // format.block, format.block_bytes), np.uint8)
    factors = size * rng.uniform(0.5, 1.4, (len(blocks), 1)) * rng.choice([-1, 1], (len(blocks), 1))
    for offset, scale in SCALES[name].items():
        blocks[:, offset : offset + 2] = (scale * factors).astype(np.float16).view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


def _random_rotated(rng, shape, format, size):
    """Each group starts with its scale and its zero point, in float16."""
    count = np.prod(shape) // rotated.group_of(format)
    groups = rng.integers(0, 256, (count, rotated.group_bytes(format)), np.uint8)
    ranges = 3.4 * size * rng.uniform(0.5, 1.4, count)
    scales = ranges / (2 ** rotated.BITS[format.name] - 1)
    zeros = ranges * rng.uniform(-0.6, -0.4, count)
    groups[:, :4] = np.stack([scales, zeros], 1).astype(np.float16).view(np.uint8)
    return groups.reshape(*shape[:-1], -1)


def values_of(data, name):
    return decode(data, format_named(name))
