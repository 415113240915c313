/* An output head that computes only the logits which can be among a row's highest.
 *
 * A copy of the head in 8-bit integers, half as much to read, bounds every logit from above. The head itself then
 * computes the panels whose bound reaches the highest logits found so far. Those come out bit for bit as scaled_mm
 * gives them, and the others, which are sure to be lower, as minus infinity.
 *
 * The copy holds (w - centre) / spread, column by column. Both are free choices, which keep the bounds tight. */
#include "calls.h"
#include "functions.h"
#include "tile.h"

#define LARGEST_CODE 127
#define MOST_LEADING 128 /* as in operands.py */
#define MARGIN 1e-3f     /* logits this close to the last one that counts may tie with it in a later op */
#define AHEAD 4096       /* bytes */

/* Of each row of the head. The copy is `STEP` times the codes, lies `ERROR` from the row, and is no longer than `SIZE`. */
enum { STEP, ERROR, SIZE, FACTORS };

typedef int16_t vs __attribute__((vector_size(4 * LANES)));
typedef int8_t vs8 __attribute__((vector_size(2 * LANES)));

INLINE i64 column_pairs(const Gemm *g) { return CEIL_DIV(g->columns, 2); }
INLINE i64 panel_count(const Gemm *g) { return CEIL_DIV(g->width, PANEL); }

/* Column k of a panel of the head, as the copy holds it. */
INLINE void load_centred(const PackScreen *p, const char *panel, i64 k, vf out[2]) {
    load_column(p->type, panel + (k & ~1) * PANEL * element_bytes(p->type), k % 2, out);
    UNROLL for (int v = 0; v < 2; v++) out[v] = (out[v] - p->centre[k]) * (1 / p->spread[k]);
}

/* The codes lie as a panel of FP8 does. */
void pack_screen(const PackScreen *p, Team team) {
    const i64 columns = (p->columns + 1) & ~1;
    float centre_squares = 0;
    for (i64 k = 0; k < columns; k++) centre_squares += p->centre[k] / p->spread[k] * (p->centre[k] / p->spread[k]);
    FOR_SHARE(panel, CEIL_DIV(p->width, PANEL), team) {
        const char *weights = p->weight + panel * columns * PANEL * element_bytes(p->type);
        vf w[2], step[2] = {0}, errors[2] = {0}, squares[2] = {0};
        for (i64 k = 0; k < columns; k++) {
            load_centred(p, weights, k, w);
            UNROLL for (int v = 0; v < 2; v++) step[v] = vmax(step[v], vabs(w[v]));
        }
        UNROLL for (int v = 0; v < 2; v++) step[v] = vmax(step[v], splat(MIN_AMAX)) / LARGEST_CODE;
        for (i64 k = 0; k < columns; k += 2) {
            vu both[2] = {0};
            UNROLL for (int odd = 0; odd < 2; odd++) {
                load_centred(p, weights, k + odd, w);
                UNROLL for (int v = 0; v < 2; v++) {
                    const vf shifted = w[v] / step[v] + 0x1.8p23f; /* the code, in the low mantissa bits */
                    const vf error = w[v] - (shifted - 0x1.8p23f) * step[v];
                    both[v] |= ((vu)shifted & 0xFF) << 8 * odd;
                    errors[v] += error * error;
                    squares[v] += w[v] * w[v];
                }
            }
            const vu16 codes[2] = {__builtin_convertvector(both[0], vu16), __builtin_convertvector(both[1], vu16)};
            memcpy(p->codes + (panel * columns + k) * PANEL, codes, sizeof codes);
        }
        UNROLL for (int v = 0; v < 2; v++) {
            float *factors = p->factors + panel * FACTORS * PANEL + v * LANES;
            store(factors + STEP * PANEL, step[v]);
            store(factors + ERROR * PANEL, vsqrt(errors[v]));
            store(factors + SIZE * PANEL, vsqrt(squares[v]) + vsqrt(errors[v]) + sqrtf(centre_squares));
        }
    }
}

/* A row of x * spread in 16-bit integers. */
typedef struct {
    float step, norm;
    float error;  /* the norm of what rounding took, and the allowance for float32's own rounding */
    float offset; /* x . centre */
} Rounded;

static Rounded round_row(const Screen *s, const float *x, int16_t *out) {
    const i64 n = s->gemm.columns;
    vf sum = splat(0), squares = splat(0), offset = splat(0), largest = splat(MIN_AMAX);
    for (i64 k = 0; k < n; k += LANES) {
        const vf given = load_n(x + k, n - k), size = vabs(given * load_n(s->spread + k, n - k));
        sum += size;
        squares += size * size;
        offset += given * load_n(s->centre + k, n - k);
        largest = vmax(largest, size);
    }
    const float step = MAX(highest_lane(largest) / 32000, sum_lanes(sum) * 0x1p-23f); /* no sum of products leaves 32 bits */
    for (i64 k = 0; k < n; k += LANES) {
        const vf shifted = load_n(x + k, n - k) * load_n(s->spread + k, n - k) / step + 0x1.8p23f;
        const vu16 codes = __builtin_convertvector((vu)shifted, vu16);
        memcpy(out + k, &codes, sizeof codes);
    }
    /* n sums in float32 stray by less than n * 2^-24 of the norms' product: those of the head, and those here. */
    const float norm = sqrtf(sum_lanes(squares)), stray = (n + 16) * 0x1p-22f;
    return (Rounded){step, norm, 0.51f * step * sqrtf(n) + stray * norm, sum_lanes(offset)};
}

INLINE vs load_codes(const char *p) {
#if defined(ISA_AVX512)
    return (vs)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)p));
#elif defined(ISA_AVX2)
    return (vs)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)p));
#else
    vs8 codes;
    memcpy(&codes, p, sizeof codes);
    return __builtin_convertvector(codes, vs);
#endif
}

/* Each lane adds the products of its two halves. The assembly works in place, or GCC spills the sums. */
INLINE void add_products(vi *sum, vs a, vs b) {
#if defined(ISA_BF16)
    __asm__("vpdpwssd %2, %1, %0" : "+v"(*sum) : "v"(a), "v"(b));
#elif defined(ISA_AVX512) || defined(ISA_AVX2)
    vi products;
    __asm__ volatile("vpmaddwd %3, %2, %1\n vpaddd %1, %0, %0" : "+v"(*sum), "=&v"(products) : "v"(a), "v"(b));
#elif defined(ISA_NEON)
    *sum += vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
#else
    *sum += ((vi)((vu)a << 16) >> 16) * ((vi)((vu)b << 16) >> 16) + ((vi)a >> 16) * ((vi)b >> 16);
#endif
}

#define ROWS (REGISTERS / 4) /* at once, with two sums each */

/* R rows of x, `pitch` pairs apart, against a panel of codes. It prefetches in step from `ahead`. */
INLINE void sum_codes(int R, const int32_t *x, i64 pitch, const char *codes, i64 pairs, const char *ahead, i64 pace, vi (*sums)[2]) {
    vi acc[ROWS][2];
    UNROLL for (int r = 0; r < R; r++) acc[r][0] = acc[r][1] = (vi){0};
    _Pragma("GCC unroll 2") for (i64 k = 0; k < pairs; k++, codes += 2 * PANEL, ahead += pace) {
        PREFETCH(ahead);
        const vs w[2] = {load_codes(codes), load_codes(codes + PANEL)};
        UNROLL for (int r = 0; r < R; r++) {
            const vs both = (vs)((vi){0} + x[r * pitch + k]);
            UNROLL for (int v = 0; v < 2; v++) add_products(&acc[r][v], w[v], both);
        }
    }
    UNROLL for (int r = 0; r < R; r++) sums[r][0] = acc[r][0], sums[r][1] = acc[r][1];
}

/* The highest bound on a panel's logits. It is infinite if any is NaN. */
INLINE float panel_bound(const Screen *s, i64 panel, Rounded x, const vi sums[2]) {
    vf highest = splat(-INFINITY);
    UNROLL for (int v = 0; v < 2; v++) {
        const i64 n = panel * PANEL + v * LANES;
        const float *factors = s->factors + panel * FACTORS * PANEL + v * LANES;
        const vf estimate = __builtin_convertvector(sums[v], vf) * x.step * load(factors + STEP * PANEL) + x.offset;
        const vf sum = estimate + load(factors + ERROR * PANEL) * x.norm + load(factors + SIZE * PANEL) * x.error;
        const vf bound = fmadd(sum, load(s->gemm.scale + n), s->gemm.bias ? load(s->gemm.bias + n) : splat(0));
        highest = vmax(highest, choose(bound == bound, bound, splat(INFINITY)));
    }
    return highest_lane(highest);
}

#define PANELS_IN_A_TASK 32

/* Fills `bounds`, or computes every logit if all are wanted. */
void bound_logits(const Screen *s, Team team) {
    const Gemm *g = &s->gemm;
    if (!*s->leading) return scaled_mm(g, team);
    const i64 rows = g->pairs, pairs = column_pairs(g), panels = panel_count(g), tiles = CEIL_DIV(rows, ROWS);
    const i64 pitch = (CEIL_DIV(pairs, 16) | 1) * 16, panel_bytes = pairs * 2 * PANEL; /* odd, to spread over L1's sets */
    int32_t *x = scratch(rows * (4 * pitch + sizeof(Rounded)));
    if (!x) return;
    Rounded *rounded = (Rounded *)(x + rows * pitch);
    for (i64 r = 0; r < rows; r++) rounded[r] = round_row(s, (const float *)(g->x + r * g->x_stride), (int16_t *)(x + r * pitch));

    for (i64 task = team.rank; task * PANELS_IN_A_TASK < panels; task = claim_task(team))
        for (i64 panel = task * PANELS_IN_A_TASK; panel < MIN((task + 1) * PANELS_IN_A_TASK, panels); panel++) {
            const char *codes = s->codes + panel * panel_bytes;
            for (i64 at = 0; at < FACTORS * PANEL; at += 16) PREFETCH(s->factors + panel * FACTORS * PANEL + at);
            for (i64 at = 0; at < PANEL; at += 16) PREFETCH(g->scale + panel * PANEL + at);
            for (i64 tile = 0; tile < tiles; tile++) {
                const i64 first = rows * tile / tiles, count = rows * (tile + 1) / tiles - first;
                /* Several tiles share out the fetching of the next panel, so that memory works while they do. */
                const char *ahead = tiles > 1 ? codes + panel_bytes + panel_bytes * tile / tiles : codes + AHEAD;
                vi sums[ROWS][2];
#define HEIGHT(R) case R: sum_codes(R, x + first * pitch, pitch, codes, pairs, ahead, CEIL_DIV(2 * PANEL, tiles), sums); break;
                switch (count) {
                    HEIGHT(1) HEIGHT(2) HEIGHT(3) HEIGHT(4)
#if ROWS == 8
                    HEIGHT(5) HEIGHT(6) HEIGHT(7) HEIGHT(8)
#endif
                }
                for (i64 r = 0; r < count; r++) s->bounds[(first + r) * panels + panel] = panel_bound(s, panel, rounded[first + r], sums[r]);
            }
        }
}

/* The highest values so far, in falling order. */
typedef struct {
    i64 count;
    float values[MOST_LEADING];
} Leaders;

INLINE Leaders no_leaders(i64 count) {
    Leaders leaders = {count};
    for (i64 i = 0; i < count; i++) leaders.values[i] = -INFINITY;
    return leaders;
}

INLINE float last_of(const Leaders *leaders) { return leaders->values[leaders->count - 1]; }

INLINE void offer(Leaders *leaders, float value) {
    if (!(value > last_of(leaders))) return;
    i64 at = leaders->count - 1;
    for (; at && leaders->values[at - 1] < value; at--) leaders->values[at] = leaders->values[at - 1];
    leaders->values[at] = value;
}

static void compute_panel(const Gemm *whole, i64 row, i64 panel, Leaders *leaders) {
    Gemm g = *whole;
    g.x += row * g.x_stride;
    g.weight += panel * column_pairs(whole) * 2 * PANEL * element_bytes(g.type);
    g.scale += panel * PANEL;
    g.bias = g.bias ? g.bias + panel * PANEL : NULL;
    g.out += row * g.width + panel * PANEL;
    g.width = MIN(PANEL, g.width - panel * PANEL);
    g.pairs = 1;
    scaled_mm(&g, (Team){.size = 1});
    for (i64 i = 0; i < g.width; i++) offer(leaders, g.out[i]);
}

/* The panels with the highest bounds come first, since their logits rule out most of the others. */
void settle_logits(const Screen *s, Team team) {
    if (!*s->leading) return;
    const Gemm *g = &s->gemm;
    const i64 panels = panel_count(g), count = MIN(MAX(*s->leading, 1), MOST_LEADING);
    for (i64 row = team.rank; row < g->pairs; row = claim_task(team)) {
        const float *bounds = s->bounds + row * panels;
        Leaders best_bounds = no_leaders(count), logits = no_leaders(count);
        for (i64 n = 0; n < g->width; n += LANES) store_n(g->out + row * g->width + n, splat(-INFINITY), g->width - n);
        for (i64 panel = 0; panel < panels; panel++) offer(&best_bounds, bounds[panel]);
        for (i64 panel = 0; panel < panels; panel++)
            if (bounds[panel] >= last_of(&best_bounds)) compute_panel(g, row, panel, &logits);
        for (i64 panel = 0; panel < panels; panel++) {
            /* Beyond the ceiling, a cap makes logits equal that differ. So the last counts as no more than that. */
            const float last = last_of(&logits), least = last < -s->ceiling ? -INFINITY : MIN(last, s->ceiling) - MARGIN;
            if (bounds[panel] < last_of(&best_bounds) && bounds[panel] >= least) compute_panel(g, row, panel, &logits);
        }
    }
}
