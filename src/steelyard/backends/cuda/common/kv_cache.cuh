// The paged KV cache: [page][plane][head], then [entry in page][channel]. Unwritten slots may hold NaN.
// The planes are keys and values, or one latent. An entry is a position, or in a compressed cache a run of them.
// A head's value may have fewer channels than its key, and `Values` then has the layout of that plane.
// In int8 a head is padded to groups of 32, codes are biased by 128, and [entry][group] FP16 scales follow them.
// In FP8 a value is its E4M3 byte, with no scale.
#pragma once
#include "common/half2.cuh"

// The caches in 8 bits, whose entries are multiplied as FP16.
struct Int8 : Fp16 {};

struct Fp8Cache : Fp16 {
    // Rounds to nearest even. A value that would round past 448 becomes NaN, where the hardware would saturate.
    static DEVICE u8 encode(float value) {
        const u32 bits = __float_as_uint(value) & 0x7fffffff;
        const u32 normal = (bits - ((127 - 7) << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
        const u32 subnormal = __float_as_uint(fabsf(value) + 0x1p14f) & 15;  // next to 2^14, the last bit is 2^-9
        return (fabsf(value) < 0x1p-6f ? subnormal : min(normal, 127u)) | (__float_as_uint(value) >> 24 & 128);
    }

    // Bytes 2i and 2i + 1 of a word, as a pair of FP16.
    static DEVICE u32 decode_pair(u32 bytes, int i) {
#if HAS_PDL  // every such card converts FP8 too
        u32 pair;
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((u16)(bytes >> 16 * i)));
        return pair;
#else
        const u32 spread = __byte_perm(bytes, 0, i ? 0x3424 : 0x1404);
        const u32 magnitudes = spread >> 1 & 0x3f80 * BOTH;
        const u32 not_numbers = (magnitudes + 0x0080 * BOTH) & 0x4000 * BOTH;  // only all ones carry this far
        return hmul2((spread & 0x8000 * BOTH) | magnitudes | not_numbers, 0x5c00 * BOTH);  // times 256
#endif
    }
};

template <class C, int HEAD_SIZE, int PLANES = 2, int ENTRIES = PAGE, int VALUE_SIZE = HEAD_SIZE>
struct KvCache : KvCacheView {
    using Values = KvCache<C, VALUE_SIZE, PLANES, ENTRIES>;
    static constexpr int SIZE = HEAD_SIZE;
    static constexpr bool SCALED = SAME<C, Int8>;
    static constexpr bool QUANTIZED = SCALED || SAME<C, Fp8Cache>;
    static constexpr int GROUPS = (HEAD_SIZE + 31) / 32;
    static constexpr int PITCH = SCALED ? 32 * GROUPS : QUANTIZED ? HEAD_SIZE : 2 * HEAD_SIZE;
    static constexpr int SCALES = ENTRIES * PITCH;
    static constexpr int PAGE_BYTES = SCALES + SCALED * 2 * ENTRIES * GROUPS;

    static DEVICE int saved_bytes() { return PAGE_BYTES - Values::PAGE_BYTES; }

    DEVICE const int* block_table_of(const StepView& step, const RowEntry& row) const {
        return step.words + (rolls ? step.spans[row.span].window_table : row.block_table);
    }
    // The earliest position in the window of the token at `position`.
    DEVICE int first_seen(int position) const { return max(0, position + 1 - window); }
    // One head's part of a page's first plane.
    DEVICE u8* page_at(int page, int head) const {
        return data + ((u64)page * PLANES * heads + head) * PAGE_BYTES - (u64)page * heads * saved_bytes();
    }
    // The same, of the page that holds `position`.
    DEVICE u8* keys(const int* block_table, int head, int position) const {
        return page_at(block_table[position / PAGE], head);
    }
    // The head matters only where values are narrower than keys.
    DEVICE int keys_to_values(int head = 0) const { return heads * PAGE_BYTES - head * saved_bytes(); }

    static DEVICE int code_offset(int place, int channel) { return place * PITCH + (QUANTIZED ? 1 : 2) * channel; }
    static DEVICE int scale_offset(int place, int channel) { return SCALES + 2 * (place * GROUPS + channel / 32); }

    // Eight channels of one place in a page, or zeros. Loads can all be under way before `pairs` waits for any.
    static DEVICE uint4 load(const u8* page, int place, int channel, bool live) {
        if (!QUANTIZED) return live ? *(const uint4*)(page + code_offset(place, channel)) : uint4{};
        uint2 codes = live ? *(const uint2*)(page + code_offset(place, channel)) : uint2{};
        return {codes.x, codes.y, SCALED && live ? *(const u16*)(page + scale_offset(place, channel)) : 0u};
    }

    // The same in global memory that will not be read again, so that caches evict it first. Each load is some places
    // and some groups of channels past the cursor, and so costs no register for its address.
    struct Cursor {
        const u8* codes;
        const u8* scales;

        DEVICE Cursor(const u8* page, int place, int channel)
            : codes(page + code_offset(place, channel)), scales(page + scale_offset(place, channel)) {
            asm("" : "+l"(codes));  // or the compiler takes the sums apart again
            asm("" : "+l"(scales));
        }
        DEVICE uint4 load(int places, int channels, bool live) const {
            const u8* from = codes + code_offset(places, channels);
            if (!QUANTIZED) return live ? __ldcs((const uint4*)from) : uint4{};
            const uint2 bytes = live ? __ldcs((const uint2*)from) : uint2{};
            const u16* scale = (const u16*)(scales + scale_offset(places, channels) - SCALES);
            return {bytes.x, bytes.y, SCALED && live ? __ldca(scale) : 0u};
        }
    };

    static DEVICE uint4 pairs(uint4 loaded) {
        if (!QUANTIZED) return loaded;
        if (!SCALED) return make_words([&](int p) { return Fp8Cache::decode_pair(word(loaded, p / 2), p % 2); });
        return make_words(
            [&](int p) { return hmul2(byte_pair(word(loaded, p / 2), p % 2, 128), broadcast_half(loaded.z, 0)); });
    }

    // A whole warp stores 32 channels of one head, of which lane i has channel 32 * group + i, or 0 past the head's
    // end.
    static DEVICE void store_group(u8* page, int place, int group, float value) {
        const int channel = 32 * group + lane();
        u8* entry = page + place * PITCH;
        if constexpr (SCALED) {
            const u32 magnitude = __float_as_uint(value) & 0x7fffffff;  // as an integer, NaN is the largest
            u16 scale = Fp16::narrow(__uint_as_float(__reduce_max_sync(FULL_MASK, magnitude)) / 127);
            int code = __float2int_rn(value / (scale ? Fp16::widen(scale) : 1));
            entry[channel] = 128 + max(-127, min(code, 127));
            if (lane() == 0) *(u16*)(page + scale_offset(place, channel)) = scale;
        } else if (channel < HEAD_SIZE) {
            if (QUANTIZED)
                entry[channel] = Fp8Cache::encode(value);
            else
                ((u16*)entry)[channel] = C::narrow(value);
        }
    }
};

template <class C, int HEAD_SIZE, int VALUE_SIZE>
using KeysAndValues = KvCache<C, HEAD_SIZE, 2, PAGE, VALUE_SIZE>;
