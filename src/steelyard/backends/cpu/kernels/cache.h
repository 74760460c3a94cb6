// One layer's keys and values: [page][head][keys, values], laid out so that attention is two float products.
//
// A page of keys is a panel whose lanes are tokens and whose columns are channels. A page of values is a
// matrix whose rows are channels and whose columns are tokens, in panels like any other. Either way, each PANEL
// channels are one slab of memory. In 8 bits a slab is always whole, and ends with a half scale for each token.
#pragma once

#include "formats.h"
#include "step.h"

enum { PAGE = PANEL, MAX_HEAD_SIZE = 256, SLAB_CODES = PAGE * PANEL };

typedef struct {
    uint8_t *data;
    Element element;
    int32_t heads, head_size;
    int32_t window;  // or the whole context
    bool rolls;
} Cache;

// In a page of keys or of values, the bytes of the first `channels`.
INLINE size_t channel_bytes(const Cache *cache, int channels) {
    return cache->element == I8 ? divide_up(channels, PANEL) * (SLAB_CODES + 2 * PAGE) : 2 * PAGE * channels;
}

// The page that holds `position` of a row's sequence.
INLINE uint8_t *keys_at(const Context *context, const Cache *cache, const Row *row, int position, int head) {
    int table = cache->rolls ? context->spans[row->span].window_table : row->page_table;
    size_t page = context->table[table + position / PAGE];
    return cache->data + (page * cache->heads + head) * 2 * channel_bytes(cache, cache->head_size);
}

INLINE uint8_t *values_at(const Context *context, const Cache *cache, const Row *row, int position, int head) {
    return keys_at(context, cache, row, position, head) + channel_bytes(cache, cache->head_size);
}
