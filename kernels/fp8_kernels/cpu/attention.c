/* RoPE with the cache write, and paged attention.
 *
 * One head's page of keys is [padded_dim][PAGE] and its page of values is [PAGE][padded_value_dim],
 * so that in both products a lane sums one output in a fixed order. */
#include "cache.h"
#include "calls.h"

#define QUERIES 6 /* (token, head) rows that share one pass over the cache */
#define VECTORS 4 /* sums per row, at most */
#define SPAN (VECTORS * LANES)
#define AHEAD (6 * PAGE) /* positions between the one that is read and the one that is prefetched */

/* As many as fit in the registers. */
INLINE int vectors_for(int rows) { return rows * VECTORS <= REGISTERS * 3 / 4 ? VECTORS : VECTORS / 2; }

/* sums[r][v] += cached[v] * factor[r], with the fewer of the two held in registers. */
#define OUTER_PRODUCT(sums, R, V, cached, factor)                                 \
    if (R < V) {                                                                  \
        UNROLL for (int v = 0; v < V; v++) {                                      \
            const vf one = cached;                                                \
            UNROLL for (int r = 0; r < R; r++) accumulate(&sums[r][v], one, factor); \
        }                                                                         \
    } else {                                                                      \
        UNROLL for (int r = 0; r < R; r++)                                        \
            UNROLL for (int v = 0; v < V; v++) accumulate(&sums[r][v], cached, factor); \
    }

/* A token's queries, then its keys. Its values start where one more head would. */
INLINE float *head_of(const Layer *l, i64 token, i64 head) {
    return l->qkv + (token * (l->heads + l->kv_heads) + head) * l->dim + token * l->kv_heads * l->value_dim;
}

/* In elements from the start of the keys, or of the values. */
INLINE i64 key_page(const Layer *l, i64 block, i64 kv_head) { return block * l->block_stride + kv_head * PAGE * l->padded_dim; }
INLINE i64 value_page(const Layer *l, i64 block, i64 kv_head) {
    return block * l->block_stride + kv_head * PAGE * l->padded_value_dim;
}

static void rotate_halves(float *x, const float *angles, i64 half) {
    for (i64 i = 0; i < half; i += LANES) {
        const i64 n = half - i;
        vf cos = load_n(angles + i, n), sin = load_n(angles + half + i, n);
        vf low = load_n(x + i, n), high = load_n(x + half + i, n);
        store_n(x + i, low * cos - high * sin, n);
        store_n(x + half + i, high * cos + low * sin, n);
    }
}

static void rotate_neighbours(float *x, const float *angles, i64 half) {
    for (i64 i = 0; i < half; i++) {
        const float cos = angles[i], sin = angles[half + i], even = x[2 * i], odd = x[2 * i + 1];
        x[2 * i] = even * cos - odd * sin;
        x[2 * i + 1] = odd * cos + even * sin;
    }
}

void rope_and_cache(const Rope *r, Team team) {
    const Layer *l = &r->layer;
    const i64 rotated = l->heads + l->kv_heads;
    FOR_SHARE(task, r->tokens * rotated, team) {
        const i64 token = task / rotated, head = task % rotated, slot = r->slots[token];
        float *x = head_of(l, token, head);
        const float *norm = head < l->heads ? r->q_norm : r->k_norm;
        if (norm) normalise(x, x, norm, NULL, r->eps, l->dim);
        if (r->half) (r->interleaved ? rotate_neighbours : rotate_halves)(x, r->rotary + r->angles[token] * 2 * r->half, r->half);
        if (head < l->heads || slot < 0) continue;
        const i64 kv_head = head - l->heads, block = slot / PAGE, offset = slot % PAGE;
        const float *value = head_of(l, token, rotated) + kv_head * l->value_dim;
        store_cache(l->type, l->keys, key_page(l, block, kv_head) + offset, PAGE, x, l->dim, l->k_scale);
        store_cache(l->type, l->values, value_page(l, block, kv_head) + offset * l->padded_value_dim, 1, value, l->value_dim, l->v_scale);
    }
}

/* Up to QUERIES rows of one sequence and KV head. Together they see positions first..last. */
typedef struct {
    const int32_t *table;
    i64 kv_head, first, last;
    i64 origin, stride; /* scores[r * stride + position - origin] */
    float *scores;
    const float *query[QUERIES], *absorbed[QUERIES];
    float *out[QUERIES], gain[QUERIES];
} Rows;

INLINE i64 key_at(const Layer *l, const Rows *rows, i64 position) {
    position = MIN(MAX(position, rows->first), rows->last) / LANES * LANES; /* beyond either end: masked later */
    return key_page(l, rows->table[position / PAGE], rows->kv_head) + position % PAGE;
}

INLINE void score(int type, int R, const Layer *l, const Rows *rows) {
    const int V = vectors_for(R);
    for (i64 from = rows->origin; from < rows->origin + rows->stride; from += V * LANES) {
        i64 at[VECTORS], next[VECTORS];
        vf acc[QUERIES][VECTORS];
        UNROLL for (int v = 0; v < V; v++) {
            at[v] = key_at(l, rows, from + v * LANES), next[v] = key_at(l, rows, from + AHEAD + v * LANES);
            UNROLL for (int r = 0; r < R; r++) acc[r][v] = splat(0);
        }
        for (i64 d = 0; d < l->dim; d++) {
            UNROLL for (int v = 0; v < V; v += PAGE / LANES) prefetch_cache(type, l->keys, next[v] + d * PAGE);
            OUTER_PRODUCT(acc, R, V, load_cache(type, l->keys, at[v] + d * PAGE), splat(rows->query[r][d]))
        }
        UNROLL for (int r = 0; r < R; r++)
            UNROLL for (int v = 0; v < V; v++)
                store(rows->scores + r * rows->stride + from - rows->origin + v * LANES, acc[r][v]);
    }
}

/* The sum of the lanes, by halves: quicker than one by one. */
INLINE float fold_lanes(vf v) {
    typedef float quarter __attribute__((vector_size(16)));
    quarter parts[LANES / 4];
    memcpy(parts, &v, sizeof v);
    UNROLL for (int half = LANES / 8; half; half /= 2)
        UNROLL for (int i = 0; i < half; i++) parts[i] += parts[i + half];
    const quarter pairs = parts[0] + (quarter){parts[0][2], parts[0][3], parts[0][0], parts[0][1]};
    return pairs[0] + pairs[1];
}

INLINE i64 value_at(const Layer *l, const Rows *rows, i64 position) {
    position = MIN(position, rows->last); /* past the end: masked later */
    return value_page(l, rows->table[position / PAGE], rows->kv_head) + position % PAGE * l->padded_value_dim;
}

/* Adds absorbed . value to each score, in units of the keys' scale. A value lies along the lanes, so each lane sums
 * a share of one product. Folding them costs little beside a latent's width, and the cache needs no second copy. */
INLINE void score_values(int type, int R, const Layer *l, const Rows *rows) {
    const int V = vectors_for(R); /* positions at a time */
    const i64 whole = l->value_dim / LANES * LANES, rest = l->value_dim - whole;
    const float gain = l->v_scale / l->k_scale;
    for (i64 from = rows->first; from <= rows->last; from += V) {
        i64 at[VECTORS];
        vf acc[QUERIES][VECTORS];
        UNROLL for (int v = 0; v < V; v++) {
            at[v] = value_at(l, rows, from + v);
            UNROLL for (int r = 0; r < R; r++) acc[r][v] = splat(0);
        }
        const i64 next = value_at(l, rows, from + PAGE);
        for (i64 d = 0; d < whole; d += LANES) {
            UNROLL for (int v = 0; v < V * LANES; v += 64 / element_bytes(type)) prefetch_cache(type, l->values, next + d * V + v);
            OUTER_PRODUCT(acc, R, V, load_cache(type, l->values, at[v] + d), load(rows->absorbed[r] + d))
        }
        if (rest) { /* a page's padding may hold anything */
            const vi real = lane_index() < (int32_t)rest;
            vf tails[QUERIES];
            UNROLL for (int r = 0; r < R; r++) tails[r] = load_n(rows->absorbed[r] + whole, rest);
            OUTER_PRODUCT(acc, R, V, choose(real, load_cache(type, l->values, at[v] + whole), splat(0)), tails[r])
        }
        UNROLL for (int v = 0; v < V; v++) {
            if (from + v > rows->last) break;
            float *scores = rows->scores + from + v - rows->origin;
            UNROLL for (int r = 0; r < R; r++) scores[r * rows->stride] += gain * fold_lanes(acc[r][v]);
        }
    }
}

/* Leaves tanh(score * scale). Near zero the quotient cancels, so a series takes over. */
static void squash(float *scores, i64 count, float scale) {
    for (i64 i = 0; i < count; i += LANES) {
        vf x = load(scores + i) * scale, square = x * x, grown = vexp(2 * x);
        vf series = x + x * square * (square * (2 / 15.f) - 1 / 3.f);
        store(scores + i, choose(square < 1 / 64.f, series, 1 - 2 / (grown + 1)));
    }
}

/* Leaves exp(score - max) at first..last and zero elsewhere; returns the sum, with the sink's share. */
static float exponentiate(float *scores, i64 count, int32_t first, int32_t last, float scale, const float *sink) {
    vf best = splat(sink ? *sink : -INFINITY), total = splat(0);
    for (int32_t i = 0; i < count; i += LANES) {
        vi index = lane_index() + i;
        vf visible = choose((index >= first) & (index <= last), load(scores + i) * scale, splat(-INFINITY));
        store(scores + i, visible);
        best = vmax(best, visible);
    }
    const float top = highest_lane(best);
    for (i64 i = 0; i < count; i += LANES) {
        vf weight = vexp(load(scores + i) - top);
        store(scores + i, weight);
        total += weight;
    }
    return sum_lanes(total) + (sink ? vexp(splat(*sink - top))[0] : 0);
}

/* Dimensions d..d + V * LANES of the weighted sum of values. */
INLINE void mix(int type, int R, int V, const Layer *l, const Rows *rows, i64 d) {
    vf acc[QUERIES][VECTORS];
    UNROLL for (int r = 0; r < R; r++)
        UNROLL for (int v = 0; v < V; v++) acc[r][v] = splat(0);
    for (i64 position = rows->first; position <= rows->last;) {
        i64 at = value_at(l, rows, position) + d;
        const i64 next = value_page(l, rows->table[MIN(position + AHEAD, rows->last) / PAGE], rows->kv_head);
        const i64 ahead = next - value_page(l, rows->table[position / PAGE], rows->kv_head);
        for (const i64 end = MIN(position | (PAGE - 1), rows->last); position <= end; position++, at += l->padded_value_dim) {
            UNROLL for (int v = 0; v < V; v += 16 / LANES) prefetch_cache(type, l->values, at + ahead + v * LANES);
            const float *weights = rows->scores + position - rows->origin;
            OUTER_PRODUCT(acc, R, V, load_cache(type, l->values, at + v * LANES), splat(weights[r * rows->stride]))
        }
    }
    UNROLL for (int r = 0; r < R; r++)
        UNROLL for (int v = 0; v < V; v++)
            store_n(rows->out[r] + d + v * LANES, acc[r][v] * rows->gain[r], l->value_dim - d - v * LANES);
}

INLINE i64 first_visible(const Attend *a, i64 position) {
    if (!a->window) return 0;
    return a->chunked ? position / a->window * a->window : MAX(position - a->window + 1, 0);
}

/* Row i of a sequence is its token i / group and head i % group of this KV head's queries. */
INLINE void attend(int type, int R, const Attend *a, i64 sequence, i64 kv_head, i64 first_row) {
    const Layer *l = &a->layer;
    const i64 group = l->heads / l->kv_heads;
    Rows rows = {.table = a->tables + a->table_rows[sequence] * a->table_stride, .kv_head = kv_head};
    i64 position[QUERIES], horizon[QUERIES];
    const float *sink[QUERIES];
    for (int r = 0; r < R; r++) {
        const i64 token = a->starts[sequence] + (first_row + r) / group, head = kv_head * group + (first_row + r) % group;
        position[r] = l->positions[token], horizon[r] = a->horizons[token];
        sink[r] = a->sinks ? a->sinks + head : NULL;
        rows.query[r] = head_of(l, token, head);
        rows.out[r] = a->out + (token * l->heads + head) * l->value_dim;
        rows.absorbed[r] = a->absorbed ? a->absorbed + (token * l->heads + head) * l->value_dim : NULL;
    }
    rows.first = first_visible(a, position[0]), rows.last = horizon[R - 1];
    rows.origin = rows.first / SPAN * SPAN, rows.stride = (rows.last / SPAN + 1) * SPAN - rows.origin;
    if (!(rows.scores = scratch(4 * QUERIES * rows.stride))) return;
    score(type, R, l, &rows);
    if (a->absorbed) score_values(type, R, l, &rows);
    if (a->softcap) squash(rows.scores, R * rows.stride, a->scale * l->k_scale / a->softcap);
    const float scale = a->softcap ? a->softcap : a->scale * l->k_scale;
    for (int r = 0; r < R; r++) {
        const i64 first = first_visible(a, position[r]) - rows.origin, last = horizon[r] - rows.origin;
        rows.gain[r] = l->v_scale / exponentiate(rows.scores + r * rows.stride, rows.stride, first, last, scale, sink[r]);
    }
    i64 d = 0;
    for (const int V = vectors_for(R); d + V * LANES <= l->value_dim; d += V * LANES) mix(type, R, V, l, &rows, d);
    for (; d < l->value_dim; d += LANES) mix(type, R, 1, l, &rows, d);
}

/* A function for each type and number of rows. One that held them all would compile far more slowly. */
#define EACH_SIZE(DO, type) DO(type, 1) DO(type, 2) DO(type, 3) DO(type, 4) DO(type, 5) DO(type, 6)
#define EACH_CASE(DO) EACH_SIZE(DO, F32) EACH_SIZE(DO, BF16) EACH_SIZE(DO, F16) EACH_SIZE(DO, FP8)
#define DEFINE(type, R) \
    static void attend_##type##_##R(const Attend *a, i64 sequence, i64 kv_head, i64 row) { attend(type, R, a, sequence, kv_head, row); }
#define LIST(type, R) [type][R - 1] = attend_##type##_##R,
EACH_CASE(DEFINE)
static void (*const attenders[][QUERIES])(const Attend *, i64, i64, i64) = {EACH_CASE(LIST)};

void attention(const Attend *a, Team team) {
    const Layer *l = &a->layer;
    /* A lone token's heads are shared out, even if the threads then read the same pages. */
    const i64 rows = (a->starts[a->sequences] - a->starts[0]) * l->heads, most = MIN(QUERIES, CEIL_DIV(rows, team.size));
    i64 task = 0, mine = team.rank;
    for (i64 sequence = 0; sequence < a->sequences; sequence++) {
        const i64 count = (a->starts[sequence + 1] - a->starts[sequence]) * (l->heads / l->kv_heads);
        for (i64 kv_head = 0; kv_head < l->kv_heads; kv_head++)
            for (i64 row = 0; row < count; row += most) {
                if (task++ != mine) continue;
                attenders[l->type][MIN(count - row, most) - 1](a, sequence, kv_head, row);
                mine = claim_task(team);
            }
    }
}
