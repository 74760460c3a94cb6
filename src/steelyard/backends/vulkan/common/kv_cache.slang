// The paged KV cache: [page][head][keys, then values], and each of those planes is [octet of channels][place in page].
// So neighbouring threads read neighbouring tokens. Unwritten places may hold NaN.
// In int8 a head is padded to groups of 32 channels, and [group][place] F16 scales follow the codes.
// In FP8 a value is its E4M3 byte, with no scale.
// KEY_SIZE, VALUE_SIZE and one of CACHE_F16, CACHE_BF16, CACHE_INT8 and CACHE_FP8 are macros.
#pragma once
#include "common/primitives.slang"

static const uint KEY_OCTETS = KEY_SIZE / 8;
static const uint VALUE_OCTETS = VALUE_SIZE / 8;

// Eight neighbouring channels.
struct Octet {
    float4 low, high;

    uint4 halves() {
        return uint4(bit_cast<uint>(half2(low.xy)), bit_cast<uint>(half2(low.zw)), bit_cast<uint>(half2(high.xy)),
                     bit_cast<uint>(half2(high.zw)));
    }
};

float4 from_halves(uint2 words) { return float4(float2(bit_cast<half2>(words.x)), float2(bit_cast<half2>(words.y))); }

uint4 bytes_of(uint word) { return uint4(word, word >> 8, word >> 16, word >> 24) & 0xff; }
uint word_of(uint4 bytes) { return bytes.x | bytes.y << 8 | bytes.z << 16 | bytes.w << 24; }

// A `Held` octet is as it was loaded, so that many loads can be under way before the first is decoded.
#if defined(CACHE_F16) || defined(CACHE_BF16)
uint plane_bytes(uint size) { return 2 * PAGE * size; }

struct Held {
    uint4 words;

    __init(uint8_t* plane, uint size, uint octet, uint place) {
        words = loadAligned<16>((uint4*)plane + (octet * PAGE + place));
    }
#ifdef CACHE_F16
    Octet values() { return { from_halves(words.xy), from_halves(words.zw) }; }
    uint4 halves() { return words; }
#else
    static float4 widened(uint2 pairs) {
        return asfloat(uint4(pairs.x << 16, pairs.x & 0xffff0000, pairs.y << 16, pairs.y & 0xffff0000));
    }
    Octet values() { return { widened(words.xy), widened(words.zw) }; }
#endif
};

uint2 to_bf16(float4 x) { return uint2(to_bf16(x.x) | to_bf16(x.y) << 16, to_bf16(x.z) | to_bf16(x.w) << 16); }

void store_octet(uint8_t* plane, uint size, uint octet, uint place, Octet values, float peak) {
#ifdef CACHE_F16
    const uint4 words = values.halves();
#else
    const uint4 words = uint4(to_bf16(values.low), to_bf16(values.high));
#endif
    storeAligned<16>((uint4*)plane + (octet * PAGE + place), words);
}

#else
#ifdef CACHE_INT8
uint groups_of(uint size) { return (size + 31) / 32; }
uint plane_bytes(uint size) { return 34 * PAGE * groups_of(size); }
half* scale_of(uint8_t* plane, uint size, uint octet, uint place) {
    return (half*)(plane + 32 * PAGE * groups_of(size)) + (octet / 4 * PAGE + place);
}

float4 decoded(uint codes) { return float4(bytes_of(codes)) - 128; }
uint encoded(float4 values) { return word_of(uint4(clamp(round(values), -127, 127) + 128)); }
#else
uint plane_bytes(uint size) { return PAGE * size; }

// Moved into a half's fields, a code is 256 times too small. Only NaN's carries into the exponent's top bit.
float4 decoded(uint codes) {
    const uint4 bytes = bytes_of(codes);
    const uint4 magnitudes = (bytes & 0x7f) << 7;
    return 256 * f16tof32((bytes & 0x80) << 8 | magnitudes | magnitudes + 0x80 & 0x4000);
}

// Rounds to nearest even. A value that would round past 448 becomes NaN.
uint encoded(float4 values) {
    const uint4 bits = asuint(values) & 0x7fffffff;
    const uint4 normal = bits - ((127 - 7) << 23) + 0x7ffff + (bits >> 20 & 1) >> 20;
    const uint4 subnormal = asuint(abs(values) + 16384) & 15;  // next to 2^14, the last bit is 2^-9
    return word_of(select(bits < (127 - 6) << 23, subnormal, min(normal, 127)) | asuint(values) >> 24 & 0x80);
}
#endif

struct Held {
    uint2 codes;
    half scale;

    __init(uint8_t* plane, uint size, uint octet, uint place) {
        codes = loadAligned<8>((uint2*)plane + (octet * PAGE + place));
#ifdef CACHE_INT8
        scale = *scale_of(plane, size, octet, place);
#else
        scale = 1;
#endif
    }
    Octet values() { return { decoded(codes.x) * float(scale), decoded(codes.y) * float(scale) }; }
    uint4 halves() { return values().halves(); }
};

// `peak` is the largest magnitude in the octet's group.
void store_octet(uint8_t* plane, uint size, uint octet, uint place, Octet values, float peak) {
    float divisor = 1;
#ifdef CACHE_INT8
    const uint16_t scale = bit_cast<uint16_t>(half(peak / 127));
    if (scale != 0) divisor = f16tof32(uint(scale));
    if (octet % 4 == 0) *(uint16_t*)scale_of(plane, size, octet, place) = scale;
#endif
    const uint2 codes = uint2(encoded(values.low / divisor), encoded(values.high / divisor));
    storeAligned<8>((uint2*)plane + (octet * PAGE + place), codes);
}
#endif

// One head's part of a page.
struct Page {
    uint8_t* keys;

    property uint8_t* values {
        get { return keys + plane_bytes(KEY_SIZE); }
    }
    Held key(uint octet, uint place) { return Held(keys, KEY_SIZE, octet, place); }
    Held value(uint octet, uint place) { return Held(values, VALUE_SIZE, octet, place); }
};

extension KvCacheView {
    int* block_table(StepView step, RowEntry row) {
        if (rolls != 0) return step.words + step.spans[row.span].window_table;
        return step.words + row.block_table;
    }

    Page page(uint number, uint head) {
        return { data + uint64_t(number * heads + head) * (plane_bytes(KEY_SIZE) + plane_bytes(VALUE_SIZE)) };
    }
}
