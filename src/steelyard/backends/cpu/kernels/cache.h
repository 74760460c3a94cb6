// One layer's keys and values: [page][head][keys, values], laid out so that attention is two float products.
//
// A page of keys is a panel whose lanes are tokens and whose columns are channels. A page of values is a
// matrix whose rows are channels and whose columns are tokens, in panels like any other.
#pragma once

#include "formats.h"
#include "step.h"

enum { PAGE = PANEL, MAX_HEAD_SIZE = 256 };

typedef struct {
    uint16_t *data;
    const Format *format;
    int32_t heads, head_size;
    int32_t window;  // or the whole context
    bool rolls;
} Cache;

// The page that holds `position` of a row's sequence.
INLINE uint16_t *keys_at(const Context *context, const Cache *cache, const Row *row, int position, int head) {
    int table = cache->rolls ? context->spans[row->span].window_table : row->page_table;
    size_t page = context->table[table + position / PAGE];
    return cache->data + (page * cache->heads + head) * 2 * PAGE * cache->head_size;
}

INLINE uint16_t *values_at(const Context *context, const Cache *cache, const Row *row, int position, int head) {
    return keys_at(context, cache, row, position, head) + PAGE * cache->head_size;
}
