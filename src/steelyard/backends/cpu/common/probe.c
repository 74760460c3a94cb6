// Loops that reach the machine's peak bandwidth and arithmetic. probe.py times them. Each returns how much it did.
#include "abi.h"
#include "common/amx.h"
#include "common/pool.h"

enum {
    PIECE_BYTES = 2016 << 10,  // no power of two, or the streams would contend for the same cache sets
    CHAINS = 12,               // independent sums: enough to cover the latency of two units
    TURNS = 1 << 14,
};

typedef struct {
    const uint8_t* bytes;
    int streams;
    int ahead;
} Reading;

// One word of each cache line brings in all of it.
static void read_piece(const void* argument, int item) {
    const Reading reading = *(const Reading*)argument;
    const size_t stream_bytes = PIECE_BYTES / reading.streams;
    const uint8_t* piece = reading.bytes + (size_t)item * PIECE_BYTES;
    words seen = {0};
    for (size_t offset = 0; offset < stream_bytes; offset += 2 * CACHE_LINE) {
        for (const uint8_t* lines = piece + offset; lines < piece + PIECE_BYTES; lines += stream_bytes) {
            if (reading.ahead) {
                __builtin_prefetch(lines + reading.ahead);
                __builtin_prefetch(lines + reading.ahead + CACHE_LINE);
            }
            seen |= load_words(lines) | load_words(lines + CACHE_LINE);
        }
    }
    PIN(seen);
}

// Each thread reads `streams` places at once, a power of two, and prefetches `ahead` bytes further unless that is 0.
EXPORT double probe_reading(Pool* pool, const uint8_t* bytes, size_t count, int streams, int ahead) {
    int pieces = (int)(count / PIECE_BYTES);
    pool_run(pool, read_piece, &(Reading){bytes, streams, ahead}, pieces);
    return (double)pieces * PIECE_BYTES;
}

INLINE int products_per_lane(Arithmetic arithmetic) {
    if (arithmetic == ARITHMETIC_INT8) return 4;
    return arithmetic == ARITHMETIC_BF16 && HAS_BF16_DOT ? 2 : 1;
}

INLINE words add_products(Arithmetic arithmetic, words sum, words a, words b) {
#if HAS_BF16_DOT
    if (arithmetic == ARITHMETIC_BF16) return (words)dot_bf16((floats)sum, a, b);
#endif
    if (arithmetic != ARITHMETIC_INT8) return (words)multiply_add((floats)a, (floats)b, (floats)sum);
#if HAS_BYTE_DOT
    return (words)dot_bytes((ints)sum, a, b);
#else
    return (words)((shorts)sum + multiply_pairs(a, b));
#endif
}

INLINE void compute(Arithmetic arithmetic) {
    words a = (words)splat(0.5f);
    words b = a;
    words sums[CHAINS] = {0};
    PIN(b);
    for (int turn = 0; turn < TURNS; turn++) {
        UNROLL for (int chain = 0; chain < CHAINS; chain++) {
            PIN(a);
            words sum = add_products(arithmetic, sums[chain], a, b);
            PIN(sum);
            sums[chain] = sum;
        }
    }
}

static void compute_item(const void* argument, int item) {
    switch (*(const Arithmetic*)argument) {
    case ARITHMETIC_F32:
        compute(ARITHMETIC_F32);
        break;
    case ARITHMETIC_BF16:
        compute(ARITHMETIC_BF16);
        break;
    case ARITHMETIC_INT8:
        compute(ARITHMETIC_INT8);
        break;
    }
}

static void compute_on_amx(const void* argument, int item) {
    if (has_amx) amx_probe(TURNS / 8);
}

EXPORT double probe_arithmetic(Pool* pool, Arithmetic arithmetic, int items) {
    if (has_amx && arithmetic == ARITHMETIC_BF16) {
        pool_run(pool, compute_on_amx, &arithmetic, items);
        return 2.0 * items * (TURNS / 8) * 4 * AMX_ROWS * LANES * LANES * products_per_lane(arithmetic);
    }
    pool_run(pool, compute_item, &arithmetic, items);
    return 2.0 * items * TURNS * CHAINS * LANES * products_per_lane(arithmetic);
}
