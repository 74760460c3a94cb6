"""Writes the kernels' grids for IQ1, IQ2 and IQ3, from those of the `gguf` package. Run clang-format afterwards."""

from pathlib import Path

import numpy as np
from gguf import quants

HEADER = Path(__file__).parents[2] / "src/steelyard/backends/cpu/common/grid_entries.h"
PREFACE = """\
// The grids that ggml (MIT licence) defines for its IQ formats, in the form that common/grid.h describes.
// Written by tests/formats/make_grids.py. C and CUDA both include it, each with its own definition of GRID.
#pragma once
"""
SHIFTS = np.array([0, 8, 4, 12, 2, 10, 6, 14])  # of each weight's level in an entry


def definition(name):
    kind = getattr(quants, name)
    kind.init_grid()
    levels = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape))
    entries = (levels << SHIFTS[: levels.shape[1]]).sum(axis=1)
    numbers = ", ".join(f"0x{entry:04X}" for entry in entries)
    return f"\nGRID({name}_GRID, {len(entries)}) = {{{numbers},}};\n"


if __name__ == "__main__":
    HEADER.write_text(PREFACE + "".join(map(definition, ["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"])))
