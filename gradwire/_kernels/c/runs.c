/* A run of streams, with the short rANS ones side by side, and their symbols put end to end. */
#include "parsed_streams.h"

enum { MOST_STREAMS = 160 };
enum { WORK_BYTES = STATES * sizeof(slot_memory) + (1 << 16) };

size_t gw_decode_run_scratch(size_t bytes) {
    return WORK_BYTES + bytes + MOST_STREAMS * CACHE_LINE;
}

INLINE int64_t widen_symbols(int size, items_in from, items_out to) {
    for (size_t i = 0; i < from.n; i++) store((int)to.item, to.data, i, load(size, from.data, i));
    return 0;
}

int64_t gw_decode_run(bytes_in body, u64_in fields, bytes_out scratch, items_out symbols) {
    REQUIRE(scratch.n >= WORK_BYTES && symbols.item <= 8);
    stream streams[MOST_STREAMS];
    const stream *listed[MOST_STREAMS];
    loader l = {fields.data,
                fields.data + fields.n,
                body,
                0,
                streams,
                streams + MOST_STREAMS,
                .symbols = {scratch.data + WORK_BYTES, scratch.n - WORK_BYTES}};
    size_t count = 0;
    while (l.next < l.end) {
        const stream *s = load_stream(&l, field(&l), 1, false);
        if (l.failed || l.full) return 0;
        listed[count++] = s;
    }
    decode_streams(streams, l.free_streams, (arena){scratch.data, WORK_BYTES});
    for (const stream *s = streams; s < l.free_streams; s++)
        if (s->progress != DECODED) return 0;
    for (size_t k = 0; k < count; k++) {
        const items_in own = symbols_of(listed[k]);
        REQUIRE(own.n <= symbols.n && own.item <= symbols.item);
        if (own.item == symbols.item) {
            memcpy(symbols.data, own.data, bytes_of(own));
        } else {
            REQUIRE(!BY_SIZE(own.item, widen_symbols, own, symbols));
        }
        symbols.data = (uint8_t *)symbols.data + own.n * symbols.item, symbols.n -= own.n;
    }
    return !symbols.n;
}
