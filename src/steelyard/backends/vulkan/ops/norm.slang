// out = norm(x), over a group of WIDTH values, which stay in registers between the sum and the scaling. Switches:
//   GATHERS    the rows of `out` are the step's outputs
//   CENTERED   the mean is taken off first
//   GATE       an activation of `gate`, by which the result is multiplied
//   ADDS       the result is added to `out`
#include "common/activations.slang"
#include "common/primitives.slang"

static const int EACH = (WIDTH + THREADS - 1) / THREADS;

KERNEL void norm(uint3 group: SV_GroupID) {
    const int row = group.x;
    if (row >= *p.live_rows) return;
    int source = row;
    if (GATHERS != 0) source = p.step.outputs[row].row;
    float* x = row_of(p.x, source * p.groups + group.y, WIDTH);

    float values[EACH];
    float weights[EACH];
    [ForceUnroll] for (int i = 0; i < EACH; i++) {
        const int column = min(i * THREADS + thread(), WIDTH - 1);
        values[i] = x[column];
        weights[i] = p.norm.offset + p.norm.scale.at_or(column, 1);
    }

    float mean = 0;
#ifdef CENTERED
    [ForceUnroll] for (int i = 0; i < EACH; i++) mean += i * THREADS + thread() < WIDTH ? values[i] : 0;
    mean = CENTERED != 0 ? workgroup_sum(mean) / WIDTH : 0;
#endif
    float squares = 0;
    [ForceUnroll] for (int i = 0; i < EACH; i++) {
        values[i] -= mean;
        squares += i * THREADS + thread() < WIDTH ? values[i] * values[i] : 0;
    }
    const float inverse_rms = p.norm.inverse_rms(workgroup_sum(squares), WIDTH);

    float* out = row_of(p.out, row * p.groups + group.y, WIDTH);
    [ForceUnroll] for (int i = 0; i < EACH; i++) {
        const int column = i * THREADS + thread();
        if (column < WIDTH) {
            float result = values[i] * inverse_rms * weights[i] + p.bias.at_or(column, 0);
#ifdef GATE
            result *= activation(GATE, row_of(p.gate, row * p.groups + group.y, WIDTH)[column]);
#endif
#ifdef ADDS
            result += out[column];
#endif
            out[column] = result;
        }
    }
}
