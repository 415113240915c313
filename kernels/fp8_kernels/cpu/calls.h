/* The ops and their arguments. calls.py reads this file, and checks backend.py's calls against it.
 *
 * Every thread of the team calls each op. Every field takes 8 bytes: i64, double or a pointer.
 * An array is its elements in turn, named sizes0, sizes1 and so on. */
#pragma once
#include "core.h"

typedef struct {
    const char *x; /* [rows, columns], FP8 when there is a scale and float32 otherwise */
    i64 x_stride;
    const float *x_scale; /* [rows, x_groups] */
    i64 x_groups;
    const char *weight; /* [experts, panels, panel] */
    i64 type;
    const float *scale; /* [experts, groups, panels * PANEL] */
    i64 groups;
    const float *bias; /* [experts, panels * PANEL] */
    float *out;        /* [pairs, width] */
    i64 pairs, width, columns, group;
    const int32_t *order, *starts; /* NULL when dense: one expert takes every row in turn */
    i64 experts, pairs_per_row;
    i64 narrow; /* float32 rows may be rounded to bfloat16 for an FP8 weight */
} Gemm;
void scaled_mm(const Gemm *, Team);

typedef struct {
    const char *weight; /* a head of floats, in panels */
    i64 type, width, columns;
    const float *centre, *spread; /* [columns, up to an even number] */
    char *codes;                  /* [panels, panel] */
    float *factors;               /* [panels, 3, PANEL] */
} PackScreen;
void pack_screen(const PackScreen *, Team);

typedef struct {
    Gemm gemm; /* the head's */
    const float *centre, *spread;
    const char *codes;
    const float *factors;
    const int32_t *leading;
    double ceiling;
    float *bounds; /* [rows, panels] */
} Screen;
void bound_logits(const Screen *, Team);
void settle_logits(const Screen *, Team);

typedef struct {
    const int32_t *ids;
    const char *table; /* packed as panels, so that a tied output head shares it */
    i64 type, rows, columns, first;
    double multiplier;
    float *out;
    i64 count;
} Embed;
void embed(const Embed *, Team);

/* Where an op's rows go: FP8 codes and scales when `scale` is set, float32 otherwise. */
typedef struct {
    void *values;
    float *scale;
    i64 rows, width, group;
    const float *fixed; /* a static scale */
    double limit;
} Sink;

typedef struct {
    Sink sink;
    const float *x;
} Quantize;
void quantize(const Quantize *, Team);

typedef struct {
    Sink sink;
    float *residual;
    const float *delta, *weight, *bias;
    double eps;
} AddNorm;
void add_norm(const AddNorm *, Team);

typedef struct {
    Sink sink;
    const float *x;
    i64 function, gated;
} Activate;
void activate(const Activate *, Team);

typedef struct {
    const float *logits, *bias;
    i64 rows, experts, top_k, renormalise, sigmoid, groups, top_groups, group_top;
    double scale;
    float *weights;
    int32_t *chosen;
} Route;
void choose_experts(const Route *, Team);

typedef struct {
    const int32_t *chosen;
    i64 pairs, experts;
    int32_t *order, *starts;
} Sort;
void sort_pairs(const Sort *, Team);

typedef struct {
    const float *pairs, *weights;
    float *out;
    i64 rows, top_k, width;
} Combine;
void combine(const Combine *, Team);

typedef struct {
    float *qkv; /* [tokens, (heads + kv_heads) * dim + kv_heads * value_dim] */
    char *keys, *values;
    i64 type, heads, kv_heads, dim, value_dim, padded_dim, padded_value_dim;
    i64 block_stride; /* in elements, for keys and values alike */
    double k_scale, v_scale;
    const int32_t *positions;
} Layer;

typedef struct {
    Layer layer;
    i64 tokens;
    const int32_t *slots, *angles;
    const float *rotary; /* [rows, 2 * half] */
    i64 half, interleaved;
    const float *q_norm, *k_norm;
    double eps;
} Rope;
void rope_and_cache(const Rope *, Team);

typedef struct {
    Layer layer;
    i64 sequences;
    const int32_t *horizons, *starts, *table_rows, *tables;
    i64 table_stride, window, chunked;
    double scale, softcap;
    const float *sinks;    /* [heads] or NULL */
    const float *absorbed; /* NULL, or queries that score the values, shaped as `out` */
    float *out;            /* [tokens, heads, value_dim] */
} Attend;
void attention(const Attend *, Team);

/* A batch's runs of tokens, and a state for each. Strides are in elements. */
typedef struct {
    i64 sequences;
    const int32_t *starts, *positions, *table_rows, *state_rows;
    float *state;
    i64 state_stride;
} Runs;

typedef struct {
    Runs runs; /* a state is [width - 1, columns] */
    const float *x;
    i64 x_stride, columns, width;
    const float *taps, *bias; /* [width, columns], and [columns] or NULL */
    i64 silu;
    float *out;
} Convolve;
void convolve(const Convolve *, Team);

typedef struct {
    Runs runs; /* a state is [heads, key_dim, value_dim] */
    const float *q, *k, *v, *log_decay, *beta;
    i64 q_stride, k_stride, v_stride, decay_stride, beta_stride;
    i64 heads, key_heads, key_dim, value_dim, per_key, delta, normalise;
    double scale;
    float *out;
} Recur;
void recur(const Recur *, Team);

typedef struct {
    i64 function;
    float *out;
    const float *a, *b;  /* NULL stands for `scalar` */
    double scalar, p, q; /* p and q are the function's constants */
    i64 sizes[6], out_strides[6], a_strides[6], b_strides[6]; /* in elements, the innermost axis first */
} Elementwise;
void elementwise(const Elementwise *, Team);

typedef struct {
    const float *logits;
    i64 rows, width;
    const int32_t *counts, *count_rows;
    const float *penalties; /* [rows, 3] */
    float *out;
} Penalise;
void penalise(const Penalise *, Team);

typedef struct {
    const float *logits;
    i64 rows, width;
    const float *draws, *filters; /* [rows, 3]; without filters, NULL */
    int32_t *tokens;
} Draw;
void draw(const Draw *, Team);
