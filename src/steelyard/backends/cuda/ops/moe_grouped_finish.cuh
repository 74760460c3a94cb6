// How a warp of the grouped product turns its sums into outputs. It has 16 weight rows in each of two tiles.
//
// Outputs come in runs of 8, of which a quad has one, and a lane has two of every 8 tokens. A run and those 8 tokens
// make a square, which is transposed on its way out, since a token's outputs lie together.
#pragma once
#include "common/wgmma_loops.cuh"
#include "ops/moe_product.cuh"

// Transposes a square of 16-bit values, of which each lane has a pair in its quad's row.
DEVICE u32 transposed_square(u32 pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

// The same for four squares, where lane t of quad q gets all of column q of square t. `buffer` has 32 entries.
DEVICE uint4 columns_of_squares(uint4 pairs, uint4* buffer) {
    const auto entry = [&](int square, int column) { return buffer + 4 * column + (square ^ column / 2); };
    const u32 own = shared_address(entry(lane() / 8, lane() % 8));
    __syncwarp();
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(own), "r"(pairs.x),
                 "r"(pairs.y), "r"(pairs.z), "r"(pairs.w)
                 : "memory");
    __syncwarp();
    return *entry(quad_lane(), quad());
}

template <class Kind, int COUNT>
struct GroupedOutputs {
    static constexpr int FACTORS = Kind::FACTORS;
    static constexpr int RUNS = FACTORS == SINGLE ? 4 : 2;
    static constexpr int SQUARES = RUNS * COUNT / 4;  // in the order [8 tokens][run]

    const GroupedMatmul& grouped;
    const ExpertTile& tile;
    int2 first_rows;  // of the warp, in the two tiles
    const float (&sums)[2][COUNT];
    float biases[4];  // of each strip

    DEVICE GroupedOutputs(const GroupedMatmul& grouped, const ExpertTile& tile, int2 first_rows,
                          const float (&sums)[2][COUNT])
        : grouped(grouped), tile(tile), first_rows(first_rows), sums(sums) {
#pragma unroll
        for (int strip = 0; strip < 4; strip++)
            biases[strip] = bias_of(Kind::linear(grouped.product, strip / 2), tile.expert, first_row(strip) + quad());
    }

    DEVICE int first_row(int strip) const { return (strip < 2 ? first_rows.x : first_rows.y) + strip % 2 * 8; }
    DEVICE int first_output(int run) const { return FACTORS == INTERLEAVED ? first_row(2 * run) / 2 : first_row(run); }

    // `index` counts the lane's tokens, as in `sum_of`.
    DEVICE float factor(int strip, int index) const {
        float scale = grouped.x_scale;
        if (Kind::WEIGHS_INPUT) {
            const int token = min(index / 2 * 8 + 2 * quad_lane() + index % 2, tile.count - 1);
            scale *= __ldg(&grouped.routing.choices[__ldg(grouped.routing.pairs + tile.first + token)].weight);
        }
        return sum_of(sums, strip, index) * scale + biases[strip];
    }

    DEVICE float output(int run, int index) const {
        const ExpertProduct& product = grouped.product;
        if constexpr (FACTORS == SINGLE) {
            return Kind::activated(product, factor(run, index), 1);
        } else if constexpr (FACTORS == APART) {
            return Kind::activated(product, factor(run, index), factor(2 + run, index));
        } else {
            // Quad q wants rows 2q and 2q + 1 of the tile's 16, which two neighbouring quads have in one strip.
            const bool odd = quad() % 2;
            const bool lower = quad() >= 4;
            const int source = 8 * (quad() % 4) + 4 * lower + quad_lane();
            const float above = factor(2 * run, index);
            const float below = factor(2 * run + 1, index);
            const float one = __shfl_sync(FULL_MASK, odd ? below : above, source);
            const float other = __shfl_sync(FULL_MASK, odd ? above : below, source ^ 4);
            return Kind::activated(product, lower ? other : one, lower ? one : other);
        }
    }

    DEVICE u32 square(int index) const {
        return Kind::Out::pack(output(index % RUNS, index / RUNS * 2), output(index % RUNS, index / RUNS * 2 + 1));
    }

    // Stores part of a run, for this quad's token among the 8 from `first_token` on.
    template <class Bits>
    DEVICE void store(int first_token, int column, Bits bits) const {
        const int outputs = grouped.product.outputs;
        u16* const to = grouped.product.out.data + ((u64)(tile.first + quad()) * outputs + column);
        if (first_token < tile.count - quad() && column < outputs) *(Bits*)(to + first_token * outputs) = bits;
    }

    DEVICE void write_rows(uint4* buffer) const {
#pragma unroll
        for (int first = 0; first < SQUARES; first += 4) {
            const uint4 squares = {square(first), square(first + 1), square(first + 2), square(first + 3)};
            const int first_token = (first / RUNS + quad_lane() / RUNS) * 8;
            store(first_token, first_output(quad_lane() % RUNS), columns_of_squares(squares, buffer));
        }
    }

    // See staged_operand.cuh.
    DEVICE void write_in_fragment_order() const {
#pragma unroll
        for (int index = 0; index < SQUARES; index++) {
            const int first = first_output(index % RUNS);
            const int column = (first & -32) + 8 * quad_lane() + first % 32 / 4;
            store(index / RUNS * 8, column, transposed_square(square(index)));
        }
    }
};
