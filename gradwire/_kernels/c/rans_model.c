/* The encoder's side of rANS before any coding: tokens, their counts, and tables fitted to them. */
#include "rans.h"

/* Equal neighbours would wait on each other's store, so four sets of counters take turns. */
enum { SETS = 4, SET_PADDING = 16 };
/* Past this many symbols a full table of bytes costs too little to be worth coarsening. */
enum { LONG = 1 << 15 };
/* The vector encoder needs this resolution, and a stream long enough for it can afford the table.
 */
enum { VECTOR_RESOLUTION = 10, VECTOR_FROM = 1 << 13 };

#define HOOKS rans_model.h
#include "simd/hooks.h"

INLINE int64_t tokenize(int size, const void *symbols, size_t n, unsigned width, token_form form,
                        uint8_t *restrict tokens) {
    const unsigned m = form.mantissa;
    if (width > 24) {
        for (size_t i = 0; i < n; i++) {
            uint64_t v = load(size, symbols, i) >> form.shift;
            unsigned e = MAX(bitlen(v), m + 1) - (m + 1);
            tokens[i] = (uint8_t)((e << m) + (v >> e));
        }
        return 0;
    }
    /* A token is a tiny float, so converting to a real one finds it without counting zeros. */
    for (size_t i = 0; i < n; i++) {
        int32_t v = (int32_t)((uint32_t)load(size, symbols, i) >> form.shift);
        float converted = (float)v;
        uint32_t bits;
        memcpy(&bits, &converted, sizeof bits);
        tokens[i] = (uint8_t)(v < 1 << m ? (uint32_t)v : (bits >> (23 - m)) - ((126 + m) << m));
    }
    return 0;
}

/* A cell is table << 8 | token. Lists those of `n` tokens, but may leave out zeros. */
INLINE size_t list_cells(const uint8_t *tables, const uint8_t *tokens, size_t n, uint32_t *cells) {
    size_t listed = 0, i = simd_list_cells(tables, tokens, n, cells, &listed);
    for (; i < n; i++) cells[listed++] = (uint32_t)tables[i] << 8 | tokens[i];
    return listed;
}

/* The classes say how many tokens each table has, and so how many zeros go with the others. */
static void deduce_zeros(const contexts *c, size_t n, uint32_t *counts) {
    uint32_t rows[256] = {0}, columns[256] = {0};
    int last = 0;
    for (size_t y = 0; y < n / c->columns; y++) rows[c->row_classes[y]]++;
    for (size_t x = 0; x < c->columns; x++) columns[c->column_classes[x]]++;
    for (int k = 0; k < 256; k++) last = MAX(last, columns[k] ? k : 0);
    for (int table = 0; table < c->tables; table++) {
        uint32_t others = 0, *own = counts + table * TOKENS;
        for (int t = 1; t < TOKENS; t++) others += own[t];
        own[0] = 0 - others;
    }
    for (int row = 0; row < 256; row++) {
        for (int k = 0; rows[row] && k <= last; k++)
            counts[MIN(MAX(row + k - c->floor, 0), c->tables - 1) * TOKENS] +=
                rows[row] * columns[k];
    }
}

/* `counts` has room for SETS sets of tables; the first set is the result. */
static void count(const uint8_t *tokens, size_t n, unsigned width, contexts c, uint32_t *counts) {
    /* The odd stride keeps the sets out of each other's cache sets. */
    size_t size = (size_t)c.tables * TOKENS, stride = size + SET_PADDING;
    memset(counts, 0, SETS * stride * sizeof *counts);
    uint32_t *sets[SETS] = {counts, counts + stride, counts + 2 * stride, counts + 3 * stride};
    size_t i = c.tables == 1 ? simd_count(tokens, n, width, counts) : 0;
    for (; c.tables == 1 && i + 8 <= n; i += 8) {
        UNROLL for (int k = 0; k < 8; k++) sets[k % SETS][tokens[i + k]]++;
    }
    for (; c.tables == 1 && i < n; i++) counts[tokens[i]]++;
    for (; i < n; i += CHUNK) {
        uint8_t tables[CHUNK];
        uint32_t cells[CHUNK];
        pick_tables(&c, i, MIN(n - i, CHUNK), tables);
        size_t listed = list_cells(tables, tokens + i, MIN(n - i, CHUNK), cells), j = 0;
        for (; j + 8 <= listed; j += 8) {
            UNROLL for (int k = 0; k < 8; k++) sets[k % SETS][cells[j + k]]++;
        }
        for (; j < listed; j++) counts[cells[j]]++;
    }
    for (size_t k = 0; k < size; k++) counts[k] += sets[1][k] + sets[2][k] + sets[3][k];
    if (c.tables > 1) deduce_zeros(&c, n, counts);
}

/* Short runs, so that the sample touches few cache lines and no stride can align with a row. */
int64_t gw_sampled_entropy(bytes_in tokens) {
    enum { RUNS = 128, RUN = 32, SAMPLE = RUNS * RUN };
    const uint8_t *run = tokens.data;
    const size_t stride = tokens.n / RUNS;
    REQUIRE(stride >= RUN);
    uint16_t counts[2][TOKENS] = {{0}};
    for (size_t k = 0; k < RUNS; k++, run += stride) {
        prefetch(run, 4 * stride, 1);
        for (size_t i = 0; i < RUN; i += 2) counts[0][run[i]]++, counts[1][run[i + 1]]++;
    }
    /* A sample looks more orderly than its source, by 1 / (2 ln 2) bits for each token in it. */
    double bits = SAMPLE * (double)gw_log2[SAMPLE];
    for (int t = 0; t < TOKENS; t++) {
        const int count = counts[0][t] + counts[1][t];
        bits += count ? 0.72 - count * (double)gw_log2[count] : 0;
    }
    return (int64_t)(bits * 1000 / SAMPLE);
}

/* How many low bits of one-byte tokens are not worth their table entries. */
static unsigned coarsening(const uint32_t *given) {
    uint32_t counts[TOKENS], total = 0;
    memcpy(counts, given, sizeof counts);
    for (int t = 0; t < TOKENS; t++) total += counts[t];
    int best = 0;
    float least = 0;
    for (int shift = 0, size = TOKENS; size >= 4; shift++, size /= 2) {
        float bits = (float)total * (float)shift;
        int first = size, last = 0;
        for (int t = 0; t < size; t++) {
            if (!counts[t]) continue;
            float length = gw_log2_of(counts[t]);
            bits += 2 + 0.7f * length - (float)counts[t] * length;
            first = MIN(first, t);
            last = t;
        }
        bits += (float)(last - first);
        if (!shift || bits < least) best = shift, least = bits;
        for (int t = 0; t < size / 2; t++) counts[t] = counts[2 * t] + counts[2 * t + 1];
    }
    return (unsigned)best;
}

typedef struct {
    const uint32_t *counts;
    int first, last, present;
    uint64_t total;
} histogram;

static void normalize(const histogram *h, unsigned resolution, uint16_t *freq) {
    /* Rare tokens get one slot each, and the others share what is left. */
    int64_t slots = 1 << resolution, left = slots;
    uint64_t common = h->total;
    for (int t = h->first; t <= h->last; t++) {
        bool rare = h->counts[t] && (uint64_t)h->counts[t] << resolution < h->total;
        left -= rare;
        common -= rare ? h->counts[t] : 0;
    }
    float factor = (float)left / (float)common;
    for (int t = h->first; t <= h->last; t++) {
        int share = (int)((float)h->counts[t] * factor + 0.5f);
        freq[t] = (uint16_t)MAX(share, h->counts[t] != 0);
        slots -= freq[t];
    }
    /* What rounding left over goes, a slot at a time, where it does most good or least harm. */
    for (int step = slots > 0 ? 1 : -1; slots; slots -= step) {
        int best = h->last;
        float most = -1e30f;
        for (int t = h->first; t <= h->last; t++) {
            if (freq[t] + MIN(step, 0) <= 0) continue;
            float gain = (float)step * (float)h->counts[t] / ((float)freq[t] + 0.5f * (float)step);
            if (gain > most) most = gain, best = t;
        }
        freq[best] = (uint16_t)(freq[best] + step);
    }
}

/* Bits for the table and the tokens together. */
static double cost(const histogram *h, unsigned resolution, const uint16_t *freq) {
    double bits = 20 + (double)h->total * resolution;
    unsigned previous = (1u << resolution) / 8;
    for (int t = h->first; t <= h->last; previous = freq[t++]) {
        unsigned order = MAX(bitlen(previous), 1) - 1;
        if (t < h->last) bits += 2 * bitlen((freq[t] >> order) + 1u) - 1 + order;
        bits -= (double)h->counts[t] * gw_log2[MIN(freq[t], 4096)];
    }
    return bits;
}

/* Gives bits for the tables, tokens and extra bits. At least one table has resolution `wanted`. */
static int64_t fit(const uint32_t *counts, size_t tables, token_form form, unsigned wanted,
                   uint16_t *frequencies, uint8_t *resolutions) {
    unsigned reached = 0;
    double total = 0;
    for (size_t table = 0; table < tables; table++) {
        uint16_t *freq = frequencies + table * TOKENS, trial[TOKENS] = {0};
        histogram h = {counts + table * TOKENS, TOKENS, 0, 0, 0};
        for (int t = 0; t < TOKENS; t++) {
            if (!h.counts[t]) continue;
            h.first = MIN(h.first, t);
            h.last = t;
            h.present++;
            h.total += h.counts[t];
            total += (double)h.counts[t] * token_extra(form, (unsigned)t);
        }
        unsigned lowest = table + 1 == tables && reached < wanted ? wanted : 0;
        double least = 20;
        if (h.present <= 1) {
            resolutions[table] = (uint8_t)lowest;
            trial[h.last] = (uint16_t)(1 << lowest);
            memcpy(freq, trial, sizeof trial);
        } else {
            lowest = MAX(lowest, bitlen((unsigned)h.present - 1));
            unsigned highest = MAX(lowest, MIN((unsigned)MAX_RESOLUTION, bitlen(h.total) - 1));
            for (unsigned resolution = highest; resolution >= lowest; resolution--) {
                normalize(&h, resolution, trial);
                double bits = cost(&h, resolution, trial);
                if (resolution < highest && bits >= least) break;
                least = bits;
                resolutions[table] = (uint8_t)resolution;
                memcpy(freq, trial, sizeof trial);
            }
        }
        reached = MAX(reached, resolutions[table]);
        total += least;
    }
    return (int64_t)total + 1;
}

size_t gw_rans_plan_scratch(size_t tables) { return SETS * (tables * TOKENS + SET_PADDING); }

int64_t gw_rans_plan(items_in symbols, size_t width, bool decaying, items_in row_classes,
                     items_in column_classes, size_t tables, size_t floor, bytes_out tokens,
                     u16_out frequencies, bytes_out resolutions, u32_out scratch,
                     gw_rans_model *result) {
    const size_t n = symbols.n;
    contexts c;
    REQUIRE(make_contexts(row_classes, column_classes, tables, floor, n, &c));
    REQUIRE(width <= 64 && tokens.n == n && scratch.n >= gw_rans_plan_scratch(tables));
    REQUIRE(frequencies.n == tables * TOKENS && resolutions.n == tables);
    token_form form = {7, MAX((unsigned)width, 8) - 8};
    if (decaying) {
        /* Finer tokens lengthen the table, but leave fewer symbols to the slower extra bits. */
        form = (token_form){2u + (n >= 1 << 11) + (n >= LONG), 0};
        while (((int)width - (int)form.mantissa + 1) * (1 << form.mantissa) > TOKENS)
            form.mantissa--;
    }
    uint32_t *counts = scratch.data;
    bool copied;
    for (bool settled = decaying || n >= LONG;; settled = true) {
        copied = symbols.item > 1 || form.shift || width > form.mantissa + 1;
        if (copied)
            REQUIRE(!BY_SIZE(symbols.item, tokenize, symbols.data, n, width, form, tokens.data));
        count(copied ? tokens.data : symbols.data, n, width, c, counts);
        const unsigned coarser = settled ? 0 : coarsening(counts);
        if (!coarser || coarser > width - form.shift) break;
        form.shift += coarser;
        REQUIRE(form.shift < 64);
    }
    const unsigned wanted = n >= VECTOR_FROM ? VECTOR_RESOLUTION : 0;
    const int64_t bits = fit(counts, tables, form, wanted, frequencies.data, resolutions.data);
    unsigned present = 0;
    for (int t = 0; t < TOKENS; t++) present += counts[t] != 0;
    *result = (gw_rans_model){.bits = (size_t)bits,
                              .mantissa = form.mantissa,
                              .shift = form.shift,
                              .wrote_tokens = copied,
                              .lone_token = tables == 1 && present == 1};
    return 0;
}
