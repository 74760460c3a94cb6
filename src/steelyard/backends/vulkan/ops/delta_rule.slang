// The gated delta rule. The grid is (value's channels, head, span).
//
// A team of lanes holds one of a value's channels of the state in its registers, and takes the span's tokens in turn.
// Tokens come through shared memory, several at a time, and each team prepares one of them.
#include "common/activations.slang"
#include "common/snapshots.slang"
#include "common/team.slang"

static const uint TEAMS = THREADS / TEAM;
static const uint RUNS = (KEY_SIZE / 4 + TEAM - 1) / TEAM;

// A lane's share of a key's channels: runs of four, which the team's lanes take in turn. Past the end they are zeros.
struct Share {
    float4 runs[RUNS];

    static bool has(uint run) { return KEY_SIZE % (4 * TEAM) == 0 || 4 * (run * TEAM + lane() % TEAM) < KEY_SIZE; }
    static uint channel(uint run) { return 4 * (run * TEAM + lane() % TEAM); }

    static Share load(float* from) {
        Share share = {};
        [ForceUnroll] for (uint i = 0; i < RUNS; i++) {
            if (has(i)) share.runs[i] = load4(from + channel(i));
        }
        return share;
    }
    void store(float* to) {
        [ForceUnroll] for (uint i = 0; i < RUNS; i++) {
            if (has(i)) store4(to + channel(i), runs[i]);
        }
    }
    float product(Share other) {
        float4 sums = 0;
        [ForceUnroll] for (uint i = 0; i < RUNS; i++) sums += runs[i] * other.runs[i];
        return team_sum<TEAM>(sums.x + sums.y + (sums.z + sums.w));
    }
    float inverse_length() { return rsqrt(product(this) + 1e-6); }
};

// Large keys leave room for fewer tokens.
static const uint TOKENS = KEY_SIZE > 128 ? TEAMS / 2 : TEAMS;
groupshared float4 queries[TOKENS][RUNS][TEAM];
groupshared float4 keys[TOKENS][RUNS][TEAM];
groupshared float values[TOKENS][TEAMS];
groupshared float2 gates[TOKENS];  // the decay, and sigmoid(beta)

void prepare(uint token, int row, uint head) {
    const uint member = lane() % TEAM;
    const uint key_head = p.tiled != 0 ? head % p.key_heads : head * p.key_heads / p.heads;
    const Share q = Share.load(row_of(p.q, row * p.key_heads + key_head, KEY_SIZE));
    const Share k = Share.load(row_of(p.k, row * p.key_heads + key_head, KEY_SIZE));
    const float step = max(softplus(p.dt[row * p.heads + head] + p.bias.at(head)), p.least_step);
    const float rate = p.exponentiated != 0 ? p.rate.at(head) : -exp(p.rate.at(head));
    const float2 own_gates = float2(exp(rate * step), sigmoid(p.beta[row * p.heads + head]));
    const float q_factor = q.inverse_length() * rsqrt(float(KEY_SIZE));
    const float k_factor = k.inverse_length();
    if (token >= TOKENS) return;
    [ForceUnroll] for (uint i = 0; i < RUNS; i++) {
        queries[token][i][member] = q.runs[i] * q_factor;
        keys[token][i][member] = k.runs[i] * k_factor;
    }
    if (member == 0) gates[token] = own_gates;
}

// Returns the channel's result.
float advance(inout Share state, uint token, float value) {
    Share q, k;
    [ForceUnroll] for (uint i = 0; i < RUNS; i++) {
        q.runs[i] = queries[token][i][lane() % TEAM];
        k.runs[i] = keys[token][i][lane() % TEAM];
    }
    const float decay = gates[token].x;
    const float delta = gates[token].y * (value - decay * state.product(k));
    [ForceUnroll] for (uint i = 0; i < RUNS; i++) state.runs[i] = decay * state.runs[i] + delta * k.runs[i];
    return state.product(q);
}

KERNEL void delta_rule(uint3 group: SV_GroupID) {
    if (group.z >= p.step.header.spans) return;
    const SpanEntry span = p.step.spans[group.z];
    const uint team = thread() / TEAM;
    const uint head = group.y;
    const uint first_channel = group.x * TEAMS;
    const bool live = first_channel + team < p.value_size;
    const uint own = head * p.value_size + first_channel + team;  // of a row's channels
    const int width = p.heads * p.value_size;

    Share state = {};
    if (live && span.source_slot >= 0) state = Share.load(row_of(p.state, span.source_slot * width + own, KEY_SIZE));
    [loop] for (int first = 0; first < span.rows; first += TOKENS) {
        const int tokens = min(int(TOKENS), span.rows - first);
        const int first_row = span.first_row + first;
        for (uint i = thread(); i < tokens * TEAMS; i += THREADS) {
            const uint channel = head * p.value_size + min(first_channel + i % TEAMS, p.value_size - 1);
            values[i / TEAMS][i % TEAMS] = row_of(p.v, first_row + i / TEAMS, width)[channel];
        }
        prepare(team, first_row + min(team, tokens - 1), head);
        barrier();
        [loop] for (int token = 0; token < tokens; token++) {
            const float result = advance(state, token, values[token][team]);
            if (live && lane() % TEAM == 0) row_of(p.out, first_row + token, width)[own] = result;
            const int slot = slot_after(p.step, first_row + token);
            if (live && slot >= 0) state.store(row_of(p.state, slot * width + own, KEY_SIZE));
        }
        barrier();
    }
    if (live) state.store(row_of(p.state, span.own_slot * width + own, KEY_SIZE));
}
