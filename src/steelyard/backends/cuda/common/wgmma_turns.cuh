// A main loop for two tiles of weights that go through decoders, where the sums leave few registers.
//
// The tiles take turns of DEPTH columns. So each one's next weights are on their way from global memory while the other
// is multiplied, and need no second buffer. A stage is one box of tokens in fragment order.
#pragma once
#include "common/wgmma_loops.cuh"

// A lane's share of DEPTH columns of a tile.
template <class F, int DEPTH>
struct RawTile {
    RawStrip<F, DEPTH> halves[2];

    DEVICE void load(const Strip& upper, int column) {
        halves[0].template visit<Load>(upper, column);
        halves[1].template visit<Load>({upper.w, upper.first_row + 8}, column);
    }
    // The operands of a chunk's two wgmmas.
    template <class T>
    DEVICE void decode(int chunk, uint4 (&fragments)[2]) const {
        const uint4 upper = halves[0].template decode<T>(chunk);
        const uint4 lower = halves[1].template decode<T>(chunk);
        fragments[0] = {upper.x, lower.x, upper.y, lower.y};
        fragments[1] = {upper.z, lower.z, upper.w, lower.w};
    }
};

template <class T, class F0, class F1>
struct TilesInTurn {
    static constexpr int STAGE_COLUMNS = SWIZZLED_ROW / 2;

    // The most columns of which a lane can hold its share of a strip in 16 registers.
    template <class F>
    static constexpr int depth_of(int columns = 256) {
        const bool fits = columns / F::BLOCK * sizeof(typename F::Raw) <= 16 * 4;
        return fits || columns == F::BLOCK || columns == STAGE_COLUMNS ? columns : depth_of<F>(columns / 2);
    }
    static constexpr int DEPTH = depth_of<F0>() > depth_of<F1>() ? depth_of<F0>() : depth_of<F1>();

    RawTile<F0, DEPTH> first;

    // Given the upper strip of the first tile that is to be multiplied.
    DEVICE TilesInTurn(const Strip& upper) { first.load(upper, 0); }

    // Only the LAST of the two tiles frees the stages. While one chunk's wgmmas run, the next is decoded.
    //
    // All of a warp's loads share one scoreboard, so waiting for any of them waits for all. The other tile's must
    // therefore start only once this one's have been used. To keep ptxas from moving them up, their column is offset
    // by a zero that seems to depend on a weight: `columns` is even, which the compiler does not know.
    template <bool LAST, class Raw, class Stages, int COUNT, class LoadOther>
    static DEVICE void take_turn(const Raw& raw, Stages& stages, int columns, float (&sums)[COUNT],
                                 LoadOther load_other) {
#pragma unroll
        for (int stage = 0; stage < DEPTH / STAGE_COLUMNS; stage++) {
            if (stage > 0 && stage * STAGE_COLUMNS >= columns) break;
            const u64 tokens = tile_descriptor(stages.buffer());
#pragma unroll
            for (int chunk = 0; chunk < 2; chunk++) {
                uint4 fragments[2];
                raw.template decode<T>(2 * stage + chunk, fragments);
                pin(fragments);
                if (!LAST && chunk == 0) stages.wait();
                wgmma_fence();
                wgmma<T>(sums, fragments[0], moved(tokens, 2 * chunk * WGMMA_BYTES));
                wgmma<T>(sums, fragments[1], moved(tokens, (2 * chunk + 1) * WGMMA_BYTES));
                wgmma_commit();
                wgmma_wait<1>();
                if (stage == 0 && chunk == 0) load_other(fragments[0].x & ((u32)columns << 31));
                if (LAST && stage > 0 && chunk == 0) stages.release_previous();
            }
            stages.advance();
        }
    }

    // strip_of(tile, following) gives the upper strip of a tile, or of the one that the following call will multiply.
    template <class Stages, class StripOf, int COUNT>
    DEVICE void multiply(Stages& stages, StripOf strip_of, int width, float (&sums)[2][COUNT]) {
#pragma unroll 1
        for (int column = 0; column < width; column += DEPTH) {
            const bool ends = column + DEPTH >= width;
            RawTile<F1, DEPTH> second;
            Stages ahead = stages;
            take_turn<false>(first, ahead, width - column, sums[0],
                             [&](int zero) { second.load(strip_of(1, false), column + zero); });
            take_turn<true>(second, stages, width - column, sums[1],
                            [&](int zero) { first.load(strip_of(0, ends), (ends ? 0 : column + DEPTH) + zero); });
            finish_wgmmas(sums);
            stages.release_previous();
        }
    }
};
