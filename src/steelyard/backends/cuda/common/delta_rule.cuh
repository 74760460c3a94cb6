// What the gated delta rule's recurrent kernel and its chunked ones share.
#pragma once
#include "common/recurrence.cuh"

static_assert(DELTA_THREADS == 4 * 32, "each kernel shares its work among four warps");

// The key head that serves a value head.
DEVICE int key_head(const Delta& op, int head) {
    return op.tiled ? head % op.key_heads : head / (op.heads / op.key_heads);
}

// The state of one value channel of one head, in one slot.
DEVICE float* state_of(const Delta& op, int slot, int head, int channel, int key_size) {
    return op.state + (((u64)slot * op.heads + head) * op.value_size + channel) * key_size;
}

// The logarithm of a head's decay, or with BY_CHANNEL that of one row of its state.
template <int KEY_SIZE, bool BY_CHANNEL>
struct LogDecay {
    const Delta& op;
    const int head;
    const HeadDecay rule;

    DEVICE LogDecay(const Delta& op, int head) : op(op), head(head), rule(op.decay, head) {}
    DEVICE float at(u64 row, int key = 0) const {
        constexpr int COUNT = BY_CHANNEL ? KEY_SIZE : 1;
        HeadDecay own = rule;
        if (BY_CHANNEL) own.bias = load_value(op.decay.bias, head * COUNT + key, 0);
        const float dt = op.dt[(row * op.heads + head) * COUNT + key];
        if (!op.decay.floor) return own.log_decay(dt);
        return op.decay.floor * apply_activation<SIGMOID>(-own.rate * (dt + own.bias));
    }
};
