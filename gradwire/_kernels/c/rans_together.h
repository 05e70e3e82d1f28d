/* Decoding several short rANS streams side by side.
 *
 * A short stream has one or two lanes, since each lane costs bytes. Every step of a lane waits for
 * the one before, so alone it leaves most of the CPU idle. Here STATES lanes of different streams
 * advance in one loop, and a stream that ends gives its slot to the next.
 */
#ifndef GW_RANS_TOGETHER_H
#define GW_RANS_TOGETHER_H

#include "parsed.h"
#include "rans_side.h"

/* More states than this do not fit in x86's registers. */
enum { STATES = 4, MOST_LANES = 2 };
/* A stream that needs more is long enough to pay for its own lanes. */
enum { MOST_CELLS = 1 << 14, MOST_WORDS = 1 << 12 };
/* Symbols of each stream between two checks of its words. */
enum { RUN = 1024 };
/* From this many symbols a word, a mispredicted branch for each word costs less than avoiding it.
 */
enum { SYMBOLS_FOR_A_BRANCH = 20 };

/* What a slot's loop reads and writes. It holds no address, since it lies in the caller's memory.
 */
typedef struct {
    struct {
        uint16_t freq, bias;
    } cells[MOST_CELLS];
    uint8_t cell_tokens[MOST_CELLS];
    /* A run reads at most a word for each symbol, and so needs no check of its own. */
    uint16_t words[MOST_WORDS + RUN + 1];
    uint8_t tables[RUN], tokens[RUN];
} slot_memory;

typedef struct {
    stream *stream; /* NULL if the slot is idle */
    uint32_t states[MOST_LANES], resolution, mask;
    size_t next_word, word_count, done;
    bit_reader side;
    contexts contexts;
    bool any_extra;
} slot;

INLINE token_form form_of(const stream *s) {
    return (token_form){(unsigned)s->form >> 3 & 7, (unsigned)s->shift};
}

/* One token that owns the only cell leaves the state as it is, and reads no word. */
static void make_idle(slot *t, slot_memory *m) {
    *t = (slot){.states = {STATE_FLOOR, STATE_FLOOR}};
    m->cells[0].freq = 1, m->cells[0].bias = 0;
    memset(m->tables, 0, RUN);
}

/* Gives whether the stream suits a slot, and is valid so far. */
static bool occupy(slot *t, slot_memory *m, stream *s) {
    const size_t lanes = lanes_of(s), n = s->symbols.n, coded = s->payload.n;
    *t = (slot){.stream = s, .word_count = coded / 2 - 2 * lanes};
    t->side = (bit_reader){s->side.data, s->side.n, 0};
    if (coded % 2 || t->word_count > MOST_WORDS || n % lanes || s->shift > s->width) return false;
    const items_in rows = symbols_of(s->row_classes), columns = symbols_of(s->column_classes);
    if (!make_contexts(rows, columns, s->tables, s->floor, n, &t->contexts)) return false;
    table read[MAX_TABLES];
    for (size_t k = 0; k < s->tables; k++) {
        if (read_table(&t->side, form_of(s), (unsigned)s->width, read + k)) return false;
        t->resolution = MAX(t->resolution, read[k].resolution);
        t->any_extra |= read[k].last >= first_with_extra(form_of(s));
        /* A lone token needs no decoding at all. */
        if (s->tables == 1 && read[k].first == read[k].last) return false;
    }
    if (s->tables << t->resolution > MOST_CELLS) return false;
    t->mask = (1u << t->resolution) - 1;
    for (size_t k = 0, at = 0; k < s->tables; k++) {
        for (unsigned token = read[k].first; token <= read[k].last; token++) {
            const size_t freq = (size_t)read[k].freq[token] << (t->resolution - read[k].resolution);
            for (size_t i = 0; i < freq; i++)
                m->cells[at + i].freq = (uint16_t)freq, m->cells[at + i].bias = (uint16_t)i;
            memset(m->cell_tokens + at, (int)token, freq);
            at += freq;
        }
    }
    memset(m->tables, 0, RUN);
    memcpy(m->words, s->payload.data + 4 * lanes, 2 * t->word_count);
    for (size_t lane = 0; lane < lanes; lane++)
        if ((t->states[lane] = (uint32_t)load(4, s->payload.data, lane)) < STATE_FLOOR)
            return false;
    return true;
}

/* Decodes the next `run` tokens of `count` slots. With `few_words` it branches to read one. */
INLINE void advance(const size_t count, const size_t lanes, const bool has_contexts,
                    const bool few_words, slot *restrict slots, slot_memory *restrict memory,
                    size_t run) {
    uint32_t x[STATES];
    size_t next[STATES];
    UNROLL for (size_t k = 0; k < count * lanes; k++) x[k] = slots[k / lanes].states[k % lanes];
    UNROLL for (size_t k = 0; k < count; k++) next[k] = slots[k].next_word;
    for (size_t i = 0; i < run; i += lanes) {
        UNROLL for (size_t k = 0; k < count * lanes; k++) {
            const size_t own = k / lanes, place = i + k % lanes;
            slot_memory *m = memory + own;
            const uint32_t resolution = slots[own].resolution;
            size_t cell = x[k] & slots[own].mask;
            if (has_contexts) cell = (cell | (size_t)m->tables[place] << resolution) % MOST_CELLS;
            m->tokens[place] = m->cell_tokens[cell];
            const uint32_t popped =
                m->cells[cell].freq * (x[k] >> resolution) + m->cells[cell].bias;
            x[k] = popped;
            if (!few_words) {
                x[k] = if_below(popped, STATE_FLOOR, popped << 16 | m->words[next[own]], popped);
                next[own] += ((uint64_t)popped - STATE_FLOOR) >> 63;
            } else if (!LIKELY(popped >= STATE_FLOOR)) {
                x[k] = popped << 16 | m->words[next[own]++];
            }
        }
    }
    UNROLL for (size_t k = 0; k < count * lanes; k++) slots[k / lanes].states[k % lanes] = x[k];
    UNROLL for (size_t k = 0; k < count; k++) slots[k].next_word = next[k];
}

INLINE void advance_slots(const size_t count, const size_t lanes, bool has_contexts, slot *slots,
                          slot_memory *memory, size_t run) {
    bool few_words = true;
    for (const slot *t = slots; t < slots + count; t++)
        few_words &= !t->stream || t->word_count * SYMBOLS_FOR_A_BRANCH <= t->stream->symbols.n;
    if (!has_contexts && !few_words) advance(count, lanes, false, false, slots, memory, run);
    if (!has_contexts && few_words) advance(count, lanes, false, true, slots, memory, run);
    if (has_contexts && !few_words) advance(count, lanes, true, false, slots, memory, run);
    if (has_contexts && few_words) advance(count, lanes, true, true, slots, memory, run);
}

/* Advances all the slots, or just the first if it is `alone`. */
NOT_INLINE void advance_any(bool alone, size_t lanes, bool has_contexts, slot *slots,
                            slot_memory *memory, size_t run) {
    if (lanes == 1 && alone) advance_slots(1, 1, has_contexts, slots, memory, run);
    if (lanes == 2 && alone) advance_slots(1, 2, has_contexts, slots, memory, run);
    if (lanes == 1 && !alone) advance_slots(STATES, 1, has_contexts, slots, memory, run);
    if (lanes == 2 && !alone) advance_slots(STATES / 2, 2, has_contexts, slots, memory, run);
}

/* Turns a run's tokens into symbols, and says how the stream stands. */
static progress finish_run(slot *t, const slot_memory *m, size_t run) {
    const stream *s = t->stream;
    if (t->next_word > t->word_count) return REFUSED;
    const size_t item = s->symbols.item;
    void *symbols = (uint8_t *)s->symbols.data + t->done * item;
    if (BY_SIZE(item, expand, m->tokens, run, form_of(s), t->any_extra, &t->side, symbols))
        return REFUSED;
    if ((t->done += run) < s->symbols.n) return WAITING;
    for (size_t lane = 0; lane < lanes_of(s); lane++)
        if (t->states[lane] != STATE_FLOOR) return REFUSED;
    return t->next_word == t->word_count && used_up(&t->side) ? DECODED : REFUSED;
}

/* Decodes those streams that have `lanes` lanes, have contexts or not as `has_contexts` says, and
 * suit a slot. `memory` is for STATES slots. */
static void decode_together(stream *streams, const stream *end, size_t lanes, bool has_contexts,
                            slot_memory *memory) {
    slot slots[STATES];
    const size_t count = STATES / lanes;
    for (size_t k = 0; k < count; k++) slots[k].stream = NULL;
    for (;;) {
        size_t run = RUN, busy = 0, last_busy = 0;
        for (size_t k = 0; k < count; k++) {
            slot *t = slots + k;
            for (; !t->stream && streams < end; streams++) {
                const bool wanted = streams->coder == RANS && lanes_of(streams) == lanes &&
                                    !!streams->row_classes == has_contexts;
                if (wanted && !occupy(t, memory + k, streams)) t->stream = NULL;
            }
            if (t->stream) run = MIN(run, t->stream->symbols.n - t->done), busy++, last_busy = k;
        }
        if (!busy) return;
        for (size_t k = 0; k < count; k++) {
            slot *t = slots + k;
            if (!t->stream) make_idle(t, memory + k);
            if (t->contexts.tables > 1) pick_tables(&t->contexts, t->done, run, memory[k].tables);
        }
        const size_t first = busy == 1 ? last_busy : 0;
        advance_any(busy == 1, lanes, has_contexts, slots + first, memory + first, run);
        for (size_t k = 0; k < count; k++) {
            slot *t = slots + k;
            if (t->stream && (t->stream->progress = finish_run(t, memory + k, run)) != WAITING)
                t->stream = NULL;
        }
    }
}

#endif
