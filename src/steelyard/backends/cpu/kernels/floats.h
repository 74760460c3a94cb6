// The float product, for a page of keys or values, and for weights that are first widened.
#pragma once

#include "formats.h"

// Floats from one row of `x` or `sums` to the next. A cache line more than a power of two spreads the rows
// over the sets of the L1 cache.
enum { ROW_PITCH = 256 + 16 };

// sums[row][lane] += x[row][column] * panel[column][lane], one column after another, for all PANEL lanes.
typedef struct {
    Element element;  // F16, BF16 or I8
    const uint8_t *panel;
    int lanes, columns, rows;
    const float *x;
    float *sums;
    const uint8_t *next;  // as much as the panel holds is prefetched from here meanwhile
} PageProduct;

void multiply_page(const PageProduct *page);

// Adds the product of `columns` of x, from `first` on, with widened[column][lane]. A row of x is `width` long.
void multiply_widened(const float (*widened)[PANEL], int first, int columns, int width, const Tile *x,
                      float (*sums)[PANEL]);
