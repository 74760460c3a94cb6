// A cache of one vector an entry, which every head reads: latents, an indexer's keys, or a compressed past.
// It is a KV cache with one plane and one head. Entry i stands for RATIO tokens, and is in the page of their last.
#pragma once
#include "common/kv_cache.cuh"

// Where an entry is. One without codes reads as zeros.
struct Entry {
    const u8* codes;
    const u16* scales;
};

template <class C, int WIDTH_, int RATIO_>
struct EntryCache {
    using Type = C;
    using Pages = KvCache<C, WIDTH_, 1, (PAGE + RATIO_ - 1) / RATIO_>;
    static constexpr int WIDTH = WIDTH_;
    static constexpr int RATIO = RATIO_;
    static constexpr bool QUANTIZED = Pages::QUANTIZED;
    static constexpr int CODE_BYTES = QUANTIZED ? 1 : 2;
    static constexpr bool ALIGNED = Pages::PITCH % (8 * CODE_BYTES) == 0 && Pages::PAGE_BYTES % (8 * CODE_BYTES) == 0;

    Pages pages;
    const int* block_table;

    // The cache as the sequence of `row` sees it.
    DEVICE EntryCache(const KvCacheView& view, const StepView& step, const RowEntry& row)
        : pages{view}, block_table(pages.block_table_of(step, row)) {}

    static DEVICE int last_token(int index) { return index * RATIO + RATIO - 1; }
    static DEVICE int place_of(int index) { return (u32)last_token(index) % PAGE / RATIO; }
    DEVICE u8* page_of(int index) const { return pages.page_at(block_table[(u32)last_token(index) / PAGE], 0); }

    DEVICE Entry operator[](int index) const {
        const u8* page = page_of(index);
        return {page + place_of(index) * Pages::PITCH, (const u16*)(page + Pages::scale_offset(place_of(index), 0))};
    }

    // Eight channels as they are stored, for `pairs`. Those past the entry's end are finite.
    static DEVICE uint4 load(const Entry& entry, int channel) {
        return entry.codes ? load_present(entry, channel) : uint4{};
    }
    static DEVICE uint4 load_present(const Entry& entry, int channel) {
        if (channel >= WIDTH) return {};
        const u8* from = entry.codes + CODE_BYTES * channel;
        uint4 loaded = {};
        if constexpr (!ALIGNED) {
            u32 words[4] = {};
#pragma unroll
            for (int i = 0; i < 8 * CODE_BYTES; i++)
                if (channel + i / CODE_BYTES < WIDTH) words[i / 4] |= (u32)from[i] << 8 * (i % 4);
            loaded = {words[0], words[1], words[2], words[3]};
        } else if constexpr (QUANTIZED) {
            const uint2 codes = *(const uint2*)from;
            loaded = {codes.x, codes.y};
        } else {
            loaded = *(const uint4*)from;
        }
        if (Pages::SCALED) loaded.z = entry.scales[channel / 32];
        return loaded;
    }
    static DEVICE uint4 pairs(uint4 loaded) { return Pages::pairs(loaded); }

    // A whole block stores an entry from shared memory.
    DEVICE void store(int index, const float* values) const {
        u8* page = page_of(index);
        for (int group = warp(); group < Pages::GROUPS; group += blockDim.x / 32) {
            const int channel = 32 * group + lane();
            Pages::store_group(page, place_of(index), group, channel < WIDTH ? values[channel] : 0);
        }
    }
};
