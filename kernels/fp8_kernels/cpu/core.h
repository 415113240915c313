/* Shared by every op: vectors, FP8 conversion and the thread team.
 *
 * The sources are compiled once per instruction set. No sum's order depends on the row count or
 * the thread count, and the compiler may not fuse or reorder arithmetic, so a row's result is
 * bit-identical in any batch. */
#pragma once
#include <math.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

#if defined(ISA_AVX512) /* and with ISA_BF16, the bfloat16 dot product */
#include <immintrin.h>
#define LANES 16
#define REGISTERS 32
#elif defined(ISA_AVX2)
#include <immintrin.h>
#define LANES 8
#define REGISTERS 16
#elif defined(__aarch64__) /* every such processor has NEON, so the portable build uses it */
#include <arm_neon.h>
#define ISA_NEON
#define LANES 4
#define REGISTERS 32
#else
#define LANES 4
#define REGISTERS 16
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")
#define PREFETCH(p) __builtin_prefetch(p, 0, 2) /* into L2, which has more requests in flight than L1 */
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define FP8_MAX 448.0f
#define HALF_BITS ((int16_t)0xBF80) /* an FP8 code's bits, moved to these of a half, */
#define HALF_GAIN 256.0f            /* give its value over this, subnormals included */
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
    _Atomic i64 *claimed; /* how many tasks of this op have been handed out */
} Team;

/* A thread starts on the task of its rank, and then claims the next that is free. Cores are seldom equally fast:
 * some are efficiency cores, and some are shared. */
INLINE i64 claim_task(Team team) { return team.size + atomic_fetch_add_explicit(team.claimed, 1, memory_order_relaxed); }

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

INLINE vi lane_index(void) {
    vi index = {0};
    UNROLL for (int i = 0; i < LANES; i++) index[i] = i;
    return index;
}

/* The first min(n, LANES) lanes; the others load as zero. */
INLINE vf load_n(const float *p, i64 n) {
    if (n >= LANES) return load(p);
#if defined(ISA_AVX512)
    return _mm512_maskz_loadu_ps((1u << n) - 1, p);
#elif defined(ISA_AVX2)
    return _mm256_maskload_ps(p, (__m256i)(lane_index() < (int32_t)n));
#else
    float lanes[LANES] = {0};
    memcpy(lanes, p, 4 * n);
    return load(lanes);
#endif
}

INLINE void store_n(float *p, vf v, i64 n) {
    if (n >= LANES) return store(p, v);
#if defined(ISA_AVX512)
    _mm512_mask_storeu_ps(p, (1u << n) - 1, v);
#elif defined(ISA_AVX2)
    _mm256_maskstore_ps(p, (__m256i)(lane_index() < (int32_t)n), v);
#else
    float lanes[LANES];
    store(lanes, v);
    memcpy(p, lanes, 4 * n);
#endif
}

INLINE vf fmadd(vf a, vf b, vf c) {
#if defined(ISA_AVX512)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(ISA_AVX2)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(ISA_NEON)
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

/* For inner loops that fill every register. */
INLINE void accumulate(vf *sum, vf w, vf x) {
#if defined(ISA_AVX2) /* in place and in this order, or GCC spills the sums */
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(*sum) : "x"(w), "x"(x));
#elif defined(ISA_NEON)
    __asm__ volatile("fmla %0.4s, %1.4s, %2.4s" : "+w"(*sum) : "w"(w), "w"(x));
#else
    *sum = fmadd(w, x, *sum);
#endif
}

INLINE float sum_lanes(vf v) {
    float sum = 0;
    UNROLL for (int i = 0; i < LANES; i++) sum += v[i];
    return sum;
}

INLINE float highest_lane(vf v) {
    float top = v[0];
    UNROLL for (int i = 1; i < LANES; i++) top = MAX(top, v[i]);
    return top;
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

/* The low byte of each lane. GCC would take them one by one. */
INLINE vu8 narrow(vu bytes) {
#if defined(ISA_AVX2)
    __m128i words = _mm_packus_epi32(_mm256_castsi256_si128((__m256i)bytes), _mm256_extracti128_si256((__m256i)bytes, 1));
    return (vu8)_mm_cvtsi128_si64(_mm_packus_epi16(words, words));
#elif defined(ISA_NEON)
    return (vu8)vget_lane_u32((uint32x2_t)vqtbl1_u8((uint8x16_t)bytes, (uint8x8_t){0, 4, 8, 12}), 0);
#else
    return __builtin_convertvector(bytes, vu8);
#endif
}

/* Clamps to +-448 and rounds to nearest even. */
INLINE vu8 encode_fp8(vf x) {
    vf size = (vf)((vu)x & 0x7FFFFFFF);
    size = choose(size > FP8_MAX, splat(FP8_MAX), size);
    vu bits = (vu)size;
    vu normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3);
    vu subnormal = (vu)(size + 0x1p14f); /* the addition rounds to a multiple of 2^-9 */
    vu code = (vu)choose(size < 0x1p-6f, (vf)subnormal, (vf)normal) | (vu)(size != size);
    return narrow((code & 0x7F) | ((vu)x >> 24 & 0x80));
}

/* Rounds to nearest even, into the low half of each lane. */
INLINE vu encode_bf16(vf x) { return (((vu)x + 0x7FFF + ((vu)x >> 16 & 1)) >> 16 | (vu)(x != x)) & 0xFFFF; }

INLINE vf load_fp8(const uint8_t *p, i64 n) {
    vu8 codes = {0};
    if (n >= LANES) memcpy(&codes, p, LANES);
    else memcpy(&codes, p, n);
#if defined(ISA_AVX512)
    return decode_fp8((vu)_mm512_cvtepu8_epi32((__m128i)codes));
#elif defined(ISA_AVX2)
    __m128i halves = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_cvtsi64_si128((i64)codes)), 7) & _mm_set1_epi16(HALF_BITS);
    return _mm256_cvtph_ps(halves) * HALF_GAIN;
#elif defined(ISA_NEON)
    return decode_fp8(vmovl_u16(vget_low_u16(vmovl_u8((uint8x8_t)vdup_n_u32((uint32_t)codes)))));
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
