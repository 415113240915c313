/* Ops that work on one row at a time: quantization, norms, activations and expert routing. */
#include "calls.h"

static float absmax(const float *x, i64 n) {
    vi largest = {0}; /* compared as integers, so that NaN wins */
    for (i64 i = 0; i < n; i += LANES) {
        vi size = (vi)load_n(x + i, n - i) & 0x7FFFFFFF;
        largest = (vi)choose(size > largest, (vf)size, (vf)largest);
    }
    union { int32_t bits; float value; } best = {0};
    UNROLL for (int i = 0; i < LANES; i++) best.bits = MAX(best.bits, largest[i]);
    return best.value;
}

static void quantize_row(const Sink *s, i64 row, const float *x) {
    const i64 group = s->group ? s->group : s->width, groups = CEIL_DIV(s->width, group);
    for (i64 index = 0; index < groups; index++, x += group) {
        const i64 n = MIN(group, s->width - index * group);
        float amax = s->fixed ? 0 : absmax(x, n);
        amax = amax < MIN_AMAX ? MIN_AMAX : amax > s->limit ? s->limit : amax;
        const float scale = s->fixed ? *s->fixed : amax / FP8_MAX;
        s->scale[row * groups + index] = scale;
        uint8_t *out = (uint8_t *)s->values + row * s->width + index * group;
        for (i64 i = 0; i < n; i += LANES) {
            vu8 codes = encode_fp8(load_n(x + i, n - i) / scale);
            if (n - i >= LANES) memcpy(out + i, &codes, LANES);
            else memcpy(out + i, &codes, n - i);
        }
    }
}

/* Where to compute a row: in the result itself, unless it is still to be quantized. */
INLINE float *row_buffer(const Sink *s, i64 row) {
    return s->scale ? scratch(4 * s->width) : (float *)s->values + row * s->width;
}

void quantize(const Quantize *q, Team team) {
    FOR_SHARE(row, q->sink.rows, team) quantize_row(&q->sink, row, q->x + row * q->sink.width);
}

/* RMSNorm, or LayerNorm when there is a bias. `out` may be `x`. */
void normalise(float *out, const float *x, const float *weight, const float *bias, float eps, i64 n) {
    vf sum = splat(0), squares = splat(0);
    for (i64 i = 0; bias && i < n; i += LANES) sum += load_n(x + i, n - i);
    const float mean = sum_lanes(sum) / n;
    for (i64 i = 0; i < n; i += LANES) {
        vf centred = choose(lane_index() < (int32_t)(n - i), load_n(x + i, n - i) - mean, splat(0));
        squares = fmadd(centred, centred, squares);
    }
    const float gain = 1 / sqrtf(sum_lanes(squares) / n + eps);
    for (i64 i = 0; i < n; i += LANES) {
        vf y = (load_n(x + i, n - i) - mean) * gain * load_n(weight + i, n - i);
        store_n(out + i, bias ? y + load_n(bias + i, n - i) : y, n - i);
    }
}

void add_norm(const AddNorm *a, Team team) {
    const i64 n = a->sink.width;
    FOR_SHARE(row, a->sink.rows, team) {
        float *x = a->residual + row * n, *y = row_buffer(&a->sink, row);
        if (!y) return;
        for (i64 i = 0; a->delta && i < n; i += LANES)
            store_n(x + i, load_n(x + i, n - i) + load_n(a->delta + row * n + i, n - i), n - i);
        normalise(y, x, a->weight, a->bias, a->eps, n);
        if (a->sink.scale) quantize_row(&a->sink, row, y);
    }
}

enum { SILU, GELU_TANH, GELU, RELU }; /* as ACTIVATIONS in operands.py */

INLINE vf apply(i64 function, vf x) {
    if (function == SILU) return x / (1 + vexp(-x));
    if (function == GELU_TANH) return x / (1 + vexp(-1.5957691216f * (x + 0.044715f * x * x * x)));
    if (function == RELU) return vmax(splat(0), x);
    for (int i = 0; i < LANES; i++) x[i] *= 0.5f * (1 + erff(x[i] * 0.70710678f));
    return x;
}

void activate(const Activate *a, Team team) {
    const i64 n = a->sink.width;
    FOR_SHARE(row, a->sink.rows, team) {
        const float *x = a->x + row * n * (1 + a->gated);
        float *y = row_buffer(&a->sink, row);
        if (!y) return;
        for (i64 i = 0; i < n; i += LANES) {
            vf value = apply(a->function, load_n(x + i, n - i));
            store_n(y + i, a->gated ? value * load_n(x + n + i, n - i) : value, n - i);
        }
        if (a->sink.scale) quantize_row(&a->sink, row, y);
    }
}

void choose_experts(const Route *r, Team team) {
    char *taken = scratch(r->experts);
    FOR_SHARE(row, r->rows, team) {
        const float *logits = r->logits + row * r->experts;
        int32_t *chosen = r->chosen + row * r->top_k;
        float *weights = r->weights + row * r->top_k, total = 0;
        memset(chosen, 0, 4 * r->top_k);
        if (!taken) continue;
        memset(taken, 0, r->experts);
        for (i64 slot = 0; slot < r->top_k; slot++) {
            i64 best = -1;
            for (i64 e = 0; e < r->experts; e++)
                if (!taken[e] && (best < 0 || logits[e] > logits[best])) best = e;
            taken[chosen[slot] = best] = 1;
            total += weights[slot] = expf(logits[best] - logits[chosen[0]]);
        }
        for (i64 e = 0; !r->renormalise && e < r->experts; e++)
            if (!taken[e]) total += expf(logits[e] - logits[chosen[0]]);
        for (i64 slot = 0; slot < r->top_k; slot++) weights[slot] /= total;
    }
}

/* A stable counting sort. */
void sort_pairs(const Route *r, Team team) {
    if (team.rank) return;
    const i64 pairs = r->rows * r->top_k;
    memset(r->starts, 0, 4 * (r->experts + 1));
    for (i64 p = 0; p < pairs; p++) r->starts[r->chosen[p]]++;
    for (i64 e = 0; e < r->experts; e++) r->starts[e + 1] += r->starts[e];
    for (i64 p = pairs - 1; p >= 0; p--) r->order[--r->starts[r->chosen[p]]] = p;
}

void combine(const Combine *c, Team team) {
    FOR_SHARE(row, c->rows, team)
        for (i64 i = 0; i < c->width; i += LANES) {
            vf sum = splat(0);
            for (i64 p = row * c->top_k; p < (row + 1) * c->top_k; p++)
                sum = fmadd(load_n(c->pairs + p * c->width + i, c->width - i), splat(c->weights[p]), sum);
            store_n(c->out + row * c->width + i, sum, c->width - i);
        }
}
