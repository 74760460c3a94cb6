// The paged cache: [page][keys, values][head], then [position in page][channel]. Unwritten slots may hold NaN.
// In 8 bits a head is padded to groups of 32, codes are biased by 128, and [position][group] half scales follow them.
#pragma once
#include "halves.cuh"
#include "step.cuh"

struct Bytes : Half {};  // a cache in 8 bits, whose entries are multiplied as halves

template <class C, int HEAD_SIZE> struct Cache {
    static constexpr bool CODED = SAME<C, Bytes>;
    static constexpr int GROUPS = (HEAD_SIZE + 31) / 32, PITCH = CODED ? 32 * GROUPS : 2 * HEAD_SIZE;
    static constexpr int SCALES = PAGE * PITCH, PAGE_BYTES = SCALES + CODED * 2 * PAGE * GROUPS;

    u8* data;
    int heads;
    int window;  // or the whole context
    int rolls;

    DEVICE const int* pages_of(const Step& step, const Row& row) const {
        return step.words + (rolls ? step.spans[row.span].window_pages : row.pages);
    }
    DEVICE int first_seen(int position) const { return max(0, position + 1 - window); }
    // One head's part of the page that holds `position`.
    DEVICE u8* keys(const int* pages, int head, int position) const {
        return data + ((u64)pages[position / PAGE] * 2 * heads + head) * PAGE_BYTES;
    }
    DEVICE int keys_to_values() const { return heads * PAGE_BYTES; }

    static DEVICE int scale_offset(int place, int channel) { return SCALES + 2 * (place * GROUPS + channel / 32); }

    // Eight channels of one place in a page, or zeros. Loads can all be under way before `pairs` waits for any.
    static DEVICE uint4 load(const u8* page, int place, int channel, bool live) {
        if (!CODED) return live ? *(const uint4*)(page + place * PITCH + 2 * channel) : uint4{};
        uint2 codes = live ? *(const uint2*)(page + place * PITCH + channel) : uint2{};
        return {codes.x, codes.y, live ? *(const u16*)(page + scale_offset(place, channel)) : 0u};
    }
    static DEVICE uint4 pairs(uint4 loaded) {
        if (!CODED) return loaded;
        return four([&](int p) { return times(byte_pair(word(loaded, p / 2), p % 2, 128), twice(loaded.z, 0)); });
    }

    // A warp stores one head, of which lane i has channel 32 * group + i.
    static DEVICE void store_group(u8* page, int place, int group, float value) {
        float largest = __uint_as_float(__reduce_max_sync(WHOLE_WARP, __float_as_uint(value) & 0x7fffffff));  // or NaN
        u16 scale = Half::narrow(largest / 127);
        int code = __float2int_rn(value / (scale ? Half::widen(scale) : 1));
        page[place * PITCH + 32 * group + lane()] = 128 + max(-127, min(code, 127));
        if (lane() == 0) *(u16*)(page + scale_offset(place, 32 * group)) = scale;
    }
};

// Turns a product of a query and a key into a score in base 2. With CAPPED, `inner` is the scale over the cap.
template <bool CAPPED> struct Scoring {
    float inner, outer;
    int whole_span;  // each row sees as far as its span's last

    DEVICE float capped(float product) const { return CAPPED ? tanhf(product * inner) : product; }
};
