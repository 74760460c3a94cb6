// The parts of a matmul, which the experts' kernel uses too.
#pragma once

#include "common/formats.h"
#include "common/step.h"

typedef float Sums[TILE_ROWS][PANEL];

// The activations of a matmul, and the other forms in which its matrices read them.
typedef struct {
    OperandScratch scratch;
    Buffer x;
    bool rounds;            // to bfloat16
    bool quantizes;         // to 8 bits
    bool limits_pairs;      // see PAIR_LIMIT
    const Weight* rotated;  // any matrix that needs a Hadamard transform first: all then need the same
    const uint8_t* order;   // of the matrices' columns, where they were sorted: all then have the same
} Operand;

// Notes the form that `matrix` reads.
void prepare_for(Operand* operand, const Weight* matrix);

Tile tile_of(const Operand* operand, int first_row, int rows);

// Writes one row of the tile at `first_row` in each form that was noted.
void convert_row(const Operand* operand, int first_row, int rows, int row);

// sums = x @ panel.T + bias, for the matrix's panel number `index`.
void matmul_panel(const Weight* matrix, const Weight* bias, int index, const Tile* x, float (*sums)[PANEL]);

// Writes or adds the sums to the first `lanes` columns at `to`, whose rows are `pitch` apart.
INLINE void write_sums(float* to, size_t pitch, int lanes, int rows, float (*sums)[PANEL], bool add) {
    for (int row = 0; row < rows; row++, to += pitch) {
        for (int lane = 0; lane < min_int(lanes, PANEL); lane += LANES) {
            floats value = load(sums[row] + lane);
            store_first(to + lane, add ? value + load_first(to + lane, lanes - lane) : value, lanes - lane);
        }
    }
}
