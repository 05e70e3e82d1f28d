/* Segments and streams as structs, from the integers that the `parse` functions of gradwire/format
 * give. Each load_* here takes the same integers as its `load` there.
 *
 * The format's rules on these fields are checked already. They are checked here only as far as it
 * takes to stay inside the buffers.
 */
#ifndef GW_PARSED_H
#define GW_PARSED_H

#include "kernel.h"

/* The spec's ids. */
enum { NONE, RICE, RANS, RANS_WITH_CONTEXTS };
enum { DENSE, INT32, INT64, DELTA, BITMAP, SEEDED };
enum { RAW, AFFINE, TABLE, GRID, LOWRANK };
enum { REPLACE, ADD };
enum { FLOAT64, FLOAT32, LAST_FLOAT = 5, BOOL = 16, LAST_DTYPE = BOOL };

/* Beyond any small tensor, and so far from 2^64 that no product of two counts wraps. */
enum { MAX_COUNT = 1 << 24 };
enum { MAX_PLANES = 8, CACHE_LINE = 64 };

/* Scratch memory that is handed out from the front. */
typedef struct {
    uint8_t *next;
    size_t left;
} arena;

/* Gives NULL if there is no room. */
INLINE void *reserve(arena *a, size_t bytes) {
    const size_t lead = (0 - (uintptr_t)a->next) % CACHE_LINE;
    /* Room is judged by the worst lead, so that no result depends on an address. */
    if (!a->next || a->left < CACHE_LINE || bytes > a->left - CACHE_LINE) return NULL;
    uint8_t *start = a->next + lead;
    a->next = start + bytes;
    a->left -= CACHE_LINE + bytes;
    return start;
}

typedef enum { WAITING, DECODED, REFUSED } progress;

typedef struct stream {
    uint64_t coder, width, form, shift, tables, floor;
    bytes_in side, payload;
    const struct stream *row_classes, *column_classes;
    items_out symbols;
    progress progress;
} stream;

INLINE items_in symbols_of(const stream *s) {
    return s ? (items_in){s->symbols.data, s->symbols.n, s->symbols.item} : (items_in){NULL, 0, 1};
}
INLINE size_t lanes_of(const stream *s) { return (size_t)1 << (s->form & 7); }

typedef struct {
    uint64_t start, span, count, encoding, kind, block, seed;
    const stream *positions;
    /* A block's elements, scales, tables, magnitudes or scale. */
    bytes_in bytes;
    const stream *streams[MAX_PLANES];
    union {
        struct {
            uint64_t dtype, item, has_planes;
        } raw;
        struct {
            uint64_t group, shared_zero;
        } affine;
        struct {
            uint64_t group, size;
        } table;
        bool trellis;
    };
} segment;

/* Loading never stops early: after a failure it gives zeros, and the flags tell afterwards. */
typedef struct {
    const uint64_t *next, *end;
    bytes_in message;
    uint64_t origin; /* of the record's body */
    stream *free_streams, *streams_end;
    arena symbols;
    bool failed, full;
} loader;

INLINE uint64_t field(loader *l) {
    if (LIKELY(l->next < l->end)) return *l->next++;
    l->failed = true;
    return 0;
}

INLINE bytes_in load_bytes(loader *l) {
    const uint64_t start = l->origin + field(l), end = l->origin + field(l);
    if (LIKELY(start <= end && end <= l->message.n))
        return (bytes_in){l->message.data + start, end - start, 1};
    l->failed = true;
    return (bytes_in){NULL, 0, 1};
}

/* The symbols get the narrowest items that hold them, of at least `item` bytes. */
static const stream *load_stream(loader *l, uint64_t count, size_t item, bool nested) {
    l->full |= l->free_streams == l->streams_end;
    if (l->failed || l->full) return NULL;
    stream *s = l->free_streams++;
    *s = (stream){.tables = 1, .progress = WAITING};
    s->coder = field(l), s->width = field(l);
    if (s->coder == RANS_WITH_CONTEXTS && !nested) {
        const uint64_t columns = field(l);
        s->tables = field(l), s->floor = field(l);
        s->row_classes = load_stream(l, count / MAX(columns, 1), 1, true);
        s->column_classes = load_stream(l, columns, 1, true);
        s->coder = RANS;
    }
    if (s->coder == RANS) s->form = field(l);
    if (s->coder != NONE) s->shift = field(l);
    if (s->coder == RANS) s->side = load_bytes(l);
    s->payload = load_bytes(l);
    l->failed |= s->coder > RANS || s->width > 64 || !count || count > MAX_COUNT;
    if (l->failed || l->full) return NULL;
    while (8 * item < s->width) item *= 2;
    s->symbols = (items_out){(void *)s->payload.data, count, item};
    if (s->coder == NONE && s->width == 8 * item && s->payload.n == count * item) {
        s->progress = DECODED;
    } else {
        l->full |= !(s->symbols.data = reserve(&l->symbols, count * item));
    }
    return s;
}

INLINE void load_block(loader *l, segment *s) {
    const uint64_t count = s->count;
    const stream **streams = s->streams;
    if (s->block == RAW) {
        s->raw.dtype = field(l), s->raw.item = field(l), s->raw.has_planes = field(l);
        l->failed |= !s->raw.item || s->raw.item > MAX_PLANES;
        if (!s->raw.has_planes) s->bytes = load_bytes(l);
        for (size_t k = 0; s->raw.has_planes && !l->failed && k < s->raw.item; k++)
            streams[k] = load_stream(l, count, 1, false);
    } else if (s->block == AFFINE) {
        s->affine.group = field(l), s->affine.shared_zero = field(l);
        s->bytes = load_bytes(l);
        if (!s->affine.shared_zero)
            streams[1] = load_stream(l, (count - 1) / MAX(s->affine.group, 1) + 1, 1, false);
        streams[0] = load_stream(l, count, 1, false);
    } else if (s->block == TABLE) {
        s->table.group = field(l), s->table.size = field(l);
        s->bytes = load_bytes(l);
        streams[0] = load_stream(l, count, 1, false);
    } else if (s->block == GRID) {
        s->trellis = field(l);
        s->bytes = load_bytes(l);
        streams[0] = load_stream(l, count, 1, false);
    } else if (s->block == LOWRANK) {
        const uint64_t columns = field(l), rank = field(l);
        s->bytes = load_bytes(l);
        l->failed |= !columns || columns > count || count % columns;
        streams[0] = load_stream(l, rank, 2, false);
        streams[1] = load_stream(l, rank * (count / MAX(columns, 1)), 2, false);
        streams[2] = load_stream(l, rank * columns, 2, false);
    } else {
        l->failed = true;
    }
}

INLINE void load_segment(loader *l, segment *s) {
    enum { LAYER, START, SPAN, COUNT, ENCODING, LAST, KIND, BLOCK, ORIGIN, OWN_FIELDS = 13 };
    uint64_t own[OWN_FIELDS];
    for (size_t k = 0; k < OWN_FIELDS; k++) own[k] = field(l);
    *s = (segment){.start = own[START], .span = own[SPAN], .count = own[COUNT]};
    s->encoding = own[ENCODING], s->kind = own[KIND], s->block = own[BLOCK];
    l->origin = own[ORIGIN];
    l->failed |= !s->count || s->count > MAX_COUNT || s->encoding > SEEDED || s->kind > ADD;
    l->failed |= s->encoding == DENSE && s->count != s->span;
    if (s->encoding == SEEDED) {
        s->seed = field(l);
    } else if (s->encoding != DENSE) {
        s->positions =
            load_stream(l, s->encoding == BITMAP ? (s->span + 7) / 8 : s->count, 1, false);
    }
    load_block(l, s);
}

#endif
