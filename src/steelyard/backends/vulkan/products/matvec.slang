// The product for one token or a few, which is bound by memory.
//
// `LANES` threads share `ROWS` rows, and take their groups in turn: each loads its next while it multiplies one. A
// workgroup makes `PASSES` over further rows. Quantized weights multiply 8-bit inputs. With `IN_SHARED`, each workgroup
// brings one token's input into that form itself, norm included, while its first weights are loading.
#ifdef CHOOSES
#include "products/choice.slang"
#endif
#include "products/product.slang"

// With `SUMMED_PAIRS`, the rows of a token's experts are taken as one long row.
static const uint SUMMANDS = ROUTING == SUMMED_PAIRS ? TOP_K : 1;
static const uint LENGTH = SUMMANDS * GROUPS;
static const uint COLUMNS = SUMMANDS * WIDTH;
#include "products/operand.slang"

static const uint PASS_ROWS = THREADS / LANES * ROWS;
static const uint BLOCK_ROWS = PASSES * PASS_ROWS;
static const uint STEPS = (LENGTH + LANES - 1) / LANES;
static const bool FILLS_STEPS = LENGTH % LANES == 0;
static const uint BLOCK_RESULTS = BLOCK_ROWS / ROWS_PER_RESULT; // for each token, and a thread for each of those
static const uint TEAMS = LANES / TEAM; // of a row

groupshared float partial_sums[TOKENS][BLOCK_ROWS][TEAMS];

#if IN_SHARED
groupshared uint4 input[LENGTH * GROUP_VECTORS];
groupshared float partial_squares[SUBGROUPS];

void put(uint column, float4 values) {
#if FORMAT == FLOATS
    input[column / 4] = asuint(values);
#else
    const Quantized quantized = Quantized(column, values);
    input[quantized.codes_at / 4][quantized.codes_at % 4] = quantized.codes;
    if (quantized.has_factor) input[quantized.factor_at / 4][quantized.factor_at % 4] = asuint(quantized.factor);
#endif
}

void take_input(float* x, uint thread) {
    float squares = 0;
    [ForceUnroll] for (uint first = 0; first < COLUMNS; first += PART) squares += put_part(x, p.norm, first, thread);
    if (NORMALIZES) {
        squares = WaveActiveSum(squares);
        if (lane() == 0) partial_squares[subgroup()] = squares;
    }
    barrier();
}

uint4 input_vector(uint row, uint index) { return input[index]; }
#else
void put(uint column, float4 values) {}

uint4 input_vector(uint row, uint index) { return read_words4((uint8_t*)p.x, row * LENGTH * GROUP_VECTORS + index); }
#endif

// The norm's factor, which multiplies the sums instead of the input.
float inverse_rms() {
#if NORMALIZES
    float squares = 0;
    for (uint i = lane(); i < SUBGROUPS; i += SUBGROUP) squares += partial_squares[i];
    return p.norm.inverse_rms(WaveActiveSum(squares), COLUMNS);
#else
    return 1;
#endif
}

float dot_group(Group weights, uint4 x[GROUP_VECTORS]) {
#if FORMAT == FLOATS
    return dot(weights.values(0), asfloat(x[0])) + dot(weights.values(1), asfloat(x[1]));
#else
    int2 sums = 0;
    [ForceUnroll] for (uint quad = 0; quad < 8; quad++) {
        sums[quad / 4] = dot_bytes(weights.levels(quad), x[quad / 4][quad % 4], sums[quad / 4]);
    }
    const float4 factors = asfloat(x[2]);
    const Scaling scaling = weights.scaling();
    return dot(scaling.scale, factors.xy * float2(sums)) + dot(scaling.offset, factors.zw);
#endif
}

// One of the matrices whose products are summed, with its factor.
Choice summand(Tile tile, uint index) {
    if (ROUTING != SUMMED_PAIRS) return {tile.expert, 1};
    const Choice choice = p.product.routes[tile.first_token * TOP_K + index];
    return {choice.expert, WEIGHS_RESULT ? choice.weight : 1};
}

// The same group of each of a thread's rows.
struct Held {
    Group groups[ROWS];

    __init(Tile tile, uint first_row, uint group) {
        if (!FILLS_STEPS) group = min(group, LENGTH - 1);
        if (ROUTING == SUMMED_PAIRS) {
            tile.expert = max(summand(tile, group / GROUPS).expert, 0);
            group %= GROUPS;
        }
        [ForceUnroll] for (uint r = 0; r < ROWS; r++) {
            const uint row = tile.first_row + first_row + r;
            groups[r] = Group(tile.holder(row).planes, tile.stored_row(row) * GROUPS + group);
        }
    }

    void add_to(inout float sums[TOKENS][ROWS], Tile tile, uint group) {
        bool is_live = FILLS_STEPS || group < LENGTH;
        group = is_live ? group : 0;
        const Choice choice = summand(tile, group / GROUPS);
        is_live &= choice.expert >= 0;
        [ForceUnroll] for (uint n = 0; n < TOKENS; n++) {
            uint4 x[GROUP_VECTORS];
            [ForceUnroll] for (uint v = 0; v < GROUP_VECTORS; v++) {
                x[v] = input_vector(input_row(tile.token(n)), group * GROUP_VECTORS + v);
            }
            [ForceUnroll] for (uint r = 0; r < ROWS; r++) {
                const float sum = choice.weight * dot_group(groups[r], x);
                sums[n][r] += is_live ? sum : 0;
            }
        }
    }
};

// A row's value for the tile's n-th token.
float row_value(Tile tile, uint n, uint row, float factor) {
    float sum = 0;
    [ForceUnroll] for (uint team = 0; team < TEAMS; team++) sum += partial_sums[n][row][team];
    sum *= factor;
    if (!BIASED) return sum;
    for (uint index = 0; index < SUMMANDS; index++) {
        const Choice choice = summand(tile, index);
        tile.expert = choice.expert;
        if (choice.expert >= 0) sum += choice.weight * tile.bias(tile.first_row + row);
    }
    return sum;
}

KERNEL void matvec(uint3 workgroup: SV_GroupID) {
    const uint thread = ::thread();
#ifdef CHOOSES
    // Each workgroup finding one row's experts for itself takes less time than a launch for that.
    choose_experts(p.rule, 0, thread);
#endif
    const Tile tile = Tile(workgroup.xy, BLOCK_ROWS, TOKENS, ONE_ROW);
    if (tile.tokens <= 0) return;
    const uint lane = thread % LANES;
    const uint own_row = thread / LANES * ROWS;
    Held next = Held(tile, own_row, lane);

    // The result that this thread will write. What it is added to is loaded early too.
    const uint n = thread / BLOCK_RESULTS;
    const uint token = tile.token(n);
    const uint result = tile.first_row / ROWS_PER_RESULT + thread % BLOCK_RESULTS;
    const bool has_result = n < tile.tokens && result < tile.target.results;
    float previous = 0;
    if (has_result) previous = tile.previous(token, result);

    start_decoding(thread);
#if IN_SHARED
    float* x = p.x + uint64_t(input_row(tile.first_token)) * COLUMNS;
    take_input(x, thread);
#endif
    const float norm_factor = inverse_rms();

    [loop] for (uint pass = 0; pass < PASSES; pass++) {
        const uint row = own_row + pass * PASS_ROWS;
        float sums[TOKENS][ROWS] = {};
        [loop] for (uint step = 0; step < STEPS; step++) {
            const uint group = step * LANES + lane;
            const Held current = next;
            const bool ends_row = step == STEPS - 1;
            if (!ends_row || pass < PASSES - 1) {
                next = Held(tile, ends_row ? row + PASS_ROWS : row, ends_row ? lane : group + LANES);
            }
            current.add_to(sums, tile, group);
        }
        [ForceUnroll] for (uint i = 0; i < TOKENS * ROWS; i++) {
            const float sum = team_sum<TEAM>(sums[i / ROWS][i % ROWS]);
            if (lane % TEAM == 0) partial_sums[i / ROWS][row + i % ROWS][lane / TEAM] = sum;
        }
    }
    barrier();

    if (has_result) {
        const uint row = thread % BLOCK_RESULTS * ROWS_PER_RESULT;
        const float factor = norm_factor * input_weight(token);
        const float up = IS_GATE ? row_value(tile, n, row + 1, factor) : 0;
        *tile.address(token, result) = finish(float2(row_value(tile, n, row, factor), up), previous);
    }

#ifdef CHOOSES
    if (workgroup.x == 0 && thread == THREADS - 1) p.product.routes[workgroup.y] = choice_at(p.rule, workgroup.y);
#endif
#if KEEPS_NORMED
    if (workgroup.x != 0) return;
    for (uint column = 4 * thread; column < COLUMNS; column += 4 * THREADS) {
        store4(p.normed + column, load4(x + column) * norm_factor * norm_scale(p.norm, column));
    }
#endif
}
