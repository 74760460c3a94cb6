// The layout of a matrix in memory. It keeps its stored size, but the loader rearranges its bytes in two ways.
//
// Planes. Each row is dealt, a field at a time, to PLANES equal planes; its scales, or the columns left
// over, go to one more plane, the side. A field is 4 bytes, or the 2 of a lone 16-bit value. A kernel so
// reads several long streams at once, which a core fetches much faster than one.
//
// Panels. Within a plane, PANEL rows are interleaved: the field at byte `offset` of each of them starts
// at byte `offset * lanes` of the panel. So a vector load takes one field of LANES rows, each lane computes
// one output, and no sum ever crosses lanes.
//
// The last panel has as many lanes as there are rows left. Kernels load whole vectors from it anyway, and
// drop the surplus lanes. That reads a little past a weight or a cache, and never past the arena, where
// other regions follow them.
#pragma once

#include "abi.h"
#include "common/vector.h"

enum {
    PANEL_VECTORS = PANEL / LANES,
    TILE_ROWS = 64,        // the most rows of activations that meet a panel at once
    GRID_TILE_ROWS = 256,  // the same where weights are looked up in a grid, which takes more rows to repay
    AHEAD_BYTES = 512,     // of a prefetch, in each plane. Further would outrun the hardware's own prefetcher.
};

// One panel of a matrix.
typedef struct {
    uint8_t* planes;  // its part of the first plane
    size_t pitch;     // from one plane to the next
    uint8_t* side;
    int lanes;  // its rows: PANEL, or fewer in the last panel
    int width;
    int first_row;  // in its matrix
    int rows;       // of its matrix
    const Tables* tables;
} Panel;

// A tile of rows of activations, in each form that the op's matrices read.
typedef struct {
    int rows;
    const float* values;       // [row][column]
    const uint16_t* rounded;   // [row][column]
    const Q8Group* quantized;  // [group][row]
} Tile;

// Which form of the activations a format's kernel needs.
typedef enum { READS_VALUES, READS_ROUNDED, READS_QUANTIZED, READS_LIMITED_PAIRS } Reads;

// The kernels of one weight format.
typedef struct Format {
    const char* name;
    int block;        // columns
    int plane_bytes;  // what each block gives each plane, of one row
    Element element;  // of a float format
    Reads reads;

    // Fills a panel from its stored rows, which it may overwrite. NULL for a format that is stored in bands.
    void (*repack)(const Panel* panel, uint8_t* stored, size_t row_bytes);
    // Adds x @ panel.T to sums[row][lane].
    void (*matmul)(const Panel* panel, const Tile* x, float (*sums)[PANEL]);
    // Writes out one row of a panel. NULL for a format that no embedding has.
    void (*decode)(const Panel* panel, int lane, float* out);
    // Fills a panel's block number `index` from that stored band.
    void (*repack_band)(const Panel* panel, int index, const uint8_t* band);
    // Fills one column of a panel, from that of a matrix that is stored transposed. Floats have `repack_columns`.
    void (*repack_column)(const Panel* panel, int column, const uint8_t* stored);
    bool has_grid;
} Format;

// Each list ends with a format without a name.
extern const Format FLOAT_FORMATS[];
extern const Format QUANTIZED_FORMATS[];
extern const Format UNPACKED_FORMATS[];
extern const Format DEQUANTIZED_FORMATS[];

// Defines a format's three kernels, as a file's `repack_rows`, `matmul` and `decode` with a constant `kind`.
#define FORMAT_KERNELS(kind)                                                             \
    static void repack_##kind(const Panel* panel, uint8_t* stored, size_t row_bytes) {   \
        repack_rows(kind, panel, stored, row_bytes);                                     \
    }                                                                                    \
    static void matmul_##kind(const Panel* panel, const Tile* x, float (*sums)[PANEL]) { \
        matmul(kind, panel, x, sums);                                                    \
    }                                                                                    \
    static void decode_##kind(const Panel* panel, int lane, float* out) { decode(kind, panel, lane, out); }

// The order of a matrix whose columns were sorted at load, or NULL. backends/cpu/act_order.py describes its entries.
INLINE const uint8_t* column_order(const Weight* matrix) {
    return matrix->format->reads == READS_VALUES ? NULL : matrix->tables.groups.bytes;
}

INLINE size_t order_half(const uint8_t* order, size_t index) {
    uint16_t half;
    memcpy(&half, order + 2 * index, sizeof half);
    return half;
}
INLINE size_t column_at(const uint8_t* order, size_t place) { return order_half(order, 2 * place); }
INLINE size_t place_of(const uint8_t* order, size_t column) { return order_half(order, 2 * column + 1); }

Weight expert_of(const Weight* experts, size_t index);
Panel panel_of(const Weight* matrix, int index);

// Gathers one field of each of `lanes` stored rows.
INLINE void interleave(uint8_t* to, const uint8_t* from, int lanes, size_t row_bytes, size_t field_bytes) {
    for (int lane = 0; lane < lanes; lane++) memcpy(to + lane * field_bytes, from + lane * row_bytes, field_bytes);
}

// Deals `count` fields of each stored row to the planes. `first` is how many each plane has already.
INLINE void deal(const Panel* panel, size_t first, const uint8_t* from, size_t row_bytes, int count,
                 size_t field_bytes) {
    const size_t pitch = panel->pitch;
    size_t lanes = panel->lanes;
    uint8_t* to = panel->planes + first * field_bytes * lanes;
    // A row at a time: rows a power of two apart would evict each other from the L1 cache.
    for (size_t lane = 0; lane < lanes; lane++, to += field_bytes, from += row_bytes) {
        UNROLL for (int field = 0; field < count; field++) {
            uint8_t* place = to + field % PLANES * pitch + field / PLANES * field_bytes * lanes;
            memcpy(place, from + field * field_bytes, field_bytes);
        }
    }
}

// LANES values of an array, from `index` on.
INLINE floats load_elements(Element element, const uint8_t* array, size_t index) {
    if (element == F32) return load(array + 4 * index);
    if (element == I8) return to_floats(load_bytes(array + index));
    return element == F16 ? load_f16(array + 2 * index) : load_bf16(array + 2 * index);
}

INLINE floats load_vector(const Weight* vector, int index) {
    return load_elements(vector->format->element, vector->bytes, index);
}

// One value of a float weight.
static inline float element_at(const Weight* weight, size_t index) {
    if (weight->format->element != F32) return load_elements(weight->format->element, weight->bytes, index)[0];
    float value;
    memcpy(&value, weight->bytes + 4 * index, sizeof value);
    return value;
}
