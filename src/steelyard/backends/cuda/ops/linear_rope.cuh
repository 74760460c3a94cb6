// How a piece of queries, keys or values leaves its registers with RoPE done, and keys and values in a 16-bit cache.
//
// A head is a wide tile, and RoPE pairs each channel with the one half a head on. Both are in the same lane.
#pragma once
#include "common/kv_cache.cuh"
#include "ops/linear_results.cuh"

template <class C>
struct RopeAndStore : Write {
    static constexpr bool PAIRS_ROWS = true;
    static constexpr int HEAD_SIZE = WIDE_TILE_ROWS;
    static constexpr int PAIRS = HEAD_SIZE / 2;

    DEVICE bool is_queries() const { return piece.which == 0; }
    DEVICE bool is_values() const { return piece.which == 2; }

    DEVICE float frequency_of(int pair) const {
        return matmul.turns.frequencies[pair] / load_value(matmul.turns.divisors, pair, 1);
    }

    // The hardware's sine is exact to 2^-21 within half a turn of zero, so whole turns are taken off first.
    DEVICE float2 cosine_and_sine(int position, float frequency) const {
        constexpr float TURN = 6.2831855f, REST_OF_TURN = -1.7484555e-7f;
        const float angle = __fmul_rn(position, frequency);
        const float turns = rintf(angle * (1 / TURN));
        const float rest = fmaf(turns, -REST_OF_TURN, fmaf(turns, -TURN, angle));
        return {__cosf(rest) * matmul.turns.magnitude, __sinf(rest) * matmul.turns.magnitude};
    }

    static DEVICE void rotate(float& first, float& second, float2 turn) {
        const float turned = first * turn.x - second * turn.y;
        second = second * turn.x + first * turn.y;
        first = turned;
    }

    DEVICE RowEntry row_of(int token) const { return matmul.turns.step.rows[min(token, live_rows - 1)]; }

    // Where a token's key or value is, for the head that begins at `first_row`: in heads from the cache's start.
    DEVICE u32 slot_of(const RowEntry& row, int first_row) const {
        const KvCache<C, HEAD_SIZE> cache{matmul.turns.cache};
        const u8* keys = cache.keys(cache.block_table_of(matmul.turns.step, row), first_row / HEAD_SIZE, row.position);
        return (keys - cache.data + (is_values() ? cache.keys_to_values() : 0)) / cache.PITCH + row.position % PAGE;
    }
    DEVICE u16* cached(u32 slot) const { return (u16*)matmul.turns.cache.data + (u64)slot * HEAD_SIZE; }

    // A warp's two strips are half a head apart. Each lane looks up one in every 32 tokens, for all.
    template <int COUNT>
    DEVICE void weights_as_rows(const Strip (&strips)[2], const float (&sums)[1][COUNT]) const {
        constexpr int RUNS = COUNT / 16;
        if (piece.first_row >= outputs()) return;
        int positions[RUNS];
        u32 slots[RUNS];
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            const int token = piece.first_token + 32 * run + lane();
            const RowEntry row = row_of(token);
            positions[run] = row.position;
            slots[run] = is_queries() ? token : slot_of(row, piece.first_row);
        }
        const int pair = strips[0].row() - piece.first_row;
        const float frequency = frequency_of(pair);
        const Vector& bias = matmul.linears[piece.which].bias;
        const float biases[2] = {load_value(bias, strips[0].row(), 0), load_value(bias, strips[1].row(), 0)};
#pragma unroll
        for (int index = 0; index < COUNT / 2; index++) {
            const int token = index / 2 * 8 + 2 * quad_lane() + index % 2;
            const int position = __shfl_sync(FULL_MASK, positions[index / 8], token % 32);
            const u32 slot = __shfl_sync(FULL_MASK, slots[index / 8], token % 32);
            float first = sum_of(sums, 0, index) * matmul.x_scale + biases[0];
            float second = sum_of(sums, 1, index) * matmul.x_scale + biases[1];
            rotate(first, second, is_values() ? float2{1, 0} : cosine_and_sine(position, frequency));
            const bool live = piece.first_token + token < live_rows;
            if (live && is_queries()) {
                float* query = matmul.outs[0] + (u64)slot * outputs() + strips[0].row();
                query[0] = first;
                query[PAIRS] = second;
            } else if (live) {
                cached(slot)[pair] = C::narrow(first);
                cached(slot)[pair + PAIRS] = C::narrow(second);
            }
        }
    }

    // A lane has two neighbouring pairs of each token, and looks up one of the warp's tokens for all.
    template <int COUNT>
    DEVICE void weights_as_rows_together(const Strip (&strips)[2], const float (&sums)[1][COUNT]) const {
        if (piece.first_row >= outputs()) return;
        const RowEntry own_row = row_of(token_of_turn(lane()));
        const u32 own_slot = is_queries() ? 0 : slot_of(own_row, piece.first_row);
        const float frequencies[2] = {frequency_of(2 * lane()), frequency_of(2 * lane() + 1)};
        for_each_token(strips, sums, [&](int turn, const float* results) {
            const int position = __shfl_sync(FULL_MASK, own_row.position, turn);
            const u32 slot = __shfl_sync(FULL_MASK, own_slot, turn);
            float2 first = ((const float2*)results)[lane()];
            float2 second = ((const float2*)(results + PAIRS))[lane()];
            if (!is_values()) {
                rotate(first.x, second.x, cosine_and_sine(position, frequencies[0]));
                rotate(first.y, second.y, cosine_and_sine(position, frequencies[1]));
            }
            const int token = token_of_turn(turn);
            if (token < live_rows && is_queries()) {
                float2* query = (float2*)(matmul.outs[0] + (u64)token * outputs() + piece.first_row) + lane();
                query[0] = first;
                query[PAIRS / 2] = second;
            } else if (token < live_rows) {
                u32* head = (u32*)cached(slot) + lane();
                head[0] = C::pack(first.x, first.y);
                head[PAIRS / 2] = C::pack(second.x, second.y);
            }
        });
    }

    // Neighbouring lanes swap words, so that a quad writes a whole sector.
    DEVICE void store_head(const float (&sums)[PAIRS], int half, u16* head, bool live) const {
        const bool is_odd = quad_lane() % 2;
#pragma unroll
        for (int j = 0; j < HEAD_SIZE / 8; j += 2) {
            const u32 low = C::pack(sums[4 * j + 2 * half], sums[4 * j + 2 * half + 1]);
            const u32 high = C::pack(sums[4 * j + 4 + 2 * half], sums[4 * j + 5 + 2 * half]);
            const u32 given = __shfl_xor_sync(FULL_MASK, is_odd ? low : high, 1);
            const uint2 four = is_odd ? uint2{given, high} : uint2{low, given};
            if (live) *(uint2*)(head + 8 * (j + is_odd) + 4 * (quad_lane() / 2)) = four;
        }
    }

    template <int TILES>
    DEVICE void tokens_as_rows(float (&sums)[TILES][PAIRS]) const {
        const int first_token = piece.first_token + thread / 32 * 16 + quad();
        const RowEntry rows[2] = {row_of(first_token), row_of(first_token + 8)};
#pragma unroll
        for (int tile = 0; tile < TILES; tile++)
            complete(sums[tile], matmul.linears[piece.which].bias, piece.first_row + tile * HEAD_SIZE);
        if (!is_values()) {
#pragma unroll
            for (int index = 0; index < PAIRS / 4; index++) {
                const float frequency = frequency_of(index / 2 * 8 + 2 * quad_lane() + index % 2);
#pragma unroll
                for (int half = 0; half < 2; half++) {
                    const float2 turn = cosine_and_sine(rows[half].position, frequency);
                    const int i = index / 2 * 4 + 2 * half + index % 2;
#pragma unroll
                    for (int tile = 0; tile < TILES; tile++) rotate(sums[tile][i], sums[tile][i + PAIRS / 2], turn);
                }
            }
        }
        if (is_queries()) return write_tiles<false, float4>(sums);
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            const int first_row = piece.first_row + tile * HEAD_SIZE;
            if (first_row >= outputs()) break;
#pragma unroll
            for (int half = 0; half < 2; half++)
                store_head(sums[tile], half, cached(slot_of(rows[half], first_row)),
                           first_token + 8 * half < live_rows);
        }
    }
};
