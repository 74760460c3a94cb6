// The kernels around the experts' products in a large step. A pair whose expert is -1 is left out.
#include "common/primitives.slang"

#ifdef KERNEL_sort_pairs
groupshared uint counts[EXPERTS];
groupshared uint next_places[EXPERTS];
groupshared uint all_tiles;

// One workgroup sorts the pairs by expert and cuts them into tiles. The order within an expert varies from run to run,
// but no pair's result depends on it.
KERNEL void sort_pairs() {
    const uint thread = ::thread();
    const uint live = *p.live_rows * TOP_K;
    for (uint expert = thread; expert < EXPERTS; expert += THREADS) counts[expert] = 0;
    barrier();
    for (uint pair = thread; pair < live; pair += THREADS) {
        const int expert = p.routes[pair].expert;
        if (expert >= 0) InterlockedAdd(counts[expert], 1);
    }
    barrier();

    for (uint expert = thread; expert < EXPERTS; expert += THREADS) {
        uint tile = 0;
        int first = 0;
        for (uint earlier = 0; earlier < expert; earlier++) {
            tile += (counts[earlier] + TILE_TOKENS - 1) / TILE_TOKENS;
            first += counts[earlier];
        }
        next_places[expert] = first;
        const int end = first + counts[expert];
        for (; first < end; first += TILE_TOKENS) {
            p.tiles[tile++] = {int(expert), first, min(end - first, TILE_TOKENS), 0};
        }
        if (expert == EXPERTS - 1) all_tiles = tile;
    }
    barrier();

    for (uint tile = all_tiles + thread; tile < p.most_tiles; tile += THREADS) p.tiles[tile] = {};
    for (uint pair = thread; pair < live; pair += THREADS) {
        const int expert = p.routes[pair].expert;
        if (expert < 0) continue;
        uint place;
        InterlockedAdd(next_places[expert], 1, place);
        p.pairs[place] = pair;
    }
}
#endif

#ifdef KERNEL_add_pairs
// Adds a row's pairs to it, in a fixed order. The grid is (row, columns).
KERNEL void add_pairs(uint3 workgroup: SV_GroupID) {
    const uint thread = ::thread();
    const uint64_t row = workgroup.x;
    const uint column = 4 * (workgroup.y * THREADS + thread);
    if (row >= *p.live_rows || column >= p.width) return;
    float* result = p.result + row * p.width + column;
    float4 sum = load4(result);
    [unroll] for (uint place = 0; place < TOP_K; place++) {
        const uint64_t pair = row * TOP_K + place;
        const Choice choice = p.routes[pair];
        const float4 values = load4(p.pair_results + pair * p.width + column);
        sum += choice.expert < 0 ? 0 : (WEIGHS_RESULT ? choice.weight : 1) * values;
    }
    store4(result, sum);
}
#endif
