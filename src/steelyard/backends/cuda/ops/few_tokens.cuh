// Products of up to four tokens with wide K-quant matrices on Hopper, as in a step that verifies three draft tokens.
//
// Each SM has one block, which holds the tokens in shared memory. A tile is 8 weight rows, so that even a short matrix
// is shared evenly, and the blocks of a matrix take its tiles in turn. A unit is two strides of a tile, or one stride
// of a gate's tile and the same of up's. These are the upper and the lower rows of a tensor-core instruction, whose
// first four columns hold the tokens for the upper half, and whose last four hold them for the lower. A block's warps
// take its units in turn, and their sums meet in a fixed order.
#pragma once
#include "common/row_share.cuh"
#include "common/snapshots.cuh"
#include "common/warp_ring.cuh"
#include "formats/gguf.cuh"

// The formats of a launch's products. Each distinct one's code is there once.
template <class F0, class F1 = F0, class F2 = F1, class F3 = F2>
struct FormatsOf {
    template <class Body>
    static DEVICE void with(int which, Body body) {
        if (!SAME<F1, F0> && (which == 1 || which == 2 && SAME<F2, F1> || which == 3 && SAME<F3, F1>))
            body(F1());
        else if (!SAME<F2, F0> && !SAME<F2, F1> && (which == 2 || which == 3 && SAME<F3, F2>))
            body(F2());
        else if (!SAME<F3, F0> && !SAME<F3, F1> && !SAME<F3, F2> && which == 3)
            body(F3());
        else
            body(F0());
    }
};

// One block's work, for an operand of the type T. With RUNS, it normalizes the tokens, and a thread has so many runs
// of each. With GATED, there are two products of one format, which share their blocks.
template <class T, bool GATED, int RING_BYTES, int RUNS, class Formats>
struct FewTokens {
    using Sums = float[FEW_WARPS][1 + GATED][ROW_GROUP][FEW_TOKENS];

    const Products& all;
    const int live;   // tokens
    const int pitch;  // of a token in `x`
    u8* ring;
    u16* x;
    Sums* sums;     // for each tile
    int which = 0;  // of the products
    int terms;      // of each sum: the warps that have a unit of any one tile
    int first_row, row_pitch, rows;

    DEVICE FewTokens(const Products& all) : all(all), live(*all.live_rows), pitch(all.width + TOKEN_PADDING) {
        extern __shared__ uint4 shared[];
        ring = (u8*)shared;
        x = (u16*)(ring + RING_BYTES);
        sums = (Sums*)(x + FEW_TOKENS * pitch);
#pragma unroll
        for (int i = 1; i < MOST_PRODUCTS; i++) which += !GATED && blockIdx.x >= all.each[i].first_block;
        first_row = ROW_GROUP * (blockIdx.x - product().first_block);
        row_pitch = ROW_GROUP * product().blocks;
        rows = product().linear.w.rows;
    }

    DEVICE const Product& product() const { return all.each[which]; }
    DEVICE int row_of(int tile) const { return first_row + tile * row_pitch; }

    // In the end a lane has one token and one row of each of its warp's tiles.
    static DEVICE int own_token() { return lane() / ROW_GROUP; }
    template <class Body>
    DEVICE void each_own_row(Body body) const {
        for (int tile = warp(); row_of(tile) < rows; tile += FEW_WARPS) body(tile, row_of(tile) + lane() % ROW_GROUP);
    }

    // Calls meanwhile() once the tokens' loads are under way.
    template <class Meanwhile>
    DEVICE void normalize_tokens(Meanwhile meanwhile) {
        const int width = all.width;
        const auto scale = Share<RUNS>::load(all.norm.scale, 0, all.norm.offset, width);
        pdl_wait();
        Share<RUNS> values[FEW_TOKENS];
#pragma unroll
        for (int i = 0; i < FEW_TOKENS; i++)
            values[i] = Share<RUNS>::load(all.unnormed + min(i, live - 1) * width, width);
        meanwhile();
        __shared__ float squares[FEW_TOKENS][FEW_WARPS];
#pragma unroll
        for (int i = 0; i < FEW_TOKENS; i++) {
            float sum = 0;
#pragma unroll
            for (int j = 0; j < 8 * RUNS; j++) sum += values[i].runs[j / 8].at[j % 8] * values[i].runs[j / 8].at[j % 8];
            squares[i][warp()] = warp_sum(sum);
        }
        __syncthreads();
#pragma unroll
        for (int i = 0; i < FEW_TOKENS; i++) {
            const float sum = warp_sum<FEW_WARPS>(squares[i][lane() % FEW_WARPS]);
            values[i].normalize(scale, sum / width, all.norm.eps);
            values[i].template store<T>(x, i * pitch);
            if (blockIdx.x == i && i < live && all.operand.data)
                values[i].template store<T>(all.operand.data, i * width);
        }
    }

    // For tokens that are an operand already. Their copies are one group.
    DEVICE void copy_tokens() {
        pdl_wait();
        for (int i = 0; i < live; i++) {
            for (int column = 8 * threadIdx.x; column < all.width; column += 8 * 32 * FEW_WARPS)
                cp_async_or_zero(x + i * pitch + column, all.operand.data + i * all.width + column, true);
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
    }

    template <class F, int BLOCKS>
    DEVICE void multiply_unit(float (&into)[2][4], const typename F::Raw (&upper)[BLOCKS],
                              const typename F::Raw (&lower)[BLOCKS], const u16* lane_x) {
        constexpr int CHUNKS = F::BLOCK / 32;
#pragma unroll
        for (int chunk = 0; chunk < F::STRIDE / 32; chunk++) {
            const uint4 b = *(const uint4*)(lane_x + 32 * chunk);
            const uint4 above = F::template decode<T>(upper[chunk / CHUNKS], chunk % CHUNKS);
            const uint4 below = F::template decode<T>(lower[chunk / CHUNKS], chunk % CHUNKS);
            T::mma(into[0], {above.x, below.x, above.y, below.y}, b.x, b.y);
            T::mma(into[1], {above.z, below.z, above.w, below.w}, b.z, b.w);
        }
    }

    // Leaves a warp's term of a tile's sums. A lane has two tokens of one half's row.
    DEVICE void finish_tile(float (&held)[2][4], int tile, int term) {
        const int half = quad_lane() / 2;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            float sum = half ? held[0][2 + i] + held[1][2 + i] : held[0][i] + held[1][i];
            if (!GATED) sum += __shfl_xor_sync(FULL_MASK, sum, 2);
            if (GATED || !half) sums[tile][term][GATED * half][quad()][quad_lane() % 2 * 2 + i] = sum;
        }
#pragma unroll
        for (int i = 0; i < 8; i++) held[i / 4][i % 4] = 0;
    }

    template <class F, class Started>
    DEVICE void multiply_as(Started started) {
        using Unit = RingStride<F>[2];
        constexpr int DEPTH = RING_BYTES / (FEW_WARPS * sizeof(Unit));
        constexpr int EARLY = DEPTH < 2 ? DEPTH : 2;  // units that go before the tokens, which must wait behind them
        constexpr int LOWER = GATED ? 0 : F::STRIDE;  // from a unit's first column to that of its lower half
        constexpr int WIDTH = F::STRIDE + LOWER;
        static_assert(DEPTH >= 1);
        const Matrix upper = product().linear.w;
        Matrix lower = upper;
        lower.data = all.each[which + GATED].linear.w.data;
        const int across = all.width / WIDTH;  // units of a tile
        terms = min(across, FEW_WARPS);

        struct Position {
            int tile, unit;
        };
        const Position jump = {FEW_WARPS / across, FEW_WARPS % across};
        auto after = [&](Position at) {
            const bool wraps = at.unit + jump.unit >= across;
            return Position{at.tile + jump.tile + wraps, at.unit + jump.unit - (wraps ? across : 0)};
        };
        Position used = {warp() / across, warp() % across};
        Position fetched = used;
        Unit* units = (Unit*)ring + warp() * DEPTH;
        auto fetch = [&](Unit& unit) {
            if (row_of(fetched.tile) < rows) {
                unit[0].fetch(upper, row_of(fetched.tile), fetched.unit * WIDTH);
                unit[1].fetch(lower, row_of(fetched.tile), fetched.unit * WIDTH + LOWER);
            }
            asm volatile("cp.async.commit_group;" ::: "memory");
            fetched = after(fetched);
        };
        auto fetch_range = [&](int first, int end) {
#pragma unroll 1
            for (int slot = first; slot < end; slot++) fetch(units[slot]);
        };
        fetch_range(0, EARLY);
        if constexpr (RUNS > 0) {
            normalize_tokens([&] { fetch_range(EARLY, DEPTH); });
        } else {
            copy_tokens();
            fetch_range(EARLY, DEPTH);
            asm volatile("cp.async.wait_group %0;" ::"n"(DEPTH - EARLY) : "memory");
        }
        __syncthreads();
        started();

        const u16* lane_x = x + quad() % FEW_TOKENS * pitch + quad() / FEW_TOKENS * LOWER + 8 * quad_lane();
        float held[2][4] = {};
        for (int slot = 0; row_of(used.tile) < rows; slot = slot + 1 == DEPTH ? 0 : slot + 1) {
            asm volatile("cp.async.wait_group %0;" ::"n"(DEPTH - 1) : "memory");
            typename F::Raw halves[2][RingStride<F>::BLOCKS];
            __syncwarp();
            units[slot][0].read(halves[0]);
            units[slot][1].read(halves[1]);
            __syncwarp();
            fetch(units[slot]);
            multiply_unit<F>(held, halves[0], halves[1], lane_x + used.unit * WIDTH);
            const Position next = after(used);
            if (next.tile != used.tile) finish_tile(held, used.tile, used.unit % FEW_WARPS);
            used = next;
        }
    }

    // Calls started() once the tokens have come.
    template <class Started>
    DEVICE void multiply(Started started) {
        Formats::with(which, [&](auto format) { multiply_as<decltype(format)>(started); });
        __syncthreads();
    }

    // A lane's result in one of its rows. The second half is up's.
    DEVICE float result(int tile, int row, int half = 0) const {
        float sum = 0;
#pragma unroll
        for (int term = 0; term < FEW_WARPS; term++)
            sum += term < terms ? sums[tile][term][half][lane() % ROW_GROUP][own_token()] : 0;
        return sum * all.operand.scale + load_value(all.each[which + half].linear.bias, row, 0);
    }
};

// A lane's token in a convolution with four taps. A slot of the history is [earlier token][channel].
struct ConvolvedToken {
    const Convolution& op;
    int row = -1;    // of the step, if it is live
    int number = 0;  // among its span's
    int source = -1;
    int slots[2] = {-1, -1};  // that get the history after it

    DEVICE ConvolvedToken(const Convolution& op) : op(op) {}

    DEVICE void find(int token) {
        if (token >= num_rows(op.step)) return;
        const SpanEntry span = op.step.spans[op.step.rows[token].span];
        row = token;
        number = token - span.first_row;
        source = span.source_slot;
        slots[0] = slot_after(op.step, token);
        slots[1] = number + 1 == span.rows ? span.own_slot : -1;
    }
    DEVICE float& kept(int slot, int i, int channel) const {
        return op.history[((u64)slot * 3 + i) * op.channels + channel];
    }
    DEVICE void prefetch(int channel) const {
        prefetch_l2(op.taps + 4 * channel);
#pragma unroll
        for (int i = 0; i < 3; i++) {
            if (source >= 0) prefetch_l2(&kept(source, i, channel));
        }
    }
    // A whole warp calls this together, since the token before is ROW_GROUP lanes down.
    DEVICE void finish(int channel, float input) const {
        const float4 taps = ((const float4*)op.taps)[channel];
        float window[4];
#pragma unroll
        for (int lag = 0; lag < 4; lag++) {
            window[3 - lag] = __shfl_up_sync(FULL_MASK, input, ROW_GROUP * lag);
            if (lag > number) window[3 - lag] = source >= 0 ? kept(source, 3 + number - lag, channel) : 0;
        }
        __syncwarp();  // one of the slots may be the source
        if (row < 0) return;
        const float sum = taps.x * window[0] + taps.y * window[1] + taps.z * window[2] + taps.w * window[3];
        column_of(op.outs, channel)[row] = apply_activation<SILU>(sum);
#pragma unroll
        for (int i = 0; i < 6; i++) {
            if (slots[i / 3] >= 0) kept(slots[i / 3], i % 3, channel) = window[1 + i % 3];
        }
    }
};

// Up to four products, each of which has blocks of its own. With ADD, they are added to what is there.
// With CONVOLVES, the first goes through the convolution instead of to its own result.
template <class Block, bool ADD, bool CONVOLVES>
__global__ __launch_bounds__(32 * FEW_WARPS, 1) void few_tokens(const __grid_constant__ Products products,
                                                                const __grid_constant__ Convolution convolution) {
    pdl_launch_dependents();
    Block block(products);
    const int token = Block::own_token();
    const bool convolves = CONVOLVES && block.which == 0;
    ConvolvedToken convolved(convolution);
    block.multiply([&] {
        if (!convolves) return;
        convolved.find(token);
        block.each_own_row([&](int, int row) { convolved.prefetch(row); });
    });
    block.each_own_row([&](int tile, int row) {
        if (convolves) return convolved.finish(row, block.result(tile, row));
        if (token >= block.live || row >= block.rows) return;
        float* out = block.product().out + (u64)token * block.rows + row;
        if (ADD)
            atomicAdd(out, block.result(tile, row));  // each element has one writer; the atomic only spares it a load
        else
            *out = block.result(tile, row);
    });
}

// out = activation(gate(x)) * up(x), within `limit`.
template <class Block, class Out, Activation ACTIVATION>
__global__ __launch_bounds__(32 * FEW_WARPS, 1) void gated_few_tokens(const __grid_constant__ Products products,
                                                                      float limit, Operand out) {
    pdl_launch_dependents();
    Block block(products);
    const int token = Block::own_token();
    block.multiply([] {});
    if (token >= block.live) return;
    block.each_own_row([&](int tile, int row) {
        const float gated = gated_product<ACTIVATION>(block.result(tile, row), block.result(tile, row, 1), limit);
        out.data[(u64)token * block.rows + row] = Out::narrow(gated * out.inverse_scale);
    });
}
