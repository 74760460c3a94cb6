// Attention in float32, for decode and for prefill where there are no cooperative matrices. The grid is (part of the
// values, tile of heads, tile of rows or slot).
//
// A workgroup takes its tile of queries through one page at a time, in three phases:
//   scores    a thread has one key, and a part of its channels
//   softmax   a team has one query, and each of its lanes four keys
//   values    a team has one octet of the values, and each of its lanes the same four keys
// With SPLITS a tile is one row, several workgroups share out its pages, and `merge_splits` joins their results.
#include "common/attention.slang"

static const uint PARTIAL_SIZE = VALUE_SIZE + 4;

// How the rows that decode share the slots. A row's pages are cut into equal runs, one for each slot that it uses.
struct Splits {
    int rows;
    int slots_a_row;

    __init() {
        rows = p.every_row != 0 ? p.op.step.header.rows : p.op.step.kinds.decode_rows;
        slots_a_row = min(p.slots / max(rows, 1), MOST_SPLITS);
    }

    static int pages(int position) { return position / PAGE + 1 - first_seen(position) / PAGE; }
    int run(int position) { return ceil_div(pages(position), slots_a_row); }
    int used(int position) { return ceil_div(pages(position), run(position)); }
};

float* partial(int slot, uint head) { return row_of(p.partials, slot * p.op.cache.heads * GROUP + head, PARTIAL_SIZE); }

#ifdef KERNEL_attend
static const uint QUERIES = TILE_ROWS * TILE_HEADS;
static const uint PARTS = THREADS / PAGE;
static const uint OWN_OCTETS = (KEY_OCTETS + PARTS - 1) / PARTS;

groupshared float4 query_values[QUERIES][KEY_SIZE / 4];
groupshared float score_parts[PARTS][QUERIES][PAGE];
groupshared float4 weights[QUERIES][TEAM];
groupshared float factors[QUERIES];  // on the sums so far

// One thread's share of a page.
struct Fetched {
    Held keys[OWN_OCTETS];
    Held values[4];

    __init(Queries queries, int start, uint value_octet, uint thread) {
        const Page page = queries.page_of(start);
        const uint place = queries.place_of(start + thread % PAGE);
        [ForceUnroll] for (uint i = 0; i < OWN_OCTETS; i++)
            keys[i] = page.key(min(thread / PAGE + i * PARTS, KEY_OCTETS - 1), place);
        [ForceUnroll] for (uint i = 0; i < 4; i++)
            values[i] =
                page.value(min(value_octet, VALUE_OCTETS - 1), queries.place_of(start + thread % TEAM + i * TEAM));
    }

    void score(uint thread) {
        float sums[QUERIES] = {};
        [ForceUnroll] for (uint i = 0; i < OWN_OCTETS; i++) {
            const uint octet = thread / PAGE + i * PARTS;
            if (KEY_OCTETS % PARTS != 0 && octet >= KEY_OCTETS) break;
            const Octet key = keys[i].values();
            [ForceUnroll] for (uint query = 0; query < QUERIES; query++) {
                sums[query] += dot(key.low, query_values[query][2 * octet]);
                sums[query] += dot(key.high, query_values[query][2 * octet + 1]);
            }
        }
        [ForceUnroll] for (uint query = 0; query < QUERIES; query++)
            score_parts[thread / PAGE][query][thread % PAGE] = sums[query];
    }

    void add_values(inout Octet sums[QUERIES], uint thread) {
        Octet decoded[4];
        [ForceUnroll] for (uint i = 0; i < 4; i++) decoded[i] = values[i].values();
        [ForceUnroll] for (uint query = 0; query < QUERIES; query++) {
            const float4 own = weights[query][thread % TEAM];
            sums[query].low *= factors[query];
            sums[query].high *= factors[query];
            [ForceUnroll] for (uint i = 0; i < 4; i++) {
                sums[query].low += own[i] * decoded[i].low;
                sums[query].high += own[i] * decoded[i].high;
            }
        }
    }
};

// One lane's part of a query's running softmax.
struct Softmax {
    float peak = NO_SCORE;
    float sum = 0;

    [mutating] void add_page(uint query, uint member, int start, int position) {
        float4 scores = 0;
        [ForceUnroll] for (uint i = 0; i < 4; i++) {
            const int place = member + i * TEAM;
            [ForceUnroll] for (uint part = 0; part < PARTS; part++) scores[i] += score_parts[part][query][place];
            const bool seen = start + place >= first_seen(position) && start + place <= position;
            scores[i] = seen ? capped(scores[i]) : MASKED;
        }
        const float highest = max(peak, team_max<TEAM>(max(max(scores.x, scores.y), max(scores.z, scores.w))));
        const float factor = exp2(peak - highest);
        const float4 own = exp2(scores - highest);
        peak = highest;
        sum = sum * factor + own.x + own.y + own.z + own.w;
        weights[query][member] = own;
        if (member == 0) factors[query] = factor;
    }
};

float4 summed_over_team(float4 x) {
    return float4(team_sum<TEAM>(x.x), team_sum<TEAM>(x.y), team_sum<TEAM>(x.z), team_sum<TEAM>(x.w));
}

KERNEL void attend(uint3 group: SV_GroupID) {
    const uint thread = ::thread();
    const uint team = thread / TEAM;
    const uint member = thread % TEAM;
    const uint octet = group.x * THREADS / TEAM + team;  // of the values
#if SPLITS
    const Splits splits = Splits();
    if (group.z / splits.slots_a_row >= splits.rows) return;
    const Queries queries = Queries(group.z / splits.slots_a_row, 1, group.y);
    const int run = PAGE * splits.run(queries.last);
    const int begin = queries.first / PAGE * PAGE + group.z % splits.slots_a_row * run;
    const int end = min(begin + run, queries.last + 1);
    if (begin >= end) return;
#else
    const SpanTile tile = prefill_tile(group.z);
    if (tile.rows <= 0) return;
    const Queries queries = Queries(tile.first_row, tile.rows, group.y);
    const int begin = queries.first / PAGE * PAGE;
    const int end = queries.last + 1;
#endif
    Fetched next = Fetched(queries, begin, octet, thread);
    for (uint i = thread; i < QUERIES * KEY_SIZE / 4; i += THREADS)
        query_values[i / (KEY_SIZE / 4)][i % (KEY_SIZE / 4)] =
            queries.scaled(i / (KEY_SIZE / 4), i % (KEY_SIZE / 4) * 4);
    barrier();

    Softmax softmax = {};
    Octet sums[QUERIES] = {};
    [loop] for (int start = begin; start < end; start += PAGE) {
        const Fetched page = next;
        page.score(thread);
        if (start + PAGE < end) next = Fetched(queries, start + PAGE, octet, thread);
        barrier();
        if (team < QUERIES) softmax.add_page(team, member, start, queries.position(team));
        barrier();
        page.add_values(sums, thread);
    }

    const float total = team_sum<TEAM>(softmax.sum);
#if SPLITS
    if (group.x == 0 && member == 0 && queries.has(team))
        store4(partial(group.z, queries.head(team)) + VALUE_SIZE, float4(total, softmax.peak, 0, 0));
#else
    barrier();
    if (member == 0 && team < QUERIES) factors[team] = normalizer(queries.head(team), total, softmax.peak);
    barrier();
#endif
    [ForceUnroll] for (uint query = 0; query < QUERIES; query++) {
        const float4 low = summed_over_team(sums[query].low);
        const float4 high = summed_over_team(sums[query].high);
        if (member < 2 && octet < VALUE_OCTETS && queries.has(query)) {
#if SPLITS
            store4(partial(group.z, queries.head(query)) + 8 * octet + 4 * member, member == 0 ? low : high);
#else
            store4(queries.result(query) + 8 * octet + 4 * member, factors[query] * (member == 0 ? low : high));
#endif
        }
    }
}
#endif

#ifdef KERNEL_merge_splits
// The grid is (part of the values, head, row), and a thread has one channel.
KERNEL void merge_splits(uint3 group: SV_GroupID) {
    static const int AT_ONCE = 8;  // splits whose loads are under way together
    const uint channel = group.x * THREADS + thread();
    const uint head = group.y;
    const int row = group.z;
    const Splits splits = Splits();
    if (row >= splits.rows || channel >= VALUE_SIZE) return;
    const int used = splits.used(p.op.step.rows[row].position);
    float peak = NO_SCORE;
    float2 sums = 0;  // of the weights, and of the weighted values
    [loop] for (int first = 0; first < used; first += AT_ONCE) {
        float peaks[AT_ONCE];
        float2 parts[AT_ONCE];
        float highest = peak;
        [ForceUnroll] for (int i = 0; i < AT_ONCE; i++) {
            float* from = partial(row * splits.slots_a_row + min(first + i, used - 1), head);
            const float4 summary = load4(from + VALUE_SIZE);
            parts[i] = float2(summary.x, from[channel]);
            peaks[i] = first + i < used ? summary.y : MASKED;
            highest = max(highest, peaks[i]);
        }
        sums *= exp2(peak - highest);
        peak = highest;
        [ForceUnroll] for (int i = 0; i < AT_ONCE; i++) sums += exp2(peaks[i] - peak) * parts[i];
    }
    float* out = row_of(p.op.out, row * p.op.cache.heads * GROUP + head, VALUE_SIZE);
    out[channel] = sums.y * normalizer(head, sums.x, peak);
}
#endif
