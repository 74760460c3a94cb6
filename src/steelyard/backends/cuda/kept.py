"""Moves a streamed layer's KV cache or recurrent state. The CPU holds tiles of it transposed."""

from collections.abc import Iterator
from typing import NamedTuple

from steelyard.backends.abi import I32, U64, Struct
from steelyard.backends.cpu.structs import PANEL
from steelyard.backends.cuda.common.structs import BytePtr, ConstIntPtr
from steelyard.backends.cuda.launch import Launch, Params, ceil_div
from steelyard.backends.offload.streaming import Kept
from steelyard.spec import ops
from steelyard.spec.formats import F32, Format
from steelyard.spec.state import PAGE, PagedCache

_THREADS = 256
_BYTES_A_THREAD = 16
_TYPES = {1: "u8", 2: "u16", 4: "u32"}


class Tiles(Struct):
    """The tiles of one page or slot. Each is [row][column][run] on the device, and [column][row][run] on the host."""

    unit_bytes: U64  # from one page or slot to the next
    count: I32
    rows: I32
    columns: I32
    run: I32
    host_pitch: I32  # elements from one tile to the next. On the device they follow one another.


class MoveKeptParams(Params):
    function = "move_kept"
    list: ConstIntPtr
    tiles: Tiles
    device: BytePtr
    host: BytePtr


class Tiling(NamedTuple):
    """A part of each page or slot."""

    tiles: Tiles
    element_bytes: int
    device_offset: int = 0
    host_offset: int = 0

    def launch(self, listed: int, device: int, host: int, to_host: bool) -> Launch:
        """It moves as many of the pages or slots at the address `listed` as its shape has rows."""
        tiles = self.tiles
        nbytes = tiles.count * tiles.rows * tiles.columns * tiles.run * self.element_bytes
        pieces = ceil_div(nbytes, _THREADS * _BYTES_A_THREAD)
        return Launch(
            MoveKeptParams(list=listed, tiles=tiles, device=device + self.device_offset, host=host + self.host_offset),
            template=(_TYPES[self.element_bytes], to_host),
            grid=lambda shape: (shape.rows, pieces),
            threads=_THREADS,
        )


def tilings(op: ops.Op, kept: Kept, cache_format: Format, strip: int) -> Iterator[Tiling]:
    """How the two layouts differ. The CPU's recurrences take `strip` channels at a time."""
    if isinstance(kept, PagedCache):
        yield from _of_cache(kept, kept.held_in(cache_format).block_bytes)
        return
    size = F32.block_bytes
    elements = kept.sequence_bytes // size
    if isinstance(op, ops.GatedDeltaRule | ops.SelectiveScan):
        strips = op.out.width // strip
        shape = {"count": strips, "rows": strip, "columns": elements // strips // strip, "run": 1}
    else:
        shape = {"count": 1, "rows": 1, "columns": 1, "run": elements}
    yield Tiling(Tiles(unit_bytes=kept.sequence_bytes, host_pitch=elements // shape["count"], **shape), size)


def _of_cache(cache: PagedCache, size: int) -> Iterator[Tiling]:
    """A page is [plane][head] on the device and [head][plane] on the host, where values are in panels of channels."""
    heads = cache.heads.parts
    tile = PAGE * cache.head_size
    for plane, run in enumerate((1, PANEL)):
        tiles = Tiles(
            unit_bytes=2 * heads * tile * size,
            count=heads,
            rows=PAGE,
            columns=cache.head_size // run,
            run=run,
            host_pitch=2 * tile,
        )
        yield Tiling(tiles, size, plane * heads * tile * size, plane * tile * size)
