// AMX has eight tile registers of up to 16 rows of 64 bytes. Here 0 to 3 hold sums, 4 and 5 activations, and 6 and 7
// weights, whose rows are fields of LANES lanes as in a panel.
#include "common/amx.h"

#if MAY_HAVE_AMX
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

// The compilers' own intrinsics do not say that they touch memory.
#define TILE_LOAD(tile, from, pitch) \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile::"r"(from), "r"((size_t)(pitch)) : "memory")
#define TILE_STORE(tile, to, pitch) \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" ::"r"(to), "r"((size_t)(pitch)) : "memory")
#define TILE_DOT(sums, x, weights) __asm__ volatile("tdpbf16ps %%tmm" #weights ", %%tmm" #x ", %%tmm" #sums::)
#define TILE_CONFIGURE(config) __asm__ volatile("ldtilecfg %0" ::"m"(config))
#define TILE_RELEASE() __asm__ volatile("tilerelease" ::)

enum { TILE_BYTES = sizeof(words) };  // of a row

bool has_amx;

__attribute__((constructor)) static void ask_for_tiles(void) {
    enum { BF16_AND_TILE = 1 << 22 | 1 << 24, ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18 };
    unsigned eax, ebx, ecx, edx;
    has_amx = __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & BF16_AND_TILE) == BF16_AND_TILE &&
              syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0;
}

// Tiles 0, 1 and 4 get `upper` rows, and 2, 3 and 5 get `lower`.
static void configure(int upper, int lower) {
    const struct {
        uint8_t palette;
        uint8_t reserved[15];
        uint16_t bytes[16];
        uint8_t rows[16];
    } config = {
        .palette = 1,
        .bytes = {TILE_BYTES, TILE_BYTES, TILE_BYTES, TILE_BYTES, TILE_BYTES, TILE_BYTES, TILE_BYTES, TILE_BYTES},
        .rows = {upper, upper, lower, lower, upper, lower, LANES, LANES},
    };
    TILE_CONFIGURE(config);
}

void amx_deal(uint16_t* rounded, int width) {
    for (; width >= AMX_COLUMNS; width -= AMX_COLUMNS, rounded += AMX_COLUMNS) {
        uint32_t pairs[LANES][PLANES];
        uint32_t dealt[PLANES][LANES];
        memcpy(pairs, rounded, sizeof pairs);
        for (int field = 0; field < LANES; field++) {
            for (int plane = 0; plane < PLANES; plane++) dealt[plane][field] = pairs[field][plane];
        }
        memcpy(rounded, dealt, sizeof dealt);
    }
}

// Up to two tiles of rows. Their sums stay in tiles while all the columns go by.
static void bf16_rows(const Panel* panel, const uint16_t* x, int rows, bool prefetches, float (*sums)[PANEL]) {
    const size_t field_bytes = 4 * panel->lanes;
    const size_t x_pitch = panel->width * sizeof *x;
    const bool two = rows > AMX_ROWS;
    configure(min_int(rows, AMX_ROWS), two ? rows - AMX_ROWS : 1);
    TILE_LOAD(0, sums[0], sizeof *sums);
    TILE_LOAD(1, sums[0] + LANES, sizeof *sums);
    if (two) {
        TILE_LOAD(2, sums[AMX_ROWS], sizeof *sums);
        TILE_LOAD(3, sums[AMX_ROWS] + LANES, sizeof *sums);
    }
    for (int piece = 0; piece < panel->width / AMX_COLUMNS * PLANES; piece++, x += AMX_COLUMNS / PLANES) {
        const uint8_t* weights = panel->planes + piece % PLANES * panel->pitch + piece / PLANES * LANES * field_bytes;
        for (size_t at = 0; prefetches && at < LANES * field_bytes; at += CACHE_LINE) {
            __builtin_prefetch(weights + LANES * field_bytes + at);
        }
        TILE_LOAD(4, x, x_pitch);
        TILE_LOAD(6, weights, field_bytes);
        TILE_DOT(0, 4, 6);
        TILE_LOAD(7, weights + TILE_BYTES, field_bytes);
        TILE_DOT(1, 4, 7);
        if (two) {
            TILE_LOAD(5, x + AMX_ROWS * panel->width, x_pitch);
            TILE_DOT(2, 5, 6);
            TILE_DOT(3, 5, 7);
        }
    }
    TILE_STORE(0, sums[0], sizeof *sums);
    TILE_STORE(1, sums[0] + LANES, sizeof *sums);
    if (two) {
        TILE_STORE(2, sums[AMX_ROWS], sizeof *sums);
        TILE_STORE(3, sums[AMX_ROWS] + LANES, sizeof *sums);
    }
}

void amx_bf16_gemm(const Panel* panel, const Tile* x, float (*sums)[PANEL]) {
    for (int row = 0; row < x->rows; row += 2 * AMX_ROWS) {
        const uint16_t* rounded = x->rounded + (size_t)row * panel->width;
        bf16_rows(panel, rounded, min_int(x->rows - row, 2 * AMX_ROWS), row == 0, sums + row);
    }
    TILE_RELEASE();
}

void amx_probe(int turns) {
    configure(AMX_ROWS, AMX_ROWS);
    for (int turn = 0; turn < turns; turn++) {
        TILE_DOT(0, 4, 6);
        TILE_DOT(1, 4, 7);
        TILE_DOT(2, 5, 6);
        TILE_DOT(3, 5, 7);
    }
    TILE_RELEASE();
}
#endif
