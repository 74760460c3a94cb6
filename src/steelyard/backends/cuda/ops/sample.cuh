// Sampling, one block of 1,024 threads for each output row. backends/sampling.py is its twin.
//
// Nothing is sorted. A token's depth is its distance below the best logit as a 24-bit integer, and two rounds
// of a 12-bit histogram find the depth at which top-k or top-p is reached. Sums are integers, so they repeat.
// That depth is nearly always among the few hundred best tokens, which are searched first, in shared memory.
#pragma once
#include "common/runs.cuh"

constexpr int BINS = 4096;
constexpr int DEEPEST = BINS * BINS - 1;
constexpr int SHORTLIST = 1536;
constexpr float NEGLIGIBLE_NATS = 64;

struct Best {
    float score = NEGATIVE_INFINITY;
    int token = 0x7fffffff;

    DEVICE void consider(float other_score, int other_token) {
        if (other_score > score || (other_score == score && other_token < token)) {
            score = other_score;
            token = other_token;
        }
    }
    DEVICE void across_warp() {
#pragma unroll
        for (int step = 16; step; step /= 2) {
            consider(__shfl_xor_sync(FULL_MASK, score, step), __shfl_xor_sync(FULL_MASK, token, step));
        }
    }
    DEVICE void across_block() {
        __shared__ float scores[32];
        __shared__ int tokens[32];
        across_warp();
        __syncthreads();
        if (lane() == 0) {
            scores[warp()] = score;
            tokens[warp()] = token;
        }
        __syncthreads();
        consider(scores[lane()], tokens[lane()]);
        across_warp();
    }
};

// All of a row's tokens, or a shortlist of them.
struct Tokens {
    const float* logits;
    const int* ids;  // null where they are all there, in order
    int count;

    // Four logits, from a multiple of four on. A row is aligned only if its length is such a multiple too.
    DEVICE Run<4> run_at(int first) const {
        return count % 4 ? Run<4>::of([&](int i) { return logits[first + i]; }) : Run<4>::load(logits, first);
    }

    // Calls visit_run(first token, run) for whole runs, and visit(token, logit) for the rest. A thread's come in order.
    // One block has few threads to hide latency with, so each keeps many loads in flight.
    template <class VisitRun, class Visit>
    DEVICE void each_run(VisitRun visit_run, Visit visit) const {
        constexpr int AT_ONCE = 4;
        constexpr int PITCH = 4 * SAMPLE_THREADS;
        const int in_runs = ids ? 0 : count - count % 4;
        for (int first = 4 * threadIdx.x; first < in_runs; first += AT_ONCE * PITCH) {
            Run<4> runs[AT_ONCE];
#pragma unroll
            for (int run = 0; run < AT_ONCE; run++) runs[run] = run_at(min(first + run * PITCH, in_runs - 4));
#pragma unroll
            for (int run = 0; run < AT_ONCE; run++) {
                if (first + run * PITCH < in_runs) visit_run(first + run * PITCH, runs[run]);
            }
        }
        for (int i = in_runs + threadIdx.x; i < count; i += SAMPLE_THREADS) visit(ids ? ids[i] : i, logits[i]);
    }

    template <class Visit>
    DEVICE void each(Visit visit) const {
        auto visit_run = [&](int first, const Run<4>& run) {
#pragma unroll
            for (int i = 0; i < 4; i++) visit(first + i, run.at[i]);
        };
        each_run(visit_run, visit);
    }
};

// A thread's best token of a row, and its least logit, which is NaN if any is.
struct Extremes {
    Best best;
    float least = -NEGATIVE_INFINITY;

    // Every step passes through here, so only a run's largest logit is compared, and its token is found in the end.
    DEVICE Extremes(const Tokens& all) {
        auto lower = [&](float logit) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(least) : "f"(logit)); };
        auto visit = [&](int token, float logit) {
            if (logit > best.score) best = {logit, token};
            lower(logit);
        };
        auto visit_run = [&](int first, const Run<4>& run) {
            const float top = fmaxf(fmaxf(run.at[0], run.at[1]), fmaxf(run.at[2], run.at[3]));
            if (top > best.score) best = {top, first};
#pragma unroll
            for (float logit : run.at) lower(logit);
        };
        all.each_run(visit_run, visit);
        while (best.score > NEGATIVE_INFINITY && all.logits[best.token] != best.score) best.token++;
    }
};

struct Shortlist {
    Tokens tokens;  // every finite logit from `least` up, in any order; or none, if they were too many
    float least;
    float mass;  // of the whole row, relative to its best token
};

// Each run of 8 threads has a best logit. At least 128 tokens reach the least of those, and about 700 do.
DEVICE Shortlist make_shortlist(const Tokens& all, float thread_best, float best, float inverse_temperature) {
    __shared__ float logits[SHORTLIST];
    __shared__ int ids[SHORTLIST];
    __shared__ int count;
    __shared__ float warp_least[32];
    float least = -warp_max(-warp_max<8>(thread_best));
    __syncthreads();
    if (lane() == 0) warp_least[warp()] = least;
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    least = -warp_max(-warp_least[lane()]);

    float mass = 0;
    all.each([&](int token, float logit) {
        mass += __expf((logit - best) * inverse_temperature);
        if (!(logit >= least && logit > NEGATIVE_INFINITY)) return;
        const int at = atomicAdd(&count, 1);
        if (at >= SHORTLIST) return;
        logits[at] = logit;
        ids[at] = token;
    });
    __syncthreads();
    return {{logits, ids, count <= SHORTLIST ? count : 0}, least, block_sum(mass)};
}

// A sum of weights of at most 1. It is made of integers, so the order of a shortlist does not show in it.
template <class Weight>
DEVICE float mass_of(const Tokens& tokens, Weight weight_of) {
    __shared__ u64 total;
    if (threadIdx.x == 0) total = 0;
    __syncthreads();
    u64 sum = 0;
    tokens.each([&](int, float logit) { sum += __float2ull_rn(weight_of(logit) * 0x1p32f); });
#pragma unroll
    for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(FULL_MASK, sum, step);
    if (lane() == 0) atomicAdd(&total, sum);
    __syncthreads();
    return total * 0x1p-32f;
}

// The least depth at which the amounts of the tokens so far reach `target`; `limit` if they never do.
template <class Depth, class Amount>
DEVICE int depth_reaching(u32 target, int limit, const Tokens& tokens, Depth depth_of, Amount amount_of) {
    constexpr int EACH = BINS / SAMPLE_THREADS;
    __shared__ u32 bins[BINS];
    __shared__ u32 warp_totals[32];
    __shared__ u32 found_bin;
    __shared__ u32 found_before;
    int prefix = 0;
    for (int shift = 12; shift >= 0; shift -= 12) {
        __syncthreads();
        for (int i = threadIdx.x; i < BINS; i += SAMPLE_THREADS) bins[i] = 0;
        if (threadIdx.x == 0) found_bin = BINS;
        __syncthreads();
        tokens.each([&](int, float logit) {
            int depth = depth_of(logit);
            int bin = depth >> shift;
            if (depth <= limit && depth < DEEPEST && bin / BINS == prefix)
                atomicAdd(bins + bin % BINS, amount_of(logit));
        });
        __syncthreads();

        u32 thread_total = 0;
#pragma unroll
        for (int i = 0; i < EACH; i++) thread_total += bins[EACH * threadIdx.x + i];
        u32 through = thread_total;
#pragma unroll
        for (int step = 1; step < 32; step *= 2) {
            u32 below = __shfl_up_sync(FULL_MASK, through, step);
            if (lane() >= step) through += below;
        }
        if (lane() == 31) warp_totals[warp()] = through;
        __syncthreads();
        u32 before = through - thread_total + __reduce_add_sync(FULL_MASK, lane() < warp() ? warp_totals[lane()] : 0);
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            u32 after = before + bins[EACH * threadIdx.x + i];
            if (before < target && target <= after) {
                found_bin = EACH * threadIdx.x + i;
                found_before = before;
            }
            before = after;
        }
        __syncthreads();
        if (found_bin == BINS) return limit;
        prefix = prefix * BINS + found_bin;
        target -= found_before;
    }
    return prefix;
}

DEVICE float exponential_noise(u64 key, int token) {
    u64 bits = key + (token + 1) * 0x9E3779B97F4A7C15ull;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ull;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBull;
    return -log1pf(-fminf(((u32)(bits >> 32) + 0.5f) * 0x1p-32f, 0x1.fffffep-1f));
}

DEVICE int sample_token(const Tokens& all, const OutputEntry& params) {
    const Extremes own(all);
    Best best = own.best;
    Best worst = {-own.least};
    const float thread_best = best.score;
    best.across_block();
    if (__syncthreads_or(isnan(own.least)) || isinf(best.score)) return -1;
    if (params.forced >= 0) return params.forced;
    if (params.temperature == 0) return best.token;

    worst.across_block();
    const float inverse_temperature = 1 / params.temperature;
    const float depth_scale =
        DEEPEST / fmaxf(fminf(best.score + worst.score, NEGLIGIBLE_NATS * params.temperature), 1e-20f);
    auto depth_of = [&](float logit) { return (int)fminf((best.score - logit) * depth_scale, DEEPEST); };
    auto log_weight = [&](float logit) { return (logit - best.score) * inverse_temperature; };

    const bool has_top_k = 0 < params.top_k && params.top_k < all.count;
    const float floor = logf(params.min_p);
    Tokens tokens = all;  // or the shortlist, once it is known to hold every token that survives
    Shortlist shortlist{};
    if (has_top_k || params.top_p < 1 || params.min_p > 0) {
        shortlist = make_shortlist(all, thread_best, best.score, inverse_temperature);
        const bool suffices = has_top_k ? shortlist.tokens.count >= params.top_k : log_weight(shortlist.least) < floor;
        if (shortlist.tokens.count && (suffices || isinf(shortlist.least))) tokens = shortlist.tokens;
    }

    int limit = DEEPEST;
    if (has_top_k) limit = depth_reaching(params.top_k, limit, tokens, depth_of, [](float) { return 1u; });
    if (params.top_p < 1) {
        constexpr float WHOLE = 0x1p31f;
        auto weight = [&](float logit) { return depth_of(logit) <= limit ? __expf(log_weight(logit)) : 0; };
        const float unit = WHOLE / (has_top_k ? mass_of(tokens, weight) : shortlist.mass);
        const u32 target = max(1u, (u32)(params.top_p * WHOLE));
        auto share = [&](float logit) { return __float2uint_rn(__expf(log_weight(logit)) * unit); };
        const int in_shortlist = depth_reaching(target, limit, shortlist.tokens, depth_of, share);
        if (in_shortlist < limit) {
            tokens = shortlist.tokens;
            limit = in_shortlist;
        } else if (!tokens.ids) {
            limit = depth_reaching(target, limit, all, depth_of, share);
        }
    }

    Best sampled;
    tokens.each([&](int token, float logit) {
        if (depth_of(logit) <= limit && log_weight(logit) >= floor) {
            sampled.consider(log_weight(logit) - __logf(exponential_noise(params.key, token)), token);
        }
    });
    sampled.across_block();
    return sampled.token;
}

struct Normalizer {
    float best, log_mass;

    DEVICE float operator()(float logit) const { return logit - best - log_mass; }
};

// Writes the top tokens with their log-probabilities, and returns what turns any logit into one.
DEVICE Normalizer write_top_logprobs(const Tokens& all, int wanted, ResultEntry& result) {
    Best best;
    all.each([&](int token, float logit) { best.consider(logit, token); });
    const float thread_best = best.score;
    best.across_block();
    const Shortlist shortlist = make_shortlist(all, thread_best, best.score, 1);
    const Normalizer normalizer{best.score, logf(shortlist.mass)};
    const Tokens tokens = shortlist.tokens.count >= wanted ? shortlist.tokens : all;
    for (int rank = 0; rank < wanted; rank++) {
        if (threadIdx.x == 0) {
            result.top_tokens[rank] = best.token;
            result.top_logprobs[rank] = normalizer(best.score);
        }
        const Best last = best;
        best = {};
        tokens.each([&](int token, float logit) {
            if (logit < last.score || (logit == last.score && token > last.token)) best.consider(logit, token);
        });
        best.across_block();
    }
    return normalizer;
}

// A pair is a token and an amount to subtract. The logit as it was takes the amount's place, for `undo`.
DEVICE void adjust(float* logits, int* pairs, int count, float repetition) {
    for (int i = threadIdx.x; i < count; i += SAMPLE_THREADS) {
        float logit = logits[pairs[2 * i]];
        logits[pairs[2 * i]] = (logit > 0 ? logit / repetition : logit * repetition) - __int_as_float(pairs[2 * i + 1]);
        pairs[2 * i + 1] = __float_as_int(logit);
    }
    __syncthreads();
}

DEVICE void undo(float* logits, const int* pairs, int count) {
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += SAMPLE_THREADS) logits[pairs[2 * i]] = __int_as_float(pairs[2 * i + 1]);
}

// A warp loads 32 words of the mask at once, and then writes the tokens of each word together.
DEVICE void apply_mask(float* logits, int count, const int* mask) {
    for (int first = 32 * warp(); 32 * first < count; first += SAMPLE_THREADS) {
        const int words = 32 * (first + lane()) < count ? mask[first + lane()] : 0;
#pragma unroll
        for (int i = 0; i < 32; i++) {
            const int token = 32 * (first + i) + lane();
            const bool allowed = __shfl_sync(FULL_MASK, words, i) >> lane() & 1;
            if (!allowed && token < count) logits[token] = NEGATIVE_INFINITY;
        }
    }
}

__global__ __launch_bounds__(SAMPLE_THREADS) void sample(StepView step, float* logits, int count,
                                                         ResultEntry* results) {
    const bool live = blockIdx.x < num_outputs(step);
    const OutputEntry params = step.outputs[live ? blockIdx.x : 0];
    pdl_wait();
    if (!live) return;
    ResultEntry& result = results[blockIdx.x];
    logits += (u64)blockIdx.x * count;
    const Tokens all{logits, nullptr, count};
    Normalizer normalizer{};
    if (params.logprobs >= 0) normalizer = write_top_logprobs(all, params.logprobs, result);

    int* penalties = step.words + params.penalties;
    int* biases = penalties + 2 * params.penalty_count;
    __syncthreads();
    adjust(logits, penalties, params.penalty_count, params.repetition);
    adjust(logits, biases, params.bias_count, 1);
    if (params.mask) {
        apply_mask(logits, count, step.words + params.mask);
        __syncthreads();
    }
    int token = sample_token(all, params);
    if (params.logprobs >= 0 && token >= 0) {
        undo(logits, biases, params.bias_count);
        undo(logits, penalties, params.penalty_count);
        __syncthreads();
        if (threadIdx.x == 0) result.logprob = normalizer(logits[token]);
    }
    if (threadIdx.x == 0) {
        result.token = token;
        result.step = header_of(step).number;
        result.owner = params.owner;
    }
}
