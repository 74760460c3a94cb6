// The experts' matmuls on Hopper, as a grouped product. A piece of the work is one tile of sorted pairs, which are
// called tokens here, with 256 rows of its expert's weights. One block on each SM takes pieces in turn.
//
// The block's first warpgroup feeds a pipeline: it gathers the tokens, and has TMA bring weights that need no decoder.
// Each of the GROUPS others multiplies two tiles of weights, with a wgmma that is just wide enough for the tokens.
#pragma once
#include "common/wgmma_turns.cuh"
#include "ops/moe_grouped_finish.cuh"

constexpr int GROUPS = 2;
constexpr int GROUPED_THREADS = (GROUPS + 1) * WARPGROUP_THREADS;

// These start a copy to a `shared_address`. The first writes zeros unless `live`.
DEVICE void gather_16_bytes(u32 to, const void* from, bool live) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(live ? 16 : 0) : "memory");
}
DEVICE void gather_float(u32 to, const float* from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

// F0 and F1 are the two tiles' decoders, or for FP8 operands the type of the weights' scales. A piece has at most
// TOKENS tokens, and the widths of the wgmmas go up in STEPs.
template <class T, OperandForm FORM, class Kind, OperandForm OUT_FORM, int TOKENS, int STEP, int STAGES, class F0,
          class F1>
struct GroupedBlock {
    static constexpr bool DECODES = FORM == FRAGMENT_ORDER;
    static constexpr int ITEM_BYTES = FORM == FP8_GROUPS ? 1 : 2;
    // A stage has its tokens, then weights as [tile][warpgroup], and then the tokens' scales.
    static constexpr int TOKEN_BYTES = TOKENS * SWIZZLED_ROW;
    static constexpr int WEIGHT_BYTES = DECODES ? 0 : 2 * GROUPS * TILE_BYTES;
    static constexpr int SCALES_OFFSET = TOKEN_BYTES + WEIGHT_BYTES;
    static constexpr int STAGE_BYTES = SCALES_OFFSET + (FORM == FP8_GROUPS ? SWIZZLE_ALIGNMENT : 0);

    struct Piece {
        ExpertTile tile;
        int row_block;
    };

    const GroupedMatmul& grouped;
    const ExpertProduct& product;
    Pipeline<STAGE_BYTES, STAGES> stages;
    int pieces;

    DEVICE GroupedBlock(const GroupedMatmul& grouped)
        : grouped(grouped), product(grouped.product), stages(WARPGROUP_THREADS + !DECODES, 4 * GROUPS) {
        Kind::await_routing();
        pieces = __ldcg(grouped.routing.tile_count) * grouped.row_blocks;
    }

    DEVICE int width() const { return product.gate.w.width; }

    // Neighbouring pieces have the same tokens, and neighbouring tiles often the same weights, for L2 to keep.
    DEVICE Piece piece_at(int index) const {
        return {tile_at(grouped.routing, index / grouped.row_blocks), index % grouped.row_blocks};
    }

    // Of a warpgroup's tile n.
    DEVICE int first_row(const Piece& piece, int group, int n) const {
        if (Kind::FACTORS != APART) return ((2 * piece.row_block + n) * GROUPS + group) * TILE_ROWS;
        return (piece.row_block * GROUPS + group) * TILE_ROWS + (n ? first_up_row(product) : 0);
    }

    DEVICE Strip strip_of(Piece piece, int group, int strip) const {
        Matrix w = of_expert(Kind::linear(product, strip / 2).w, piece.tile.expert);
        // These are equal already. Saying so lets the two tiles share their address arithmetic.
        w.rows = product.gate.w.rows;
        w.width = width();
        return strip_of_tile(w, first_row(piece, group, strip / 2), strip % 2);
    }

    // The producer.

    DEVICE u32 row_of_token(const ExpertTile& tile, int token) const {
        const int place = tile.first + min(token, tile.count - 1);
        return Kind::BY_PLACE ? place : (u32)grouped.routing.pairs[place] / grouped.routing.top_k;
    }

    // The experts' activations were staged as the step's rows, each of which holds several places.
    DEVICE u32 first_scale(u32 row) const {
        const u32 places = Kind::INNER ? 1 : grouped.places_in_row;
        return row % places * (width() / FP8_GROUP) * grouped.x.scales_pitch + row / places;
    }

    // For one thread. A map has all the experts' rows, one after another.
    DEVICE void load_weights(const TensorMap& gate, const TensorMap& up, const Piece& piece, int column,
                             Barrier& landed) {
        landed.arrive_and_expect(WEIGHT_BYTES);
#pragma unroll
        for (int n = 0; n < 2; n++) {
            const int2 at = {column, piece.tile.expert * product.gate.w.rows + first_row(piece, 0, n)};
            const u32 to = stages.buffer() + TOKEN_BYTES + n * GROUPS * TILE_BYTES;
            tma_load(to, n ? up : gate, at, landed);
        }
    }

    // Eight threads copy each token's part of a stage, and one copies its scale. Past the tile's count a stage keeps
    // what it had, which reaches only sums that are dropped.
    DEVICE void produce(const TensorMap& gate, const TensorMap& up) {
        constexpr int AT_ONCE = WARPGROUP_THREADS / 8;
        const int own_token = threadIdx.x / 8;
        const int own_byte = threadIdx.x % 8 * 16;
        const int own_slot = own_token * SWIZZLED_ROW + (own_byte ^ own_token % 8 * 16);
        const int row_bytes = width() * ITEM_BYTES;
        pdl_wait();
        for (int index = blockIdx.x; index < pieces; index += gridDim.x) {
            const Piece piece = piece_at(index);
            u32 rows[TOKENS / AT_ONCE];
#pragma unroll
            for (int i = 0; i < TOKENS / AT_ONCE; i++) rows[i] = row_of_token(piece.tile, AT_ONCE * i + own_token);
            const u32 scales = FORM == FP8_GROUPS ? first_scale(row_of_token(piece.tile, threadIdx.x)) : 0;
#pragma unroll 1
            for (int byte = 0; byte < row_bytes; byte += SWIZZLED_ROW) {
                Barrier& landed = stages.acquire();
                if (!DECODES && threadIdx.x == 0) load_weights(gate, up, piece, byte / ITEM_BYTES, landed);
                const bool within = byte + own_byte < row_bytes;
                const u8* from = grouped.x.data + (within ? byte + own_byte : 0);
#pragma unroll
                for (int i = 0; i < TOKENS / AT_ONCE; i++) {
                    const u32 to = stages.buffer() + own_slot + AT_ONCE * i * SWIZZLED_ROW;
                    if (AT_ONCE * i + own_token < piece.tile.count)
                        gather_16_bytes(to, from + (u64)rows[i] * (u32)row_bytes, within);
                }
                if (FORM == FP8_GROUPS && threadIdx.x < piece.tile.count) {
                    const float* scale = grouped.x.scales + (scales + byte / FP8_GROUP * grouped.x.scales_pitch);
                    gather_float(stages.buffer() + SCALES_OFFSET + 4 * threadIdx.x, scale);
                }
                landed.arrive_after_cp_async();
                stages.advance();
            }
        }
        asm volatile("cp.async.wait_all;" ::: "memory");
    }

    // The consumers.

    // Calls use(sums) with the fewest sums that serve so many tokens.
    template <int N = STEP, class Use>
    static DEVICE void with_sums(int tokens, Use use) {
        if constexpr (N < TOKENS) {
            if (tokens > N) return with_sums<N + STEP>(tokens, use);
        }
        float sums[2][N / 2] = {};
        use(sums);
    }

    template <int COUNT>
    DEVICE void finish(const Piece& piece, int group, const float (&sums)[2][COUNT], uint4* buffer) const {
        const int2 first_rows = {strip_of(piece, group, 0).first_row, strip_of(piece, group, 2).first_row};
        const GroupedOutputs<Kind, COUNT> outputs(grouped, piece.tile, first_rows, sums);
        if constexpr (OUT_FORM == FRAGMENT_ORDER)
            outputs.write_in_fragment_order();
        else
            outputs.write_rows(buffer);
    }

    // Calls multiply(piece, next, sums) for each of the block's pieces, and finishes it. The last is its own next.
    template <class Multiply>
    DEVICE void for_each_piece(int group, Piece piece, uint4* buffer, Multiply multiply) {
        for (int index = blockIdx.x; index < pieces; index += gridDim.x) {
            const Piece next = piece_at(index + gridDim.x < pieces ? index + gridDim.x : index);
            with_sums(__shfl_sync(FULL_MASK, piece.tile.count, 0), [&](auto& sums) {
                multiply(piece, next, sums);
                finish(piece, group, sums, buffer);
            });
            piece = next;
        }
    }

    DEVICE void consume(int group) {
        __shared__ uint4 buffers[4 * GROUPS][32];
        uint4* const buffer = buffers[warp() - 4];
        if (blockIdx.x >= pieces) return;
        const Piece first = piece_at(blockIdx.x);
        if constexpr (DECODES) {
            TilesInTurn<T, F0, F1> tiles(strip_of(first, group, 0));
            for_each_piece(group, first, buffer, [&](Piece piece, Piece next, auto& sums) {
                const auto upper_strip = [&](int n, bool following) {
                    return strip_of(following ? Piece(next) : Piece(piece), group, 2 * n);
                };
                tiles.multiply(stages, upper_strip, width(), sums);
            });
        } else {
            const StagedTiles staged = {TOKEN_BYTES + group * TILE_BYTES, GROUPS * TILE_BYTES};
            for_each_piece(group, first, buffer, [&](Piece piece, Piece, auto& sums) {
                if constexpr (FORM == FP8_GROUPS) {
                    const auto strip = [&](int index) { return strip_of(piece, group, index); };
                    const Strip strips[4] = {strip(0), strip(1), strip(2), strip(3)};
                    multiply_fp8<F0>(stages, staged, SCALES_OFFSET, strips, 0, width(), sums);
                } else {
                    multiply_direct<T>(stages, staged, 0, width(), sums);
                }
            });
        }
    }
};

template <class T, OperandForm FORM, class Kind, OperandForm OUT_FORM, int TOKENS, int STEP, int STAGES, class F0,
          class F1>
__global__ __launch_bounds__(GROUPED_THREADS, 1) void moe_grouped(const __grid_constant__ TensorMap gate,
                                                                  const __grid_constant__ TensorMap up,
                                                                  const __grid_constant__ GroupedMatmul grouped) {
    GroupedBlock<T, FORM, Kind, OUT_FORM, TOKENS, STEP, STAGES, F0, F1> block(grouped);
    const int group = warpgroup();
    if (group == 0) {
        shrink_registers<40>();
        block.produce(gate, up);
    } else {
        grow_registers<232>();
        block.consume(group - 1);
    }
    pdl_wait();
}
