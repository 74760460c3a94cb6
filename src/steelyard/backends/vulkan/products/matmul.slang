// The product for many tokens, which is bound by arithmetic.
//
// A workgroup multiplies `TILE_TOKENS` by `BLOCK_ROWS`, `DEPTH` columns at a time. Both sides pass through shared
// memory as halves, and the next columns wait in registers meanwhile. Sums are float32. With `COOPERATIVE`, each
// subgroup takes a `PATCH_TOKENS` by `PATCH_ROWS` patch in cooperative matrices. Otherwise each thread takes 4 by 4.
#include "products/product.slang"

// In octets, of eight halves. The odd pitch puts neighbouring lines in different banks.
static const uint OCTETS = DEPTH / 8;
static const uint LINE = OCTETS + 1;
static const uint ALL_LINES = (TILE_TOKENS + BLOCK_ROWS) * LINE; // the tokens' lines, and then the rows'

// Once the product is done, each crew of threads passes its sums through the same memory, a strip of tokens at a time.
#if COOPERATIVE
static const uint CREW = SUBGROUP;
static const uint STRIP_TOKENS = MATRIX_M;
#else
static const uint CREW = THREADS;
static const uint STRIP_TOKENS = TILE_TOKENS;
#endif
static const uint STRIP = STRIP_TOKENS * PATCH_ROWS / 4;
static const uint STRIPS = THREADS / CREW * STRIP;

groupshared uint4 lines[ALL_LINES > STRIPS ? ALL_LINES : STRIPS];
groupshared uint tile_tokens[TILE_TOKENS];
groupshared float token_factors[TILE_TOKENS];

static const uint LINE_GROUPS = DEPTH / GROUP;
static const uint OWN_GROUPS = (BLOCK_ROWS * LINE_GROUPS + THREADS - 1) / THREADS;
static const uint OWN_OCTETS = (TILE_TOKENS * OCTETS + THREADS - 1) / THREADS;

// One thread's share of `DEPTH` columns.
struct Fetched {
    Group groups[OWN_GROUPS];
    uint4 octets[OWN_OCTETS];

    __init(Tile tile, uint inputs[OWN_OCTETS], uint step, uint thread) {
        [ForceUnroll] for (uint i = 0; i < OWN_GROUPS; i++) {
            const uint row = tile.first_row + (thread + i * THREADS) / LINE_GROUPS;
            uint group = step * LINE_GROUPS + thread % LINE_GROUPS;
            if (WIDTH % DEPTH != 0) group = min(group, GROUPS - 1); // which multiplies the input's padding
            groups[i] = Group(tile.holder(row).planes, tile.stored_row(row) * GROUPS + group);
        }
        [ForceUnroll] for (uint i = 0; i < OWN_OCTETS; i++) {
            octets[i] = read_words4((uint8_t*)p.x, inputs[i] + step * OCTETS);
        }
    }

    void store(uint thread) {
        [ForceUnroll] for (uint i = 0; i < OWN_OCTETS; i++) {
            const uint n = (thread + i * THREADS) / OCTETS;
            if (TILE_TOKENS * OCTETS % THREADS != 0 && n >= TILE_TOKENS) break;
            lines[n * LINE + thread % OCTETS] = octets[i];
        }
        [ForceUnroll] for (uint i = 0; i < OWN_GROUPS; i++) {
            const uint row = (thread + i * THREADS) / LINE_GROUPS;
            if (BLOCK_ROWS * LINE_GROUPS % THREADS != 0 && row >= BLOCK_ROWS) break;
            const uint first = (TILE_TOKENS + row) * LINE + thread % LINE_GROUPS * (GROUP / 8);
            [ForceUnroll] for (uint octet = 0; octet < GROUP / 8; octet++) {
                lines[first + octet] = groups[i].halves(octet);
            }
        }
    }
};

// Writes the results of a strip, whose sums are at `lines[strip]` as [token][row].
void write_strip(Tile tile, uint strip, uint first_token, uint first_row, uint member) {
    static const uint ACROSS = PATCH_ROWS / ROWS_PER_RESULT;
    static const uint EACH = (STRIP_TOKENS * ACROSS + CREW - 1) / CREW;
    static const uint AT_ONCE = EACH < 8 ? EACH : 8; // loads that are in flight together
    [loop] for (uint first = 0; first < EACH; first += AT_ONCE) {
        float results[AT_ONCE];
        float* addresses[AT_ONCE];
        bool live[AT_ONCE];
        [ForceUnroll] for (uint i = 0; i < AT_ONCE; i++) {
            const uint index = member + (first + i) * CREW;
            const uint word = min(index, STRIP_TOKENS * ACROSS - 1) * ROWS_PER_RESULT;
            const uint n = first_token + word / PATCH_ROWS;
            const uint row = tile.first_row + first_row + word % PATCH_ROWS;
            const uint result = min(row / ROWS_PER_RESULT, tile.target.results - 1);
            live[i] = index < STRIP_TOKENS * ACROSS && n < tile.tokens && result == row / ROWS_PER_RESULT;
            float2 values = 0;
            [ForceUnroll] for (uint r = 0; r < ROWS_PER_RESULT; r++) {
                values[r] = asfloat(lines[strip + word / 4][word % 4 + r]) * token_factors[n] + tile.bias(row + r);
            }
            results[i] = finish(values, tile.previous(tile_tokens[n], result));
            addresses[i] = tile.address(tile_tokens[n], result);
        }
        [ForceUnroll] for (uint i = 0; i < AT_ONCE; i++) {
            if (live[i]) *addresses[i] = results[i];
        }
    }
}

#if COOPERATIVE
using namespace linalg;
typealias Inputs = CoopMat<half, MemoryScope.Subgroup, MATRIX_M, MATRIX_K, CoopMatMatrixUse.MatrixA>;
typealias Weights = CoopMat<half, MemoryScope.Subgroup, MATRIX_K, MATRIX_N, CoopMatMatrixUse.MatrixB>;
typealias Accumulator = CoopMat<float, MemoryScope.Subgroup, MATRIX_M, MATRIX_N, CoopMatMatrixUse.MatrixAccumulator>;

static const uint DOWN = PATCH_TOKENS / MATRIX_M;
static const uint ALONG = PATCH_ROWS / MATRIX_N;

struct Sums {
    Accumulator matrices[DOWN][ALONG];
    uint first_token;
    uint first_row;

    __init(uint thread) {
        first_token = thread / SUBGROUP / (BLOCK_ROWS / PATCH_ROWS) * PATCH_TOKENS;
        first_row = thread / SUBGROUP % (BLOCK_ROWS / PATCH_ROWS) * PATCH_ROWS;
        [ForceUnroll] for (uint i = 0; i < DOWN * ALONG; i++) matrices[i / ALONG][i % ALONG] = Accumulator(0.0);
    }

    [mutating] [ForceInline] void add(uint thread) {
        [ForceUnroll] for (uint octet = 0; octet < OCTETS; octet += MATRIX_K / 8) {
            Weights weights[ALONG];
            [ForceUnroll] for (uint j = 0; j < ALONG; j++) {
                const uint line = TILE_TOKENS + first_row + j * MATRIX_N;
                weights[j] = Weights.Load<CoopMatMatrixLayout.ColumnMajor>(lines, line * LINE + octet, LINE);
            }
            [ForceUnroll] for (uint i = 0; i < DOWN; i++) {
                const uint line = first_token + i * MATRIX_M;
                let inputs = Inputs.Load<CoopMatMatrixLayout.RowMajor>(lines, line * LINE + octet, LINE);
                [ForceUnroll] for (uint j = 0; j < ALONG; j++) {
                    matrices[i][j] = coopMatMulAdd<float, false>(inputs, weights[j], matrices[i][j]);
                }
            }
        }
    }

    [ForceInline] void write(Tile tile, uint thread) {
        const uint strip = thread / SUBGROUP * STRIP;
        [ForceUnroll] for (uint i = 0; i < DOWN; i++) {
            barrier();
            [ForceUnroll] for (uint j = 0; j < ALONG; j++) {
                matrices[i][j].Store<CoopMatMatrixLayout.RowMajor>(lines, strip + j * MATRIX_N / 4, PATCH_ROWS / 4);
            }
            barrier();
            write_strip(tile, strip, first_token + i * MATRIX_M, first_row, thread % SUBGROUP);
        }
    }
};

#else
// A thread's tokens and rows are spread out, so that neighbouring threads read neighbouring lines.
static const uint ALONG = BLOCK_ROWS / 4;
static const uint DOWN = TILE_TOKENS / 4;

struct Sums {
    float sums[4][4];

    __init(uint thread) { sums = {}; }

    [mutating] void add(uint thread) {
        [loop] for (uint octet = 0; octet < OCTETS; octet++) {
            float4 weights[4][2];
            [ForceUnroll] for (uint j = 0; j < 4; j++) {
                const uint4 words = lines[(TILE_TOKENS + thread % ALONG + j * ALONG) * LINE + octet];
                weights[j] = {widen(words.xy, TYPE_FP16), widen(words.zw, TYPE_FP16)};
            }
            [ForceUnroll] for (uint i = 0; i < 4; i++) {
                const uint4 words = lines[(thread / ALONG + i * DOWN) * LINE + octet];
                const float4 inputs[2] = {widen(words.xy, TYPE_FP16), widen(words.zw, TYPE_FP16)};
                [ForceUnroll] for (uint j = 0; j < 4; j++) {
                    sums[i][j] += dot(inputs[0], weights[j][0]) + dot(inputs[1], weights[j][1]);
                }
            }
        }
    }

    void write(Tile tile, uint thread) {
        barrier();
        [ForceUnroll] for (uint i = 0; i < 16; i++) {
            const uint word = (thread / ALONG + i / 4 * DOWN) * BLOCK_ROWS + thread % ALONG + i % 4 * ALONG;
            lines[word / 4][word % 4] = asuint(sums[i / 4][i % 4]);
        }
        barrier();
        write_strip(tile, 0, 0, 0, thread);
    }
};
#endif

KERNEL void matmul(uint3 workgroup: SV_GroupID) {
    const uint thread = ::thread();
    const Tile tile = Tile(workgroup.xy, BLOCK_ROWS, TILE_TOKENS);
    if (tile.tokens <= 0) return;
    start_decoding(thread);
    for (uint n = thread; n < TILE_TOKENS; n += THREADS) {
        const uint token = tile.token(n);
        tile_tokens[n] = token;
        token_factors[n] = p.scales[input_row(token)] * input_weight(token);
    }
    uint inputs[OWN_OCTETS];
    [ForceUnroll] for (uint i = 0; i < OWN_OCTETS; i++) {
        inputs[i] = input_row(tile.token((thread + i * THREADS) / OCTETS)) * (PITCH / 8) + thread % OCTETS;
    }

    static const uint STEPS = (WIDTH + DEPTH - 1) / DEPTH;
    Sums sums = Sums(thread);
    Fetched fetched = Fetched(tile, inputs, 0, thread);
    [loop] for (uint step = 0; step < STEPS; step++) {
        barrier();
        fetched.store(thread);
        fetched = Fetched(tile, inputs, min(step + 1, STEPS - 1), thread);
        barrier();
        sums.add(thread);
    }
    sums.write(tile, thread);
}
