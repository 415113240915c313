/* The KV cache's elements, of any type, to and from float32. `at` counts elements. */
#pragma once
#include "core.h"

#define F16_MAX 65504.0f

INLINE i64 element_bytes(int type) { return type == F32 ? 4 : type == FP8 ? 1 : 2; }

/* As encode_bf16, and clamps: one infinity would spoil every later token. */
INLINE vu encode_f16(vf x) {
    vf size = (vf)((vu)x & 0x7FFFFFFF);
    size = choose(size > F16_MAX, splat(F16_MAX), size);
    vu bits = (vu)size;
    vu normal = ((bits + 0xFFF + (bits >> 13 & 1)) >> 13) - (112 << 10);
    vu subnormal = (vu)(size + 0.5f); /* the addition rounds to a multiple of 2^-24 */
    vu code = (vu)choose(size < 0x1p-14f, (vf)subnormal, (vf)normal) | (vu)(size != size);
    return (code & 0x7FFF) | ((vu)x >> 16 & 0x8000);
}

INLINE vf load_16_bits(int type, const char *p) {
    vu16 raw;
    memcpy(&raw, p, sizeof raw);
#if defined(ISA_AVX512)
    return type == F16 ? (vf)_mm512_cvtph_ps((__m256i)raw) : (vf)((vu)_mm512_cvtepu16_epi32((__m256i)raw) << 16);
#elif defined(ISA_AVX2)
    return type == F16 ? (vf)_mm256_cvtph_ps((__m128i)raw) : (vf)((vu)_mm256_cvtepu16_epi32((__m128i)raw) << 16);
#else
    const vu bits = __builtin_convertvector(raw, vu);
    if (type == BF16) return (vf)(bits << 16);
    const vf value = (vf)((bits & 0x8000) << 16 | (bits & 0x7FFF) << 13) * 0x1p112f;
    return choose((bits & 0x7FFF) > 0x7C00, splat(NAN), value);
#endif
}

INLINE vf load_cache(int type, const char *cache, i64 at) {
    const char *p = cache + at * element_bytes(type);
    return type == F32 ? load(p) : type == FP8 ? load_fp8((const uint8_t *)p, LANES) : load_16_bits(type, p);
}

/* Pages lie anywhere, so the processor cannot see the next one coming. */
INLINE void prefetch_cache(int type, const char *cache, i64 at) { PREFETCH(cache + at * element_bytes(type)); }

/* `scale` is for FP8 alone. */
INLINE void store_cache(int type, char *cache, i64 at, i64 stride, const float *x, i64 count, float scale) {
    if (type == F32) {
        for (i64 d = 0; d < count; d++) ((float *)cache)[at + d * stride] = x[d];
        return;
    }
    for (i64 d = 0; d < count; d += LANES) {
        const vf some = load_n(x + d, count - d);
        if (type == FP8) {
            const vu8 codes = encode_fp8(some / scale);
            for (i64 i = 0; i < MIN(LANES, count - d); i++) cache[at + (d + i) * stride] = codes[i];
        } else {
            const vu codes = type == F16 ? encode_f16(some) : encode_bf16(some);
            for (i64 i = 0; i < MIN(LANES, count - d); i++) ((uint16_t *)cache)[at + (d + i) * stride] = codes[i];
        }
    }
}
