// BF16 matmuls on AMX's tiles, which the level `avx512` uses where the CPU has them and Linux lends them.
#pragma once

#include "common/formats.h"

enum {
    AMX_ROWS = 16,      // of activations in a tile
    AMX_COLUMNS = 128,  // of a BF16 matrix, which are one tile of each plane
};

#if defined(LEVEL_AVX512) && defined(__linux__)
#define MAY_HAVE_AMX 1
extern bool has_amx;  // set once, as the library is loaded
#else
#define MAY_HAVE_AMX 0
enum { has_amx = false };
#endif

// Puts each whole AMX_COLUMNS of a row of BF16 activations in the order of a matrix's planes.
void amx_deal(uint16_t* rounded, int width);
// Adds the product with those columns of a BF16 panel. A tile rounds in its own way, so every row count comes here.
void amx_bf16_gemm(const Panel* panel, const Tile* x, float (*sums)[PANEL]);

// Multiplies 4 whole tiles so many times, as fast as can be.
void amx_probe(int turns);
