// FlashAttention on cooperative matrices. The grid is (part of the values, tile of heads, tile of rows).
//
// A subgroup has MATRIX_M queries, and a workgroup passes KEYS keys and values at a time through shared memory.
// Vulkan does not say which lane holds which element of a matrix, so a row's maximum can be found only through shared
// memory. That is seldom needed: weights are relative to a `peak` that may lag behind the true maximum by up to SLACK.
// While it does, and no key is masked, the softmax is elementwise. The weights' sums are a product with ones.
#include "common/attention.slang"

using namespace linalg;
typealias Left = CoopMat<half, MemoryScope.Subgroup, MATRIX_M, MATRIX_K, CoopMatMatrixUse.MatrixA>;
typealias Right = CoopMat<half, MemoryScope.Subgroup, MATRIX_K, MATRIX_N, CoopMatMatrixUse.MatrixB>;
typealias Sums = CoopMat<float, MemoryScope.Subgroup, MATRIX_M, MATRIX_N, CoopMatMatrixUse.MatrixAccumulator>;
typealias Halves = CoopMat<half, MemoryScope.Subgroup, MATRIX_M, MATRIX_N, CoopMatMatrixUse.MatrixAccumulator>;
static const CoopMatMatrixLayout BY_ROWS = CoopMatMatrixLayout.RowMajor;
static const CoopMatMatrixLayout BY_COLUMNS = CoopMatMatrixLayout.ColumnMajor;

static const float SLACK = 10;  // so a weight is at most 1,024, which a half holds

// Shared memory is in lines of 16-byte cells. One more cell in each puts neighbouring lines in different banks.
static const uint KEY_CELLS = PADDED_KEY_SIZE / 8;
static const uint VALUE_CELLS = OWN_VALUE_SIZE / 8;
static const uint KEY_LINE = KEY_CELLS + 1;
static const uint VALUE_LINE = VALUE_CELLS + 1;
static const uint SCORE_LINE = KEYS / 4 + 1;
static const uint WEIGHT_LINE = KEYS / 8 + 1;
static const uint QUERIES = SUBGROUPS * MATRIX_M;

groupshared uint4 key_lines[KEYS * KEY_LINE];
groupshared uint4 value_lines[KEYS * VALUE_LINE];
// The rest has a line or a number for each query, which only its own subgroup touches.
groupshared uint4 score_lines[QUERIES * SCORE_LINE];    // floats
groupshared uint4 weight_lines[QUERIES * WEIGHT_LINE];  // halves
groupshared float peaks[QUERIES];
groupshared float factors[QUERIES];

void subgroup_barrier() {
    spirv_asm { OpControlBarrier Subgroup Subgroup AcquireRelease|WorkgroupMemory|MakeAvailable|MakeVisible };
}

// For a branch that only some subgroups take, where lavapipe would count that barrier as the workgroup's. The lanes
// meet all the same, in the load or store of a matrix that is on one side of each fence.
void subgroup_fence() {
    spirv_asm { OpMemoryBarrier Subgroup AcquireRelease|WorkgroupMemory|MakeAvailable|MakeVisible };
}

// Outside matrices, LANES neighbouring lanes share a query.
static const uint LANES = SUBGROUP / MATRIX_M;
uint first_query() { return subgroup() * MATRIX_M; }
uint own_query() { return uint(thread()) / LANES; }
uint member() { return uint(lane()) % LANES; }

// One thread's share of some keys and values. Past a head's end it repeats the last octet: queries are zero there.
struct Fetched {
    static const uint STRIDE = THREADS / KEYS;
    static const uint OWN_KEYS = (KEY_CELLS + STRIDE - 1) / STRIDE;
    static const uint OWN_VALUES = (VALUE_CELLS + STRIDE - 1) / STRIDE;
    Held keys[OWN_KEYS];
    Held values[OWN_VALUES];

    __init(Queries queries, int start, uint first_octet, uint thread) {
        const Page page = queries.page_of(start);
        const uint place = queries.place_of(start + thread % KEYS);
        [ForceUnroll] for (uint i = 0; i < OWN_KEYS; i++)
            keys[i] = page.key(min(thread / KEYS + i * STRIDE, KEY_OCTETS - 1), place);
        [ForceUnroll] for (uint i = 0; i < OWN_VALUES; i++)
            values[i] = page.value(min(first_octet + thread / KEYS + i * STRIDE, VALUE_OCTETS - 1), place);
    }

    void store(uint thread) {
        [ForceUnroll] for (uint i = 0; i < OWN_KEYS; i++) {
            const uint cell = thread / KEYS + i * STRIDE;
            if (KEY_CELLS % STRIDE == 0 || cell < KEY_CELLS)
                key_lines[thread % KEYS * KEY_LINE + cell] = keys[i].halves();
        }
        [ForceUnroll] for (uint i = 0; i < OWN_VALUES; i++) {
            const uint cell = thread / KEYS + i * STRIDE;
            if (VALUE_CELLS % STRIDE == 0 || cell < VALUE_CELLS)
                value_lines[thread % KEYS * VALUE_LINE + cell] = values[i].halves();
        }
    }
};

// What a subgroup holds.
struct Attending {
    static const uint DEPTH = PADDED_KEY_SIZE / MATRIX_K;
    static const uint SCORES = KEYS / MATRIX_N;
    static const uint RESULTS = OWN_VALUE_SIZE / MATRIX_N;

    Left q[DEPTH];
    Sums scores[SCORES];
    Sums results[RESULTS];
    Sums totals;     // each element has its row's sum of weights
    Sums row_peaks;  // and its row's peak
    float peak;      // of this lane's own query

    // Queries become matrices through `weight_lines`, 16 channels at a time.
    [mutating] [ForceInline] void start(Queries queries) {
        static const uint TURNS = LANES < 2 ? 2 : 1;
        uint4 cells[KEY_CELLS / 2][TURNS];
        [ForceUnroll] for (uint i = 0; i < KEY_CELLS / 2 * TURNS; i++) {
            const uint octet = i / TURNS * 2 + (i % TURNS + member()) % 2;
            const uint channel = 8 * min(octet, KEY_OCTETS - 1);
            const Octet values = { queries.scaled(own_query(), channel), queries.scaled(own_query(), channel + 4) };
            cells[i / TURNS][i % TURNS] = octet < KEY_OCTETS ? values.halves() : 0;
        }
        [ForceUnroll] for (uint i = 0; i < KEY_CELLS / 2; i++) {
            [ForceUnroll] for (uint turn = 0; turn < TURNS; turn++) {
                if (member() < 2) weight_lines[own_query() * WEIGHT_LINE + turn + member()] = cells[i][turn];
            }
            subgroup_barrier();
            [ForceUnroll] for (uint j = 0; j < 16 / MATRIX_K; j++)
                q[i * 16 / MATRIX_K + j] =
                    Left.Load<BY_ROWS>(weight_lines, first_query() * WEIGHT_LINE + j, WEIGHT_LINE);
            subgroup_barrier();
        }
        [ForceUnroll] for (uint j = 0; j < RESULTS; j++) results[j] = Sums(0.0);
        totals = Sums(0.0);
        row_peaks = Sums(NO_SCORE);
        peak = NO_SCORE;
    }

    [mutating] [ForceInline] void multiply_keys() {
        [ForceUnroll] for (uint j = 0; j < SCORES; j++) scores[j] = Sums(0.0);
        [ForceUnroll] for (uint i = 0; i < DEPTH; i++) {
            [ForceUnroll] for (uint j = 0; j < SCORES; j++) {
                const Right keys =
                    Right.Load<BY_COLUMNS>(key_lines, j * MATRIX_N * KEY_LINE + i * MATRIX_K / 8, KEY_LINE);
                scores[j] = coopMatMulAdd<float, false>(q[i], keys, scores[j]);
            }
        }
#if SOFT_CAP
        [ForceUnroll] for (uint j = 0; j < SCORES; j++) {
            for (uint i = 0; i < Sums.GetLength(); i++) scores[j][i] = capped(scores[j][i]);
        }
#endif
    }

    [ForceInline] bool peaks_lag() {
        float excess = 0;
        [ForceUnroll] for (uint j = 0; j < SCORES; j++) {
            for (uint i = 0; i < Sums.GetLength(); i++) excess = max(excess, scores[j][i] - row_peaks[i]);
        }
        return WaveActiveAnyTrue(excess > SLACK);
    }

    // Masks the scores, raises the peaks to their maxima, and rescales the sums to match.
    [mutating] [ForceInline] void mask_and_catch_up(int start, int position) {
        static const uint OWN_CELLS = (KEYS / 4 + LANES - 1) / LANES;
        const uint first_line = first_query() * SCORE_LINE;
        [ForceUnroll] for (uint j = 0; j < SCORES; j++)
            scores[j].Store<BY_ROWS>(score_lines, first_line + j * MATRIX_N / 4, SCORE_LINE);
        subgroup_fence();
        float highest = peak;
        [ForceUnroll] for (uint i = 0; i < OWN_CELLS; i++) {
            const uint cell = member() + i * LANES;
            if (KEYS / 4 % LANES != 0 && cell >= KEYS / 4) break;
            const int4 keys = start + 4 * int(cell) + int4(0, 1, 2, 3);
            const float4 found = asfloat(score_lines[own_query() * SCORE_LINE + cell]);
            const float4 seen = select(and(keys >= first_seen(position), keys <= position), found, MASKED);
            score_lines[own_query() * SCORE_LINE + cell] = asuint(seen);
            highest = max(highest, max(max(seen.x, seen.y), max(seen.z, seen.w)));
        }
        highest = team_max<LANES>(highest);
        if (member() == 0) factors[own_query()] = exp2(peak - highest);
        if (member() == 0) peaks[own_query()] = highest;
        peak = highest;
        subgroup_fence();

        [ForceUnroll] for (uint j = 0; j < SCORES; j++)
            scores[j] = Sums.Load<BY_ROWS>(score_lines, first_line + j * MATRIX_N / 4, SCORE_LINE);
        row_peaks = Sums.Load<BY_COLUMNS>(peaks, first_query(), 0);
        const Sums row_factors = Sums.Load<BY_COLUMNS>(factors, first_query(), 0);
        totals = totals * row_factors;
        [ForceUnroll] for (uint j = 0; j < RESULTS; j++) results[j] = results[j] * row_factors;
    }

    [mutating] [ForceInline] void add_values() {
        const uint first_line = first_query() * WEIGHT_LINE;
        [ForceUnroll] for (uint j = 0; j < SCORES; j++) {
            Sums weights = scores[j] - row_peaks;
            for (uint i = 0; i < Sums.GetLength(); i++) weights[i] = exp2(weights[i]);
            Halves(weights).Store<BY_ROWS>(weight_lines, first_line + j * MATRIX_N / 8, WEIGHT_LINE);
        }
        subgroup_barrier();
        [ForceUnroll] for (uint i = 0; i < KEYS / MATRIX_K; i++) {
            const Left weights = Left.Load<BY_ROWS>(weight_lines, first_line + i * MATRIX_K / 8, WEIGHT_LINE);
            totals = coopMatMulAdd<float, false>(weights, Right(half(1)), totals);
            [ForceUnroll] for (uint j = 0; j < RESULTS; j++) {
                const Right values =
                    Right.Load<BY_ROWS>(value_lines, i * MATRIX_K * VALUE_LINE + j * MATRIX_N / 8, VALUE_LINE);
                results[j] = coopMatMulAdd<float, false>(weights, values, results[j]);
            }
        }
    }

    // Through `score_lines`, a matrix at a time.
    [ForceInline] void write(Queries queries, uint first_channel) {
        const uint query = own_query();
        subgroup_barrier();
        totals.Store<BY_ROWS>(score_lines, first_query() * SCORE_LINE, SCORE_LINE);
        subgroup_barrier();
        const float factor = normalizer(queries.head(query), asfloat(score_lines[query * SCORE_LINE].x), peak);
        [ForceUnroll] for (uint j = 0; j < RESULTS; j++) {
            subgroup_barrier();
            results[j].Store<BY_ROWS>(score_lines, first_query() * SCORE_LINE, SCORE_LINE);
            subgroup_barrier();
            for (uint cell = member(); cell < MATRIX_N / 4; cell += LANES) {
                const uint channel = first_channel + j * MATRIX_N + 4 * cell;
                if (queries.has(query) && channel < VALUE_SIZE)
                    store4(queries.result(query) + channel, factor * asfloat(score_lines[query * SCORE_LINE + cell]));
            }
        }
    }
};

KERNEL void attend_on_matrices(uint3 group: SV_GroupID) {
    const uint thread = ::thread();
    const SpanTile tile = prefill_tile(group.z);
    if (tile.rows <= 0) return;
    const Queries queries = Queries(tile.first_row, tile.rows, group.y);
    const int earliest = queries.position(first_query());
    const int latest = queries.position(first_query() + MATRIX_M - 1);
    const uint first_octet = group.x * VALUE_CELLS;

    const int begin = queries.first / KEYS * KEYS;
    Fetched fetched = Fetched(queries, begin, first_octet, thread);
    Attending attending;
    attending.start(queries);
    [loop] for (int start = begin; start <= queries.last; start += KEYS) {
        barrier();
        fetched.store(thread);
        fetched = Fetched(queries, start + KEYS, first_octet, thread);
        barrier();
        attending.multiply_keys();
        const bool has_masked = start < first_seen(latest) || start + KEYS - 1 > earliest;
        if (has_masked || attending.peaks_lag()) attending.mask_and_catch_up(start, queries.position(own_query()));
        attending.add_values();
    }
    attending.write(queries, 8 * first_octet);
}
