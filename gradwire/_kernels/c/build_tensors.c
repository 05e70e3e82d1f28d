/* Building many small tensors in one call, with the kernels that build a large one.
 *
 * Tensors go a group at a time. First all the streams of a group are decoded, so that short rANS
 * streams can go side by side. Then each tensor is built from its segments.
 */
#include <math.h>

#include "parsed_streams.h"

enum { GROUP_STREAMS = 128, GROUP_SEGMENTS = 32, GROUP_TENSORS = 32 };

typedef struct {
    uint8_t *out, *built;
    uint64_t dtype, item, size;
    bool as_entries;
    const segment *segments, *segments_end;
    const stream *streams, *streams_end;
} tensor;

typedef struct {
    tensor tensors[GROUP_TENSORS];
    segment segments[GROUP_SEGMENTS];
    stream streams[GROUP_STREAMS];
    size_t tensor_count, segment_count;
} group;

static bool decode_positions(const segment *s, uint64_t *out, arena work) {
    const u64_out positions = {out, s->count, 8};
    const items_in symbols = symbols_of(s->positions);
    if (s->encoding <= DELTA)
        return !gw_positions_decode(symbols, s->encoding == DELTA, s->start, s->span, positions);
    bytes_in bitmap = {symbols.data, bytes_of(symbols), 1};
    if (s->encoding == SEEDED) {
        const bytes_out drawn = {reserve(&work, (s->span + 7) / 8), (s->span + 7) / 8, 1};
        if (!drawn.data) return false;
        memset(drawn.data, 0, drawn.n);
        if (gw_seeded_draw(s->seed, s->span, s->count, drawn)) return false;
        bitmap = (bytes_in){drawn.data, drawn.n, 1};
    }
    return gw_bitmap_decode(bitmap, s->start, s->span, positions) == (int64_t)s->count;
}

/* Writes the elements of a `raw` block. */
static bool copy_elements(const segment *s, items_out out) {
    if (s->block != RAW || s->raw.item != out.item) return false;
    bytes_in p[MAX_PLANES] = {s->bytes};
    for (size_t k = 0; s->raw.has_planes && k < out.item; k++)
        p[k] = (bytes_in){s->streams[k]->symbols.data, bytes_of(s->streams[k]->symbols), 1};
    if (s->raw.has_planes && out.item > 1) {
        const bool rotate = s->raw.dtype <= LAST_FLOAT;
        return !gw_planes_join(out, rotate, p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7]);
    }
    if (p[0].n != bytes_of(out)) return false;
    memcpy(out.data, p[0].data, p[0].n);
    uint8_t all = 0;
    for (size_t i = 0; s->raw.dtype == BOOL && i < out.n; i++) all |= ((uint8_t *)out.data)[i];
    return all <= 1;
}

INLINE bool is_narrow(uint64_t dtype) { return dtype > FLOAT32 && dtype <= LAST_FLOAT; }

static bool add_elements(const segment *s, reals_out sum, bool add, arena work) {
    const items_out elements = {reserve(&work, sum.n * s->raw.item), sum.n, s->raw.item};
    if (!elements.data || !copy_elements(s, elements)) return false;
    items_in values = {elements.data, elements.n, elements.item};
    if (is_narrow(s->raw.dtype)) {
        const f32_out wide = {reserve(&work, 4 * sum.n), sum.n, 4};
        if (!wide.data || gw_widen(values, s->raw.dtype, wide)) return false;
        values = (items_in){wide.data, wide.n, 4};
    }
    return !gw_add_values(values, sum, add);
}

/* Applies a block as an `add` layer. Without `add`, `sum` counts as zeros. */
static bool expand_block(const segment *s, reals_out sum, bool add, arena work) {
    if (s->block == RAW) return add_elements(s, sum, add, work);
    const items_in codes = symbols_of(s->streams[0]);
    if (s->block == GRID) return !gw_grid_expand(codes, s->trellis, s->bytes, sum, add);
    if (s->block == AFFINE) {
        const uint64_t shared = s->affine.shared_zero - 1;
        const items_in zeros =
            s->streams[1] ? symbols_of(s->streams[1]) : (items_in){&shared, 1, 8};
        return !gw_affine_expand(codes, s->affine.group, s->bytes, zeros, sum, add);
    }
    /* A copy is aligned, and cannot change between its check and its use. */
    void *reals = reserve(&work, s->bytes.n);
    if (!reals || !s->bytes.n) return false;
    memcpy(reals, s->bytes.data, s->bytes.n);
    if (s->block == TABLE) {
        const reals_in tables = {reals, s->bytes.n / sum.item, sum.item};
        return !gw_table_expand(codes, s->table.group, s->table.size, tables, sum, add);
    }
    if (s->bytes.n != sum.item) return false;
    if (!isfinite(sum.item == 4 ? (double)*(float *)reals : *(double *)reals)) return false;
    const items_in left = symbols_of(s->streams[1]), right = symbols_of(s->streams[2]);
    const size_t cells = gw_lowrank_expand_scratch(codes.n, right.n / codes.n);
    const u32_out scratch = {reserve(&work, 4 * cells), cells, 4};
    const reals_in onto = {sum.data, add ? sum.n : 0, sum.item};
    const bytes_in scale = {reals, sum.item, 1};
    return scratch.data && !gw_lowrank_expand(codes, left, right, scale, 0, onto, sum, scratch);
}

/* Gives each item of `target` the segment's value, or adds that to it. */
static bool put_values(const segment *s, items_out target, bool add, arena work) {
    if (s->kind == REPLACE) return copy_elements(s, target);
    return expand_block(s, (reals_out){target.data, target.n, target.item}, add, work);
}

INLINE int64_t gather(int size, items_out from, const uint64_t *positions, items_out values) {
    for (size_t i = 0; i < values.n; i++) {
        const uint64_t at = positions[i];
        REQUIRE(at < from.n);
        store(size, values.data, i, load(size, from.data, at));
    }
    return 0;
}

/* The `first` segment finds anything in `target`, and defines all of it. */
static bool apply_segment(const segment *s, items_out target, bool first, arena work) {
    const size_t item = target.item;
    if (s->start > target.n || s->span > target.n - s->start) return false;
    if (first && (s->encoding != DENSE || s->span < target.n))
        memset(target.data, 0, bytes_of(target));
    if (s->encoding == DENSE) {
        const items_out part = {(uint8_t *)target.data + s->start * item, s->span, item};
        return put_values(s, part, !first, work);
    }
    uint64_t *positions = reserve(&work, 8 * s->count);
    const items_out values = {reserve(&work, item * s->count), s->count, item};
    if (!positions || !values.data || !decode_positions(s, positions, work)) return false;
    if (!first && s->kind == ADD && BY_SIZE(item, gather, target, positions, values)) return false;
    return put_values(s, values, !first, work) &&
           !gw_scatter((items_in){values.data, values.n, item}, (u64_in){positions, values.n, 8},
                       target);
}

static bool build(const tensor *t, arena work) {
    for (const stream *s = t->streams; s < t->streams_end; s++)
        if (s->progress != DECODED) return false;
    items_out elements = {t->out, t->size, t->item};
    const segment *begin = t->segments, *end = t->segments_end;
    segment values;
    if (t->as_entries) {
        if (end - begin != 1 || begin->count != t->size || begin->encoding == DENSE) return false;
        if (!decode_positions(begin, (uint64_t *)t->out, work)) return false;
        /* The values make a small dense tensor of their own. */
        elements.data = t->out + 8 * t->size;
        values = *begin;
        values.encoding = DENSE, values.start = 0, values.span = t->size;
        begin = &values, end = begin + 1;
    }
    if (begin == end) return memset(elements.data, 0, bytes_of(elements));
    const segment *s = begin;
    if (s->kind == ADD) {
        const bool narrow = is_narrow(t->dtype);
        const items_out sum =
            narrow ? (items_out){reserve(&work, 4 * t->size), t->size, 4} : elements;
        if (!sum.data || sum.item < 4) return false;
        for (; s < end && s->kind == ADD; s++)
            if (!apply_segment(s, sum, s == begin, work)) return false;
        if (narrow && gw_narrow((f32_in){sum.data, sum.n, 4}, t->dtype, elements)) return false;
    }
    for (; s < end; s++)
        if (s->kind == ADD || !apply_segment(s, elements, s == begin, work)) return false;
    return true;
}

INLINE size_t bytes_for(const tensor *t) { return t->size * (t->item + 8 * t->as_entries); }

/* Builds the group's tensors, and empties it. */
static void build_group(group *g, loader *l, arena symbols, arena work) {
    decode_streams(g->streams, l->free_streams, work);
    for (const tensor *t = g->tensors; t < g->tensors + g->tensor_count; t++) {
        /* What a failure leaves may differ between SIMD levels. */
        if (!(*t->built = build(t, work))) memset(t->out, 0, bytes_for(t));
    }
    g->tensor_count = g->segment_count = 0;
    l->free_streams = g->streams, l->symbols = symbols;
}

typedef enum { ADDED, NO_ROOM, UNSUITED } admission;

/* Adds the tensor whose segments' fields `l` has next, or else leaves both as they were. */
static admission admit(group *g, loader *l, tensor t) {
    loader own = *l;
    size_t count = g->segment_count;
    own.full = g->tensor_count == GROUP_TENSORS, own.failed = t.dtype > LAST_DTYPE;
    while (own.next < own.end && !own.failed && !(own.full |= count == GROUP_SEGMENTS))
        load_segment(&own, g->segments + count++);
    if (own.failed || own.full) return own.full ? NO_ROOM : UNSUITED;
    t.segments = g->segments + g->segment_count, t.segments_end = g->segments + count;
    t.streams = l->free_streams, t.streams_end = own.free_streams;
    g->tensors[g->tensor_count++] = t;
    g->segment_count = count;
    *l = own;
    return ADDED;
}

int64_t gw_build_tensors(bytes_in message, u64_in fields, u64_out scratch, u64_out out,
                         bytes_out built) {
    enum { PLACE, DTYPE, ITEM, SIZE, AS_ENTRIES, LENGTH, TENSOR_FIELDS };
    REQUIRE(scratch.n && out.n);
    /* A quarter holds a group's symbols, and the rest serves one step at a time. */
    const size_t quarter = bytes_of(scratch) / 4;
    const arena symbols = {(uint8_t *)scratch.data, quarter};
    const arena work = {symbols.next + quarter, 3 * quarter};
    group g;
    g.tensor_count = g.segment_count = 0;
    loader l = {.message = message, .symbols = symbols};
    l.free_streams = g.streams, l.streams_end = g.streams + GROUP_STREAMS;
    for (size_t k = 0, at = 0; k < built.n; k++) {
        uint64_t own[TENSOR_FIELDS];
        REQUIRE(fields.n - at >= TENSOR_FIELDS);
        memcpy(own, fields.data + at, sizeof own);
        at += TENSOR_FIELDS;
        tensor t = {.dtype = own[DTYPE], .item = own[ITEM], .size = own[SIZE]};
        t.as_entries = own[AS_ENTRIES], t.built = built.data + k;
        REQUIRE(own[LENGTH] <= fields.n - at && t.size <= MAX_COUNT);
        REQUIRE(t.item && t.item <= 8 && !(t.item & (t.item - 1)) && own[PLACE] % 8 == 0);
        REQUIRE(own[PLACE] <= bytes_of(out) && bytes_for(&t) <= bytes_of(out) - own[PLACE]);
        t.out = (uint8_t *)out.data + own[PLACE];
        *t.built = 0;
        l.next = fields.data + at, l.end = l.next + own[LENGTH];
        at += own[LENGTH];
        while (admit(&g, &l, t) == NO_ROOM && g.tensor_count) build_group(&g, &l, symbols, work);
    }
    build_group(&g, &l, symbols, work);
    return 0;
}
