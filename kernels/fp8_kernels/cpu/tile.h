/* The GEMM's inner loop: R rows of activations against P panels of weights.
 *
 * A panel holds PANEL weight rows side by side, so each lane sums one output from the first
 * column to the last. FP8 and bfloat16 panels are [K/2][PANEL][2]; the others are [K][PANEL].
 * A tile of activations is [K / chunk][TILE_ROWS][64 bytes], which makes row offsets constants. */
#pragma once
#include "core.h"

#define TILE_ROWS (REGISTERS * 3 / 8) /* two sums each, with a quarter of the registers to spare */

/* Two more ways to read a panel, for the bfloat16 dot product. Every FP8 value is exact in
 * bfloat16 and every product is exact in float32, at twice the rate of float32 FMA. */
enum { DOT_FP8 = FP8 + 1, DOT_WIDENED };

INLINE int is_dot(int kind) { return kind >= DOT_FP8; }
INLINE i64 element_bytes(int kind) { return kind == F32 ? 4 : kind == FP8 || kind == DOT_FP8 ? 1 : 2; }

#if defined(ISA_AVX512) || defined(ISA_AVX2) || defined(ISA_NEON)
#define HAS_HALVES
#define FP8_WIDEN_GAIN HALF_GAIN
typedef int16_t vs16 __attribute__((vector_size(4 * LANES)));
typedef uint16_t vw16 __attribute__((vector_size(4 * LANES)));

INLINE void widen_halves(vs16 halves, vf out[2]) {
#if defined(ISA_AVX512)
    out[0] = _mm512_cvtph_ps(_mm512_castsi512_si256((__m512i)halves));
    out[1] = _mm512_cvtph_ps(_mm512_extracti64x4_epi64((__m512i)halves, 1));
#elif defined(ISA_AVX2)
    out[0] = _mm256_cvtph_ps(_mm256_castsi256_si128((__m256i)halves));
    out[1] = _mm256_cvtph_ps(_mm256_extracti128_si256((__m256i)halves, 1));
#else
    out[0] = vcvt_f32_f16(vget_low_f16((float16x8_t)halves)), out[1] = vcvt_high_f32_f16((float16x8_t)halves);
#endif
}
#else
#define FP8_WIDEN_GAIN 1.0f
#endif

/* Column `odd` of the pair of columns at `pair`, as two float32 vectors. */
INLINE void load_column(int kind, const char *pair, int odd, vf out[2]) {
    if (kind == F32 || kind == BF16) {
        UNROLL for (int v = 0; v < 2; v++) {
            vf raw = load(pair + (kind == F32 ? 2 * odd + v : v) * sizeof(vf));
            out[v] = kind == F32 ? raw : (vf)(odd ? (vu)raw & 0xFFFF0000 : (vu)raw << 16);
        }
        return;
    }
#if defined(ISA_AVX2)
    if (kind == F16) {
        const __m128i *halves = (const __m128i *)pair + 2 * odd;
        UNROLL for (int v = 0; v < 2; v++) __asm__("vcvtph2ps %1, %0" : "=x"(out[v]) : "m"(halves[v]));
        return;
    }
#endif
#if defined(HAS_HALVES)
    if (kind == F16) return widen_halves((vs16)load(pair + odd * sizeof(vf)), out);
    vw16 codes = (vw16)load(pair);
    widen_halves((vs16)(odd ? codes : codes << 8) >> 1 & HALF_BITS, out);
#else
    UNROLL for (int v = 0; v < 2; v++) {
        vu16 raw;
        memcpy(&raw, pair + (kind == F16 ? 2 * odd + v : v) * sizeof raw, sizeof raw);
        if (kind == FP8) out[v] = decode_fp8(__builtin_convertvector(raw, vu) >> 8 * odd);
        else for (int i = 0; i < LANES; i++) out[v][i] = half_to_float(raw[i]);
    }
#endif
}

#if defined(ISA_BF16)
/* The low and high byte of each non-negative code's bfloat16. */
static _Alignas(64) uint8_t bf16_bytes[2][128];

__attribute__((constructor)) static void fill_bf16_bytes(void) {
    for (int first = 0; first < 128; first += LANES) {
        vu bits = (vu)decode_fp8((vu)lane_index() + first);
        for (int i = 0; i < LANES; i++) {
            bf16_bytes[0][first + i] = bits[i] >> 16;
            bf16_bytes[1][first + i] = bits[i] >> 24;
        }
    }
}

/* A pair of columns as bfloat16. The unpacking interleaves the rows in fours: see `untangle`. */
INLINE void load_bf16_pairs(int kind, const char *pair, vf out[2]) {
    if (kind == DOT_WIDENED) {
        out[0] = load(pair), out[1] = load(pair + sizeof(vf));
        return;
    }
    const __m512i *table = (const __m512i *)bf16_bytes;
    __m512i codes = _mm512_loadu_si512(pair);
    __m512i low = _mm512_permutex2var_epi8(table[0], codes, table[1]);
    __m512i high = _mm512_permutex2var_epi8(table[2], codes, table[3]);
    high = _mm512_ternarylogic_epi32(high, codes, _mm512_set1_epi8(-128), 0xF8); /* | sign */
    out[0] = (vf)_mm512_unpacklo_epi8(low, high), out[1] = (vf)_mm512_unpackhi_epi8(low, high);
}

INLINE void untangle(vf sums[2]) {
    vi first = {0, 1, 2, 3, 16, 17, 18, 19, 4, 5, 6, 7, 20, 21, 22, 23};
    vf low = _mm512_permutex2var_ps(sums[0], (__m512i)first, sums[1]);
    sums[1] = _mm512_permutex2var_ps(sums[0], (__m512i)(first + 8), sums[1]);
    sums[0] = low;
}
#endif

typedef struct {
    const char *x, *panels;
    i64 panel_bytes;   /* from one of the P panels to the next */
    const char *ahead; /* prefetched in step with `panels` */
    i64 first, last;   /* columns; both are even */
    char *halves;      /* if set, a lone FP8 panel is left here as an F16 one */
} Tile;

/* Zen converts halves from memory at twice the rate that it does from a register, and needs no shuffle for it.
 * So with AVX2 a chunk of codes is first stored as halves, and then read back. */
#if defined(ISA_AVX2)
#define STORES_HALVES 1

/* Zen converts them on other ports than it multiplies on, so a panel of halves beats one of floats at any height. */
INLINE int reads_halves_freely(void) { return __builtin_cpu_is("amd"); }

/* Bytes from..to of P panels. Returns the end of what it wrote. */
INLINE vs16 *store_halves(int P, const Tile *t, uint64_t from, uint64_t to, vs16 *out) {
    static const volatile int16_t constants[] = {HALF_BITS, 128}; /* read each time, to keep no register from the sums */
    const vs16 bits = (vs16){0} + constants[0], shift = (vs16){0} + constants[1];
    for (uint64_t at = from; at < to; at += sizeof(vf))
        UNROLL for (int p = 0; p < P; p++) {
            PREFETCH(t->ahead + p * t->panel_bytes + at);
            const vs16 codes = (vs16)load(t->panels + p * t->panel_bytes + at);
            *out++ = (vs16)_mm256_maddubs_epi16((__m256i)shift, (__m256i)codes) & bits; /* the low byte, shifted */
            *out++ = codes >> 1 & bits;
        }
    return out;
}
#else
#define STORES_HALVES 0
INLINE int reads_halves_freely(void) { return 0; }
#endif

/* A pair of columns: rows `x` against the panel at `pair`, into every P-th of `acc`. */
INLINE void multiply_pair(int kind, int R, int P, const float *x, const char *pair, vf (*acc)[2]) {
    vf w[2];
#if defined(ISA_BF16)
    if (is_dot(kind)) {
        load_bf16_pairs(kind, pair, w);
        UNROLL for (int r = 0; r < R; r++) {
            __m512bh both = (__m512bh)_mm512_set1_ps(x[16 * r]);
            UNROLL for (int v = 0; v < 2; v++) acc[r * P][v] = _mm512_dpbf16_ps(acc[r * P][v], (__m512bh)w[v], both);
        }
        return;
    }
#endif
    UNROLL for (int odd = 0; odd < 2; odd++) {
        load_column(kind, pair, odd, w);
        UNROLL for (int r = 0; r < R; r++)
            UNROLL for (int v = 0; v < 2; v++) accumulate(&acc[r * P][v], w[v], splat(x[16 * r + odd]));
    }
}

/* sums[r * P + p] is row r against panel p. */
INLINE void multiply_tile(int kind, int R, int P, const Tile *t, vf (*sums)[2]) {
    vf acc[TILE_ROWS][2];
    UNROLL for (int i = 0; i < R * P; i++) acc[i][0] = acc[i][1] = splat(0);
    const i64 stride = PANEL * element_bytes(kind), chunk = is_dot(kind) ? 32 : 16;
    const Tile tile = *t; /* a copy, which no store can change */
    for (uint64_t k = tile.first, end; k < (uint64_t)tile.last; k = end) {
        end = MIN(k / chunk * chunk + chunk, (uint64_t)tile.last);
        const float *x = (const float *)(tile.x + k / chunk * TILE_ROWS * 64 + k % chunk * (64 / chunk));
#if STORES_HALVES
        if (kind == FP8) {
            vs16 own[16 * 4], *halves = P == 1 && tile.halves ? (vs16 *)tile.halves + k : own;
            if (R == 1 && end - k == 16) { /* with one row, counting costs as much as summing: unroll a whole chunk */
                store_halves(P, &tile, k * stride, (k + 16) * stride, halves);
                UNROLL for (int i = 0; i < 8 * P; i++) multiply_pair(F16, R, P, x + i / P * 2, (const char *)(halves + 2 * i), acc + i % P);
                continue;
            }
            const vs16 *to = store_halves(P, &tile, k * stride, end * stride, halves);
            for (const vs16 *from = halves; from < to; from += 2 * P, x += 2)
                UNROLL for (int p = 0; p < P; p++) multiply_pair(F16, R, P, x, (const char *)(from + 2 * p), acc + p);
            continue;
        }
#endif
        for (uint64_t at = k * stride; at < end * stride; at += 2 * stride, x += 32 / chunk)
            UNROLL for (int p = 0; p < P; p++) {
                const i64 offset = p * tile.panel_bytes + at;
                UNROLL for (int line = 0; line < 2 * stride; line += 64) PREFETCH(tile.ahead + offset + line);
                multiply_pair(kind, R, P, x, tile.panels + offset, acc + p);
            }
    }
    UNROLL for (int i = 0; i < R * P; i++) {
        sums[i][0] = acc[i][0], sums[i][1] = acc[i][1];
#if defined(ISA_BF16)
        if (is_dot(kind)) untangle(sums[i]);
#endif
    }
}

INLINE void multiply_shape(int kind, int rows, int panels, const Tile *t, vf (*sums)[2]) {
#define SHAPE(R, P) case R * 16 + P: return multiply_tile(kind, R, P, t, sums);
    switch (rows * 16 + panels) {
        SHAPE(1, 1) SHAPE(2, 1) SHAPE(3, 1) SHAPE(4, 1) SHAPE(5, 1) SHAPE(6, 1)
        SHAPE(1, 2) SHAPE(2, 2) SHAPE(1, 3) SHAPE(1, 4)
#if TILE_ROWS == 12
        SHAPE(2, 3) SHAPE(2, 4) SHAPE(3, 2) SHAPE(3, 3) SHAPE(4, 2) SHAPE(5, 2)
        SHAPE(7, 1) SHAPE(8, 1) SHAPE(9, 1) SHAPE(10, 1) SHAPE(11, 1) SHAPE(12, 1)
#endif
    }
}

/* Few rows take several panels at once: that keeps more sums, and more streams from memory, in flight. */
INLINE i64 panels_at_once(i64 rows) {
    if (TILE_ROWS == 12) return rows <= 2 ? 4 : rows == 3 ? 3 : rows <= 5 ? 2 : 1;
    return rows == 1 ? 4 : rows == 2 ? 2 : 1;
}

static void multiply(int kind, int rows, int panels, const Tile *t, vf (*sums)[2]) {
#define KIND(K) case K: return multiply_shape(K, rows, panels, t, sums);
    switch (kind) {
        KIND(F32) KIND(BF16) KIND(F16) KIND(FP8)
#if defined(ISA_BF16)
        KIND(DOT_FP8) KIND(DOT_WIDENED)
#endif
    }
}
