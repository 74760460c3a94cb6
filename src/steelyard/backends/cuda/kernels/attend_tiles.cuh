// Attention for many rows, where arithmetic is the cost: FlashAttention-2 (arXiv 2307.08691) over pages.
//
// The grid is (cache head, tile, span). The queries of a span that share a cache head are numbered token by
// token, head by head, and a block of 4 warps takes 64 * TILES of them. It walks the keys 64 at a time,
// copying values while it scores, and the next keys while it sums.
#pragma once
#include "cache.cuh"

DEVICE uint4 load_fragments(const u16* row) {
    uint4 f;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.x), "=r"(f.y), "=r"(f.z), "=r"(f.w)
                 : "r"(shared_address(row))
                 : "memory");
    return f;
}

DEVICE uint4 load_transposed_fragments(const u16* row) {
    uint4 f;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.x), "=r"(f.y), "=r"(f.z), "=r"(f.w)
                 : "r"(shared_address(row))
                 : "memory");
    return f;
}

DEVICE void await_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

DEVICE float fast_exp2(float x) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}

template <class T, class C, int HEAD_SIZE, bool CAPPED, int TILES>
__global__ __launch_bounds__(128) void attend_tiles(Step step, const float* q, int heads, Cache<C, HEAD_SIZE> cache,
                                                    Scoring<CAPPED> scoring, u16* out) {
    constexpr int QUERIES = 64 * TILES, KEYS = 64, SLICES = (HEAD_SIZE + 15) / 16, PIECES = 2 * SLICES;
    constexpr int PITCH = 16 * SLICES + 8;  // the padding keeps ldmatrix free of bank conflicts
    extern __shared__ __align__(16) u16 shared[];
    u16 *queries = shared, *keys = queries + QUERIES * PITCH, *values = keys + KEYS * PITCH;

    const Span span = step.spans[blockIdx.z];
    const int cache_head = blockIdx.x, sharing = heads / cache.heads, count = span.rows * sharing;
    const int first = ((count - 1) / QUERIES - (int)blockIdx.y) * QUERIES;  // the longest tiles start first
    if (first < 0) return;
    const Row start = step.rows[span.first_row];
    const int* pages = cache.pages_of(step, start);
    auto position_of = [&](int query) {
        return start.position + min(scoring.whole_span ? count : query, count - 1) / sharing;
    };
    auto offset_of = [&](int query) {
        return ((u64)(span.first_row + query / sharing) * heads + cache_head * sharing + query % sharing) * HEAD_SIZE;
    };
    const int earliest = position_of(first), latest = position_of(first + QUERIES - 1);
    const int begin = cache.first_seen(earliest) / PAGE * PAGE, seen_by_all = cache.first_seen(latest);

    auto copy_tile = [&](u16* to, int first_key, int offset) {
        constexpr int ROUNDS = (PAGE * PIECES + 127) / 128;
        uint4 coded[KEYS / PAGE][ROUNDS];  // every load is under way before any is widened
        UNROLL for (int page = 0; page < KEYS / PAGE; page++) {
            int base = first_key + page * PAGE;
            const u8* from = cache.keys(pages, cache_head, base <= latest ? base : begin) + offset;
            UNROLL for (int round = 0; round < ROUNDS; round++) {
                int i = threadIdx.x + 128 * round, key = i / PIECES, channel = i % PIECES * 8;
                bool live = key < PAGE && base + key <= latest && channel < HEAD_SIZE;
                if (cache.CODED) coded[page][round] = cache.load(from, key, channel, live);
                else if (key < PAGE)
                    copy_or_zero(to + (page * PAGE + key) * PITCH + channel,
                                 live ? from + key * cache.PITCH + 2 * channel : from, live);
            }
        }
        UNROLL for (int n = 0; n < cache.CODED * KEYS / PAGE * ROUNDS; n++) {
            int i = threadIdx.x + 128 * (n % ROUNDS), key = i / PIECES;
            if (key >= PAGE) continue;
            *(uint4*)(to + (n / ROUNDS * PAGE + key) * PITCH + i % PIECES * 8) = cache.pairs(coded[n / ROUNDS][n % ROUNDS]);
        }
    };
    copy_tile(keys, begin, 0);
    for (int i = threadIdx.x; i < QUERIES * PIECES; i += 128) {
        int query = i / PIECES, channel = i % PIECES * 8;
        bool live = first + query < count && channel < HEAD_SIZE;
        *(uint4*)(queries + query * PITCH + channel) =
            live ? Eight::load(q + offset_of(first + query) + channel).pack<C>() : uint4{};
    }

    // A lane holds two queries of each of its warp's tiles, 8 apart; element i of a fragment is query i / 2's.
    const int warp_first = 16 * TILES * warp();
    float sums[TILES][2 * SLICES][4] = {}, largest[TILES][2], weight[TILES][2] = {};
    UNROLL for (int tile = 0; tile < TILES; tile++)
        largest[tile][0] = largest[tile][1] = -1e30f;  // finite, since a window may hide a whole tile of keys

    for (int first_key = begin; first_key <= latest; first_key += KEYS) {
        await_copies();
        copy_tile(values, first_key, cache.keys_to_values());
        float scores[TILES][KEYS / 8][4] = {};
        UNROLL for (int slice = 0; slice < SLICES; slice++) {
            uint4 a[TILES];
            UNROLL for (int tile = 0; tile < TILES; tile++) {
                a[tile] = load_fragments(queries + (warp_first + 16 * tile + lane() % 16) * PITCH + 16 * slice +
                                         lane() / 16 * 8);
            }
            UNROLL for (int n = 0; n < KEYS / 16; n++) {
                uint4 b = load_fragments(keys + (16 * n + lane() / 16 * 8 + lane() % 8) * PITCH + 16 * slice +
                                         lane() / 8 % 2 * 8);
                UNROLL for (int tile = 0; tile < TILES; tile++) {
                    C::mma(scores[tile][2 * n], a[tile], b.x, b.y);
                    C::mma(scores[tile][2 * n + 1], a[tile], b.z, b.w);
                }
            }
        }
        await_copies();
        if (first_key + KEYS <= latest) copy_tile(keys, first_key + KEYS, 0);

        UNROLL for (int tile = 0; tile < TILES; tile++) {
            UNROLL for (int half = 0; half < 2; half++) {
                auto score = [&](int i) -> float& { return scores[tile][i / 2][2 * half + i % 2]; };
                UNROLL for (int i = 0; i < KEYS / 4; i++)
                    score(i) = scoring.capped(score(i));
                if (first_key + KEYS - 1 > earliest || first_key < seen_by_all) {
                    int last =
                        position_of(first + warp_first + 16 * tile + 8 * half + quad()) - first_key - 2 * quad_lane();
                    UNROLL for (int i = 0; i < KEYS / 4; i++)
                        score(i) = (u32)(last - (i / 2 * 8 + i % 2)) < (u32)cache.window ? score(i) : NEGATIVE_INFINITY;
                }
                float top = largest[tile][half];
                UNROLL for (int i = 0; i < KEYS / 4; i++)
                    top = fmaxf(top, score(i));
                top = max_across<4>(top);
                float shrink = fast_exp2((largest[tile][half] - top) * scoring.outer), total = 0;
                UNROLL for (int i = 0; i < KEYS / 4; i++)
                    total += score(i) = fast_exp2((score(i) - top) * scoring.outer);
                largest[tile][half] = top;
                weight[tile][half] = weight[tile][half] * shrink + total;
                UNROLL for (int n = 0; n < 2 * SLICES; n++)
                    sums[tile][n][2 * half] *= shrink, sums[tile][n][2 * half + 1] *= shrink;
            }
        }
        UNROLL for (int n = 0; n < KEYS / 16; n++) {
            uint4 p[TILES];
            UNROLL for (int tile = 0; tile < TILES; tile++) {
                const float *left = scores[tile][2 * n], *right = scores[tile][2 * n + 1];
                p[tile] = {C::pack(left[0], left[1]), C::pack(left[2], left[3]), C::pack(right[0], right[1]),
                           C::pack(right[2], right[3])};
            }
            UNROLL for (int slice = 0; slice < SLICES; slice++) {
                uint4 b =
                    load_transposed_fragments(values + (16 * n + lane() % 16) * PITCH + 16 * slice + lane() / 16 * 8);
                UNROLL for (int tile = 0; tile < TILES; tile++) {
                    C::mma(sums[tile][2 * slice], p[tile], b.x, b.y);
                    C::mma(sums[tile][2 * slice + 1], p[tile], b.z, b.w);
                }
            }
        }
    }

    UNROLL for (int tile = 0; tile < TILES; tile++) {
        UNROLL for (int half = 0; half < 2; half++) {
            int query = first + warp_first + 16 * tile + 8 * half + quad();
            float inverse = 1 / sum_across<4>(weight[tile][half]);
            if (query >= count) continue;
            u16* to = out + offset_of(query) + 2 * quad_lane();
            UNROLL for (int n = 0; n < HEAD_SIZE / 8; n++) {
                *(u32*)(to + 8 * n) = T::pack(sums[tile][n][2 * half] * inverse, sums[tile][n][2 * half + 1] * inverse);
            }
        }
    }
}
