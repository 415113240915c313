/* Shared by every op: vectors, FP8 conversion and the thread team.
 *
 * The sources are compiled once per instruction set. No sum's order depends on the row count or
 * the thread count, and the compiler may not fuse or reorder arithmetic, so a row's result is
 * bit-identical in any batch. */
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(ISA_AVX512)
#include <immintrin.h>
#define LANES 16
#elif defined(ISA_AVX2)
#include <immintrin.h>
#define LANES 8
#else
#define LANES 4
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define PREFETCH(p) __builtin_prefetch(p, 0, 2) /* into L2, which has more requests in flight than L1 */
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define FP8_MAX 448.0f
#define MIN_AMAX 1e-20f
#define PAGE 16           /* tokens in a cache block */
#define PANEL (2 * LANES) /* weight rows packed side by side */

typedef int64_t i64;
typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));
typedef uint16_t vu16 __attribute__((vector_size(2 * LANES)));
typedef uint8_t vu8 __attribute__((vector_size(LANES)));

enum { F32, BF16, F16, FP8 }; /* element types, numbered as in backend.py */

/* One thread's place among those that share an op. */
typedef struct {
    i64 rank, size;
} Team;

/* This thread's working memory, reused from op to op. NULL when memory has run out. */
void *scratch(i64 bytes);

/* Loops over this thread's share of 0..count. */
#define FOR_SHARE(i, count, team) \
    for (i64 i = (count) * (team).rank / (team).size; i < (count) * ((team).rank + 1) / (team).size; i++)

INLINE vf splat(float x) { return x - (vf){0}; }
INLINE vf load(const void *p) { vf v; memcpy(&v, p, sizeof v); return v; }
INLINE void store(void *p, vf v) { memcpy(p, &v, sizeof v); }
INLINE vf choose(vi mask, vf a, vf b) { return (vf)((mask & (vi)a) | (~mask & (vi)b)); }
INLINE vf vmax(vf a, vf b) { return choose(a > b, a, b); }

/* The first min(n, LANES) lanes; the others load as zero. */
INLINE vf load_n(const float *p, i64 n) {
    if (n >= LANES) return load(p);
    float lanes[LANES] = {0};
    memcpy(lanes, p, 4 * n);
    return load(lanes);
}

INLINE void store_n(float *p, vf v, i64 n) {
    float lanes[LANES];
    store(n >= LANES ? p : lanes, v);
    if (n < LANES) memcpy(p, lanes, 4 * n);
}

INLINE vf fmadd(vf a, vf b, vf c) {
#if defined(ISA_AVX512)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(ISA_AVX2)
    return _mm256_fmadd_ps(a, b, c);
#else
    return a * b + c;
#endif
}

INLINE float sum_lanes(vf v) {
    float sum = 0;
    UNROLL for (int i = 0; i < LANES; i++) sum += v[i];
    return sum;
}

INLINE vi lane_index(void) {
    vi index = {0};
    UNROLL for (int i = 0; i < LANES; i++) index[i] = i;
    return index;
}

/* e^x to about one ulp: 2^n times a Taylor series on the remainder. Zero below -87. */
INLINE vf vexp(vf x) {
    vi vanishes = x < -87.0f;
    x = choose(x > 88.0f, splat(88.0f), choose(vanishes, splat(0), x));
    vf shifted = fmadd(x, splat(1.44269504f), splat(0x1.8p23f)); /* n in the low mantissa bits */
    vf n = shifted - 0x1.8p23f;
    vf r = fmadd(n, splat(2.12194440e-4f), fmadd(n, splat(-0.693359375f), x));
    static const float terms[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    vf series = splat(1 / 5040.f);
    UNROLL for (int i = 0; i < 7; i++) series = fmadd(series, r, splat(terms[i]));
    return choose(vanishes, splat(0), series * (vf)(((vu)shifted + 127) << 23));
}

/* One code in the low byte of each lane. The two NaN codes read as +-480. */
INLINE vf decode_fp8(vu code) {
    vi magnitude = (vi)(code & 0x7F);
    vf normal = (vf)((magnitude << 20) + (120 << 23));
    vf subnormal = __builtin_convertvector(magnitude, vf) * 0x1p-9f;
    return (vf)((vu)choose(magnitude < 8, subnormal, normal) | (code & 0x80) << 24);
}

/* Clamps to +-448 and rounds to nearest even. */
INLINE vu8 encode_fp8(vf x) {
    vf size = (vf)((vu)x & 0x7FFFFFFF);
    size = choose(size > FP8_MAX, splat(FP8_MAX), size);
    vu bits = (vu)size;
    vu normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3);
    vu subnormal = (vu)(size + 0x1p14f); /* the addition rounds to a multiple of 2^-9 */
    vu code = (vu)choose(size < 0x1p-6f, (vf)subnormal, (vf)normal) | (vu)(size != size);
    return __builtin_convertvector((code & 0x7F) | ((vu)x >> 24 & 0x80), vu8);
}

INLINE vf load_fp8(const uint8_t *p, i64 n) {
    vu8 codes = {0};
    if (n >= LANES) memcpy(&codes, p, LANES);
    else memcpy(&codes, p, n);
#if defined(ISA_AVX512)
    return decode_fp8((vu)_mm512_cvtepu8_epi32((__m128i)codes));
#elif defined(ISA_AVX2)
    return decode_fp8((vu)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((i64)codes)));
#else
    return decode_fp8(__builtin_convertvector(codes, vu));
#endif
}

INLINE float half_to_float(uint16_t half) {
    uint32_t bits = (uint32_t)(half & 0x8000) << 16 | (uint32_t)(half & 0x7FFF) << 13;
    float value;
    memcpy(&value, &bits, 4);
    return value * 0x1p112f;
}

void normalise(float *out, const float *x, const float *weight, const float *bias, float eps, i64 n);
