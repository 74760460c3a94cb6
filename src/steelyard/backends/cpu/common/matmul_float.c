// Matmuls with F32, F16 and BF16 matrices, and with pages of the KV cache.
// A tile of sums stays in registers while the columns go by.
#include "common/matmul_float.h"

#include "common/amx.h"
#include "common/minifloats.h"

enum { SLAB_BYTES = 16 << 10 };  // of a panel: it stays in the L1 cache until every row has met it

// sums[row][lane] += x[row][column] * panel[column][lane]. However the rows are tiled, each sum takes its
// columns one after another.
typedef struct {
    const uint8_t* panel;
    size_t pitch;  // between its planes
    int lanes;
    int columns;
    int rows;
    const void* x;  // floats; bfloat16 for BF16_PAIRS where HAS_BF16_DOT
    size_t x_row_bytes;
    float* sums;
    size_t sums_row_floats;
    const uint8_t* next;  // as much as the panel holds is prefetched from here meanwhile
} Gemm;

INLINE int field_bytes(Element element) {
    if (element == I8) return 1;
    return element == F16 || element == BF16 ? 2 : 4;
}

INLINE int field_columns(Element element) { return element == BF16_PAIRS ? 2 : 1; }

// A tile spans the whole panel if the registers allow, and otherwise two vectors.
INLINE int tile_vectors(int rows) { return rows * PANEL_VECTORS <= 2 * FLOAT_ROWS ? PANEL_VECTORS : 2; }

// Prefetches are spread evenly over all the tiles of a GEMM, so that memory never idles.
typedef struct {
    const uint8_t* address;
    int step;
} Prefetcher;

INLINE floats load_column(Element element, const uint8_t* fields, int vector, int column) {
    if (element != BF16_PAIRS) return load_elements(element, fields, vector * LANES);
    words pairs = load_words(fields + vector * sizeof pairs);
    return (floats)(column ? pairs & 0xFFFF0000 : pairs << 16);
}

// Adds field number `index` of the panel's rows to a tile of sums.
INLINE void add_field(Element element, int rows, int vectors, floats sums[][PANEL_VECTORS], const uint8_t* fields,
                      const uint8_t* x, size_t x_row_bytes, size_t index) {
#if HAS_BF16_DOT
    if (element == BF16_PAIRS) {
        UNROLL for (int row = 0; row < rows; row++) {
            words pair = splat_word(x + row * x_row_bytes + 4 * index);
            UNROLL for (int vector = 0; vector < vectors; vector++) {
                sums[row][vector] = dot_bf16(sums[row][vector], load_words(fields + vector * sizeof pair), pair);
            }
        }
        return;
    }
#endif
    UNROLL for (int column = 0; column < field_columns(element); column++) {
        // The shorter side of the tile varies fastest: it is the one that has to stay in registers.
        UNROLL for (int cell = 0; cell < rows * vectors; cell++) {
            int row = rows < vectors ? cell % rows : cell / vectors;
            int vector = rows < vectors ? cell / rows : cell % vectors;
            float value = ((const float*)(x + row * x_row_bytes))[index * field_columns(element) + column];
            sums[row][vector] =
                multiply_add(load_column(element, fields, vector, column), splat(value), sums[row][vector]);
        }
    }
}

INLINE void gemm_tile(Element element, int planes, int rows, const Gemm* gemm, int first_row, Prefetcher* ahead) {
    const int vectors = tile_vectors(rows);
    const size_t pitch = gemm->pitch;
    const size_t x_row_bytes = gemm->x_row_bytes;
    const size_t sums_row_floats = gemm->sums_row_floats;
    const size_t count = gemm->columns / field_columns(element);
    const size_t stride = gemm->lanes * field_bytes(element);
    const uint8_t* x = (const uint8_t*)gemm->x + first_row * x_row_bytes;

    for (int lane = 0; lane < PANEL; lane += vectors * LANES) {
        float* out = gemm->sums + first_row * sums_row_floats + lane;
        floats sums[FLOAT_ROWS][PANEL_VECTORS];
        UNROLL for (int row = 0; row < rows; row++) {
            UNROLL for (int vector = 0; vector < vectors; vector++) {
                floats sum = load(out + row * sums_row_floats + vector * LANES);
                PIN(sum);
                sums[row][vector] = sum;
            }
        }
        const uint8_t* fields = gemm->panel + lane * field_bytes(element);
        for (size_t index = 0; index < count; fields += stride, ahead->address += ahead->step) {
            KEEP_LOOP for (int plane = 0; plane < planes; plane++, index++) {
                __builtin_prefetch(ahead->address + plane * pitch);
                if (field_bytes(element) == 4) __builtin_prefetch(ahead->address + plane * pitch + CACHE_LINE);
                add_field(element, rows, vectors, sums, fields + plane * pitch, x, x_row_bytes, index);
            }
        }
        UNROLL for (int row = 0; row < rows; row++) {
            UNROLL for (int vector = 0; vector < vectors; vector++) {
                store(out + row * sums_row_floats + vector * LANES, sums[row][vector]);
            }
        }
    }
}

INLINE int tiles_of(int rows) { return rows ? PANEL_VECTORS / tile_vectors(rows) : 0; }

INLINE void gemm_all_tiles(Element element, int planes, const Gemm* gemm) {
    int full = gemm->rows / FLOAT_ROWS;
    int rest = gemm->rows % FLOAT_ROWS;
    int tiles = full * tiles_of(FLOAT_ROWS) + tiles_of(rest);
    Prefetcher ahead = {gemm->next, ceil_div(gemm->lanes * field_bytes(element), tiles)};
    for (int index = 0; index < full; index++) {
        gemm_tile(element, planes, FLOAT_ROWS, gemm, index * FLOAT_ROWS, &ahead);
    }
    UNROLL for (int rows = 1; rows < FLOAT_ROWS; rows++) {
        if (rest == rows) gemm_tile(element, planes, rows, gemm, full * FLOAT_ROWS, &ahead);
    }
}

// Widens a few columns at a time, and multiplies them as F16 from the L1 cache.
static void fp8_page_gemm(const PageGemm* page) {
    enum { COLUMNS = 64 };
    _Alignas(CACHE_LINE) uint16_t halves[(COLUMNS + 1) * PANEL];  // a narrow panel is read past its end
    PageGemm part = *page;
    part.element = F16;
    part.panel = (const uint8_t*)halves;
    for (int first = 0; first < page->columns; first += COLUMNS) {
        part.columns = min_int(COLUMNS, page->columns - first);
        part.x = page->x + first;
        part.next = page->next + first * page->lanes;
        widen_fp8(page->panel + first * page->lanes, halves, part.columns * page->lanes);
        page_gemm(&part);
    }
}

void page_gemm(const PageGemm* page) {
    if (page->element == E4M3) {
        fp8_page_gemm(page);
        return;
    }
    const Gemm gemm = {
        .panel = page->panel,
        .lanes = page->lanes,
        .columns = page->columns,
        .rows = page->rows,
        .x = page->x,
        .x_row_bytes = ROW_PITCH * sizeof(float),
        .sums = page->sums,
        .sums_row_floats = ROW_PITCH,
        .next = page->next,
    };
    if (page->element == F16) {
        gemm_all_tiles(F16, 1, &gemm);
    } else if (page->element == I8) {
        gemm_all_tiles(I8, 1, &gemm);
    } else {
        gemm_all_tiles(BF16, 1, &gemm);
    }
}

void dequantized_gemm(const float (*weights)[PANEL], int first, int columns, int width, const Tile* x,
                      float (*sums)[PANEL]) {
    const Gemm gemm = {
        .panel = (const uint8_t*)weights,
        .lanes = PANEL,
        .columns = columns,
        .rows = x->rows,
        .x = x->values + first,
        .x_row_bytes = width * sizeof(float),
        .sums = sums[0],
        .sums_row_floats = PANEL,
        .next = (const uint8_t*)weights,
    };
    gemm_all_tiles(F32, 1, &gemm);
}

INLINE Element unpaired(Element element) { return element == BF16_PAIRS ? BF16 : element; }
INLINE int block_columns(Element element) { return PLANES * field_columns(element); }

// The columns after the last whole block are in the side, one to a field.
static void matmul_side(Element element, const Panel* panel, int first, const Tile* x, float (*sums)[PANEL]) {
    for (int column = first; column < panel->width; column++) {
        for (int lane = 0; lane < PANEL; lane += LANES) {
            floats weights = load_elements(element, panel->side, (column - first) * panel->lanes + lane);
            KEEP_LOOP for (int row = 0; row < x->rows; row++) {
                floats value = splat(x->values[(size_t)row * panel->width + column]);
                store(sums[row] + lane, multiply_add(weights, value, load(sums[row] + lane)));
            }
        }
    }
}

INLINE void matmul(Element element, const Panel* panel, const Tile* x, float (*sums)[PANEL]) {
    const bool rounded = HAS_BF16_DOT && element == BF16_PAIRS;
    const int slab = SLAB_BYTES / (PLANES * PANEL * field_bytes(element));
    const int blocks = panel->width / block_columns(element);
    const bool one_tile = x->rows <= FLOAT_ROWS && tiles_of(x->rows) == 1;
    const int one_tile_ahead = x->rows == 1 ? AHEAD_BYTES : 2 * AHEAD_BYTES;  // measured, on AVX-512
    int block = 0;
    if (rounded && has_amx) {
        amx_bf16_gemm(panel, x, sums);
        block = panel->width / AMX_COLUMNS * AMX_COLUMNS / block_columns(element);
    }
    for (; block < blocks; block += slab) {
        int column = block * block_columns(element);
        const uint8_t* bytes = panel->planes + (size_t)block * panel->lanes * field_bytes(element);
        Gemm gemm = {
            .panel = bytes,
            .pitch = panel->pitch,
            .lanes = panel->lanes,
            .columns = min_int(slab, blocks - block) * block_columns(element),
            .rows = x->rows,
            .x = rounded ? (const void*)(x->rounded + column) : x->values + column,
            .x_row_bytes = panel->width * (rounded ? sizeof(uint16_t) : sizeof(float)),
            .sums = sums[0],
            .sums_row_floats = PANEL,
            .next = bytes + (one_tile ? one_tile_ahead : SLAB_BYTES / PLANES),
        };
        gemm_all_tiles(element, PLANES, &gemm);
    }
    matmul_side(unpaired(element), panel, blocks * block_columns(element), x, sums);
}

INLINE void repack_rows(Element element, const Panel* panel, const uint8_t* stored, size_t row_bytes) {
    const size_t field = field_bytes(element);
    const size_t value = field_bytes(unpaired(element));
    const size_t block_bytes = PLANES * field;
    size_t done = 0;
    for (; done + CACHE_LINE <= row_bytes; done += CACHE_LINE) {
        deal(panel, done / block_bytes, stored + done, row_bytes, CACHE_LINE / field, field);
    }
    for (; done + block_bytes <= row_bytes; done += block_bytes) {
        deal(panel, done / block_bytes, stored + done, row_bytes, PLANES, field);
    }
    for (size_t offset = 0; done + offset < row_bytes; offset += value) {
        interleave(panel->side + offset * panel->lanes, stored + done + offset, panel->lanes, row_bytes, value);
    }
}

INLINE void repack_column(Element element, const Panel* panel, int column, const uint8_t* stored) {
    const size_t lanes = panel->lanes;
    const size_t value = field_bytes(unpaired(element));
    const uint8_t* from = stored + panel->first_row * value;
    const int in_planes = panel->width - panel->width % block_columns(element);
    if (column >= in_planes) {
        memcpy(panel->side + (column - in_planes) * lanes * value, from, lanes * value);
        return;
    }
    const size_t field = column / field_columns(element);
    uint8_t* to = panel->planes + field % PLANES * panel->pitch + field / PLANES * lanes * field_bytes(element);
    to += column % field_columns(element) * value;
    for (size_t lane = 0; lane < lanes; lane++) memcpy(to + lane * field_bytes(element), from + lane * value, value);
}

void repack_columns(Element element, const Panel* panel, int first, int count, const uint8_t* stored,
                    size_t column_bytes) {
    for (int column = first; column < first + count; column++, stored += column_bytes) {
        if (element == F32) {
            repack_column(F32, panel, column, stored);
        } else if (element == F16) {
            repack_column(F16, panel, column, stored);
        } else {
            repack_column(BF16_PAIRS, panel, column, stored);
        }
    }
}

INLINE void decode(Element element, const Panel* panel, int lane, float* out) {
    enum { GATHERED = 16 };  // blocks that are brought together, and then widened a vector at a time
    const size_t field = field_bytes(element);
    const size_t lanes = panel->lanes;
    const size_t pitch = panel->pitch;
    const uint8_t* fields = panel->planes + lane * field;
    const int blocks = panel->width / block_columns(element);
    _Alignas(CACHE_LINE) uint8_t row[GATHERED * PLANES * 4] = {0};
    for (int first = 0; first < blocks; first += GATHERED) {
        const int count = min_int(GATHERED, blocks - first);
        KEEP_LOOP for (int block = 0; block < count; block++, fields += lanes * field) {
            UNROLL for (int plane = 0; plane < PLANES; plane++) {
                memcpy(row + (block * PLANES + plane) * field, fields + plane * pitch, field);
            }
        }
        const int columns = count * block_columns(element);
        for (int column = 0; column < columns; column += LANES) {
            store_first(out + column, load_elements(unpaired(element), row, column), columns - column);
        }
        out += columns;
    }
    for (int column = 0; column < panel->width % block_columns(element); column++) {
        *out++ = load_elements(unpaired(element), panel->side, column * lanes + lane)[0];
    }
}

FORMAT_KERNELS(F32)
FORMAT_KERNELS(F16)
FORMAT_KERNELS(BF16_PAIRS)

const Format FLOAT_FORMATS[] = {
    {"F32", PLANES, 4, F32, READS_VALUES, repack_F32, matmul_F32, decode_F32, NULL, NULL, false},
    {"F16", PLANES, 2, F16, READS_VALUES, repack_F16, matmul_F16, decode_F16, NULL, NULL, false},
    {"BF16", 2 * PLANES, 4, BF16, HAS_BF16_DOT ? READS_ROUNDED : READS_VALUES, repack_BF16_PAIRS, matmul_BF16_PAIRS,
     decode_BF16_PAIRS, NULL, NULL, false},
    {0},
};
