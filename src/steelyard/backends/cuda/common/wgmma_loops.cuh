// The main loops of a matmul on Hopper. Weights are wgmma's 64-row operand, and the step's rows, called tokens here,
// are its N columns, read from a `Pipeline`.
//
// A warpgroup multiplies TILES tiles of 64 weight rows over the columns `first` to `end`, and adds to `sums`.
// A stage begins with its tokens, in boxes whose rows are SWIZZLED_ROW bytes long.
#pragma once
#include "common/pipeline.cuh"
#include "formats/all.cuh"

constexpr int TILE_ROWS = 64;
constexpr int TILE_BYTES = TILE_ROWS * SWIZZLED_ROW;
constexpr int WGMMA_BYTES = 32;  // of a row, in one instruction

// Eight rows of a matrix, one for each quad of a warp. A warp's part of tile t is strips 2t and 2t + 1.
struct Strip {
    Matrix w;
    int first_row;

    // Past the last row, the last is read again, and its product is dropped.
    DEVICE int row() const { return min(first_row + quad(), w.rows - 1); }
};

// A strip of the tile that is 64 consecutive rows from `first_row` on, as it must be where TMA brings it.
DEVICE Strip strip_of_tile(const Matrix& w, int first_row, int half) {
    return {w, first_row + warp() % 4 * 16 + 8 * half};
}

// A lane's sum for a strip's row and for token 8j + 2 * quad_lane() + i, where `index` is 2j + i.
template <int TILES, int COUNT>
DEVICE float sum_of(const float (&sums)[TILES][COUNT], int strip, int index) {
    return sums[strip / 2][index / 2 * 4 + strip % 2 * 2 + index % 2];
}

// If the compiler moved the clearing of the sums in among the wgmmas, ptxas would run those one at a time.
template <int TILES, int COUNT>
DEVICE void begin_wgmmas(float (&sums)[TILES][COUNT], int first, int end) {
    __builtin_assume(first < end);
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) pin(sums[tile]);
}

template <int TILES, int COUNT>
DEVICE void finish_wgmmas(float (&sums)[TILES][COUNT]) {
    wgmma_wait<0>();
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) pin(sums[tile]);
}

// Any format: weights go from global memory to registers, and through their decoder into the tensor cores.

// A lane's share of DEPTH columns of a strip.
template <class F, int DEPTH>
struct RawStrip {
    typename F::Raw raw[DEPTH / F::BLOCK];

    template <class Move>
    DEVICE void visit(const Strip& strip, int column) {
#pragma unroll
        for (int block = 0; block < DEPTH / F::BLOCK; block++)
            F::template visit<Move>(raw[block], strip.w, strip.row(), column + block * F::BLOCK);
    }
    template <class T>
    DEVICE uint4 decode(int chunk) const {
        return F::template decode<T>(raw[chunk / (F::BLOCK / 32)], chunk % (F::BLOCK / 32));
    }
};

// Such weights may need no decoding, and ptxas then copies the next ones into registers that a wgmma is still reading.
template <class F>
constexpr bool IS_FLOAT16 = SAME<typename F::Raw, F16::Raw>;

constexpr int DECODED_BOXES = 2;

// One tile, whose upper strip has the format F0 and whose lower one has F1. A stage has DECODED_BOXES boxes of tokens
// in fragment order (see staged_operand.cuh). While one group of wgmmas runs, the next is decoded.
template <class T, class F0, class F1, int BOX_BYTES, int COUNT, class Stages>
DEVICE void multiply_decoded(Stages& stages, const Strip (&strips)[2], int first, int end, float (&sums)[1][COUNT]) {
    constexpr int STAGE_CHUNKS = 2 * DECODED_BOXES;
    constexpr int DEPTH = F0::BLOCK == 256 || F1::BLOCK == 256 ? 256 : 32 * STAGE_CHUNKS;
    constexpr int GROUP_CHUNKS = COUNT > 64 ? 1 : 2;

    RawStrip<F0, DEPTH> next_upper;
    RawStrip<F1, DEPTH> next_lower;
    auto load = [&](int column) {
        next_upper.template visit<Load>(strips[0], column);
        next_lower.template visit<Load>(strips[1], column);
    };
    load(first);
    begin_wgmmas(sums, first, end);
    for (int column = first; column < end; column += DEPTH) {
        const auto raw_upper = next_upper;
        const auto raw_lower = next_lower;
        if (column + DEPTH < end) load(column + DEPTH);
        u64 tokens;
#pragma unroll
        for (int chunk = 0; chunk < DEPTH / 32; chunk += GROUP_CHUNKS) {
            uint4 a[2 * GROUP_CHUNKS];
#pragma unroll
            for (int i = 0; i < GROUP_CHUNKS; i++) {
                const uint4 upper = raw_upper.template decode<T>(chunk + i);
                const uint4 lower = raw_lower.template decode<T>(chunk + i);
                a[2 * i] = {upper.x, lower.x, upper.y, lower.y};
                a[2 * i + 1] = {upper.z, lower.z, upper.w, lower.w};
            }
            pin(a);
            const int in_stage = chunk % STAGE_CHUNKS;
            if (in_stage == 0) {
                stages.wait();
                tokens = stages.descriptor();
            }
            wgmma_fence();
#pragma unroll
            for (int step = 0; step < 2 * GROUP_CHUNKS; step++) {
                const int offset = in_stage / 2 * BOX_BYTES + (in_stage % 2 * 2 + step) * WGMMA_BYTES;
                wgmma<T>(sums[0], a[step], moved(tokens, offset));
            }
            wgmma_commit();
            wgmma_wait<1>();
            if (in_stage == 0) stages.release_previous(chunk > 0 || column > first);
            if (in_stage + GROUP_CHUNKS == STAGE_CHUNKS) stages.advance();
        }
        if constexpr (IS_FLOAT16<F0> || IS_FLOAT16<F1>) wgmma_wait<0>();
    }
    finish_wgmmas(sums);
    stages.release_previous();
}

// Weights of the operand's own type, which TMA brings too.

// Where a warpgroup's tiles are in a stage.
struct StagedTiles {
    int offset, stride;  // bytes to the first, and from one to the next

    DEVICE u64 descriptor(u64 stage, int tile) const { return moved(stage, offset + tile * stride); }
};

// `tiles` give wgmma's rows, and what gives its columns is at `columns_offset` in a stage.
template <class T, int TILES, int COUNT, class Stages>
DEVICE void multiply_direct(Stages& stages, StagedTiles tiles, int first, int end, float (&sums)[TILES][COUNT],
                            int columns_offset = 0) {
    begin_wgmmas(sums, first, end);
    for (int column = first; column < end; column += SWIZZLED_ROW / 2) {
        stages.wait();
        const u64 columns = moved(stages.descriptor(), columns_offset);
        wgmma_fence();
#pragma unroll
        for (int offset = 0; offset < SWIZZLED_ROW; offset += WGMMA_BYTES) {
#pragma unroll
            for (int tile = 0; tile < TILES; tile++)
                wgmma<T>(sums[tile], moved(tiles.descriptor(stages.descriptor(), tile), offset),
                         moved(columns, offset));
        }
        wgmma_commit();
        wgmma_wait<1>();
        stages.release_previous(column > first);
        stages.advance();
    }
    finish_wgmmas(sums);
    stages.release_previous();
}

// FP8 weights, with scales of type S, times FP8 tokens. A stage is one group of columns, and has each token's scale at
// `scales_offset`. The tensor cores keep few bits of an FP8 sum, so each group's is scaled and added here in float32.
// A weight scale serves either whole rows, or at least 16 rows and a group of columns.
template <class S, int TILES, int COUNT, class Stages>
DEVICE void multiply_fp8(Stages& stages, StagedTiles staged, int scales_offset, const Strip (&strips)[2 * TILES],
                         int first, int end, float (&sums)[TILES][COUNT]) {
    auto scale_of = [&](int tile, int half, int column) {
        const Matrix& w = strips[2 * tile].w;
        const int index = (strips[2 * tile + half].row() >> w.row_shift) * w.across + (column >> w.column_shift);
        return S::widen(__ldg((const typename S::Bits*)w.scales.data + index));
    };
    float next_scales[TILES];
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) next_scales[tile] = scale_of(tile, 0, first);

    for (int column = first; column < end; column += SWIZZLED_ROW) {
        stages.wait();
        const u32 stage = stages.buffer();
        const float2* token_scales = (const float2*)__cvta_shared_to_generic(stage + scales_offset) + quad_lane();
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            float group[COUNT];
            wgmma_fence();
#pragma unroll
            for (int offset = 0; offset < SWIZZLED_ROW; offset += WGMMA_BYTES) {
                const u64 weights = moved(staged.descriptor(stages.descriptor(), tile), offset);
                wgmma<E4m3>(group, weights, moved(stages.descriptor(), offset), offset > 0);
            }
            wgmma_commit();
            const float scale = strips[2 * tile].w.across > 1 ? next_scales[tile] : 1;
            next_scales[tile] = scale_of(tile, 0, min(column + SWIZZLED_ROW, end - 1));
            wgmma_wait<0>();
            pin(group);
#pragma unroll
            for (int j = 0; j < COUNT / 4; j++) {
                const float2 pair = token_scales[4 * j];
                const float factors[2] = {pair.x * scale, pair.y * scale};
#pragma unroll
                for (int i = 4 * j; i < 4 * j + 4; i++) sums[tile][i] += group[i] * factors[i % 2];
            }
            pin(sums[tile]);
        }
        stages.advance();
        stages.release_previous();
    }
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
        if (strips[2 * tile].w.across > 1) continue;
        const float scales[2] = {scale_of(tile, 0, 0), scale_of(tile, 1, 0)};
#pragma unroll
        for (int i = 0; i < COUNT; i++) sums[tile][i] *= scales[i / 2 % 2];
    }
}

// For large steps the operands change places: a warpgroup's 64 rows are tokens, at `tokens_offset` in a stage, and its
// columns are TILES wide tiles of weights, which follow one another from `weights_offset` on. A lane then has only two
// tokens, and so two FP8 scales to read, and neighbouring outputs lie in neighbouring registers.

constexpr int WIDE_TILE_ROWS = 128;

// Replaces each sum of a wide tile by update(sum, value_of(its row of weights)). Each value is fetched by one lane.
template <class ValueOf, class Update>
DEVICE void update_by_weight_row(float (&sums)[WIDE_TILE_ROWS / 2], ValueOf value_of, Update update) {
    float values[WIDE_TILE_ROWS / 32];
#pragma unroll
    for (int run = 0; run < WIDE_TILE_ROWS / 32; run++) values[run] = value_of(32 * run + lane());
#pragma unroll
    for (int index = 0; index < WIDE_TILE_ROWS / 4; index++) {
        const int j = index / 2;
        const float value = __shfl_sync(FULL_MASK, values[j / 4], j % 4 * 8 + 2 * quad_lane() + index % 2);
#pragma unroll
        for (int i = 4 * j + index % 2; i < 4 * j + 4; i += 2) sums[i] = update(sums[i], value);
    }
}

template <class T, int TILES, class Stages>
DEVICE void multiply_direct_wide(Stages& stages, int tokens_offset, int weights_offset, int first, int end,
                                 float (&sums)[TILES][WIDE_TILE_ROWS / 2]) {
    auto& all = (float (&)[1][TILES * WIDE_TILE_ROWS / 2]) sums;
    multiply_direct<T>(stages, {tokens_offset, 0}, first, end, all, weights_offset);
}

// A weight scale serves either whole rows, or a whole wide tile and a group of columns. `scales_offset` is where the
// scale of this lane's first token is.
template <class S, int TILES, class Stages>
DEVICE void multiply_fp8_wide(Stages& stages, int tokens_offset, int weights_offset, int scales_offset,
                              const Strip (&tiles)[TILES], int first, int end,
                              float (&sums)[TILES][WIDE_TILE_ROWS / 2]) {
    auto scale_of = [&](int tile, int row, int column) {
        const Matrix& w = tiles[tile].w;
        const int down = min(tiles[tile].first_row + row, w.rows - 1) >> w.row_shift;
        return S::widen(__ldg((const typename S::Bits*)w.scales.data + down * w.across + (column >> w.column_shift)));
    };
    const bool in_blocks = tiles[0].w.across > 1;
    // Each lane fetches the weight scales of one of the next 32 stages.
    for (int start = first; start < end; start += 32 * SWIZZLED_ROW) {
        float weight_scales[TILES];
#pragma unroll
        for (int tile = 0; tile < TILES; tile++)
            weight_scales[tile] = in_blocks ? scale_of(tile, 0, min(start + lane() * SWIZZLED_ROW, end - 1)) : 1;
        const int count = min(32, (end - start) / SWIZZLED_ROW);
        for (int step = 0; step < count; step++) {
            stages.wait();
            const u32 stage = stages.buffer();
            const float* token_scales = (const float*)__cvta_shared_to_generic(stage + scales_offset);
            const float upper = token_scales[0];
            const float lower = token_scales[8];
            const u64 tokens = moved(stages.descriptor(), tokens_offset);
            const u64 weights = moved(stages.descriptor(), weights_offset);
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) {
                float group[WIDE_TILE_ROWS / 2];
                wgmma_fence();
#pragma unroll
                for (int offset = 0; offset < SWIZZLED_ROW; offset += WGMMA_BYTES) {
                    const u64 b = moved(weights, tile * WIDE_TILE_ROWS * SWIZZLED_ROW + offset);
                    wgmma<E4m3>(group, moved(tokens, offset), b, offset > 0);
                }
                wgmma_commit();
                const float scale = __shfl_sync(FULL_MASK, weight_scales[tile], step);
                float factors[2] = {upper * scale, lower * scale};
                pin(factors);
                wgmma_wait<0>();
                pin(group);
                if (tile == TILES - 1) {
                    stages.advance();
                    stages.release_previous();
                }
#pragma unroll
                for (int i = 0; i < WIDE_TILE_ROWS / 2; i++) sums[tile][i] += group[i] * factors[i / 2 % 2];
                pin(sums[tile]);
            }
        }
    }
    if (in_blocks) return;
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
        auto of_row = [&](int row) { return scale_of(tile, row, 0); };
        update_by_weight_row(sums[tile], of_row, [](float sum, float scale) { return sum * scale; });
    }
}
