/* Decoding the streams that parsed.h has loaded. */
#ifndef GW_PARSED_STREAMS_H
#define GW_PARSED_STREAMS_H

#include "rans_together.h"

static bool decode_alone(const stream *s, arena work) {
    if (s->coder == RICE) return !gw_rice_decode(s->payload, s->width, s->shift, s->symbols);
    if (s->coder == NONE && s->width) return !gw_unpack(s->payload, s->width, s->symbols);
    if (s->coder == NONE) return memset(s->symbols.data, 0, bytes_of(s->symbols));
    const size_t cells = gw_rans_decode_scratch(MIN(s->tables, MAX_TABLES));
    const u32_out scratch = {reserve(&work, 4 * cells), cells, 4};
    const token_form form = form_of(s);
    return scratch.data &&
           !gw_rans_decode(s->side, s->payload, lanes_of(s), s->width, form.mantissa, s->shift,
                           symbols_of(s->row_classes), symbols_of(s->column_classes), s->tables,
                           s->floor, scratch, s->symbols);
}

static void decode_streams(stream *streams, const stream *end, arena work) {
    arena for_slots = work;
    slot_memory *memory = reserve(&for_slots, STATES * sizeof(slot_memory));
    /* Streams with contexts come second, since they need their classes. */
    for (int has_contexts = 0; has_contexts < 2; has_contexts++) {
        for (size_t lanes = 1; memory && lanes <= MOST_LANES; lanes *= 2)
            decode_together(streams, end, lanes, has_contexts, memory);
        for (stream *s = streams; s < end; s++)
            if (s->progress == WAITING && !!s->row_classes == has_contexts)
                s->progress = decode_alone(s, work) ? DECODED : REFUSED;
    }
}

#endif
