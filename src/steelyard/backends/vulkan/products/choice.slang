// The choice of a row's experts, by one workgroup. An expert's place is the count of those that beat it.
#pragma once
#include "common/activations.slang"
#include "common/primitives.slang"
#include "common/team.slang"

static const uint GROUP_SIZE = EXPERTS / EXPERT_GROUPS;

groupshared float logits[EXPERTS];
groupshared uint keys[EXPERTS];
groupshared uint group_keys[EXPERT_GROUPS];
groupshared uint chosen[TOP_K];

// Keys order as their values do. NaN is above all, so that it is chosen and spoils its row.
uint key_of(float value) {
    const uint size = asuint(value) & 0x7FFFFFFF;
    if (size > 0x7F800000) return 0xFFFFFFFF;
    return size == asuint(value) ? 0x80000000 + size : 0x80000000 - size;
}

float value_of(uint key) { return key >= 0x80000000 ? asfloat(key - 0x80000000) : -asfloat(0x80000000 - key); }

// Softmax is given the logarithm of what it divides by.
float score_of(float logit, float log_divisor) {
    if (SCORING == BY_SOFTMAX) return exp(logit - log_divisor);
    if (SCORING == BY_SIGMOID) return sigmoid(logit);
    return sqrt(softplus(logit));
}

float log_sum_exp() {
    if (SCORING != BY_SOFTMAX) return 0;
    float top = logits[0];
    for (uint expert = 1; expert < EXPERTS; expert++) top = max(top, logits[expert]);
    float sum = 0;
    for (uint expert = 0; expert < EXPERTS; expert++) sum += exp(logits[expert] - top);
    return top + log(sum);
}

// Among equals the lower index wins.
uint beats(uint key, uint index, uint own_key, uint own_index) {
    return key >= own_key && (key > own_key || index < own_index) ? 1 : 0;
}

// Gives the lowest key to every expert outside the best groups.
void drop_groups(uint thread) {
    for (uint group = thread; group < EXPERT_GROUPS; group += THREADS) {
        uint2 best = 0;
        for (uint expert = group * GROUP_SIZE; expert < (group + 1) * GROUP_SIZE; expert++) {
            best = uint2(max(best.x, keys[expert]), max(best.y, min(best.x, keys[expert])));
        }
        group_keys[group] = key_of(value_of(best.x) + (GROUP_TOP_K > 1 && GROUP_SIZE > 1 ? value_of(best.y) : 0));
    }
    barrier();
    for (uint expert = thread; expert < EXPERTS; expert += THREADS) {
        const uint own = expert / GROUP_SIZE;
        uint place = 0;
        for (uint group = 0; group < EXPERT_GROUPS; group++) {
            place += beats(group_keys[group], group, group_keys[own], own);
        }
        if (place >= KEPT_GROUPS) keys[expert] = 0;
    }
    barrier();
}

// Fills `chosen`, best first. Every thread of the workgroup calls it.
void choose_experts(RoutingRule rule, uint row, uint thread) {
    for (uint expert = thread; expert < EXPERTS; expert += THREADS) {
        logits[expert] = rule.logits[row * EXPERTS + expert] * rule.inverse_temperature;
        keys[expert] = key_of(logits[expert]);
    }
    barrier();

    // Otherwise logits rank as their scores do, without the ties of scores that underflow.
    if (RANKS_SCORES) {
        const float log_divisor = log_sum_exp();
        for (uint expert = thread; expert < EXPERTS; expert += THREADS) {
            keys[expert] = key_of(score_of(logits[expert], log_divisor) + rule.correction.at_or(expert, 0));
        }
        barrier();
    }
    if (EXPERT_GROUPS > 1) drop_groups(thread);

    // A few lanes share the counting for each expert.
    for (uint first = 0; first < EXPERTS; first += THREADS / COUNTERS) {
        const uint expert = min(first + thread / COUNTERS, EXPERTS - 1);
        const uint own = keys[expert];
        uint count = 0;
        for (uint other = thread % COUNTERS; other < EXPERTS; other += COUNTERS) {
            count += beats(keys[other], other, own, expert);
        }
        const uint place = uint(team_sum<COUNTERS>(count));
        if (place < TOP_K) chosen[place] = expert;
    }
    barrier();
}

// One of the chosen experts, with its weight.
Choice choice_at(RoutingRule rule, uint own_place) {
    // Renormalizing cancels softmax's divisor, so the best logit will do for it.
    const float log_divisor = RENORMALIZES && !RANKS_SCORES ? logits[chosen[0]] : log_sum_exp();
    const uint expert = chosen[own_place];
    float weight = score_of(logits[expert], log_divisor);
    if (RENORMALIZES) {
        float sum = 0;
        [unroll] for (uint place = 0; place < TOP_K; place++) sum += score_of(logits[chosen[place]], log_divisor);
        weight /= sum + 1e-20;
    }
    return {int(expert), weight * rule.scale * rule.gains.at_or(expert, 1)};
}
