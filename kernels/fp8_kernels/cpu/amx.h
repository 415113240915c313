/* The GEMM's inner loop on Intel's matrix unit: up to two tiles of rows against one FP8 panel.
 *
 * A panel widened to bfloat16 is already in the order that the unit reads. Every row count comes this way,
 * since the unit rounds otherwise than the vector instructions do.
 * Registers 0 to 3 hold sums, 4 and 5 activations, and 6 and 7 weights. */
#pragma once
#include "tile.h"

#define AMX_ROWS 16  /* in one register */
#define AMX_CHUNK 32 /* columns in one product */
#define AMX_RING 4   /* chunks of widened weights that are kept, if no later tile needs them */
#define FENCE() __asm__ volatile("" ::: "memory") /* GCC does not know that these intrinsics touch memory */

typedef struct {
    const char *x;      /* [K / AMX_CHUNK][2][height][64 bytes] */
    const char *packed; /* the FP8 panel, or NULL if `widened` holds it already */
    char *widened;
    i64 height, columns;
    i64 mask; /* turns a chunk's number into its place in `widened` */
} AmxTile;

static void amx_configure(i64 height) {
    struct { uint8_t palette, unused[15]; uint16_t bytes[16]; uint8_t rows[16]; } config = {1};
    for (int i = 0; i < 8; i++) config.bytes[i] = 64, config.rows[i] = i < 6 ? height : AMX_CHUNK / 2;
    __asm__ volatile("ldtilecfg %0" ::"m"(config));
}

/* One stream cannot keep memory busy, so while four pages are read in order, the next four are fetched side by side. */
INLINE void amx_prefetch(uintptr_t at) {
    const uintptr_t page = 4096, span = 4 * page, line = at % span / 64;
    PREFETCH((const char *)(at / span * span + span + line % 4 * page + line / 4 * 64));
    __builtin_prefetch((const char *)at + 512); /* on into L1 */
}

INLINE void amx_widen(const AmxTile *t, i64 chunk) {
    const char *pair = t->packed + chunk * AMX_CHUNK * PANEL;
    vf *out = (vf *)t->widened + (chunk & t->mask) * AMX_CHUNK;
    const i64 columns = t->columns - chunk * AMX_CHUNK;
    UNROLL for (int k = 0; k < AMX_CHUNK; k += 2, pair += 2 * PANEL) {
        vf both[2] = {0};
        amx_prefetch((uintptr_t)pair);
        if (k < columns) load_bf16_pairs(DOT_FP8, pair, both);
        out[k / 2] = both[0], out[(AMX_CHUNK + k) / 2] = both[1];
    }
}

/* Columns first..last. Widening runs a chunk ahead, so that its stores have landed when the unit reads them. */
static void amx_multiply(const AmxTile *given, i64 first, i64 last, int rows, vf (*sums)[2]) {
    const AmxTile t = *given;
    const int two = rows > t.height;
    _tile_zero(0); _tile_zero(1); _tile_zero(2); _tile_zero(3);
    if (t.packed && !first) amx_widen(&t, 0);
    for (i64 chunk = first / AMX_CHUNK; chunk * AMX_CHUNK < last; chunk++) {
        if (t.packed && (chunk + 1) * AMX_CHUNK < t.columns) amx_widen(&t, chunk + 1);
        const char *x = t.x + chunk * 2 * t.height * 64, *w = t.widened + (chunk & t.mask) * AMX_CHUNK * 64;
        FENCE();
        _tile_loadd(4, x, 64); _tile_loadd(6, w, 64); _tile_dpbf16ps(0, 4, 6);
        _tile_loadd(7, w + AMX_CHUNK * 32, 64); _tile_dpbf16ps(1, 4, 7);
        if (two) { _tile_loadd(5, x + t.height * 64, 64); _tile_dpbf16ps(2, 5, 6); _tile_dpbf16ps(3, 5, 7); }
    }
    _tile_stored(0, sums[0], sizeof *sums); _tile_stored(1, sums[0] + 1, sizeof *sums);
    if (two) { _tile_stored(2, sums[t.height], sizeof *sums); _tile_stored(3, sums[t.height] + 1, sizeof *sums); }
    FENCE();
    for (int r = 0; r < rows; r++) untangle(sums[r]);
}
