/* Penalties, and the draw of a token. Nothing is sorted: each filter finds the least weight that it keeps. */
#include "calls.h"

#define BLOCK 64 /* SAMPLING_BLOCK in operands.py */

typedef double vd __attribute__((vector_size(8 * LANES)));

void penalise(const Penalise *p, Team team) {
    FOR_SHARE(row, p->rows, team) {
        const float *logits = p->logits + row * p->width, *counts = (const float *)p->counts + p->count_rows[row] * p->width;
        const float repetition = p->penalties[3 * row], presence = p->penalties[3 * row + 1], frequency = p->penalties[3 * row + 2];
        for (i64 i = 0; i < p->width; i += LANES) {
            const vi seen = (vi)load_n(counts + i, p->width - i), generated = seen >> 1;
            const vf logit = load_n(logits + i, p->width - i);
            const vf repeated = choose(logit > 0, logit / repetition, logit * repetition);
            const vf cost = choose(generated > 0, splat(presence), splat(0)) + frequency * __builtin_convertvector(generated, vf);
            store_n(p->out + row * p->width + i, choose(seen != 0, repeated - cost, logit), p->width - i);
        }
    }
}

/* A row's weights: exp((logit - the highest) / temperature). A token that a filter drops changes no sum after it. */
typedef struct {
    float *weights; /* padded with zeros to whole blocks */
    float *tops;    /* each block's highest */
    int32_t *live;  /* the blocks that may still hold a token that is kept, in order */
    i64 count;      /* of those */
} Row;

INLINE vf load_logits(const float *logits, i64 at, i64 width) {
    if (at + LANES <= width) return load(logits + at);
    if (at >= width) return splat(-INFINITY);
    return choose(lane_index() < (int32_t)(width - at), load_n(logits + at, width - at), splat(-INFINITY));
}

static void weigh(Row *row, const float *logits, i64 width, float temperature) {
    vf best = splat(-INFINITY);
    for (i64 i = 0; i < width; i += LANES) best = vmax(best, load_logits(logits, i, width));
    const float highest = highest_lane(best), gain = 1 / temperature;
    for (i64 block = 0; block * BLOCK < width; block++) {
        vf top = splat(0);
        UNROLL for (i64 i = block * BLOCK; i < (block + 1) * BLOCK; i += LANES) {
            const vf weight = vexp((load_logits(logits, i, width) - highest) * gain);
            store(row->weights + i, weight);
            top = vmax(top, weight);
        }
        row->tops[block] = highest_lane(top);
        row->live[row->count++] = block;
    }
}

static void drop_below(Row *row, float least) {
    i64 kept = 0;
    for (i64 i = 0; i < row->count; i++) {
        row->live[kept] = row->live[i];
        kept += row->tops[row->live[i]] >= least;
    }
    row->count = kept;
}

/* The sum of a block's weights from `least` up, lane by lane, or their number. */
INLINE vf measure_block(const Row *row, i64 block, float least, int counting) {
    vf sum = splat(0);
    UNROLL for (int i = 0; i < BLOCK; i += LANES) {
        const vf weight = load(row->weights + block * BLOCK + i);
        sum += choose(weight >= least, counting ? splat(1) : weight, splat(0));
    }
    return sum;
}

static double measure(const Row *row, float least, int counting) {
    vd sums = {0};
    for (i64 i = 0; i < row->count; i++)
        if (row->tops[row->live[i]] >= least) sums += __builtin_convertvector(measure_block(row, row->live[i], least, counting), vd);
    double sum = 0;
    for (int i = 0; i < LANES; i++) sum += sums[i];
    return sum;
}

/* The highest weight, from `least` up, at which the measure reaches the goal. Positive floats order as their bits do. */
static float bisect(Row *row, float least, double goal, int counting) {
    union { float value; int32_t bits; } low = {least}, high = {1}, middle;
    while (low.bits < high.bits) {
        middle.bits = low.bits + (high.bits - low.bits + 1) / 2;
        if (measure(row, middle.value, counting) < goal) {
            high.bits = middle.bits - 1;
            continue;
        }
        low = middle;
        drop_below(row, low.value);
    }
    return low.value;
}

/* Top-k, then top-p of what is left, then min-p. */
static float least_kept(Row *row, float top_k, float top_p, float min_p) {
    float least = top_k ? bisect(row, 0, top_k, 1) : 0;
    if (top_p < 1) {
        const double tied = top_k ? (measure(row, least, 1) - top_k) * least : 0; /* with the k-th, but beyond it */
        least = bisect(row, least, top_p * (measure(row, least, 0) - tied), 0);
    }
    return MAX(least, min_p);
}

/* The first of the weights whose running sum passes this share of their total. */
static i64 pick(const float *weights, i64 count, float share) {
    double total = 0, sum = 0;
    for (i64 i = 0; i < count; i++) total += weights[i];
    for (i64 i = 0; i < count - 1; i++) {
        sum += weights[i];
        if (sum > share * total) return i;
    }
    return count - 1;
}

/* In two levels, blocks and then one block, as the reference does. */
static i64 draw_from(Row *row, float least, float outer, float inner) {
    drop_below(row, least);
    if (!row->count) return 0; /* its logits are not finite */
    float *masses = row->tops, kept[BLOCK];
    for (i64 i = 0; i < row->count; i++) masses[i] = sum_lanes(measure_block(row, row->live[i], least, 0));
    const i64 first = row->live[pick(masses, row->count, outer)] * BLOCK;
    for (int i = 0; i < BLOCK; i++) kept[i] = row->weights[first + i] >= least ? row->weights[first + i] : 0;
    return first + pick(kept, BLOCK, inner);
}

void draw(const Draw *d, Team team) {
    const i64 blocks = CEIL_DIV(d->width, BLOCK);
    FOR_SHARE(index, d->rows, team) {
        float *memory = scratch(4 * blocks * (BLOCK + 2));
        if (!memory) return;
        Row row = {memory, memory + blocks * BLOCK, (int32_t *)memory + blocks * (BLOCK + 1)};
        const float *draws = d->draws + 3 * index;
        weigh(&row, d->logits + index * d->width, d->width, draws[0]);
        const float least = d->filters ? least_kept(&row, d->filters[3 * index], d->filters[3 * index + 1], d->filters[3 * index + 2]) : 0;
        const i64 token = draw_from(&row, least, draws[1], draws[2]);
        d->tokens[index] = MIN(token, d->width - 1);
    }
}
