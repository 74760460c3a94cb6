// Cuts a step's spans into tiles of rows, for a grid of `rows / tile's rows + spans` workgroups.
#pragma once
#include "common/primitives.slang"

struct SpanTile {
    SpanEntry span;
    int first;  // of the span's rows
    int rows;   // which is 0 or less for a workgroup that has none

    // Span s has the numbers from first_row / size + s on, which leaves it enough. Those before `from` have no tiles.
    __init(StepView step, int number, int size, int from) {
        int end = step.header.spans;
        const bool has_spans = from < end;
        int found = has_spans ? from : 0;
        while (end - found > 1) {
            const int middle = (found + end) / 2;
            if (step.spans[middle].first_row / size + middle <= number)
                found = middle;
            else
                end = middle;
        }
        span = step.spans[found];
        first = (number - span.first_row / size - found) * size;
        rows = has_spans && first >= 0 ? min(span.rows - first, size) : 0;
    }

    property int first_row {
        get { return span.first_row + first; }
    }
};
