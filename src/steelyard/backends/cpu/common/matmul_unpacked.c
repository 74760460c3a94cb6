// Matmuls with the formats that have an unpacker. One row is multiplied while a group is in registers. For more, the
// group goes through the L1 cache to a GEMM that the formats share.
#include "common/awq_gptq.h"
#include "common/dot.h"
#include "common/mlx.h"
#include "common/packed_rows.h"
#include "gguf_unpackers.h"  // generated from the files in unpackers/

typedef struct {
    int values;
    int side_bytes;
    int field_bytes;  // of each field of the side
    int code_words;
} Layout;

#define LAYOUT(name) ((Layout){name##_VALUES, name##_SIDE_BYTES, name##_FIELD_BYTES, name##_CODE_WORDS})
#define RUNS(length, bits) ((Shape){.run = length, .code_bits = bits})

// The block that holds a panel's group. Prefetches as much as a group reads.
INLINE Block block_with(Layout layout, const Panel* panel, size_t group) {
    const size_t groups = layout.values / GROUP;
    const size_t plane_bytes = 4 * layout.code_words / PLANES;
    const size_t lanes = panel->lanes;
    const size_t share = plane_bytes * PANEL / groups;
    UNROLL for (int plane = 0; plane < PLANES; plane++) {
        const uint8_t* ahead = panel->planes + plane * panel->pitch + group * share + AHEAD_BYTES;
        UNROLL for (size_t offset = 0; offset < share; offset += CACHE_LINE) __builtin_prefetch(ahead + offset);
    }
    const size_t side_share = layout.side_bytes * PANEL / groups;
    UNROLL for (size_t offset = 0; offset < side_share; offset += CACHE_LINE) {
        __builtin_prefetch(panel->side + group * side_share + offset + 2 * AHEAD_BYTES);
    }
    size_t index = group / groups;
    const uint8_t* planes = panel->planes + index * plane_bytes * lanes;
    return (Block){planes, panel->side + index * layout.side_bytes * lanes, panel->pitch, lanes, 0, panel, index};
}

// Scales the dot products of two half runs, from which their zero has been taken, and adds them to the sums.
INLINE void add_half_runs(const Dot dots[2], const Group* group, const Q8Group* restrict x, float* restrict sums) {
    const floats first = to_floats(dots[0].sum) * group->scalings[0].scale;
    const floats both = multiply_add(to_floats(dots[1].sum), group->scalings[1].scale, first);
    store(sums, multiply_add(both, splat(x->scale), load(sums)));
}

// What a half run's dot product starts from, so that it ends as if `zero` had been taken from each code.
INLINE ints half_run_start(const Q8Group* x, int run, int zero) {
    const int32_t start = x->half_starts[run];
    return (zero == HALF_RUN_ZERO ? start : start / HALF_RUN_ZERO * zero) + (ints){0};
}

// Adds the products of `vectors` groups with `rows` rows. A row is rounded alike whatever their number.
INLINE void add_groups(Shape shape, const Group* groups, int vectors, int rows, const Q8Group* restrict x,
                       float* restrict sums) {
    const int runs = GROUP / shape.run;
    Dot dots[BYTE_ROWS][BYTE_VECTORS][2] = {0};
    if (runs == 2) {
        UNROLL for (int part = 0; part < 2 * rows; part++) {
            const ints start = half_run_start(&x[part / 2], part % 2, groups->zero);
            UNROLL for (int vector = 0; vector < vectors; vector++) dots[part / 2][vector][part % 2].sum = start;
        }
    }
    UNROLL for (int word = 0; word < shape.run / 4; word++) {
        UNROLL for (int part = 0; part < rows * runs; part++) {
            const int row = part / runs;
            const int run = part % runs;
            const words codes = word_of(shape, &x[row], run, word);
            UNROLL for (int vector = 0; vector < vectors; vector++) {
                const words weights = groups[vector].codes[run * shape.run / 4 + word];
                dots[row][vector][run] = add_word(shape, dots[row][vector][run], word, weights, codes);
            }
        }
    }
    UNROLL for (int row = 0; row < rows; row++) {
        UNROLL for (int vector = 0; vector < vectors; vector++) {
            float* out = sums + row * PANEL + vector * LANES;
            if (runs == 1) {
                add_dot(shape, 0, dots[row][vector][0], groups[vector].scalings[0], &x[row], out);
            } else {
                add_half_runs(dots[row][vector], &groups[vector], &x[row], out);
            }
        }
    }
}

// The shared GEMM takes half runs with the one zero for which the activations have their starts ready.
INLINE void keep_group(Shape shape, const Group* group, int zero, Group* kept) {
    const uint32_t raise = shape.run < GROUP ? 0x01010101u * (HALF_RUN_ZERO - zero) : 0;
    UNROLL for (int word = 0; word < GROUP_WORDS; word++) kept->codes[word] = group->codes[word] + raise;
    if (shape.run < GROUP) {
        UNROLL for (int run = 0; run < 2; run++) kept->scalings[run].scale = group->scalings[run].scale;
        kept->zero = HALF_RUN_ZERO;
    } else {
        kept->scalings[0] = group->scalings[0];
    }
}

// A tall tile of activations passes through L1, and a wide one through L2 as well.
INLINE void prefetch_activations(const Q8Group* x, int rows) {
    const uint8_t* ahead = (const uint8_t*)x + TILE_ROWS * sizeof *x;
    UNROLL for (size_t offset = 0; offset < rows * sizeof *x; offset += CACHE_LINE) __builtin_prefetch(ahead + offset);
}

// `groups` has one for each vector of a panel.
INLINE void gemm_group(Shape shape, const Group* groups, int rows, const Q8Group* restrict x, float* restrict sums) {
    const int at_once = max_int(1, BYTE_ROWS * shape.run / GROUP);
    KEEP_LOOP for (int first = 0; first < PANEL_VECTORS; first += BYTE_VECTORS, sums += BYTE_VECTORS * LANES) {
        Group held[BYTE_VECTORS];  // in registers
        UNROLL for (int vector = 0; vector < BYTE_VECTORS; vector++) {
            keep_group(shape, &groups[first + vector], HALF_RUN_ZERO, &held[vector]);
        }
        int row = 0;
        KEEP_LOOP for (; row + at_once <= rows; row += at_once) {
            prefetch_activations(x + row, at_once);
            add_groups(shape, held, BYTE_VECTORS, at_once, x + row, sums + row * PANEL);
        }
        KEEP_LOOP for (; row < rows; row++) add_groups(shape, held, BYTE_VECTORS, 1, x + row, sums + row * PANEL);
    }
}

// Without HAS_BYTE_DOT, narrower codes are multiplied faster. Half runs have codes of at most 7 bits.
static __attribute__((noinline)) void shared_gemm(int run, int code_bits, const Group* groups, int rows,
                                                  const Q8Group* restrict x, float* restrict sums) {
    if (run < GROUP) {
        gemm_group(RUNS(GROUP / 2, 7), groups, rows, x, sums);
    } else if (code_bits == 8) {
        gemm_group(RUNS(GROUP, 8), groups, rows, x, sums);
    } else if (code_bits > 5 || HAS_BYTE_DOT) {
        gemm_group(RUNS(GROUP, 7), groups, rows, x, sums);
    } else {
        gemm_group(RUNS(GROUP, 5), groups, rows, x, sums);
    }
}

// Writes out one lane of a group.
static __attribute__((noinline)) void decode_group(int run, const Group* group, float* out) {
    KEEP_LOOP for (int word = 0; word < GROUP_WORDS; word++) {
        const Scaling* scaling = &group->scalings[4 * word >= run];
        for (int byte = 0; byte < 4; byte++) {
            const int code = group->codes[word][0] >> 8 * byte & 0xFF;
            const float scale = scaling->scale[0];
            *out++ = run < GROUP ? scale * (code - group->zero) : scale * code + scaling->offset[0];
        }
    }
}

// Turns a panel's part of the table of scales, or of offsets. `spare` has room for it.
static void transpose_table(const Panel* panel, const Table* table, Element element, uint8_t* spare) {
    const size_t size = scale_bytes(element);
    const size_t row_bytes = size * panel->tables->across;
    uint8_t* scales = table->bytes + panel->first_row * row_bytes;
    memcpy(spare, scales, panel->lanes * row_bytes);
    for (size_t at = 0; at < row_bytes; at += size) {
        uint8_t* to = scales + at * panel->lanes;
        if (size == 1) interleave(to, spare + at, panel->lanes, row_bytes, 1);
        if (size == 2) interleave(to, spare + at, panel->lanes, row_bytes, 2);
        if (size == 4) interleave(to, spare + at, panel->lanes, row_bytes, 4);
    }
}

static __attribute__((noinline)) void repack_rows(Layout layout, void (*recode)(uint8_t*), const Panel* panel,
                                                  uint8_t* stored, size_t row_bytes) {
    const int lanes = panel->lanes;
    for (size_t index = 0; index < (size_t)panel->width / layout.values; index++) {
        uint8_t* block = stored + index * (layout.side_bytes + 4 * layout.code_words);
        for (int lane = 0; lane < lanes; lane++) recode(block + lane * row_bytes);
        for (int at = 0; at < layout.side_bytes; at += layout.field_bytes) {
            uint8_t* to = panel->side + (index * layout.side_bytes + at) * lanes;
            if (layout.field_bytes == 1) interleave(to, block + at, lanes, row_bytes, 1);
            if (layout.field_bytes == 2) interleave(to, block + at, lanes, row_bytes, 2);
            if (layout.field_bytes == 4) interleave(to, block + at, lanes, row_bytes, 4);
        }
        for (int word = 0; word < layout.code_words; word += PLANES) {
            const uint8_t* from = block + layout.side_bytes + 4 * word;
            deal(panel, (index * layout.code_words + word) / PLANES, from, row_bytes, PLANES, 4);
        }
    }
    const Tables* tables = panel->tables;
    if (tables->scales.bytes && !tables->row_shift) transpose_table(panel, &tables->scales, tables->element, stored);
    if (tables->offsets.bytes) transpose_table(panel, &tables->offsets, tables->offset_element, stored);
}

// One loop serves a matmul and, where `x` is null, the decoding of the row `lane`, so an unpacker is compiled only
// once.
#define MATMUL_KERNEL(name)                                                                                        \
    static __attribute__((noinline)) void sweep_##name(const Panel* where, const Tile* x, int lane,                \
                                                       float* restrict out) {                                      \
        const Panel panel = *where;                                                                                \
        const Shape shape = RUNS(name##_RUN, name##_CODE_BITS);                                                    \
        const int rows = x ? x->rows : 0;                                                                          \
        const int vectors = x ? PANEL_VECTORS : 1;                                                                 \
        Group groups[PANEL_VECTORS];                                                                               \
        KEEP_LOOP for (size_t index = 0; index < (size_t)panel.width / GROUP; index++) {                           \
            Block block = block_with(LAYOUT(name), &panel, index);                                                 \
            KEEP_LOOP for (int vector = 0; vector < vectors; vector++) {                                           \
                block.first = lane + vector * LANES;                                                               \
                Group group = unpack_##name(block, index % (name##_VALUES / GROUP));                               \
                if (rows == 1) {                                                                                   \
                    add_groups(shape, &group, 1, 1, x->quantized + index, out + block.first);                      \
                } else {                                                                                           \
                    keep_group(shape, &group, group.zero, &groups[vector]);                                        \
                }                                                                                                  \
            }                                                                                                      \
            if (rows > 1) shared_gemm(shape.run, shape.code_bits, groups, rows, x->quantized + index * rows, out); \
            if (!x) decode_group(shape.run, groups, out + index * GROUP);                                          \
        }                                                                                                          \
    }                                                                                                              \
    static void matmul_##name(const Panel* panel, const Tile* x, float (*sums)[PANEL]) {                           \
        sweep_##name(panel, x, 0, sums[0]);                                                                        \
    }

#define ROW_KERNELS(name)                                                              \
    MATMUL_KERNEL(name)                                                                \
    static void recode_block_##name(uint8_t* stored) { recode_##name(stored); }        \
    static void repack_##name(const Panel* panel, uint8_t* stored, size_t row_bytes) { \
        repack_rows(LAYOUT(name), recode_block_##name, panel, stored, row_bytes);      \
    }                                                                                  \
    static void decode_##name(const Panel* panel, int lane, float* out) { sweep_##name(panel, NULL, lane, out); }

// GPTQ in 8 bits, which is stored in bands. common/awq_gptq.h has its other parts.
BLOCK_LAYOUT(GPTQ8, /*values=*/BAND, /*run=*/32, /*code_bits=*/8, /*side_fields=*/0, /*field_bytes=*/1,
             /*code_words=*/8);

INLINE Group unpack_GPTQ8(Block block, int number) {
    Group group;
    UNROLL for (int word = 0; word < GROUP_WORDS; word++) group.codes[word] = byte_codes(block, 0, word);
    floats scale = group_scales(block.panel, scale_of_block(block), block.first);
    group.scalings[0] = (Scaling){scale, -scale * group_byte_zeros(block.panel, scale_of_block(block), block.first)};
    return group;
}

#define FIELDS(format)                                                                          \
    .name = #format, .block = format##_VALUES, .plane_bytes = 4 * format##_CODE_WORDS / PLANES, \
    .has_grid = format##_HAS_GRID, .matmul = matmul_##format,                                   \
    .reads = LIMITS_PAIRS(format##_CODE_BITS) ? READS_LIMITED_PAIRS : READS_QUANTIZED
#define ROW_FORMAT(name) {FIELDS(name), .repack = repack_##name, .decode = decode_##name},

// clang-format off
EACH_GGUF_UNPACKER(ROW_KERNELS)
EACH_ROW_UNPACKER(ROW_KERNELS)
EACH_MLX_UNPACKER(ROW_KERNELS)
MATMUL_KERNEL(GPTQ8)

const Format UNPACKED_FORMATS[] = {
    EACH_GGUF_UNPACKER(ROW_FORMAT)
    EACH_ROW_UNPACKER(ROW_FORMAT)
    EACH_MLX_UNPACKER(ROW_FORMAT)
    {FIELDS(GPTQ8), .repack_band = repack_bytes},
    {0},
};
// clang-format on
