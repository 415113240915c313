/* Ops that work on one row at a time: quantization, norms, activations and expert routing. */
#include "calls.h"
#include "functions.h"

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

void activate(const Activate *a, Team team) {
    const i64 n = a->sink.width;
    FOR_SHARE(row, a->sink.rows, team) {
        const float *x = a->x + row * n * (1 + a->gated);
        float *y = row_buffer(&a->sink, row);
        if (!y) return;
        for (i64 i = 0; i < n; i += LANES) {
            vf value = activation(a->function, load_n(x + i, n - i));
            store_n(y + i, a->gated ? value * load_n(x + n + i, n - i) : value, n - i);
        }
        if (a->sink.scale) quantize_row(&a->sink, row, y);
    }
}

/* Marks and returns the largest that is not yet taken: the first of equals, and a real one even among NaN. */
static i64 take_best(const float *x, char *taken, i64 n) {
    i64 best = -1;
    for (i64 i = 0; i < n; i++)
        if (!taken[i] && (best < 0 || x[i] > x[best])) best = i;
    taken[best] = 1;
    return best;
}

static void score_experts(const Route *r, const float *logits, float *scores) {
    const i64 n = r->experts;
    if (r->sigmoid) {
        for (i64 e = 0; e < n; e += LANES) store_n(scores + e, vsigmoid(load_n(logits + e, n - e)), n - e);
        return;
    }
    float peak = logits[0], total = 0;
    for (i64 e = 1; e < n; e++) peak = MAX(peak, logits[e]);
    for (i64 e = 0; e < n; e += LANES) store_n(scores + e, vexp(load_n(logits + e, n - e) - peak), n - e);
    for (i64 e = 0; e < n; e++) total += scores[e];
    for (i64 e = 0; e < n; e++) scores[e] /= total;
}

/* Leaves only the experts of the best groups untaken. */
static void keep_best_groups(const Route *r, const float *merits, char *taken) {
    const i64 size = r->experts / r->groups;
    float sums[r->groups];
    char kept[r->groups];
    for (i64 g = 0; g < r->groups; g++) {
        sums[g] = kept[g] = 0;
        for (i64 i = 0; i < r->group_top; i++) sums[g] += merits[g * size + take_best(merits + g * size, taken + g * size, size)];
    }
    for (i64 i = 0; i < r->top_groups; i++) take_best(sums, kept, r->groups);
    for (i64 g = 0; g < r->groups; g++) memset(taken + g * size, !kept[g], size);
}

void choose_experts(const Route *r, Team team) {
    float *scores = scratch((4 + 4 + 1) * r->experts);
    FOR_SHARE(row, r->rows, team) {
        const float *logits = r->logits + row * r->experts;
        int32_t *chosen = r->chosen + row * r->top_k;
        float *weights = r->weights + row * r->top_k, total = 0;
        memset(chosen, 0, 4 * r->top_k);
        if (!scores) continue;
        float *biased = scores + r->experts;
        char *taken = memset(biased + r->experts, 0, r->experts);
        score_experts(r, logits, scores);
        for (i64 e = 0; e < r->experts; e++) biased[e] = r->bias ? scores[e] + r->bias[e] : scores[e];
        if (r->groups > 1) keep_best_groups(r, biased, taken);
        for (i64 slot = 0; slot < r->top_k; slot++) {
            chosen[slot] = take_best(r->bias ? biased : logits, taken, r->experts);
            total += weights[slot] = scores[chosen[slot]];
        }
        for (i64 slot = 0; slot < r->top_k; slot++)
            weights[slot] = (r->renormalise ? weights[slot] / (total + 1e-20f) : weights[slot]) * (float)r->scale;
    }
}

/* A choice that is no expert must not write out of bounds. */
INLINE i64 expert_of(const Sort *s, i64 pair) { return MIN((uint32_t)s->chosen[pair], s->experts - 1); }

/* A stable counting sort. */
void sort_pairs(const Sort *s, Team team) {
    if (team.rank) return;
    memset(s->starts, 0, 4 * (s->experts + 1));
    for (i64 p = 0; p < s->pairs; p++) s->starts[expert_of(s, p)]++;
    for (i64 e = 0; e < s->experts; e++) s->starts[e + 1] += s->starts[e];
    for (i64 p = s->pairs - 1; p >= 0; p--) s->order[--s->starts[expert_of(s, p)]] = p;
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
