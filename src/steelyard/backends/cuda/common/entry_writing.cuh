// What happens to a vector on its way into a cache of entries: a norm, RoPE on some of its channels, and the store.
#pragma once
#include "common/entry_cache.cuh"

// The turn of one pair of channels, counted from the first that RoPE turns.
struct PairTurn {
    int first, second;
    float cosine, sine;

    DEVICE PairTurn(const Rope& rope, bool long_rope, int position, int pair) {
        if (!rope.pairs) return;  // and nothing applies it
        const RopeFactors factors = long_rope && rope.long_factors.frequencies ? rope.long_factors : rope.factors;
        first = rope.interleaved ? 2 * pair : pair;
        second = first + (rope.interleaved ? 1 : rope.pairs);
        sincosf(position * (factors.frequencies[pair] / load_value(factors.divisors, pair, 1)), &sine, &cosine);
        cosine *= rope.magnitude;
        sine *= rope.magnitude;
    }

    DEVICE float2 of(float a, float b) const { return {a * cosine - b * sine, b * cosine + a * sine}; }

    DEVICE void apply(float* channels) const {
        const float2 turned = of(channels[first], channels[second]);
        channels[first] = turned.x;
        channels[second] = turned.y;
    }
};

// A block makes one entry, and thread i has its channel i. All that needs no activations is loaded on construction,
// which may come before `pdl_wait`.
template <class Cache>
struct EntryWriter {
    const EntryRecipe& recipe;
    const Cache cache;
    const int index;
    const bool is_normed;
    const float scale, bias;
    const PairTurn turn;

    // The entry is the one that `row` finishes, and RoPE takes the position of its first token, plus `shift`.
    DEVICE EntryWriter(const EntryRecipe& recipe, const StepView& step, const RowEntry& row, int shift = 0)
        : recipe(recipe),
          cache(recipe.cache, step, row),
          index(row.position / Cache::RATIO),
          is_normed(threadIdx.x < recipe.normed),
          scale(is_normed ? norm_scale(recipe.norm, threadIdx.x) : 0),
          bias(is_normed ? load_value(recipe.bias, threadIdx.x, 0) : 0),
          turn(recipe.rope, step.spans[row.span].long_rope, index * Cache::RATIO + shift,
               min((int)threadIdx.x, recipe.rope.pairs - 1)) {}

    DEVICE void write(float value) const {
        __shared__ float channels[Cache::WIDTH];
        float centered = is_normed ? value : 0;
        if (recipe.centers) {
            const float mean = block_sum(centered) / recipe.normed;
            if (is_normed) centered -= mean;
        }
        const float inverse = rsqrtf(block_sum(centered * centered) / recipe.normed + recipe.norm.eps);
        if (threadIdx.x < Cache::WIDTH) channels[threadIdx.x] = is_normed ? centered * inverse * scale + bias : value;
        __syncthreads();
        if (threadIdx.x < recipe.rope.pairs) turn.apply(channels + recipe.first_turned);
        __syncthreads();
        cache.store(index, channels);
    }
};
