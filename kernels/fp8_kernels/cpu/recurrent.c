/* The two ops of a recurrent mixer: a short causal convolution, and a recurrence with a matrix for each head.
 *
 * A token takes the same steps wherever it stands in its run, so its result does not depend on the chunking. */
#include "calls.h"
#include "functions.h"

#define COLUMNS 256 /* that one task convolves */
#define STRIP 4     /* vectors of a state's row that are walked together: 128 such rows fit in L1 */
#define TOKENS 32   /* that a strip takes before the next strip has its turn */
#define CHANNELS 64 /* heads with one value each that make one task */
#define AHEAD 2     /* tokens whose rows are asked for early: they lie too far apart for the hardware to guess */

INLINE void prefetch_floats(const float *p, i64 n) {
    for (i64 i = 0; i < n; i += 16) PREFETCH(p + i);
}

typedef struct {
    i64 first, end;   /* tokens */
    const float *old; /* the state before them; NULL stands for zeros */
    float *new;       /* where the state after them goes; NULL is nowhere */
} Run;

/* The pointers lead `offset` elements into the sequence's state. */
INLINE Run run_of(const Runs *r, i64 sequence, i64 offset) {
    Run run = {r->starts[sequence], r->starts[sequence + 1]};
    if (run.first >= run.end) return run;
    if (r->positions[run.first]) run.old = r->state + r->table_rows[sequence] * r->state_stride + offset;
    if (r->state_rows[sequence] >= 0) run.new = r->state + r->state_rows[sequence] * r->state_stride + offset;
    return run;
}

/* The inputs of a token, which may precede the run. */
INLINE const float *inputs_at(const Convolve *c, Run run, i64 token, i64 column) {
    static const float zeros[COLUMNS];
    if (token >= run.first) return c->x + token * c->x_stride + column;
    return run.old ? run.old + (token - run.first + c->width - 1) * c->columns : zeros;
}

INLINE void convolve_columns(const Convolve *c, Run run, i64 column, i64 n) {
    const i64 width = c->width, columns = c->columns;
    const float *window[width], *taps = c->taps + column;
    for (i64 token = run.first; token < run.end; token++) {
        for (i64 j = 0; j < width; j++) window[j] = inputs_at(c, run, token - (width - 1) + j, column);
        float *out = c->out + token * columns + column;
        if (token + AHEAD < run.end) {
            prefetch_floats(window[width - 1] + AHEAD * c->x_stride, n);
            prefetch_floats(out + AHEAD * columns, n);
        }
        for (i64 i = 0; i < n; i += LANES) {
            const i64 lanes = n % LANES ? n - i : LANES;
            vf sum = c->bias ? load_n(c->bias + column + i, lanes) : splat(0);
            for (i64 j = 0; j < width; j++) sum = fmadd(load_n(window[j] + i, lanes), load_n(taps + j * columns + i, lanes), sum);
            store_n(out + i, c->silu ? activation(SILU, sum) : sum, lanes);
        }
    }
    for (i64 j = 0; run.new && j < width - 1; j++) /* the oldest first, since the old state may be the source */
        memcpy(run.new + j * columns, inputs_at(c, run, run.end - (width - 1) + j, column), 4 * n);
}

/* A thread takes the same columns of every sequence, so the shares are even however ragged the runs are. */
void convolve(const Convolve *c, Team team) {
    FOR_SHARE(task, CEIL_DIV(c->columns, COLUMNS) * c->runs.sequences, team) {
        const i64 column = task / c->runs.sequences * COLUMNS;
        const Run run = run_of(&c->runs, task % c->runs.sequences, column);
        if (run.first >= run.end) continue;
        if (column + COLUMNS <= c->columns) convolve_columns(c, run, column, COLUMNS);
        else convolve_columns(c, run, column, c->columns - column);
    }
}

/* As sum_lanes, but in a tree. */
INLINE float fold_lanes(vf v) {
    typedef float quad __attribute__((vector_size(16)));
    union { vf whole; quad quads[LANES / 4]; } parts = {v};
    quad sum = parts.quads[0];
    UNROLL for (int i = 1; i < LANES / 4; i++) sum += parts.quads[i];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

INLINE float unit_gain(const float *x, i64 n) {
    vf squares = splat(0);
    for (i64 i = 0; i < n; i += LANES) squares = fmadd(load_n(x + i, n - i), load_n(x + i, n - i), squares);
    return 1 / sqrtf(fold_lanes(squares) + 1e-6f);
}

/* A token's factors for LANES rows of a head's state. */
typedef struct {
    float query[LANES], key[LANES], decay[LANES];
    float probe[LANES]; /* key * decay: what the delta rule asks of the state that the token finds */
} Factors;

static void prepare(const Recur *r, i64 token, i64 head, Factors *factors) {
    const i64 n = r->key_dim, shared = head / (r->heads / r->key_heads) * n;
    const float *q = r->q + token * r->q_stride + shared, *k = r->k + token * r->k_stride + shared;
    const float *log_decay = r->log_decay + token * r->decay_stride + head * (r->per_key ? n : 1);
    prefetch_floats(q + AHEAD * r->q_stride, n);
    prefetch_floats(k + AHEAD * r->k_stride, n);
    prefetch_floats(log_decay + AHEAD * r->decay_stride, r->per_key ? n : 1);
    prefetch_floats(r->v + token * r->v_stride + head * r->value_dim, r->value_dim);
    prefetch_floats(r->out + (token * r->heads + head) * r->value_dim, r->value_dim);
    const float q_gain = r->normalise ? unit_gain(q, n) : 1, k_gain = r->normalise ? unit_gain(k, n) : 1;
    vf decay = vexp(splat(*log_decay));
    for (i64 i = 0; i < n; i += LANES, factors++) {
        if (r->per_key) decay = vexp(load_n(log_decay + i, n - i));
        const vf key = load_n(k + i, n - i) * k_gain;
        store(factors->query, load_n(q + i, n - i) * q_gain);
        store(factors->key, key);
        store(factors->decay, decay);
        store(factors->probe, key * decay);
    }
}

/* Some columns of a head's state. No column depends on another. */
typedef struct {
    float *at;
    i64 stride;
} Strip;

/* A few tokens of one head. */
typedef struct {
    i64 head, first, end;
    const Factors *factors; /* [tokens + 1, key_dim / LANES]; zeros follow the last token's */
    const char *ahead;      /* memory to prefetch, as much as the strip holds */
} Stretch;

#define FOR_VECTORS(j) UNROLL for (int j = 0; j < vectors; j++)

/* Takes a strip of `vectors`, each with `lanes` columns, from `from` to `to`. Between tokens it lies in `held`.
 *
 * A token makes one pass, which also sums what the next token recalls. Only the first needs a pass for that. */
INLINE void walk(const Recur *r, Stretch s, i64 column, Strip from, Strip held, Strip to, int vectors, i64 lanes, int delta) {
    const i64 rows = r->key_dim, blocks = CEIL_DIV(rows, LANES);
    vf recalled[STRIP], update[STRIP], sum[STRIP];
    FOR_VECTORS(j) recalled[j] = splat(0);
    for (uint64_t row = 0; delta && row < rows; row++) {
        const vf probe = splat(s.factors[row / LANES].probe[row % LANES]);
        FOR_VECTORS(j) recalled[j] = fmadd(load_n(from.at + row * from.stride + j * LANES, lanes), probe, recalled[j]);
    }
    for (i64 token = s.first; token < s.end; token++) {
        const Strip into = token + 1 < s.end ? held : to;
        const float *v = r->v + token * r->v_stride + s.head * r->value_dim + column;
        const float beta = r->beta[token * r->beta_stride + s.head];
        FOR_VECTORS(j) {
            update[j] = (load_n(v + j * LANES, lanes) - recalled[j]) * beta;
            recalled[j] = sum[j] = splat(0);
        }
        const float *source = from.at;
        float *target = into.at;
        for (i64 block = 0; block < blocks; block++, s.factors++) {
            const i64 count = MIN(LANES, rows - block * LANES);
            for (i64 i = 0; i < count; i++, source += from.stride, target += into.stride) {
                const vf query = splat(s.factors->query[i]), key = splat(s.factors->key[i]);
                const vf decay = splat(s.factors->decay[i]), probe = splat(s.factors[blocks].probe[i]);
                FOR_VECTORS(j) {
                    const vf state = fmadd(load_n(source + j * LANES, lanes), decay, key * update[j]);
                    store_n(target + j * LANES, state, lanes);
                    sum[j] = fmadd(state, query, sum[j]);
                    if (delta) recalled[j] = fmadd(state, probe, recalled[j]);
                }
                if (!s.ahead) continue;
                UNROLL for (int line = 0; line < vectors * LANES * 4; line += 64) PREFETCH(s.ahead + line);
                s.ahead += vectors * lanes * 4;
            }
        }
        float *out = r->out + (token * r->heads + s.head) * r->value_dim + column;
        FOR_VECTORS(j) store_n(out + j * LANES, sum[j] * (float)r->scale, lanes);
        from = into;
        s.ahead = NULL;
    }
}

/* `work` has room for a state, strip after strip. `next` is the state that this thread reads next, or NULL. */
static void recur_head(const Recur *r, Run run, i64 head, float *work, Factors *factors, const float *next) {
    const i64 rows = r->key_dim, columns = r->value_dim, blocks = CEIL_DIV(rows, LANES);
    if (!run.old) memset(work, 0, 4 * rows * columns);
    for (i64 first = run.first; first < run.end; first += TOKENS) {
        const i64 end = MIN(first + TOKENS, run.end);
        for (i64 token = first; token < end; token++) prepare(r, token, head, factors + (token - first) * blocks);
        memset(factors + (end - first) * blocks, 0, blocks * sizeof *factors);
        for (i64 column = 0, width; column < columns; column += width) {
            width = columns - column >= STRIP * LANES ? STRIP * LANES : MIN(LANES, columns - column);
            const Strip held = {work + column * rows, width};
            const Strip from = first == run.first && run.old ? (Strip){(float *)run.old + column, columns} : held;
            const Strip to = end == run.end && run.new ? (Strip){run.new + column, columns} : held;
            const Stretch s = {head, first, end, factors, end == run.end && next ? (const char *)(next + column * rows) : NULL};
            if (width <= LANES) walk(r, s, column, from, held, to, 1, width, r->delta);
            else if (r->delta) walk(r, s, column, from, held, to, STRIP, LANES, 1);
            else walk(r, s, column, from, held, to, STRIP, LANES, 0);
        }
    }
}

INLINE Run run_of_head(const Recur *r, i64 task) {
    if (task >= r->runs.sequences * r->heads) return (Run){0};
    return run_of(&r->runs, task / r->heads, task % r->heads * r->key_dim * r->value_dim);
}

static void recur_heads(const Recur *r, Team team) {
    const i64 factor_count = (TOKENS + 1) * CEIL_DIV(r->key_dim, LANES);
    Factors *factors = scratch(factor_count * sizeof *factors + 4 * r->key_dim * r->value_dim);
    if (!factors) return;
    for (i64 task = team.rank, next; task < r->runs.sequences * r->heads; task = next) {
        next = claim_task(team);
        const Run run = run_of_head(r, task);
        if (run.first >= run.end) continue;
        recur_head(r, run, task % r->heads, (float *)(factors + factor_count), factors, run_of_head(r, next).old);
    }
}

/* Heads whose state is one column, as Mamba-1's: the lanes run along the keys. */
INLINE void recur_channels(const Recur *shared, Run run, i64 head, i64 count, float *work, int whole_vectors) {
    const Recur r = *shared; /* no store can change a copy */
    const i64 n = r.key_dim;
    float *decays = work + CHANNELS * n;
    const float *from = run.old ? run.old : memset(work, 0, 4 * count * n);
    for (i64 token = run.first; token < run.end; token++) {
        float *to = token + 1 == run.end && run.new ? run.new : work;
        const float *q = r.q + token * r.q_stride, *k = r.k + token * r.k_stride;
        const float *v = r.v + token * r.v_stride + head, *beta = r.beta + token * r.beta_stride + head;
        const float *log_decay = r.log_decay + token * r.decay_stride + head * n;
        for (i64 i = 0; i < count * n; i += LANES) { /* in a loop of their own, more of them overlap */
            PREFETCH(log_decay + r.decay_stride + i);
            store(decays + i, vexp(load_n(log_decay + i, whole_vectors ? LANES : count * n - i)));
        }
        for (i64 h = 0; h < count; h++) {
            vf sum = splat(0);
            for (i64 i = 0; i < n; i += LANES) {
                const i64 lanes = whole_vectors ? LANES : n - i;
                const vf decay = load_n(decays + h * n + i, lanes);
                const vf state = fmadd(load_n(from + h * n + i, lanes), decay, load_n(k + i, lanes) * (v[h] * beta[h]));
                store_n(to + h * n + i, state, lanes);
                sum = fmadd(state, load_n(q + i, lanes), sum);
            }
            r.out[token * r.heads + head + h] = fold_lanes(sum) * (float)r.scale;
        }
        from = to;
    }
}

void recur(const Recur *r, Team team) {
    if (r->value_dim > 1 || r->key_heads > 1 || !r->per_key || r->delta || r->normalise) {
        recur_heads(r, team);
        return;
    }
    float *work = scratch(2 * 4 * CHANNELS * r->key_dim); /* the states, and a token's decays */
    if (!work) return;
    FOR_SHARE(task, CEIL_DIV(r->heads, CHANNELS) * r->runs.sequences, team) {
        const i64 head = task / r->runs.sequences * CHANNELS, count = MIN(CHANNELS, r->heads - head);
        const Run run = run_of(&r->runs, task % r->runs.sequences, head * r->key_dim);
        if (run.first >= run.end) continue;
        if (r->key_dim % LANES) recur_channels(r, run, head, count, work, 0);
        else recur_channels(r, run, head, count, work, 1);
    }
}
