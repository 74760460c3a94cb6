// What `matvec` and `matmul` share: which tokens and rows a workgroup multiplies, and what becomes of the sums.
//
// A *token* is a row of the input, or for experts a *pair*: a row with one of its experts. A *row* is a row of the
// product. A gate has two for each result, side by side: the gate's and up's. A pair whose expert is -1 is left out.
#pragma once
#include "common/activations.slang"
#include "formats/matrix.slang"

static const uint GROUPS = WIDTH / GROUP;
static const bool IS_GATE = RESULT == GATE_OF_TWO || RESULT == GATE_OF_HALVES || RESULT == GATE_OF_NEIGHBOURS;
static const uint ROWS_PER_RESULT = IS_GATE ? 2 : 1;

// A workgroup's share of a product. The grid is (block of rows, tile of tokens).
struct Tile {
    Target target;
    uint first_row;
    uint first_token; // for sorted pairs, a place among them
    int tokens;       // none, if the grid is larger than the step
    int expert;

    // With `one_row` the step table is not read, so that no load of weights waits for it.
    __init(uint2 workgroup, uint block_rows, uint tile_tokens, bool one_row = false) {
        target = p.product.targets[0];
        first_row = workgroup.x * block_rows;
        [ForceUnroll] for (uint next = 1; next < TARGETS; next++) {
            const uint covered = (target.results + block_rows - 1) / block_rows * block_rows;
            if (first_row < covered) break;
            first_row -= covered;
            target = p.product.targets[next];
        }
#if ROUTING == SORTED_PAIRS
        const ExpertTile tile = p.tiles[workgroup.y];
        first_token = tile.first;
        tokens = tile.count;
        expert = tile.expert;
#else
        first_token = workgroup.y * tile_tokens;
        tokens = 1;
        if (!one_row) tokens = *p.product.live_rows * (ROUTING == EACH_PAIR ? TOP_K : 1) - int(first_token);
        tokens = min(tokens, int(tile_tokens));
#if defined(CHOOSES)
        expert = chosen[first_token];
#else
        expert = ROUTING == EACH_PAIR ? p.product.routes[first_token].expert : 0;
#endif
        if (expert < 0) tokens = 0;
#endif
    }

    // The tile's n-th token. One past its end stands for the last, so that it can be read.
    uint token(uint n) {
        const uint place = first_token + min(n, uint(tokens - 1));
#if ROUTING == SORTED_PAIRS
        return p.pairs[place];
#else
        return place;
#endif
    }

    // The matrix that holds one of the product's rows, and the row's index in it.
    Target holder(uint row) { return RESULT == GATE_OF_TWO && row % 2 == 1 ? p.product.targets[1] : target; }

    uint stored_row(uint row) {
        row = min(row, ROWS_PER_RESULT * target.results - 1);
        if (RESULT == GATE_OF_TWO) row /= 2;
        if (RESULT == GATE_OF_HALVES) row = row / 2 + row % 2 * target.results;
        return expert * target.rows + row;
    }

    float bias(uint row) { return BIASED ? holder(row).bias.at_or(stored_row(row), 0) : 0; }

    float* address(uint token, uint result) { return target.result + uint64_t(token) * target.results + result; }

    // What a result's place holds, if the result depends on that.
    float previous(uint token, uint result) {
        return RESULT == ADDED || RESULT == GATED_BY_STORED ? *address(token, result) : 0;
    }
};

// The row of the input that a token multiplies.
uint input_row(uint token) { return token / TOKENS_PER_INPUT; }

// The factor of a token's input.
float input_weight(uint token) { return WEIGHS_INPUT ? p.product.routes[token].weight : 1; }

// A result, from the values of its row or rows.
float finish(float2 values, float previous) {
    if (IS_GATE) return gated(values.x, values.y, ACTIVATION, p.product.limit);
    if (RESULT == GATED_BY_STORED) return gated(previous, values.x, ACTIVATION, p.product.limit);
    if (RESULT == ACTIVATED) return activation(ACTIVATION, values.x);
    return RESULT == ADDED ? previous + values.x : values.x;
}
