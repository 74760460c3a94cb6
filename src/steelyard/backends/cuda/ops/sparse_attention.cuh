// Grouped-query attention to chosen runs of tokens. Only the tokens on a row's list are read.
//
// A block is one warp, with up to 16 heads of one row as the rows of its tensor-core instructions. It gathers 16 tokens
// at a time into shared memory: their values while it scores, and the next keys while it sums.
#pragma once
#include "common/fragments.cuh"
#include "common/kv_cache.cuh"
#include "common/runs.cuh"

// The largest score before any is seen. It is finite, since a split may see nothing.
constexpr float UNSEEN = -1e30f;

// The tokens that a row sees: those of its chosen runs, and then any tail.
template <int RUN>
struct TokenList {
    const int* chosen;
    int position;
    int in_runs;
    int length;

    DEVICE TokenList(const SparseAttention& op, int position, int kv_head)
        : chosen(op.chosen + ((u64)blockIdx.x * op.lists + kv_head % op.lists) * op.top_k), position(position) {
        in_runs = RUN * min(op.top_k, op.tail ? (position + 1) / RUN : position / RUN + 1);
        length = in_runs + (op.tail ? (position + 1) % RUN : 0);
    }

    // The position of the list's token of that number, or a negative one if the row does not see it.
    DEVICE int operator[](int number) const {
        if (number >= length) return -1;
        const int found = number < in_runs ? chosen[number / RUN] * RUN + number % RUN : position + 1 - length + number;
        return found <= position ? found : -1;
    }
};

template <int PENDING>
DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
    __syncwarp();
}

// The grid is (row, group of heads, split). Splits take a list's tiles in turn.
template <class T, class C, int HEAD_SIZE, int RUN>
__global__ __launch_bounds__(32) void attend_to_runs(StepView step, SparseAttention op) {
    constexpr int SLICES = (HEAD_SIZE + 15) / 16;
    constexpr int PIECES = 2 * SLICES;      // of 8 channels
    constexpr int PITCH = 16 * SLICES + 8;  // the padding keeps ldmatrix free of bank conflicts
    using Tile = u16[GATHERED][PITCH];
    __shared__ __align__(16) Tile queries, keys, values;
    const KvCache<C, HEAD_SIZE> cache{op.cache};
    pdl_launch_dependents();
    if (blockIdx.x >= num_rows(step)) return pdl_wait();
    const RowEntry row = step.rows[blockIdx.x];
    const int groups_per_kv = gridDim.y / cache.heads;
    const int heads_per_kv = op.heads / cache.heads;
    const int kv_head = blockIdx.y / groups_per_kv;
    const int skipped = blockIdx.y % groups_per_kv * GATHERED;
    const int heads = min(heads_per_kv - skipped, GATHERED);
    const u64 first_head = (u64)blockIdx.x * op.heads + kv_head * heads_per_kv + skipped;
    const TokenList<RUN> list(op, row.position, kv_head);
    const int* block_table = cache.block_table_of(step, row);
    pdl_wait();

    // Lanes i and 16 + i find token i of a tile: its page and its place there in one number, or -1.
    auto locate = [&](int first) {
        const int position = list[first + lane() % GATHERED];
        return position < 0 ? -1 : block_table[position / PAGE] * PAGE + position % PAGE;
    };
    auto gather = [&](Tile& to, int located, int plane_offset) {
        uint4 coded[SLICES];  // every load is under way before any is widened
#pragma unroll
        for (int round = 0; round < SLICES; round++) {
            const int token = (32 * round + lane()) / PIECES;
            const int channel = (32 * round + lane()) % PIECES * 8;
            const int found = __shfl_sync(FULL_MASK, located, token);
            const bool live = found >= 0 && channel < HEAD_SIZE;
            const u32 slot = max(found, 0);
            const u8* page = cache.page_at(slot / PAGE, kv_head) + plane_offset;
            if (cache.QUANTIZED)
                coded[round] = cache.load(page, slot % PAGE, channel, live);
            else
                cp_async_or_zero(&to[token][channel], live ? page + cache.code_offset(slot % PAGE, channel) : page,
                                 live);
        }
#pragma unroll
        for (int round = 0; round < cache.QUANTIZED * SLICES; round++) {
            const int piece = 32 * round + lane();
            *(uint4*)&to[piece / PIECES][piece % PIECES * 8] = cache.pairs(coded[round]);
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
    };

    const int start = GATHERED * blockIdx.z;
    const int stride = GATHERED * op.splits;
    int located = locate(start);
    int next_located = locate(start + stride);
#pragma unroll
    for (int round = 0; round < SLICES; round++) {
        const int head = (32 * round + lane()) / PIECES;
        const int channel = (32 * round + lane()) % PIECES * 8;
        const bool live = head < heads && channel < HEAD_SIZE;
        const float* from = op.q + (first_head + head) * HEAD_SIZE + channel;
        *(uint4*)&queries[head][channel] = live ? Vec8::load(from).pack<C>() : uint4{};
    }
    gather(keys, located, 0);

    // A lane has two heads, 8 apart. Element i of a fragment belongs to head i / 2 of them.
    float sums[2 * SLICES][4] = {};
    float largest[2] = {UNSEEN, UNSEEN};
    float weight[2] = {};
    for (int first = start; first < list.length; first += stride) {
        gather(values, located, cache.keys_to_values());
        const u32 seen = __ballot_sync(FULL_MASK, located >= 0);
        located = next_located;
        next_located = locate(first + 2 * stride);
        wait_for_copies<1>();
        float scores[2][4] = {};
#pragma unroll
        for (int slice = 0; slice < SLICES; slice++) {
            const uint4 a = ldmatrix(&queries[lane() % 16][16 * slice + lane() / 16 * 8]);
            const uint4 b = ldmatrix(&keys[lane() / 16 * 8 + lane() % 8][16 * slice + lane() / 8 % 2 * 8]);
            C::mma(scores[0], a, b.x, b.y);
            C::mma(scores[1], a, b.z, b.w);
        }
        __syncwarp();
        gather(keys, located, 0);

#pragma unroll
        for (int half = 0; half < 2; half++) {
            auto score = [&](int i) -> float& { return scores[i / 2][2 * half + i % 2]; };
            float top = largest[half];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const int token = i / 2 * 8 + 2 * quad_lane() + i % 2;
                score(i) = seen >> token & 1 ? score(i) * op.scale : NEGATIVE_INFINITY;
                top = fmaxf(top, score(i));
            }
            top = warp_max<4>(top);
            const float shrink = fast_exp2(largest[half] - top);
            largest[half] = top;
            weight[half] *= shrink;
#pragma unroll
            for (int i = 0; i < 4; i++) {
                score(i) = fast_exp2(score(i) - top);
                weight[half] += score(i);
            }
#pragma unroll
            for (int n = 0; n < 2 * SLICES; n++) {
                sums[n][2 * half] *= shrink;
                sums[n][2 * half + 1] *= shrink;
            }
        }
        const uint4 p =
            make_words([&](int i) { return C::pack(scores[i / 2][i % 2 * 2], scores[i / 2][i % 2 * 2 + 1]); });
        wait_for_copies<1>();
#pragma unroll
        for (int slice = 0; slice < SLICES; slice++) {
            const uint4 b = ldmatrix_transposed(&values[lane() % 16][16 * slice + lane() / 16 * 8]);
            C::mma(sums[2 * slice], p, b.x, b.y);
            C::mma(sums[2 * slice + 1], p, b.z, b.w);
        }
        __syncwarp();
    }
    wait_for_copies<0>();

#pragma unroll
    for (int half = 0; half < 2; half++) {
        const float total = warp_sum<4>(weight[half]);
        if (8 * half + quad() >= heads) continue;
        const u64 head = first_head + 8 * half + quad();
        float* partial = op.partials + (head * op.splits + blockIdx.z) * (HEAD_SIZE + SPLIT_EXTRA);
        if (op.splits > 1) *(float2*)(partial + HEAD_SIZE) = {largest[half], total};
        const float inverse = 1 / total;
#pragma unroll
        for (int n = 0; n < HEAD_SIZE / 8; n++) {
            const int channel = 8 * n + 2 * quad_lane();
            const float2 pair = {sums[n][2 * half], sums[n][2 * half + 1]};
            if (op.splits > 1)
                *(float2*)(partial + channel) = pair;
            else
                *(u32*)(op.out + head * HEAD_SIZE + channel) = T::pack(pair.x * inverse, pair.y * inverse);
        }
    }
}

// The grid is (row, head, 128 channels). Warps take the splits in turn, and a lane has four channels.
template <class T, int HEAD_SIZE>
__global__ __launch_bounds__(32 * MERGING_WARPS) void merge_list_splits(StepView step, SparseAttention op) {
    constexpr int EACH = MOST_SPLITS / MERGING_WARPS;
    __shared__ float largests[MERGING_WARPS], weights[MERGING_WARPS];
    __shared__ Run<4> sums[MERGING_WARPS][32];
    pdl_launch_dependents();
    const bool live = blockIdx.x < num_rows(step);
    pdl_wait();
    if (!live) return;
    const u64 head = (u64)blockIdx.x * op.heads + blockIdx.y;
    const int channel = 4 * (32 * blockIdx.z + lane());

    float largest = UNSEEN;
    float weight = 0;
    Run<4> sum = {};
    auto merge = [&](float other_largest, float other_weight, const Run<4>& others) {
        const float top = fmaxf(largest, other_largest);
        const float shrink = fast_exp2(largest - top);
        const float share = fast_exp2(other_largest - top);
        largest = top;
        weight = weight * shrink + other_weight * share;
        sum = Run<4>::of([&](int i) { return sum.at[i] * shrink + others.at[i] * share; });
    };
#pragma unroll
    for (int turn = 0; turn < EACH; turn++) {
        const int split = turn * MERGING_WARPS + warp();
        const float* partial = op.partials + (head * op.splits + min(split, op.splits - 1)) * (HEAD_SIZE + SPLIT_EXTRA);
        const float2 softmax = *(const float2*)(partial + HEAD_SIZE);
        const Run<4> channels = Run<4>::load(partial, min(channel, HEAD_SIZE - 4));
        merge(split < op.splits ? softmax.x : NEGATIVE_INFINITY, softmax.y, channels);
    }
    largests[warp()] = largest;
    weights[warp()] = weight;
    sums[warp()][lane()] = sum;
    __syncthreads();
    if (warp() || channel >= HEAD_SIZE) return;
#pragma unroll
    for (int other = 1; other < MERGING_WARPS; other++) merge(largests[other], weights[other], sums[other][lane()]);
    Run<4>::of([&](int i) { return sum.at[i] / weight; }).template store<T>(op.out, head * HEAD_SIZE + channel);
}
