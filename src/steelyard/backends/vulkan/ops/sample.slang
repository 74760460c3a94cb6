// Sampling, one workgroup for each output row. backends/sampling.py is its twin.
//
// Nothing is sorted. A token's depth is its distance below the best logit as a 24-bit integer, and two rounds of a
// 12-bit histogram find the depth at which top-k or top-p is reached. Sums are integers, so they repeat. That depth
// is nearly always among the few hundred best tokens, which are searched first, in shared memory.
#include "common/primitives.slang"

static const int BINS = 4096;
static const int DEEPEST = BINS * BINS - 1;
static const int SHORTLIST = 1536;
static const int RUN = (THREADS + 127) / 128;  // threads; see `make_shortlist`
static const int AT_ONCE = 8;                  // loads in flight, since one workgroup has few threads to hide them
static const int STRIDE = AT_ONCE * THREADS;
static const int NO_TOKEN = 0x7fffffff;
static const float NEGLIGIBLE_NATS = 64;
static const float WHOLE = 2147483648.0;  // all the probability, as an integer

static float* logits;  // of this workgroup's row

groupshared float listed_logits[SHORTLIST];
groupshared int listed_tokens[SHORTLIST];
groupshared int listed_count;
groupshared uint bins[BINS];
groupshared uint subgroup_words[SUBGROUPS];
groupshared uint2 found;  // a bin, and the total of those before it

// In place of a shortlist's length.
static const int ALL = -1;

// Some of one thread's tokens: of the first `listed` in the shortlist, or of ALL. Those past the end are impossible.
struct Batch {
    int tokens[AT_ONCE];
    float values[AT_ONCE];
    int first;
    bool exists;

    __init(int listed, int from) {
        const int count = listed == ALL ? p.count : listed;
        first = from;
        exists = first < count;
        [ForceUnroll] for (int i = 0; i < AT_ONCE; i++) {
            const int index = first + i * THREADS;
            tokens[i] = NO_TOKEN;
            values[i] = -INFINITY;
            if (index < count && listed == ALL) {
                tokens[i] = index;
                values[i] = load_in_workgroup(logits + index);
            } else if (index < count) {
                tokens[i] = listed_tokens[index];
                values[i] = listed_logits[index];
            }
        }
    }
}

// A loop over this thread's share, whose body has TOKEN and LOGIT.
#define FOR_TOKENS(listed)                                                                                  \
    for (Batch batch = Batch(listed, thread()); batch.exists; batch = Batch(listed, batch.first + STRIDE)) \
        [ForceUnroll] for (int each = 0; each < AT_ONCE; each++)
#define TOKEN batch.tokens[each]
#define LOGIT batch.values[each]

// The sums of a word from each thread: over the threads before this one, and over all.
uint2 workgroup_prefix(uint word) {
    const uint total = WaveActiveSum(word);
    uint2 sums = uint2(WavePrefixSum(word), 0);
    barrier();
    if (lane() == 0) subgroup_words[subgroup()] = total;
    barrier();
    for (int i = 0; i < SUBGROUPS; i++) sums += uint2(i < subgroup() ? subgroup_words[i] : 0, subgroup_words[i]);
    return sums;
}

// The highest score, and among equals the lowest token.
struct Best {
    float score = -INFINITY;
    int token = NO_TOKEN;

    [mutating] void consider(float other_score, int other_token) {
        if (other_score > score || (other_score == score && other_token < token)) {
            score = other_score;
            token = other_token;
        }
    }

    [mutating] void across_workgroup() {
        const float highest = workgroup_max(score);
        token = WaveActiveMin(score == highest ? token : NO_TOKEN);
        score = highest;
        barrier();
        if (lane() == 0) subgroup_words[subgroup()] = token;
        barrier();
        for (int i = lane(); i < SUBGROUPS; i += SUBGROUP) token = min(token, int(subgroup_words[i]));
        token = WaveActiveMin(token);
    }
}

struct Shortlist {
    int count;  // of every finite logit from `least` up, in any order; 0 if they were too many
    float least;
    float mass;  // of the whole row, relative to its best token
}

// Each RUN of threads has a best logit. At least 128 tokens reach the least of those, and about 700 do.
Shortlist make_shortlist(float thread_best, float best, float inverse_temperature) {
    for (int step = 1; step < RUN; step *= 2) thread_best = max(thread_best, WaveShuffle(thread_best, lane() ^ step));
    const float least = -workgroup_max(-thread_best);
    if (thread() == 0) listed_count = 0;
    barrier();
    float mass = 0;
    FOR_TOKENS(ALL) {
        mass += exp((LOGIT - best) * inverse_temperature);
        if (LOGIT >= least && LOGIT > -INFINITY) {
            int at;
            InterlockedAdd(listed_count, 1, at);
            if (at < SHORTLIST) {
                listed_logits[at] = LOGIT;
                listed_tokens[at] = TOKEN;
            }
        }
    }
    barrier();
    const int count = listed_count;
    return Shortlist(count <= SHORTLIST ? count : 0, least, workgroup_sum(mass));
}

// Logits, as seen from the best one.
struct Scale {
    float best;
    float inverse_temperature;
    float depths_a_nat;

    int depth(float logit) { return int(min((best - logit) * depths_a_nat, DEEPEST)); }
    float log_weight(float logit) { return (logit - best) * inverse_temperature; }
    uint weight_in(float unit, float logit) { return uint(exp(log_weight(logit)) * unit + 0.5); }
}

// The weight of the tokens down to a depth. It is summed in integers, so the order of a shortlist does not show.
float mass_down_to(int limit, int listed, Scale scale) {
    uint64_t sum = 0;
    FOR_TOKENS(listed) {
        if (scale.depth(LOGIT) <= limit) sum += scale.weight_in(WHOLE, LOGIT);
    }
    const uint high = workgroup_prefix(uint(sum >> 20)).y;
    const uint low = workgroup_prefix(uint(sum) & 0xfffff).y;
    return (high * 1048576.0 + low) / WHOLE;
}

// The least depth at which the tokens so far reach `target`, or `limit` if they never do. A token counts as its
// weight times `unit`, or as 1 if that is 0.
int depth_reaching(uint target, int limit, int listed, Scale scale, float unit) {
    static const int EACH = BINS / THREADS;
    int prefix = 0;
    for (int shift = 12; shift >= 0; shift -= 12) {
        barrier();
        for (int i = thread(); i < BINS; i += THREADS) bins[i] = 0;
        if (thread() == 0) found.x = BINS;
        barrier();
        FOR_TOKENS(listed) {
            const int depth = scale.depth(LOGIT);
            const int bin = depth >> shift;
            if (depth <= limit && depth < DEEPEST && bin / BINS == prefix)
                InterlockedAdd(bins[bin % BINS], unit == 0 ? 1 : scale.weight_in(unit, LOGIT));
        }
        barrier();

        uint own = 0;
        for (int i = 0; i < EACH; i++) own += bins[EACH * thread() + i];
        uint before = workgroup_prefix(own).x;
        for (int i = 0; i < EACH; i++) {
            const uint after = before + bins[EACH * thread() + i];
            if (before < target && target <= after) found = uint2(EACH * thread() + i, before);
            before = after;
        }
        barrier();
        if (found.x == BINS) return limit;
        prefix = prefix * BINS + found.x;
        target -= found.y;
    }
    return prefix;
}

float exponential_noise(uint64_t key, int token) {
    uint64_t bits = key + uint64_t(token + 1) * 0x9E3779B97F4A7C15ull;
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ull;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBull;
    const uint top = uint(bits >> 32);
    // -log(1 - u). Small values decide the draw, and a GPU's logarithm is coarse near 1.
    const float u = (top + 0.5) / 4294967296.0;
    if (u < 0.03) return u * (1 + u * (0.5 + u * (1.0 / 3 + u * 0.25)));
    return -log((~top + 0.5) / 4294967296.0);
}

int sample_token(OutputEntry params) {
    Best best = {};
    float deepest = -INFINITY;
    bool broken = false;
    FOR_TOKENS(ALL) {
        best.consider(LOGIT, TOKEN);
        if (LOGIT > -INFINITY) deepest = max(deepest, -LOGIT);
        if (is_nan(LOGIT)) broken = true;
    }
    const float thread_best = broken ? INFINITY : best.score;
    best.score = thread_best;
    best.across_workgroup();
    if ((asuint(best.score) & 0x7f800000) == 0x7f800000) return -1;
    if (params.forced >= 0) return params.forced;
    if (params.temperature == 0) return best.token;

    // The range has a margin, since tokens at the deepest depth count for nothing.
    const float range = min(1.01 * (best.score + workgroup_max(deepest)), NEGLIGIBLE_NATS * params.temperature);
    const Scale scale = Scale(best.score, 1 / params.temperature, DEEPEST / max(range, 1e-20));
    const bool has_top_k = 0 < params.top_k && params.top_k < p.count;
    const float floor = params.min_p > 0 ? log(params.min_p) : -INFINITY;
    int listed = ALL;  // or the shortlist, once it is known to hold every token that survives
    Shortlist shortlist = Shortlist(0, 0, 0);
    if (has_top_k || params.top_p < 1 || params.min_p > 0) {
        shortlist = make_shortlist(thread_best, best.score, scale.inverse_temperature);
        const bool suffices = has_top_k ? shortlist.count >= params.top_k : scale.log_weight(shortlist.least) < floor;
        if (shortlist.count > 0 && (suffices || shortlist.least == -INFINITY)) listed = shortlist.count;
    }

    int limit = DEEPEST;
    if (has_top_k) limit = depth_reaching(params.top_k, limit, listed, scale, 0);
    if (params.top_p < 1) {
        float mass = shortlist.mass;
        if (has_top_k) mass = mass_down_to(limit, listed, scale);
        const uint target = max(1u, uint(params.top_p * WHOLE));
        const int in_shortlist = depth_reaching(target, limit, shortlist.count, scale, WHOLE / mass);
        if (in_shortlist < limit) {
            listed = shortlist.count;
            limit = in_shortlist;
        } else if (listed == ALL) {
            limit = depth_reaching(target, limit, ALL, scale, WHOLE / mass);
        }
    }

    Best sampled = {};
    FOR_TOKENS(listed) {
        const float log_weight = scale.log_weight(LOGIT);
        if (TOKEN != NO_TOKEN && scale.depth(LOGIT) <= limit && log_weight >= floor)
            sampled.consider(log_weight - log(exponential_noise(params.key, TOKEN)), TOKEN);
    }
    sampled.across_workgroup();
    return sampled.token;
}

// Writes the top tokens with their log-probabilities. A logit less both numbers that it returns is one of those.
float2 write_top_logprobs(int wanted, ResultEntry* result) {
    Best best = {};
    FOR_TOKENS(ALL) best.consider(LOGIT, TOKEN);
    const float thread_best = best.score;
    best.across_workgroup();
    const Shortlist shortlist = make_shortlist(thread_best, best.score, 1);
    const float2 normalizer = float2(best.score, log(shortlist.mass));
    const int listed = shortlist.count >= wanted ? shortlist.count : ALL;
    for (int rank = 0; rank < wanted; rank++) {
        if (thread() == 0) {
            result->top_tokens[rank] = best.token;
            result->top_logprobs[rank] = best.score - normalizer.x - normalizer.y;
        }
        const Best last = best;
        best = {};
        FOR_TOKENS(listed) {
            if (LOGIT < last.score || (LOGIT == last.score && TOKEN > last.token)) best.consider(LOGIT, TOKEN);
        }
        best.across_workgroup();
    }
    return normalizer;
}

// A pair is a token and an amount to subtract. The logit as it was takes the amount's place, for `undo`.
void adjust(int* pairs, int count, float repetition) {
    if (count == 0) return;
    memory_barrier();
    for (int i = thread(); i < count; i += THREADS) {
        const float logit = load_in_workgroup(logits + pairs[2 * i]);
        const float penalized = logit > 0 ? logit / repetition : logit * repetition;
        store_in_workgroup(logits + pairs[2 * i], penalized - asfloat(pairs[2 * i + 1]));
        pairs[2 * i + 1] = asint(logit);
    }
    memory_barrier();
}

void undo(int* pairs, int count) {
    memory_barrier();
    for (int i = thread(); i < count; i += THREADS)
        store_in_workgroup(logits + pairs[2 * i], asfloat(pairs[2 * i + 1]));
    memory_barrier();
}

void apply_mask(uint* mask) {
    memory_barrier();
    for (int token = thread(); token < p.count; token += THREADS)
        if ((mask[token / 32] >> token % 32 & 1) == 0) store_in_workgroup(logits + token, -INFINITY);
    memory_barrier();
}

KERNEL void sample_row(uint3 group: SV_GroupID) {
    if (group.x >= p.step.header.outputs) return;
    const OutputEntry params = p.step.outputs[group.x];
    ResultEntry* result = p.results + group.x;
    logits = row_of(p.logits, group.x, p.count);
    float2 normalizer = 0;
    if (params.logprobs >= 0) normalizer = write_top_logprobs(params.logprobs, result);

    int* penalties = p.step.words + params.penalties;
    int* biases = penalties + 2 * params.penalty_count;
    adjust(penalties, params.penalty_count, params.repetition);
    adjust(biases, params.bias_count, 1);
    if (params.mask != 0) apply_mask((uint*)p.step.words + params.mask);
    const int token = sample_token(params);
    if (params.logprobs >= 0 && token >= 0) {
        undo(biases, params.bias_count);
        undo(penalties, params.penalty_count);
        if (thread() == 0) result->logprob = load_in_workgroup(logits + token) - normalizer.x - normalizer.y;
    }
    if (thread() == 0) {
        result->token = token;
        result->step = p.step.header.number;
        result->owner = params.owner;
    }
}
