// Ops that change or move each value by itself. Each defines `apply` for one value, and they share an entry point.
#include "common/activations.slang"
#include "common/primitives.slang"

#define FOR_EACH_VALUE(name)                                                            \
    KERNEL void name(uint3 group: SV_GroupID) {                                         \
        const int column = group.y * THREADS + thread();                                \
        if (group.x < *p.all.live_rows && column < p.all.width) apply(group.x, column); \
    }

float* value_of(float* buffer, int row, int column) { return row_of(buffer, row, p.all.width) + column; }

#ifdef KERNEL_elementwise
void apply(int row, int column) {
    float x = 1;
    if (p.x != nullptr) x = *value_of(p.x, row, column);
    x = p.scale * p.factor.at_or(0, 1) * activation(ACTIVATION, x);
    if (p.other != nullptr) x *= row_of(p.other, row, p.pitch)[column];
    *value_of(p.out, row, column) = x;
}
FOR_EACH_VALUE(elementwise)
#endif

#ifdef KERNEL_activate
void apply(int row, int column) {
    const float x = row_of(p.x, row, p.pitch)[column];
#if GATED
    *value_of(p.out, row, column) = gated(x, row_of(p.ups, row, p.pitch)[column], ACTIVATION, p.limit);
#else
    *value_of(p.out, row, column) = activation(ACTIVATION, x);
#endif
}
FOR_EACH_VALUE(activate)
#endif

#ifdef KERNEL_mul_gate
void apply(int row, int column) {
    const float gate = row_of(p.gate, row, p.gates)[column / (p.all.width / p.gates)];
    *value_of(p.x, row, column) *= activation(ACTIVATION, gate);
}
FOR_EACH_VALUE(mul_gate)
#endif

#ifdef KERNEL_soft_cap
void apply(int row, int column) {
    float* x = value_of(p.x, row, column);
    if (!is_nan(*x)) *x = soft_capped(*x, p.cap);  // the sampler must still see a NaN
}
FOR_EACH_VALUE(soft_cap)
#endif

#ifdef KERNEL_copy_rows
void apply(int row, int column) {
    int source = row;
    if (GATHERS != 0) source = p.step.outputs[row].row;
    row_of(p.out, row, p.pitch)[column] = *value_of(p.x, source, column);
}
FOR_EACH_VALUE(copy_rows)
#endif

#ifdef KERNEL_split
void apply(int row, int column) {
    const int turn_width = p.all.width / p.turns;
    const int turn = row * p.turns + column / turn_width;
    const float value = *value_of(p.x, row, column);
    int within = column % turn_width;
    [ForceUnroll] for (int piece = 0; piece < MAX_PIECES; piece++) {
        const int width = p.outs.widths[piece];
        if (0 <= within && within < width) row_of(p.outs.data[piece], turn, width)[within] = value;
        within -= width;
    }
}
FOR_EACH_VALUE(split)
#endif

#ifdef KERNEL_scale_queries
void apply(int row, int column) {
    const int periods = (p.step.rows[row].position + p.offset) / p.period;
    *value_of(p.q, row, column) *= 1 + p.beta * log(1.0 + periods);
}
FOR_EACH_VALUE(scale_queries)
#endif
