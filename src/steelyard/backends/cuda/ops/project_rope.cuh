// One token's queries, keys and values, with RoPE and the store into a 16-bit cache.
#pragma once
#include "common/rope_turn.cuh"
#include "common/small_m.cuh"

// A block has 16 pairs of one head: first q's, then k's, then v's. Unless RoPE interleaves the pairs, the block's
// second tile of weight rows is half a head after its first.
template <class T, int TILES, int WARPS, class C, int HEAD_SIZE, bool INTERLEAVED, class Q, class K, class V>
SMALL_M_KERNEL project_and_rope(Operand x, Linear q, Linear k, Linear v, Rotation rotation) {
    constexpr int BLOCKS_A_HEAD = HEAD_SIZE / 32;
    constexpr int SECOND_TILE = INTERLEAVED ? 16 : HEAD_SIZE / 2;
    constexpr int PARTNER = INTERLEAVED ? 1 : 16;  // the bit in which the lanes of a pair differ
    pdl_launch_dependents();
    const int q_blocks = q.w.rows / 32;
    const int k_blocks = k.w.rows / 32;
    const int which = (blockIdx.x >= q_blocks) + (blockIdx.x >= q_blocks + k_blocks);
    const int index = blockIdx.x - (which ? q_blocks : 0) - (which == 2 ? k_blocks : 0);
    const Linear linear = which == 0 ? q : which == 1 ? k : v;
    const int head = index / BLOCKS_A_HEAD;
    const int first_channel = index % BLOCKS_A_HEAD * (INTERLEAVED ? 32 : 16);
    const int first_row = head * HEAD_SIZE + first_channel;
    const int channel = first_channel + lane() / 16 * SECOND_TILE + lane() % 16;

    // Only the first warp ends with the sums. What it needs then waits in shared memory, since registers are short.
    __shared__ Turn<C, HEAD_SIZE, INTERLEAVED> turns[32];
    __shared__ float biases[32];
    if (warp() == 0) {
        biases[lane()] = load_value(linear.bias, head * HEAD_SIZE + channel, 0);
        turns[lane()] = turns->of(rotation, which, head, channel);
    }

    SmallMatmul<T, TILES, WARPS> matmul(x, 0, 1, index);
    matmul.find_tokens(linear.w.width, [](int token) { return token; });
    const Tile tiles[2] = {{linear.w, first_row}, {linear.w, first_row + SECOND_TILE}};
    if (!SAME<V, Q> && which == 2)
        matmul.template multiply<V, 2>(tiles, matmul.sums);
    else if (!SAME<K, Q> && which == 1)
        matmul.template multiply<K, 2>(tiles, matmul.sums);
    else
        matmul.template multiply<Q, 2>(tiles, matmul.sums);
    matmul.finish([&](u64, float sum) {
        const float own = sum + biases[lane()];
        turns[lane()].write(which, own, __shfl_xor_sync(FULL_MASK, own, PARTNER));
    });
}
