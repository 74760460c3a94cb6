// Attention in float32, for decode and for prefill where there are no cooperative matrices. The grid is (part of the
// values, tile of heads, tile of rows or slot).
//
// A workgroup takes its tile of queries through one page at a time, in three phases:
//   scores    a thread has one key, and a part of its channels
//   softmax   a team has one query, and each of its lanes four keys
//   values    a team has one octet of the values, and each of its lanes the same four keys
// WAY says what a tile is:
//   PREFILL   some rows of a span that prefills
//   SPLIT     one row. Several workgroups share out its pages, and `merge_splits` joins their results
//   WHOLE     one query. The workgroup's CREWS take its pages in turn, each as a workgroup otherwise does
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
static const uint CREW = THREADS / CREWS;
static const uint PARTS = CREW / PAGE;
static const uint OWN_OCTETS = (KEY_OCTETS + PARTS - 1) / PARTS;

groupshared float4 query_values[QUERIES][KEY_SIZE / 4];
groupshared float score_parts[CREWS][PARTS][QUERIES][PAGE];
groupshared float4 weights[CREWS][QUERIES][TEAM];
groupshared float factors[CREWS][QUERIES];  // on the sums so far

uint crew() { return CREWS > 1 ? uint(thread()) / CREW : 0; }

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
            score_parts[crew()][thread / PAGE][query][thread % PAGE] = sums[query];
    }

    void add_values(inout Octet sums[QUERIES], uint thread) {
        Octet decoded[4];
        [ForceUnroll] for (uint i = 0; i < 4; i++) decoded[i] = values[i].values();
        [ForceUnroll] for (uint query = 0; query < QUERIES; query++) {
            const float4 own = weights[crew()][query][thread % TEAM];
            sums[query].low *= factors[crew()][query];
            sums[query].high *= factors[crew()][query];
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
            [ForceUnroll] for (uint part = 0; part < PARTS; part++)
                scores[i] += score_parts[crew()][part][query][place];
            const bool seen = start + place >= first_seen(position) && start + place <= position;
            scores[i] = seen ? capped(scores[i]) : MASKED;
        }
        const float highest = max(peak, team_max<TEAM>(max(max(scores.x, scores.y), max(scores.z, scores.w))));
        const float factor = exp2(peak - highest);
        const float4 own = exp2(scores - highest);
        peak = highest;
        sum = sum * factor + own.x + own.y + own.z + own.w;
        weights[crew()][query][member] = own;
        if (member == 0) factors[crew()][query] = factor;
    }
};

float4 summed_over_team(float4 x) {
    return float4(team_sum<TEAM>(x.x), team_sum<TEAM>(x.y), team_sum<TEAM>(x.z), team_sum<TEAM>(x.w));
}

// What a crew ends with. `total` and `peak` are of the query whose number is the team's.
struct Attended {
    Octet sums[QUERIES];
    float total, peak;
    uint team, member;
    uint octet;  // of the values

    // Every lane calls this. A team's first two get the halves of its octet.
    float4 half_octet(uint query) {
        const float4 low = summed_over_team(sums[query].low);
        const float4 high = summed_over_team(sums[query].high);
        return member == 0 ? low : high;
    }
    property bool writes {
        get { return member < 2 && octet < VALUE_OCTETS; }
    }
    property uint channel {
        get { return 8 * octet + 4 * member; }
    }
};

// Positions from `begin`, which starts a page, to before `end`.
Attended attend_to(Queries queries, int begin, int end, uint part) {
    const uint member = uint(thread()) % CREW;
    const uint team = member / TEAM;
    const uint octet = part * CREW / TEAM + team;
    const int lead = crew() * PAGE;
    Fetched next = Fetched(queries, begin + lead, octet, member);
    for (uint i = thread(); i < QUERIES * KEY_SIZE / 4; i += THREADS)
        query_values[i / (KEY_SIZE / 4)][i % (KEY_SIZE / 4)] =
            queries.scaled(i / (KEY_SIZE / 4), i % (KEY_SIZE / 4) * 4);
    barrier();

    Softmax softmax = {};
    Octet sums[QUERIES] = {};
    [loop] for (int start = begin; start < end; start += CREWS * PAGE) {
        const Fetched page = next;
        page.score(member);
        if (start + CREWS * PAGE < end) next = Fetched(queries, start + CREWS * PAGE + lead, octet, member);
        barrier();
        if (team < QUERIES) softmax.add_page(team, member % TEAM, start + lead, queries.position(team));
        barrier();
        page.add_values(sums, member);
    }
    return { sums, team_sum<TEAM>(softmax.sum), softmax.peak, team, member % TEAM, octet };
}

#if WAY == PREFILL
KERNEL void attend(uint3 group: SV_GroupID) {
    const SpanTile tile = prefill_tile(group.z);
    if (tile.rows <= 0) return;
    const Queries queries = Queries(tile.first_row, tile.rows, group.y);
    const Attended own = attend_to(queries, queries.first / PAGE * PAGE, queries.last + 1, group.x);
    barrier();
    if (own.member == 0 && own.team < QUERIES)
        factors[0][own.team] = normalizer(queries.head(own.team), own.total, own.peak);
    barrier();
    [ForceUnroll] for (uint query = 0; query < QUERIES; query++) {
        const float4 sums = own.half_octet(query);
        if (own.writes && queries.has(query)) store4(queries.result(query) + own.channel, factors[0][query] * sums);
    }
}

#elif WAY == SPLIT
KERNEL void attend(uint3 group: SV_GroupID) {
    const Splits splits = Splits();
    if (group.z / splits.slots_a_row >= splits.rows) return;
    const Queries queries = Queries(group.z / splits.slots_a_row, 1, group.y);
    const int run = PAGE * splits.run(queries.last);
    const int begin = queries.first / PAGE * PAGE + group.z % splits.slots_a_row * run;
    if (begin > queries.last) return;
    const Attended own = attend_to(queries, begin, min(begin + run, queries.last + 1), group.x);
    if (group.x == 0 && own.member == 0 && queries.has(own.team))
        store4(partial(group.z, queries.head(own.team)) + VALUE_SIZE, float4(own.total, own.peak, 0, 0));
    [ForceUnroll] for (uint query = 0; query < QUERIES; query++) {
        const float4 sums = own.half_octet(query);
        if (own.writes && queries.has(query)) store4(partial(group.z, queries.head(query)) + own.channel, sums);
    }
}

#else
groupshared float4 crew_sums[CREWS][CREW / TEAM][2];
groupshared float2 crew_weights[CREWS];  // their total, and their peak

KERNEL void attend(uint3 group: SV_GroupID) {
    if (group.z > 0 && group.z >= p.op.step.header.rows) return;  // the first row need not wait for that load
    const Queries queries = Queries(group.z, 1, group.y);
    const Attended own = attend_to(queries, queries.first / PAGE * PAGE, queries.last + 1, group.x);
    const float4 own_sums = own.half_octet(0);
    if (own.writes) crew_sums[crew()][own.team][own.member] = own_sums;
    if (own.team == 0 && own.member == 0) crew_weights[crew()] = float2(own.total, own.peak);
    barrier();
    if (crew() > 0 || !own.writes) return;
    float peak = NO_SCORE;
    [ForceUnroll] for (uint i = 0; i < CREWS; i++) peak = max(peak, crew_weights[i].y);
    float total = 0;
    float4 sums = 0;
    [ForceUnroll] for (uint i = 0; i < CREWS; i++) {
        const float factor = exp2(crew_weights[i].y - peak);
        total += factor * crew_weights[i].x;
        sums += factor * crew_sums[i][own.team][own.member];
    }
    store4(queries.result(0) + own.channel, sums * normalizer(queries.head(0), total, peak));
}
#endif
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
