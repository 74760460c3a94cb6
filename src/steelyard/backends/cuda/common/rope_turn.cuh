// RoPE and the store into a 16-bit cache, for a thread that ends with one channel of one token's q, k or v.
#pragma once
#include "common/kv_cache.cuh"

// The channel's factors on itself and on its pair's other channel, and where its result goes. `which` is 0 for a query,
// 1 for a key and 2 for a value.
template <class C, int HEAD_SIZE, bool INTERLEAVED>
struct Turn {
    float cosine, sine;
    void* to;

    static DEVICE Turn of(const Rotation& op, int which, int head, int channel) {
        const KvCache<C, HEAD_SIZE> cache{op.cache};
        const RowEntry row = op.step.rows[0];
        Turn turn = {1, 0, op.queries + head * HEAD_SIZE + channel};
        if (which > 0) {
            u8* page = cache.keys(cache.block_table_of(op.step, row), head, row.position);
            page += which == 2 ? cache.keys_to_values() : 0;
            turn.to = (u16*)page + row.position % PAGE * HEAD_SIZE + channel;
        }
        if (which < 2) {
            const int pair = INTERLEAVED ? channel / 2 : channel % (HEAD_SIZE / 2);
            const bool second = INTERLEAVED ? channel % 2 : channel >= HEAD_SIZE / 2;
            const float frequency = op.rope.factors.frequencies[pair] / load_value(op.rope.factors.divisors, pair, 1);
            sincosf(row.position * frequency, &turn.sine, &turn.cosine);
            turn.cosine *= op.rope.magnitude;
            turn.sine *= second ? op.rope.magnitude : -op.rope.magnitude;
        }
        return turn;
    }
    DEVICE void write(int which, float own, float partner) const {
        const float turned = own * cosine + partner * sine;
        if (which == 0)
            *(float*)to = turned;
        else
            *(u16*)to = C::narrow(turned);
    }
};
