// Writes single entries of the KV cache in its format, and reads them back as floats.
#include "common/kv_cache.h"

#include "common/minifloats.h"

// Which of its page's entries ends at `position`.
static int slot_of(const Cache* cache, int position) { return position % PAGE / cache->ratio; }

// Where a slot's scale is in a slab of int8 codes.
static int scale_offset(const Cache* cache, int slot) { return cache->page_entries * PANEL + 2 * slot; }

// Rounds a head to the cache's float type. FP8 fills half of `out`.
static void narrow(const Cache* cache, const float* head, int size, uint16_t out[MAX_HEAD_SIZE]) {
    for (int channel = 0; channel < size; channel += LANES) {
        floats values = load_first(head + channel, size - channel);
        if (cache->element == F16) {
            store_f16(out + channel, values);
        } else if (cache->element == BF16) {
            store_bf16(out + channel, values);
        } else {
            store_fp8((uint8_t*)out + channel, values);
        }
    }
}

// Quantizes a head into an int8 page. A slot's codes begin at `first_code` of each slab, and are `step` apart.
INLINE void store_codes(const Cache* cache, const float* head, int size, uint8_t* page, int slot, int first_code,
                        int step) {
    for (int first = 0; first < size; first += PANEL) {
        uint8_t* slab = page + channel_bytes(cache, first);
        float values[PANEL] = {0};
        memcpy(values, head + first, min_int(PANEL, size - first) * sizeof *values);
        ints sizes = {0};  // as integers, so that a NaN is the largest and reaches the scale
        for (int index = 0; index < PANEL; index++) {
            int32_t bits;
            memcpy(&bits, values + index, sizeof bits);
            sizes[0] = max_int(sizes[0], bits & INT32_MAX);
        }
        uint16_t scales[LANES];
        store_f16(scales, (floats)sizes / 127);
        memcpy(slab + scale_offset(cache, slot), scales, 2);
        const floats scale = splat(scales[0] ? load_f16(scales)[0] : 1);
        int8_t codes[PANEL];
        for (int index = 0; index < PANEL; index += LANES) {
            floats code = -maximum(-maximum(load(values + index) / scale, splat(-127)), splat(-127));
            store_bytes(codes + index, (ints)((words)(code + ROUNDER) << 24) >> 24);
        }
        for (int index = 0; index < PANEL; index++) slab[first_code + index * step] = codes[index];
    }
}

// Puts each channel of a key in its own column of a page.
INLINE void spread_channels(uint8_t* to, const uint8_t* from, int channels, size_t size) {
    for (int channel = 0; channel < channels; channel++)
        memcpy(to + channel * PAGE * size, from + channel * size, size);
}

void store_key(const Context* ctx, const Cache* cache, const RowEntry* row, int position, int head, const float* key) {
    uint8_t* page = keys_at(ctx, cache, row, position, head);
    const int slot = slot_of(cache, position);
    if (cache->element == I8) {
        store_codes(cache, key, cache->head_size, page, slot, slot, PAGE);
        return;
    }
    uint16_t stored[MAX_HEAD_SIZE];
    narrow(cache, key, cache->head_size, stored);
    if (cache->element == E4M3) {
        spread_channels(page + slot, (const uint8_t*)stored, cache->head_size, 1);
    } else {
        spread_channels(page + 2 * slot, (const uint8_t*)stored, cache->head_size, 2);
    }
}

void store_value(const Context* ctx, const Cache* cache, const RowEntry* row, int position, int head,
                 const float* value) {
    uint8_t* page = values_at(ctx, cache, row, position, head);
    const int slot = slot_of(cache, position);
    if (cache->element == I8) {
        store_codes(cache, value, cache->value_size, page, slot, slot * PANEL, 1);
        return;
    }
    uint16_t stored[MAX_HEAD_SIZE];
    narrow(cache, value, cache->value_size, stored);
    const size_t size = value_bytes(cache->element);
    for (int first = 0; first < cache->value_size; first += PANEL) {
        const size_t bytes = min_int(PANEL, cache->value_size - first) * size;
        memcpy(page + channel_bytes(cache, first) + slot * bytes, (const uint8_t*)stored + first * size, bytes);
    }
}

INLINE void load_slabs(Element element, const Cache* cache, const uint8_t* slab, int slot, Entries entries, int place) {
    const size_t slab_bytes = channel_bytes(cache, PANEL);
    for (int first = 0; first < cache->head_size; first += PANEL, slab += slab_bytes) {
        const int lanes = element == I8 ? PANEL : min_int(PANEL, cache->head_size - first);
        const float scale = element == I8 ? load_f16(slab + scale_offset(cache, slot))[0] : 1;
        for (int lane = 0; lane < lanes; lane += LANES) {
            const int index = slot * lanes + lane;
            const floats values = element == E4M3 ? load_fp8(slab + index) : load_elements(element, slab, index);
            store(entries[first / PANEL][place] + lane, values * scale);
        }
    }
}

// Reads one slot of a page that is laid out as values.
static void load_slot(const Cache* cache, const uint8_t* page, int slot, Entries entries, int place) {
    if (cache->element == I8) {
        load_slabs(I8, cache, page, slot, entries, place);
    } else if (cache->element == F16) {
        load_slabs(F16, cache, page, slot, entries, place);
    } else if (cache->element == E4M3) {
        load_slabs(E4M3, cache, page, slot, entries, place);
    } else {
        load_slabs(BF16, cache, page, slot, entries, place);
    }
}

void load_entry(const Context* ctx, const Cache* cache, const RowEntry* row, int entry, Entries entries, int place) {
    load_value(ctx, cache, row, entry_position(cache, entry), 0, entries, place);
}

void load_value(const Context* ctx, const Cache* cache, const RowEntry* row, int position, int head, Entries entries,
                int place) {
    load_slot(cache, values_at(ctx, cache, row, position, head), slot_of(cache, position), entries, place);
}

// The opposite of `spread_channels`.
INLINE void collect_channels(uint8_t* to, const uint8_t* from, int channels, size_t size) {
    for (int channel = 0; channel < channels; channel++)
        memcpy(to + channel * size, from + channel * PAGE * size, size);
}

// The key is first collected into a page of values that has room for one entry.
void load_key(const Context* ctx, const Cache* cache, const RowEntry* row, int position, int head, Entries entries,
              int place) {
    const uint8_t* page = keys_at(ctx, cache, row, position, head);
    const int slot = slot_of(cache, position);
    Cache single = *cache;
    single.page_entries = 1;
    uint8_t stored[2 * (MAX_HEAD_SIZE + LANES)];
    if (cache->element == I8) {
        for (int first = 0; first < cache->head_size; first += PANEL) {
            const uint8_t* slab = page + channel_bytes(cache, first);
            uint8_t* to = stored + channel_bytes(&single, first);
            collect_channels(to, slab + slot, PANEL, 1);
            memcpy(to + scale_offset(&single, 0), slab + scale_offset(cache, slot), 2);
        }
    } else if (cache->element == E4M3) {
        collect_channels(stored, page + slot, cache->head_size, 1);
    } else {
        collect_channels(stored, page + 2 * slot, cache->head_size, 2);
    }
    load_slot(&single, stored, 0, entries, place);
}
