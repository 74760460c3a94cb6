// One layer's KV cache: [page][head][keys, values], laid out so that attention is two float GEMMs.
//
// A page of keys is a panel whose lanes are tokens and whose columns are channels. A page of values is a
// matrix whose rows are channels and whose columns are tokens, in panels like any other. Either way, each PANEL
// channels are one slab of memory. In int8 a slab is always whole, and ends with a half scale for each token.
//
// A cache of latents has one plane, laid out as values. Attention transposes a page of it to take it as keys.
// So has a compressed cache, whose pages have fewer entries than tokens. An entry is in the page of its last token.
#pragma once

#include "common/formats.h"
#include "common/step.h"

static_assert(PAGE == PANEL, "a page of keys is one panel");

enum { SLAB_CODES = PAGE * PANEL };

// The bytes of one stored value, without any scale.
INLINE size_t value_bytes(Element element) { return element == F16 || element == BF16 ? 2 : 1; }

// In a page of keys or of values, the bytes of the first `channels`.
INLINE size_t channel_bytes(const Cache* cache, int channels) {
    if (cache->element == I8) return cache->page_entries * ceil_div(channels, PANEL) * (PANEL + 2);
    return cache->page_entries * value_bytes(cache->element) * channels;
}

// Where a head's values begin in its part of a page.
INLINE size_t values_offset(const Cache* cache) { return (cache->planes - 1) * channel_bytes(cache, cache->head_size); }

// The page that holds `position` of a row's sequence.
INLINE uint8_t* keys_at(const Context* ctx, const Cache* cache, const RowEntry* row, int position, int head) {
    int block_table = cache->rolls ? ctx->spans[row->span].window_table : row->block_table;
    size_t page = ctx->table[block_table + position / PAGE];
    return cache->data +
           (page * cache->heads + head) * (values_offset(cache) + channel_bytes(cache, cache->value_size));
}

INLINE uint8_t* values_at(const Context* ctx, const Cache* cache, const RowEntry* row, int position, int head) {
    return keys_at(ctx, cache, row, position, head) + values_offset(cache);
}

// How many entries a row sees, were there no window: those whose last token is no later than its own.
INLINE int entries_seen(const Cache* cache, const RowEntry* row) { return (row->position + 1) / cache->ratio; }

// The position of the last token of a sequence's entry number `entry`.
INLINE int entry_position(const Cache* cache, int entry) { return (entry + 1) * cache->ratio - 1; }

// Write one head of the entry at `position` of a row's sequence.
void store_key(const Context* ctx, const Cache* cache, const RowEntry* row, int position, int head, const float* key);
void store_value(const Context* ctx, const Cache* cache, const RowEntry* row, int position, int head,
                 const float* value);

// Up to PAGE entries as floats, [slab][entry][channel of the slab]. Channels past the head's end hold garbage.
typedef float Entries[MAX_HEAD_SIZE / PANEL][PAGE][PANEL];

// Reads entry number `entry` of a row's sequence, from a cache of one plane and one head, into `place` of `entries`.
void load_entry(const Context* ctx, const Cache* cache, const RowEntry* row, int entry, Entries entries, int place);

// The same for one head of the key or the value at `position`, from a cache of two planes.
void load_key(const Context* ctx, const Cache* cache, const RowEntry* row, int position, int head, Entries entries,
              int place);
void load_value(const Context* ctx, const Cache* cache, const RowEntry* row, int position, int head, Entries entries,
                int place);
