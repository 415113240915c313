/* The scaled GEMM, dense or grouped by expert: work sharing, staging and scaling around tile.h. */
#include "calls.h"
#include "tile.h"
#if defined(ISA_AMX)
#include "amx.h"
#endif

#define BLOCK_ROWS (24 * TILE_ROWS) /* activation rows staged at once, at most */
#define BLOCK_BYTES (400 * 1024)    /* and about their size, to stay in the L2 cache */
#define WIDEN_FROM (3 * TILE_ROWS)  /* with more rows than this, a panel is widened once, not per tile */
#define PREFETCH_BYTES 3072
#define FETCH_ROWS 4 /* fetching a panel costs about as much as multiplying it by this many rows */

/* A run of one expert's pairs, cut into tiles of nearly equal height. */
typedef struct {
    i64 expert, first, count, tiles;
    int is_staged; /* this thread's scratch still holds its activations */
} Block;

INLINE i64 pair_at(const Gemm *g, i64 index) { return g->order ? g->order[index] : index; }
INLINE i64 tile_start(const Block *b, i64 tile) { return b->first + b->count * tile / b->tiles; }
INLINE i64 even_columns(const Gemm *g) { return (g->columns + 1) & ~1; }
INLINE i64 tile_bytes(const Gemm *g, int kind) { return CEIL_DIV(g->columns, is_dot(kind) ? 32 : 16) * TILE_ROWS * 64; }

/* One 64-byte piece of a staged row, from the `left` columns at `x` and then zeros. */
INLINE void stage_piece(int dot, int fp8, const char *x, i64 left, char *piece) {
    const int whole = dot ? 32 : 16;
    UNROLL for (int k = 0; k < whole; k += LANES) {
        vf v = fp8 ? load_fp8((const uint8_t *)x + k, MAX(left - k, 0)) : load_n((const float *)x + k, MAX(left - k, 0));
        vu16 halves = __builtin_convertvector(fp8 ? (vu)v >> 16 : encode_bf16(v), vu16);
        if (dot) memcpy(piece + 2 * k, &halves, sizeof halves);
        else store(piece + 4 * k, v);
    }
}

INLINE void stage_pieces(int dot, int fp8, const char *x, i64 left, char *line, i64 pitch) {
    const i64 whole = dot ? 32 : 16;
    for (; left >= whole; left -= whole, x += whole * (fp8 ? 1 : 4), line += pitch) stage_piece(dot, fp8, x, whole, line);
    if (left) stage_piece(dot, fp8, x, left, line);
}

/* Its pieces lie `pitch` apart. */
static void stage_row(const Gemm *g, int kind, i64 row, char *line, i64 pitch) {
    const char *x = g->x + row * g->x_stride;
    if (is_dot(kind) && g->x_scale) stage_pieces(1, 1, x, g->columns, line, pitch);
    else if (is_dot(kind)) stage_pieces(1, 0, x, g->columns, line, pitch);
    else if (g->x_scale) stage_pieces(0, 1, x, g->columns, line, pitch);
    else stage_pieces(0, 0, x, g->columns, line, pitch);
}

/* Returns the kind that reads the widened panel, which gives the same sums bit for bit. */
static int widen_panel(int kind, const char *panel, i64 columns, vf *out) {
    for (i64 k = 0; k < columns; k += 2) {
        const char *pair = panel + k * PANEL * element_bytes(kind);
#if defined(ISA_BF16)
        if (is_dot(kind)) {
            load_bf16_pairs(DOT_FP8, pair, out + k);
            continue;
        }
#endif
        for (int odd = 0; odd < 2; odd++) load_column(kind, pair, odd, out + 2 * (k + odd));
    }
    return is_dot(kind) ? DOT_WIDENED : F32;
}

/* Pairs first..first + rows against `panels` panels, `spacing` apart. */
typedef struct {
    i64 expert, first, rows, panel, panels, spacing;
} Patch;

INLINE i64 group_columns(const Gemm *g) { return g->group ? g->group : even_columns(g); }

INLINE const float *group_scales(const Gemm *g, Patch at, i64 index) {
    return g->scale + (at.expert * g->groups + (g->groups > 1 ? index : 0)) * CEIL_DIV(g->width, PANEL) * PANEL;
}

INLINE void prefetch_scales(const Gemm *g, Patch at, i64 index) {
    for (int p = 0; p < at.panels; p++)
        for (int line = 0; line < PANEL; line += 16) PREFETCH(group_scales(g, at, index) + (at.panel + p * at.spacing) * PANEL + line);
}

/* A tile's results lie a whole row apart, and storing them would otherwise wait for each line in turn. */
INLINE void prefetch_results(const Gemm *g, Patch at) {
    for (int r = 0; r < at.rows; r++)
        for (int line = 0; line < PANEL; line += 16) PREFETCH(g->out + pair_at(g, at.first + r) * g->width + at.panel * PANEL + line);
}

/* Scales one group's sums and adds them to the totals. Those of the last group are stored. */
INLINE void add_group(const Gemm *given, Patch at, i64 index, float gain, vf (*sums)[2], vf (*totals)[2]) {
    const Gemm copy = *given, *g = &copy; /* which no store can change */
    const float *scale = group_scales(g, at, index);
    const int more = (index + 1) * group_columns(g) < even_columns(g);
    for (int r = 0; r < at.rows; r++) {
        const i64 pair = pair_at(g, at.first + r), row = (uint32_t)pair / (uint32_t)g->pairs_per_row;
        const float x_scale = g->x_scale ? g->x_scale[row * g->x_groups + (g->x_groups > 1 ? index : 0)] : 1;
        for (int p = 0; p < at.panels; p++)
            UNROLL for (int v = 0; v < 2; v++) {
                const i64 n = (at.panel + p * at.spacing) * PANEL + v * LANES;
                vf before = index ? totals[r * at.panels + p][v] : g->bias ? load(g->bias + at.expert * CEIL_DIV(g->width, PANEL) * PANEL + n) : splat(0);
                vf total = fmadd(sums[r * at.panels + p][v], load(scale + n) * (x_scale * gain), before);
                if (more) totals[r * at.panels + p][v] = total;
                else if (n < g->width) store_n(g->out + pair * g->width + n, total, g->width - n);
            }
    }
}

static void run_tile(const Gemm *g, int kind, float gain, Tile t, Patch at) {
    const i64 columns = even_columns(g), group = group_columns(g);
    vf sums[TILE_ROWS][2], totals[TILE_ROWS][2];
    if (at.panels == 1) prefetch_results(g, at);
    for (i64 index = 0; index * group < columns; index++) {
        t.first = index * group, t.last = MIN(t.first + group, columns);
        prefetch_scales(g, at, index);
        multiply(kind, at.rows, at.panels, &t, sums);
        add_group(g, at, index, gain, sums, totals);
    }
}

#if defined(ISA_AMX)
/* The first rows widen each panel as they go, and the others read what they left. */
static void run_amx_block(const Gemm *g, const Block *b, i64 first_panel, i64 last_panel) {
    const i64 columns = even_columns(g), group = group_columns(g), chunks = CEIL_DIV(columns, AMX_CHUNK);
    const i64 height = CEIL_DIV(b->count, CEIL_DIV(b->count, AMX_ROWS)), rows = 2 * height;
    const i64 tiles = CEIL_DIV(b->count, rows), tile_size = chunks * rows * 64;
    char *staged = scratch(tiles * tile_size + chunks * AMX_CHUNK * 64);
    if (!staged) return;
    for (i64 i = 0; !b->is_staged && i < b->count; i++)
        stage_row(g, DOT_FP8, pair_at(g, b->first + i) / g->pairs_per_row, staged + i / rows * tile_size + i % rows * 64, rows * 64);

    AmxTile t = {.widened = staged + tiles * tile_size, .height = height, .columns = columns, .mask = tiles > 1 ? -1 : AMX_RING - 1};
    vf sums[2 * AMX_ROWS][2], totals[2 * AMX_ROWS][2];
    amx_configure(height);
    for (i64 panel = first_panel; panel < last_panel; panel++)
        for (i64 tile = 0; tile < tiles; tile++) {
            const Patch at = {b->expert, b->first + tile * rows, MIN(rows, b->count - tile * rows), panel, 1, 0};
            t.x = staged + tile * tile_size;
            t.packed = tile ? NULL : g->weight + (b->expert * CEIL_DIV(g->width, PANEL) + panel) * columns * PANEL;
            for (i64 index = 0; index * group < columns; index++) {
                prefetch_scales(g, at, index);
                amx_multiply(&t, index * group, MIN((index + 1) * group, columns), at.rows, sums);
                add_group(g, at, index, 1, sums, totals);
            }
        }
    _tile_release();
}
#endif

static void run_block(const Gemm *g, int kind, const Block *b, i64 first_panel, i64 last_panel) {
#if defined(ISA_AMX)
    if (kind == DOT_FP8 && g->group % AMX_CHUNK == 0) return run_amx_block(g, b, first_panel, last_panel);
#endif
    const i64 columns = even_columns(g), panel_bytes = columns * PANEL * element_bytes(kind);
    const i64 tile_size = tile_bytes(g, kind);
    const int widen = b->count > WIDEN_FROM && g->type != F32 && !(kind == FP8 && reads_halves_freely());
    const int reuse = STORES_HALVES && kind == FP8 && b->tiles > 1 && !widen; /* the first tile's halves serve the others */
    char *staged = scratch(b->tiles * tile_size + (widen || reuse ? columns * PANEL * 4 : 0));
    if (!staged) return;
    for (i64 tile = 0; !b->is_staged && tile < b->tiles; tile++)
        for (i64 first = tile_start(b, tile), i = first; i < tile_start(b, tile + 1); i++)
            stage_row(g, kind, pair_at(g, i) / g->pairs_per_row, staged + tile * tile_size + (i - first) * 64, TILE_ROWS * 64);

    const char *weight = g->weight + b->expert * CEIL_DIV(g->width, PANEL) * panel_bytes;
    /* Panels taken together lie far apart, so that each stream runs on into its next panel. */
    const i64 at_once = panels_at_once(b->count), rounds = CEIL_DIV(last_panel - first_panel, at_once);
    const i64 lead = at_once > 2 ? PREFETCH_BYTES / 2 : PREFETCH_BYTES;
    for (i64 at = 0; at < lead; at += 64) /* each stream's start, which no earlier read prefetches */
        for (i64 panel = first_panel; panel < last_panel; panel += rounds) PREFETCH(weight + panel * panel_bytes + at);
    for (i64 panel = first_panel; panel < first_panel + rounds; panel++) {
        const i64 panels = CEIL_DIV(last_panel - panel, rounds);
        const char *packed = weight + panel * panel_bytes;
        Tile t = {.panels = packed, .panel_bytes = rounds * panel_bytes, .ahead = packed + lead};
        int reader = kind;
        if (widen) {
            t.panels = staged + b->tiles * tile_size;
            reader = widen_panel(kind, packed, columns, (vf *)t.panels);
        }
        for (i64 tile = 0; tile < b->tiles; tile++) {
            const i64 first = tile_start(b, tile), rows = tile_start(b, tile + 1) - first;
            t.x = staged + tile * tile_size;
            if (widen) t.ahead = tile == b->tiles - 1 ? packed + panel_bytes : t.panels;
            if (reuse && !tile) t.halves = staged + b->tiles * tile_size;
            if (reuse && tile) t.ahead = t.panels = t.halves, reader = F16;
            run_tile(g, reader, kind == FP8 ? FP8_WIDEN_GAIN : 1, t, (Patch){b->expert, first, rows, panel, panels, rounds});
        }
    }
}

/* With all (block, panel) tasks laid end to end by their cost, runs those that start in from..to. Returns the cost of all.
 * `staged` is the first pair of the block that this thread ran last. */
static i64 run_stretch(const Gemm *g, int kind, i64 block_rows, i64 from, i64 to, i64 *staged) {
    const i64 panels = CEIL_DIV(g->width, PANEL);
    i64 cost = 0;
    for (i64 expert = 0; expert < g->experts; expert++) {
        const i64 start = g->starts ? g->starts[expert] : 0;
        const i64 count = (g->starts ? g->starts[expert + 1] : g->pairs) - start;
        const i64 blocks = count ? CEIL_DIV(count, block_rows) : 0;
        for (i64 i = 0; i < blocks; i++) {
            const i64 first = count * i / blocks, rows = count * (i + 1) / blocks - first, each = rows + FETCH_ROWS;
            const i64 low = CEIL_DIV(MAX(from - cost, 0), each), high = MIN(CEIL_DIV(MAX(to - cost, 0), each), panels);
            const Block block = {expert, start + first, rows, CEIL_DIV(rows, TILE_ROWS), *staged == start + first};
            if (low < high) run_block(g, kind, &block, low, high), *staged = block.first;
            cost += each * panels;
        }
    }
    return cost;
}

/* Each thread takes one long stretch, and then they claim short pieces of the last third, so that they end together. */
void scaled_mm(const Gemm *g, Team team) {
    int kind = g->type;
#if defined(ISA_BF16)
    if (kind == FP8 && (g->x_scale || g->narrow)) kind = DOT_FP8;
#endif
    const i64 block_rows = MIN(MAX(BLOCK_BYTES / tile_bytes(g, kind), 8) * TILE_ROWS, BLOCK_ROWS);
    i64 staged = -1;
    const i64 cost = run_stretch(g, kind, block_rows, 0, 0, &staged), rows = MIN(CEIL_DIV(g->pairs, g->experts), block_rows);
    const i64 shortest = panels_at_once(rows) * (rows + FETCH_ROWS);
    const i64 pieces = MIN(cost / 3 / shortest, 8 * team.size);
    const i64 rest = team.size > 1 && pieces >= team.size ? cost / 3 : 0, fixed = cost - rest;
    run_stretch(g, kind, block_rows, fixed * team.rank / team.size, fixed * (team.rank + 1) / team.size, &staged);
    for (i64 piece; rest && (piece = claim_task(team) - team.size) < pieces;)
        run_stretch(g, kind, block_rows, fixed + rest * piece / pieces, fixed + rest * (piece + 1) / pieces, &staged);
}

void embed(const Embed *e, Team team) {
    FOR_SHARE(token, e->count, team) {
        const i64 row = e->ids[token] - e->first, columns = (e->columns + 1) & ~1;
        const i64 panel = row / PANEL * PANEL * columns, lane = row % PANEL;
        const uint16_t *halves = (const uint16_t *)e->table;
        for (i64 k = 0; k < e->columns; k++) {
            union { float value; uint32_t bits; } element;
            if (row < 0 || row >= e->rows) element.value = 0;
            else if (e->type == BF16) element.bits = (uint32_t)halves[panel + (k & ~1) * PANEL + 2 * lane + k % 2] << 16;
            else if (e->type == F16) element.value = half_to_float(halves[panel + k * PANEL + lane]);
            else element.value = ((const float *)e->table)[panel + k * PANEL + lane];
            e->out[token * e->columns + k] = element.value * (float)e->multiplier;
        }
    }
}
