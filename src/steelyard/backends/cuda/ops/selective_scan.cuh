// Mamba-2's selective scan: a recurrent kernel for short spans, and a chunked one for long spans.
#pragma once
#include "common/recurrence.cuh"
#include "common/runs.cuh"

// The state of one channel of one head, in one slot.
DEVICE float* state_of(const Scan& op, int slot, int head, int channel, int state_size) {
    return op.state + (((u64)slot * op.heads + head) * op.head_size + channel) * state_size;
}

// Where a head's b and c start in their buffers, and its x and result in theirs.
DEVICE u64 group_start(const Scan& op, u64 row, int head, int state_size) {
    return (row * op.groups + head / (op.heads / op.groups)) * state_size;
}
DEVICE u64 head_start(const Scan& op, u64 row, int head) { return (row * op.heads + head) * op.head_size; }

// The recurrent form, token by token, where moving the state is the cost. The grid is (16 channels of a head, head,
// span). Eight lanes keep one channel's state in registers for the whole span.
template <int STATE_SIZE>
__global__ __launch_bounds__(RECURRENT_THREADS) void selective_scan_recurrent(StepView step, Scan op, int longest) {
    constexpr int N = STATE_SIZE % 4 ? 1 : 4;
    constexpr int EACH = (STATE_SIZE + 8 * N - 1) / (8 * N);
    pdl_launch_dependents();
    const int head = blockIdx.y;
    const int part = threadIdx.x % 8;
    const int channel = (blockIdx.x * RECURRENT_THREADS + threadIdx.x) / 8;
    const SpanEntry span = short_span(step, blockIdx.z, longest);
    const bool real = channel < op.head_size && span.rows;
    const HeadDecay rule(op.decay, head);
    const float skip = load_value(op.skip, head, 0);
    auto load = [&](const float* from, Run<N>(&to)[EACH], bool live) {
#pragma unroll
        for (int j = 0; j < EACH; j++) {
            const int first = N * (8 * j + part);
            to[j] = live && first < STATE_SIZE ? Run<N>::load(from, first) : Run<N>{};
        }
    };
    Run<N> state[EACH];
    load(state_of(op, span.source_slot, head, channel, STATE_SIZE), state, real && span.source_slot >= 0);
    auto keep = [&](int slot) {
#pragma unroll
        for (int j = 0; j < EACH; j++) {
            const int first = N * (8 * j + part);
            if (real && first < STATE_SIZE) state[j].store(state_of(op, slot, head, channel, STATE_SIZE), first);
        }
    };
    pdl_wait();

    for (int token = 0; token < span.rows; token++) {
        const u64 row = span.first_row + token;
        const int snapshot = slot_after(step, row);
        Run<N> b[EACH];
        Run<N> c[EACH];
        load(op.b + group_start(op, row, head, STATE_SIZE), b, true);
        load(op.c + group_start(op, row, head, STATE_SIZE), c, true);
        const float x = real ? op.x[head_start(op, row, head) + channel] : 0;
        const float time_step = rule.step(op.dt[row * op.heads + head]);
        const float decay = expf(rule.rate * time_step);
        float result = 0;
#pragma unroll
        for (int i = 0; i < EACH * N; i++) {
            float& held = state[i / N].at[i % N];
            held = held * decay + time_step * x * b[i / N].at[i % N];
            result += held * c[i / N].at[i % N];
        }
        result = warp_sum<8>(result) + skip * x;
        if (real && part == 0) op.out[head_start(op, row, head) + channel] = result;
        if (snapshot >= 0) keep(snapshot);
    }
    keep(span.own_slot);
}

// The chunked form, 16 tokens at a time on tensor cores (arXiv 2405.21060, section 6).
//
// With g a chunk's running sum of log decays, S the state before it, rows B and C, and rows U = step * x:
//
//     P[t][j] = exp(g[t] - g[j]) C[t] . B[j]   for j <= t
//     out = exp(g) C S + P U + skip * x        S = exp(g[15]) S + (exp(g[15] - g) B)' U
//
// Nothing bounds S well, so the products are in TF32, which has F16's precision and float32's range.

// sums (16 x 8) += left (16 x 8) @ right (8 x 8). `left` is laid out as the sums are: a lane has columns 2 * quad_lane
// and the next, in rows quad and quad + 8. `right` has those two rows of column quad. The order of a sum's terms is
// free.
DEVICE void mma_tf32(float (&sums)[4], const float (&left)[4], float2 right) {
    auto rounded = [](float value) { return __float_as_uint(value) + 0x1000; };  // the instruction truncates
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(rounded(left[0])), "r"(rounded(left[2])), "r"(rounded(left[1])), "r"(rounded(left[3])),
          "r"(rounded(right.x)), "r"(rounded(right.y)));
}

// A mover's part of starting to copy a chunk's rows to shared memory, N floats at once. A row has `width` floats and
// then zeros. The step's first row is at `from`, and the others follow `pitch` apart.
template <int N, int COLUMNS, int PITCH>
DEVICE void copy_rows(float (&to)[CHUNK][PITCH], const Chunks& chunks, int chunk, const float* from, int pitch,
                      int width) {
    constexpr int LANES = MOVERS / CHUNK;  // that share a row
    const int token = threadIdx.x % MOVERS / LANES;
    const int row = chunks.row(chunk, token);
    from += (u64)max(row, 0) * pitch;
#pragma unroll
    for (int first = 0; first < COLUMNS; first += N * LANES) {
        const int column = first + N * (threadIdx.x % LANES);
        const bool live = row >= 0 && column < width;
        if (COLUMNS % (N * LANES) && column >= COLUMNS) break;
        if (N == 4)
            cp_async_or_zero(&to[token][column], from + (live ? column : 0), live);
        else
            asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(&to[token][column])),
                         "l"(from + (live ? column : 0)), "r"(live ? 4 : 0));
    }
}

// One chunk's inputs in shared memory. The padding spreads loads over the banks.
template <int STATE_SIZE>
struct Stage {
    static constexpr int SLICES = (STATE_SIZE + 8 * PARTS - 1) / (8 * PARTS);  // of 8 columns, in a part of the state
    static constexpr int COLUMNS = 8 * SLICES * PARTS;
    float b[CHUNK][COLUMNS + 8];
    float c[CHUNK][COLUMNS + 8];
    float x[CHUNK][BLOCK_CHANNELS + 4];
    float dt[CHUNK][1];
};

// What each part of the state adds to a chunk's results.
using Shares = float[PARTS][CHUNK][BLOCK_CHANNELS + 4];

// Movers and multipliers meet once for each chunk, each from its own code, and once more at the end.
DEVICE void meet() { asm volatile("bar.sync 0;" ::: "memory"); }

// The movers' work: they copy each chunk's inputs in, and add up and write out its results.
template <int STATE_SIZE, bool ALIGNED_HEADS, int STAGES>
DEVICE void move_chunks(const Scan& op, const Chunks& chunks, Stage<STATE_SIZE>* stages, Shares* shares) {
    constexpr int N = STATE_SIZE % 4 ? 1 : 4;
    constexpr int COLUMNS = Stage<STATE_SIZE>::COLUMNS;
    const int head = blockIdx.y;
    const int group = group_start(op, 0, head, STATE_SIZE);
    const int first = head_start(op, 0, head) + BLOCK_CHANNELS * blockIdx.x;
    const int channels = op.head_size - BLOCK_CHANNELS * blockIdx.x;
    const int width = op.heads * op.head_size;
    auto fetch = [&](int chunk) {
        Stage<STATE_SIZE>& to = stages[chunk % STAGES];
        copy_rows<N, COLUMNS>(to.b, chunks, chunk, op.b + group, op.groups * STATE_SIZE, STATE_SIZE);
        copy_rows<N, COLUMNS>(to.c, chunks, chunk, op.c + group, op.groups * STATE_SIZE, STATE_SIZE);
        copy_rows<ALIGNED_HEADS ? 4 : 1, BLOCK_CHANNELS>(to.x, chunks, chunk, op.x + first, width, channels);
        copy_rows<1, 1>(to.dt, chunks, chunk, op.dt + head, op.heads, 1);
        asm volatile("cp.async.commit_group;");
    };
    for (int chunk = 0; chunk < STAGES - 1; chunk++) fetch(chunk);
    for (int chunk = 0; chunk <= chunks.count; chunk++) {
        asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
        meet();  // which hands this chunk over, and gives back the one before
        fetch(chunk + STAGES - 1);
#pragma unroll
        for (int done = 0; done < CHUNK * BLOCK_CHANNELS; done += MOVERS) {
            const int token = (done + threadIdx.x % MOVERS) / BLOCK_CHANNELS;
            const int channel = threadIdx.x % BLOCK_CHANNELS;
            const int row = chunks.row(chunk - 1, token);
            float sum = 0;
#pragma unroll
            for (int part = 0; part < PARTS; part++) sum += shares[(chunk + 1) % 2][part][token][channel];
            if (row >= 0 && channel < channels) op.out[(u64)row * width + first + channel] = sum;
        }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
}

// The grid is (channels of a head, head, long span). The first warps are the movers. Each of the others keeps one part
// of the state of 16 channels in its accumulators, so everything is transposed: rows are channels. Element i of a
// square's half h has the row quad + 8 * (i / 2) and the column 8 * h + 2 * quad_lane + i % 2.
template <int STATE_SIZE, bool ALIGNED_HEADS, int STAGES, int SHARED_BYTES>
__global__ __launch_bounds__(CHUNKED_THREADS) void selective_scan_chunked(StepView step, Scan op) {
    using Inputs = Stage<STATE_SIZE>;
    constexpr int SLICES = Inputs::SLICES;
    static_assert(SHARED_BYTES == STAGES * sizeof(Inputs) + 2 * sizeof(Shares));
    extern __shared__ uint4 shared[];
    Inputs* stages = (Inputs*)shared;
    Shares* shares = (Shares*)(stages + STAGES);
    pdl_launch_dependents();
    const Chunks chunks = Chunks::of_long_span(step, blockIdx.z);
    pdl_wait();
    if (!chunks.count) return;
    if (threadIdx.x < MOVERS) return move_chunks<STATE_SIZE, ALIGNED_HEADS, STAGES>(op, chunks, stages, shares);

    const int head = blockIdx.y;
    const int part = (warp() - MOVERS / 32) % PARTS;
    const int first_channel = 16 * ((warp() - MOVERS / 32) / PARTS);  // in the block
    const int first_column = 8 * SLICES * part;
    const HeadDecay rule(op.decay, head);
    const float skip = part ? 0 : load_value(op.skip, head, 0);
    auto row_of = [](int i) { return quad() + i / 2 * 8; };
    auto column_of = [](int half, int i) { return 8 * half + 2 * quad_lane() + i % 2; };
    float state[SLICES][4] = {};
    auto each_kept = [&](int slot, auto move) {
#pragma unroll
        for (int i = 0; i < 4 * SLICES; i++) {
            const int channel = BLOCK_CHANNELS * blockIdx.x + first_channel + row_of(i % 4);
            const int column = first_column + column_of(i / 4, i);
            if (channel >= op.head_size || column >= STATE_SIZE) continue;
            move(state_of(op, slot, head, channel, STATE_SIZE)[column], state[i / 4][i % 4]);
        }
    };
    auto keep = [](float& kept, float held) { kept = held; };
    if (chunks.span.source_slot >= 0) each_kept(chunks.span.source_slot, [](float kept, float& held) { held = kept; });

    for (int chunk = 0; chunk < chunks.count; chunk++) {
        meet();
        const Inputs& in = stages[chunk % STAGES];
        const float time_step = chunks.row(chunk, lane() % CHUNK) < 0 ? 0 : rule.step(in.dt[lane() % CHUNK][0]);
        const float g = running_sum(rule.rate * time_step);

        float results[2][4] = {};  // channels by tokens
        float p[2][4] = {};
#pragma unroll
        for (int slice = 0; slice < SLICES; slice++) {
            auto pair = [&](auto& rows, int half) {
                return *(const float2*)&rows[quad() + 8 * half][first_column + column_of(slice, 0)];
            };
            const float2 c[2] = {pair(in.c, 0), pair(in.c, 1)};
#pragma unroll
            for (int half = 0; half < 2; half++) {
                mma_tf32(results[half], state[slice], c[half]);
                mma_tf32(p[half], {c[0].x, c[0].y, c[1].x, c[1].y}, pair(in.b, half));
            }
        }

        float u[2][4];
        float late[2][4];  // U, as it has decayed by the chunk's end
        const float last_g = of_token(g, CHUNK - 1);
#pragma unroll
        for (int half = 0; half < 2; half++) {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const int token = column_of(half, i);
                const float token_g = of_token(g, token);
                const float between = __expf(fminf(0, of_token(g, row_of(i)) - token_g));
                const float x = in.x[token][first_channel + row_of(i)];
                p[half][i] = token <= row_of(i) ? between * p[half][i] : 0;
                u[half][i] = of_token(time_step, token) * x;
                late[half][i] = __expf(last_g - token_g) * u[half][i];
                results[half][i] = __expf(token_g) * results[half][i] + skip * x;
            }
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            mma_tf32(results[0], u[half], {p[half][0], p[half][1]});
            mma_tf32(results[1], u[half], {p[half][2], p[half][3]});
        }

        const float decay = __expf(last_g);
#pragma unroll
        for (int slice = 0; slice < SLICES; slice++) {
#pragma unroll
            for (int i = 0; i < 4; i++) state[slice][i] *= decay;
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const int column = first_column + 8 * slice + quad();
                mma_tf32(state[slice], late[half],
                         {in.b[column_of(half, 0)][column], in.b[column_of(half, 1)][column]});
            }
        }
#pragma unroll
        for (int i = 0; i < 8; i++)
            shares[chunk % 2][part][column_of(i / 4, i)][first_channel + row_of(i % 4)] = results[i / 4][i % 4];
        if (chunks.ends_at_snapshot(chunk)) each_kept(chunks.span.snapshot_slot, keep);
    }
    meet();
    each_kept(chunks.span.own_slot, keep);
}
