/* Reading and writing the spec's bit strings. Neither side leaves its buffer: a reader sees zeros
 * past the end and a writer drops what does not fit, and each is asked afterwards how it went.
 */
#ifndef GW_BIT_STRING_H
#define GW_BIT_STRING_H

#include "kernel.h"

typedef struct {
    const uint8_t *data;
    size_t size;
    uint64_t at; /* in bits */
} bit_reader;

/* At least 57 bits. */
INLINE uint64_t peek(const bit_reader *r) {
    size_t byte = r->at >> 3;
    uint64_t bits = 0;
    if (LIKELY(byte + 8 <= r->size)) {
        bits = load(8, r->data + byte, 0);
    } else {
        for (size_t i = byte; i < r->size; i++) bits |= (uint64_t)r->data[i] << 8 * (i - byte);
    }
    return bits >> (r->at & 7);
}

INLINE uint64_t read_short(bit_reader *r, unsigned count) {
    uint64_t bits = peek(r) & ((1ull << count) - 1);
    r->at += count;
    return bits;
}

INLINE uint64_t read_bits(bit_reader *r, unsigned count) {
    if (LIKELY(count <= 56)) return read_short(r, count);
    uint64_t low = read_short(r, 32);
    return low | read_short(r, count - 32) << 32;
}

INLINE bool overran(const bit_reader *r) { return r->at > 8 * (uint64_t)r->size; }
INLINE bool used_up(const bit_reader *r) { return (r->at + 7) / 8 == r->size && !peek(r); }

/* Writes eight bytes at a time, so its buffer needs that many to spare. */
typedef struct {
    uint8_t *data;
    size_t size, at;
    uint64_t held;
    unsigned count;
} bit_writer;

INLINE void write_short(bit_writer *w, uint64_t bits, unsigned count) {
    w->held |= bits << w->count;
    w->count += count;
    if (LIKELY(w->at + 8 <= w->size)) store(8, w->data + w->at, 0, w->held);
    w->at += w->count >> 3;
    w->held >>= w->count & 56;
    w->count &= 7;
}

/* `bits` must have no bit set above `count`. */
INLINE void write_bits(bit_writer *w, uint64_t bits, unsigned count) {
    if (!LIKELY(count <= 56)) {
        write_short(w, (uint32_t)bits, 32);
        bits >>= 32;
        count -= 32;
    }
    write_short(w, bits, count);
}

INLINE int64_t bytes_written(bit_writer *w) {
    write_short(w, 0, 0);
    REQUIRE(w->at + 8 <= w->size);
    return (int64_t)w->at + (w->count > 0);
}

#endif
