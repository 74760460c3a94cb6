// Products of one token with wide K-quant matrices on Hopper, where the cost is reading the weights.
//
// Each SM has one block, which holds the whole token in shared memory, and can therefore normalize it as well. Weights
// come through shared memory too, which holds more bytes in flight than registers can.
//
// A tile is the 16 weight rows of a tensor-core instruction, and the blocks of a matrix take its tiles in turn. A unit
// is one stride of one tile, and a block's warps take its units in turn. Their sums meet in a fixed order.
// A row has at least a stride for each warp, and a quantized matrix has whole groups of rows.
#pragma once
#include "common/row_share.cuh"
#include "formats/all.cuh"

constexpr int MATVEC_THREADS = 32 * MATVEC_WARPS;

// The tiles of one block.
struct Tiles {
    Matrix upper, lower;  // of a tile's first 8 rows, and of its last 8
    int first_row;
    int lower_offset;  // from an upper row to the lower one
    int pitch;         // from one tile's rows to the next's

    DEVICE int row_of(int tile) const { return first_row + tile * pitch; }
    DEVICE bool has(int tile) const { return row_of(tile) < upper.rows; }
    // Past the last row, the last group is read again, and its product is dropped.
    DEVICE int lower_row_of(int tile) const { return min(row_of(tile) + lower_offset, (upper.rows - 1) & -ROW_GROUP); }
};

// A launch's products, by their formats. With GATED, there are two of one format, and a tile has 8 rows of each.
template <bool GATED, class F0, class F1 = F0, class F2 = F1, class F3 = F2>
struct Formats {
    static constexpr int HEIGHT = GATED ? 8 : 16;  // the results of a tile

    // Calls body(product, tiles, format) for this block's share. Each distinct format's code is there once.
    template <class Body>
    static DEVICE void with_share(const Products& all, Body body) {
        int which = 0;
#pragma unroll
        for (int i = 1; i < MOST_PRODUCTS; i++) which += !GATED && blockIdx.x >= all.each[i].first_block;
        const Product& product = all.each[which];
        Tiles tiles = {product.linear.w, all.each[which + GATED].linear.w};
        // These are equal already. Saying so lets the two halves share their address arithmetic.
        tiles.lower.rows = tiles.upper.rows;
        tiles.lower.width = tiles.upper.width;
        tiles.first_row = HEIGHT * (blockIdx.x - product.first_block);
        tiles.lower_offset = HEIGHT - 8;
        tiles.pitch = HEIGHT * product.blocks;
        if (!SAME<F1, F0> && (which == 1 || which == 2 && SAME<F2, F1> || which == 3 && SAME<F3, F1>))
            body(product, tiles, F1());
        else if (!SAME<F2, F0> && !SAME<F2, F1> && (which == 2 || which == 3 && SAME<F3, F2>))
            body(product, tiles, F2());
        else if (!SAME<F3, F0> && !SAME<F3, F1> && !SAME<F3, F2> && which == 3)
            body(product, tiles, F3());
        else
            body(product, tiles, F0());
    }
};

// A warp's place among the block's units.
template <class F>
struct Cursor {
    int tile = 0;
    int column = warp() * F::STRIDE;

    // Returns whether the tile has changed.
    DEVICE bool advance(int width) {
        column += MATVEC_WARPS * F::STRIDE;
        const bool wraps = column >= width;
        tile += wraps;
        column -= wraps ? width : 0;
        return wraps;
    }
};

// Stands in for a `Cell`, and starts a warp's copy of each plane's part of a group of rows at one column.
struct GroupCopy {
    u8* to;
    const u8* plane;
    u32 count, index;

    DEVICE GroupCopy(u8* to, const Matrix& w, int block_size, int row, int column) : to(to), plane(w.data) {
        const u32 blocks = (u32)w.width / block_size;
        count = w.rows * blocks;
        index = row * blocks + (u32)column / block_size * ROW_GROUP;
    }
    template <int COPIES, class Field>
    DEVICE void field(Field&) {
        constexpr int CELL = COPIES * sizeof(Field);
        constexpr int LANES = ROW_GROUP * CELL / 16;
        static_assert(1 <= LANES && LANES <= 32);
        if (lane() < LANES) cp_async_or_zero(to + 16 * lane(), plane + (u64)index * CELL + 16 * lane(), true);
        to += ROW_GROUP * CELL;
        plane += (u64)count * CELL;
    }
};

struct LoadShared {
    template <class Field>
    DEVICE void operator()(Field& v, const u8* from) const {
        v = *(const Field*)from;
    }
};

struct CopyToShared {
    DEVICE void operator()(uint4& v, const u8* from) const { cp_async_or_zero(&v, from, true); }
};

// Half of a unit, on its way through shared memory. Floats lie there as each lane needs them.
template <class F, bool FLOATS = F::BLOCK == 32>
struct Half {
    static constexpr int BLOCKS = F::STRIDE / F::BLOCK;
    typename F::Raw lanes[BLOCKS][32];

    DEVICE void fetch(const Matrix& w, int row, int column) {
#pragma unroll
        for (int block = 0; block < BLOCKS; block++)
            F::template visit<CopyToShared>(lanes[block][lane()], w, min(row + quad(), w.rows - 1),
                                            column + block * F::BLOCK);
    }
    DEVICE void read(typename F::Raw (&raw)[BLOCKS]) {
#pragma unroll
        for (int block = 0; block < BLOCKS; block++) raw[block] = lanes[block][lane()];
    }
};

// A quantized half lies there as a matrix of one block by one group of rows.
template <class F>
struct Half<F, false> {
    static constexpr int BLOCKS = 1;
    alignas(16) u8 bytes[ROW_GROUP * F::STORED_BYTES];

    DEVICE void fetch(const Matrix& w, int row, int column) {
        typename F::Raw unused;
        F::fields(unused, GroupCopy(bytes, w, F::BLOCK, row, column));
    }
    DEVICE void read(typename F::Raw (&raw)[1]) {
        F::template visit<LoadShared>(raw[0], Matrix{bytes, ROW_GROUP, F::BLOCK}, quad(), 0);
    }
};

// One block's work, for an operand of the type T, of which a thread moves RUNS runs. With a HEAD_SIZE, the token is
// norm(x) * silu(gate), head by head.
template <class T, int RUNS, bool NORMED, int HEAD_SIZE>
struct Matvec {
    using Sums = float[MATVEC_WARPS][16];

    const Token& token;
    u8* ring;
    u16* x;
    Sums* sums;  // for each tile

    DEVICE Matvec(const Token& token) : token(token) {
        extern __shared__ uint4 shared[];
        ring = (u8*)shared;
        x = (u16*)(ring + RING_BYTES);
        sums = (Sums*)(x + token.width);
    }

    // Neighbouring lanes hold a head.
    DEVICE void normalize_and_gate_heads(Share<RUNS>& values, const Share<RUNS>& scale, const Share<RUNS>& gates) {
        float inverses[RUNS];
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            float squares = 0;
#pragma unroll
            for (float value : values.runs[run].at) squares += value * value;
            inverses[run] = rsqrtf(warp_sum<HEAD_SIZE / 8>(squares) / HEAD_SIZE + token.norm.eps);
        }
        values.update([&](float value, int run, int i) {
            return value * inverses[run] * scale.runs[run].at[i] * apply_activation<SILU>(gates.runs[run].at[i]);
        });
    }

    // Calls meanwhile() once the token's loads are under way, so that they wait behind no others.
    template <class Meanwhile>
    DEVICE void fetch_token(Share<RUNS>& scale, Meanwhile meanwhile) {
        if constexpr (NORMED) {
            auto values = Share<RUNS>::load(token.unnormed, token.width);
            const auto gates = HEAD_SIZE ? Share<RUNS>::load(token.gate, token.width) : Share<RUNS>{};
            meanwhile();
            scale.update([&](float value, int, int) { return value + token.norm.offset; });
            if constexpr (HEAD_SIZE > 0)
                normalize_and_gate_heads(values, scale, gates);
            else
                values.normalize(scale, token.norm.eps);
            values.template store<T>(x, 0);
            if (blockIdx.x == 0 && token.operand.data) values.template store<T>(token.operand.data, 0);
        } else {
            auto column = [](int run) { return 8 * (run * MATVEC_THREADS + (int)threadIdx.x); };
            uint4 values[RUNS];
#pragma unroll
            for (int run = 0; run < RUNS; run++) {
                if (column(run) < token.width) values[run] = *(const uint4*)(token.operand.data + column(run));
            }
            meanwhile();
#pragma unroll
            for (int run = 0; run < RUNS; run++) {
                if (column(run) < token.width) *(uint4*)(x + column(run)) = values[run];
            }
        }
        __syncthreads();
    }

    template <class F, int BLOCKS>
    DEVICE void multiply_unit(float (&into)[2][4], const typename F::Raw (&upper)[BLOCKS],
                              const typename F::Raw (&lower)[BLOCKS], int column) {
        if constexpr (IS_GEMV<F>) {
            gemv_block<F>(into[0], upper[0], lower[0], {*(const uint4*)(x + column + GemvToken<F>::first_column())});
        } else {
            constexpr int CHUNKS = F::BLOCK / 32;
#pragma unroll
            for (int chunk = 0; chunk < F::STRIDE / 32; chunk++) {
                const uint4 b = *(const uint4*)(x + column + 32 * chunk + 8 * quad_lane());
                const uint4 above = F::template decode<T>(upper[chunk / CHUNKS], chunk % CHUNKS);
                const uint4 below = F::template decode<T>(lower[chunk / CHUNKS], chunk % CHUNKS);
                T::mma(into[0], {above.x, below.x, above.y, below.y}, b.x, b.y);
                T::mma(into[1], {above.z, below.z, above.w, below.w}, b.z, b.w);
            }
        }
    }

    // Leaves a warp's part of a tile in `sums`. GEMV's columns are parts of a row's sum, and otherwise each is the
    // whole.
    template <class F>
    DEVICE void finish_tile(float (&held)[2][4], int tile) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const float* pair = held[0] + 2 * half;
            const float sum = IS_GEMV<F> ? warp_sum<4>(pair[0] + pair[1]) : pair[0] + held[1][2 * half];
            if (quad_lane() == 0) sums[tile][warp()][8 * half + quad()] = sum;
        }
#pragma unroll
        for (int i = 0; i < 8; i++) held[i / 4][i % 4] = 0;
    }

    // Each warp has a ring of its own, of as many units as fit. `started` is called once the token has come.
    template <class F, class Started>
    DEVICE void multiply(const Tiles& tiles, Started started) {
        using Unit = Half<F>[2];
        constexpr int DEPTH = RING_BYTES / (MATVEC_WARPS * sizeof(Unit));
        static_assert(DEPTH >= 1);
        Unit* units = (Unit*)ring + warp() * DEPTH;
        Cursor<F> used;
        Cursor<F> fetched;
        auto fetch = [&](Unit& unit) {
            if (tiles.has(fetched.tile)) {
                unit[0].fetch(tiles.upper, tiles.row_of(fetched.tile), fetched.column);
                unit[1].fetch(tiles.lower, tiles.lower_row_of(fetched.tile), fetched.column);
            }
            asm volatile("cp.async.commit_group;" ::: "memory");
            fetched.advance(token.width);
        };
        auto fetch_range = [&](int first, int end) {
#pragma unroll 1
            for (int slot = first; slot < end; slot++) fetch(units[slot]);
        };
        constexpr int EARLY = DEPTH < 2 ? DEPTH : 2;  // units that go before the token, which must wait behind them
        Share<RUNS> scale;
        auto read_scale = [&](int column) {
            return load_as<Fp32>(token.norm.scale.data, HEAD_SIZE ? column & (HEAD_SIZE - 1) : column);
        };
        if (NORMED) scale = Share<RUNS>::read(token.width, read_scale);
        fetch_range(0, EARLY);
        pdl_wait();
        fetch_token(scale, [&] { fetch_range(EARLY, DEPTH); });
        started();

        float held[2][4] = {};
        for (int slot = 0; tiles.has(used.tile); slot = slot + 1 == DEPTH ? 0 : slot + 1) {
            asm volatile("cp.async.wait_group %0;" ::"n"(DEPTH - 1) : "memory");
            typename F::Raw upper[Half<F>::BLOCKS];
            typename F::Raw lower[Half<F>::BLOCKS];
            __syncwarp();
            units[slot][0].read(upper);
            units[slot][1].read(lower);
            __syncwarp();
            fetch(units[slot]);
            multiply_unit<F>(held, upper, lower, used.column);
            if (used.advance(token.width)) finish_tile<F>(held, used.tile - 1);
        }
    }

    // The product of row i of a tile.
    DEVICE float result(int tile, int i) const {
        float sum = 0;
#pragma unroll
        for (int from = 0; from < MATVEC_WARPS; from++) sum += sums[tile][from][i];
        return sum * token.operand.scale;
    }
};

// One channel of a convolution with four taps. A slot of the history is [earlier token][channel].
struct ConvolvedChannel {
    SpanEntry span;
    float4 taps;
    float earlier[3];

    DEVICE float& kept(const Convolution& op, int slot, int i, int channel) const {
        return op.history[((u64)slot * 3 + i) * op.channels + channel];
    }
    DEVICE void load(const Convolution& op, int channel) {
        taps = ((const float4*)op.taps)[channel];
#pragma unroll
        for (int i = 0; i < 3; i++) earlier[i] = span.source_slot >= 0 ? kept(op, span.source_slot, i, channel) : 0;
    }
    DEVICE void finish(const Convolution& op, int channel, float input) const {
        const float sum = taps.x * earlier[0] + taps.y * earlier[1] + taps.z * earlier[2] + taps.w * input;
        column_of(op.outs, channel)[0] = apply_activation<SILU>(sum);
        const float latest[3] = {earlier[1], earlier[2], input};
#pragma unroll
        for (int i = 0; i < 3; i++) {
            kept(op, span.own_slot, i, channel) = latest[i];
            if (span.snapshot_rows) kept(op, span.snapshot_slot, i, channel) = latest[i];
        }
    }
};

// Up to four products of one token, each of which has blocks of its own. With ADD, they are added to what is there.
// With CONVOLVES, the first goes through the convolution instead of to its own result.
template <class Block, class Types, bool ADD, bool CONVOLVES>
__global__ __launch_bounds__(MATVEC_THREADS, 1) void matvec(Token token, const __grid_constant__ Products products,
                                                            Convolution convolution) {
    pdl_launch_dependents();
    Block block(token);
    ConvolvedChannel channel;
    if (CONVOLVES) channel.span = convolution.step.spans[0];
    const bool convolves = CONVOLVES && blockIdx.x < products.each[0].blocks;
    const Product* product;
    const int tile = threadIdx.x / 16;
    int row;
    Types::with_share(products, [&](const Product& found, const Tiles& tiles, auto format) {
        product = &found;
        row = tiles.row_of(tile) + threadIdx.x % 16;
        block.template multiply<decltype(format)>(tiles, [&] {
            if (convolves && row < tiles.upper.rows) channel.load(convolution, row);
        });
    });
    __syncthreads();
    if (row >= product->linear.w.rows) return;
    const float sum = block.result(tile, threadIdx.x % 16) + load_value(product->linear.bias, row, 0);
    if (convolves)
        channel.finish(convolution, row, sum);
    else if (ADD)
        atomicAdd(product->out + row, sum);  // each element has one writer; the atomic only spares it a load
    else
        product->out[row] = sum;
}

// out = activation(gate(x)) * up(x), within `limit`.
template <class Block, class Types, class Out, Activation ACTIVATION>
__global__ __launch_bounds__(MATVEC_THREADS, 1) void gated_matvec(Token token,
                                                                  const __grid_constant__ Products products,
                                                                  float limit, Operand out) {
    pdl_launch_dependents();
    Block block(token);
    const int tile = threadIdx.x / 8;
    int row;
    Types::with_share(products, [&](const Product&, const Tiles& tiles, auto format) {
        row = tiles.row_of(tile) + threadIdx.x % 8;
        block.template multiply<decltype(format)>(tiles, [] {});
    });
    __syncthreads();
    if (row >= products.each[0].linear.w.rows) return;
    const float gate = block.result(tile, threadIdx.x % 8) + load_value(products.each[0].linear.bias, row, 0);
    const float up = block.result(tile, 8 + threadIdx.x % 8) + load_value(products.each[1].linear.bias, row, 0);
    out.data[row] = Out::narrow(gated_product<ACTIVATION>(gate, up, limit) * out.inverse_scale);
}
