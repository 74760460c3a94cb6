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

template <int TILES, int COUNT>
DEVICE void finish_wgmmas(float (&sums)[TILES][COUNT]) {
    wgmma_wait<0>();
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) pin(sums[tile]);
}

// Any format: weights go from global memory to registers, and through their decoder into the tensor cores.

// A stage has two boxes, `box_bytes` apart, of tokens in fragment order (see staged_operand.cuh).
constexpr int DECODED_STAGE_COLUMNS = 2 * SWIZZLED_ROW / 2;

template <class F>
constexpr int DECODED_DEPTH = F::BLOCK > DECODED_STAGE_COLUMNS ? F::BLOCK : DECODED_STAGE_COLUMNS;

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

// The same for all of a warp's strips. The first half of them have the format F0, and the others F1.
template <class F0, class F1, int TILES>
struct RawStrips {
    static constexpr int DEPTH = DECODED_DEPTH<F0> > DECODED_DEPTH<F1> ? DECODED_DEPTH<F0> : DECODED_DEPTH<F1>;
    RawStrip<F0, DEPTH> first[TILES];
    RawStrip<F1, DEPTH> second[TILES];

    template <class Move>
    DEVICE void visit(const Strip (&strips)[2 * TILES], int column) {
#pragma unroll
        for (int i = 0; i < TILES; i++) {
            first[i].template visit<Move>(strips[i], column);
            second[i].template visit<Move>(strips[TILES + i], column);
        }
    }
    template <class T>
    DEVICE uint4 decode(int strip, int chunk) const {
        return strip < TILES ? first[strip % TILES].template decode<T>(chunk)
                             : second[strip % TILES].template decode<T>(chunk);
    }
};

// While one group of wgmmas runs, the next is decoded.
template <class T, class F0, class F1, int TILES, int COUNT, class Stages>
DEVICE void multiply_decoded(Stages& stages, int box_bytes, const Strip (&strips)[2 * TILES], int first, int end,
                             float (&sums)[TILES][COUNT]) {
    using Raw = RawStrips<F0, F1, TILES>;
    constexpr int CHUNKS = Raw::DEPTH / 32;
    constexpr int STAGE_CHUNKS = DECODED_STAGE_COLUMNS / 32;
    constexpr int GROUP_CHUNKS = TILES > 1 || COUNT > 64 ? 1 : 2;
    // Where registers are short, the next weights are asked for once some of these have been used up.
    constexpr int LOAD_AT = TILES == 1 ? 0 : CHUNKS - (COUNT >= 64 ? 2 : 4);

    Raw next;
    next.template visit<Load>(strips, first);
    for (int column = first; column < end; column += Raw::DEPTH) {
        const Raw current = next;
        u64 tokens;
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk += GROUP_CHUNKS) {
            if (chunk == LOAD_AT && column + Raw::DEPTH < end) next.template visit<Load>(strips, column + Raw::DEPTH);
            uint4 a[TILES][2 * GROUP_CHUNKS];
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) {
#pragma unroll
                for (int i = 0; i < GROUP_CHUNKS; i++) {
                    const uint4 upper = current.template decode<T>(2 * tile, chunk + i);
                    const uint4 lower = current.template decode<T>(2 * tile + 1, chunk + i);
                    a[tile][2 * i] = {upper.x, lower.x, upper.y, lower.y};
                    a[tile][2 * i + 1] = {upper.z, lower.z, upper.w, lower.w};
                }
                pin(a[tile]);
            }
            const int in_stage = chunk % STAGE_CHUNKS;
            if (in_stage == 0) {
                stages.wait();
                tokens = tile_descriptor(stages.buffer());
            }
            wgmma_fence();
#pragma unroll
            for (int step = 0; step < 2 * GROUP_CHUNKS; step++) {
                const int offset = in_stage / 2 * box_bytes + (in_stage % 2 * 2 + step) * WGMMA_BYTES;
#pragma unroll
                for (int tile = 0; tile < TILES; tile++) wgmma<T>(sums[tile], a[tile][step], moved(tokens, offset));
            }
            wgmma_commit();
            wgmma_wait<1>();
            if (in_stage == 0 && (chunk > 0 || column > first)) stages.release_previous();
            if (in_stage + GROUP_CHUNKS == STAGE_CHUNKS) stages.advance();
        }
    }
    finish_wgmmas(sums);
    stages.release_previous();
}

// Weights of the operand's own type, which TMA brings too.

// Where a warpgroup's tiles are in a stage, after its one box of tokens.
struct StagedTiles {
    int offset, stride;  // bytes to the first, and from one to the next

    DEVICE u64 descriptor(u32 stage, int tile) const { return tile_descriptor(stage + offset + tile * stride); }
};

template <class T, int TILES, int COUNT, class Stages>
DEVICE void multiply_direct(Stages& stages, StagedTiles tiles, int first, int end, float (&sums)[TILES][COUNT]) {
    for (int column = first; column < end; column += SWIZZLED_ROW / 2) {
        stages.wait();
        const u64 tokens = tile_descriptor(stages.buffer());
        wgmma_fence();
#pragma unroll
        for (int offset = 0; offset < SWIZZLED_ROW; offset += WGMMA_BYTES) {
#pragma unroll
            for (int tile = 0; tile < TILES; tile++)
                wgmma<T>(sums[tile], moved(tiles.descriptor(stages.buffer(), tile), offset), moved(tokens, offset));
        }
        wgmma_commit();
        wgmma_wait<1>();
        if (column > first) stages.release_previous();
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
                const u64 weights = moved(staged.descriptor(stage, tile), offset);
                wgmma<E4m3>(group, weights, moved(tile_descriptor(stage), offset), offset > 0);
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
