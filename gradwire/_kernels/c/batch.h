/* A batch is one flat array, and a table of where each of its parts ends. */
#ifndef GW_BATCH_H
#define GW_BATCH_H

#include "kernel.h"

/* The items of `array` from `from` to `to`, as an array of another type with items of that size. */
#define SLICE(type, array, from, to)                                                               \
    ((type){(void *)((uintptr_t)(array).data + (from) * (array).item), (to) - (from), (array).item})
#define NO_ARRAY(type) ((type){NULL, 0, 1})

typedef struct {
    size_t from, to;
} part;

/* Moves `p` on to part `k`. Gives whether that lies within `n` items. */
INLINE bool next_part(u64_in ends, size_t k, size_t n, part *p) {
    *p = (part){p->to, ends.data[k]};
    return p->from <= p->to && p->to <= n;
}
#define PART(type, array, p) SLICE(type, array, (p).from, (p).to)

enum { MAX_VARINT = 10 };

INLINE size_t varint_size(uint64_t value) { return (MAX(bitlen(value), 1) + 6) / 7; }

/* Gives how many bytes it wrote. */
INLINE size_t put_varint(uint8_t *out, uint64_t value) {
    size_t at = 0;
    for (; value >= 0x80; value >>= 7) out[at++] = (uint8_t)(value | 0x80);
    out[at++] = (uint8_t)value;
    return at;
}

#endif
