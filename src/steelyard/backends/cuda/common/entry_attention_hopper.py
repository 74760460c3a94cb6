"""Attention to entries that every head shares, on Hopper's warpgroup matmul."""

from steelyard.backends.cuda.common import entry_lists
from steelyard.backends.cuda.common.entry_lists import EntryAttention
from steelyard.backends.cuda.common.structs import StepView
from steelyard.backends.cuda.launch import Params, ceil_div
from steelyard.spec.formats import F16

QUERIES = 64
VALUES = 512  # channels, which two warpgroups' widest instructions sum

CONSTANTS = entry_lists.CONSTANTS


class AttendToEntriesWgmmaParams(Params):
    function = "attend_to_entries_wgmma"
    step: StepView
    op: EntryAttention


def shared_bytes(width: int) -> int:
    """The queries, two tiles of entries, the weights and their factors. The kernel asserts that it agrees."""
    return F16.nbytes(QUERIES * (3 * 64 * ceil_div(width, 64) + 64)) + 1024
