"""Steelyard's own formats, whose rows are stored rotated. docs/rotated-format.md specifies them."""

from steelyard.spec.formats import Format

VERSION = 1
BITS = {"R4": 4, "R8": 8}
ROTATIONS = (256, 128, 64, 32)
LONGEST_GROUP = 128

# GGUF's blocks, which the embedding and the head take.
TABLES = {"Q4_K": (256, 144), "Q6_K": (256, 210), "Q5_0": (32, 22), "Q8_0": (32, 34)}

# Bit i is set where column i of a rotation is negated before the Hadamard transform. They are pi's fraction.
SIGNS = 0x243F6A8885A308D313198A2E03707344A4093822299F31D0082EFA98EC4E6C89


def rotated(name: str, width: int) -> Format | None:
    """For a matrix of this width, if any rotation divides it. A block is one rotation, so no shard can cut it."""
    if not (rotation := next((each for each in ROTATIONS if width % each == 0), 0)):
        return None
    groups = -(-rotation // LONGEST_GROUP)
    return Format(name, rotation, rotation * BITS[name] // 8 + 4 * groups, rotation=rotation)


def group_of(format: Format) -> int:
    """How many weights share a scale and a zero."""
    return min(format.rotation, LONGEST_GROUP)


def group_bytes(format: Format) -> int:
    return format.block_bytes * group_of(format) // format.block
