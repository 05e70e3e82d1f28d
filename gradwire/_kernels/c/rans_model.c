/* The encoder's side of rANS before any coding: tokens, and tables fitted to their counts. */
#include "rans_counts.h"

/* Past this many symbols a full table of bytes costs too little to be worth coarsening. */
enum { LONG = 1 << 15 };
/* The vector encoder needs this resolution, and a stream long enough for it can afford the table.
 */
enum { VECTOR_RESOLUTION = 10, VECTOR_FROM = 1 << 13 };

/* The bits of a table's resolution, and of its first and last token. */
enum { TABLE_FIELDS = 20 };
/* Up to this count, gw_log2 is exact but for rounding. */
enum { EXACT_LOGARITHMS = 4096 };

INLINE int64_t tokenize(int size, const void *symbols, size_t n, unsigned width, token_form form,
                        uint8_t *restrict tokens) {
    const unsigned m = form.mantissa;
    /* Below two to the mantissa and one, a token is its value. */
    if (width <= form.shift + m + 1) {
        for (size_t i = 0; i < n; i++) {
            const uint64_t symbol = load(size, symbols, i);
            tokens[i] = (uint8_t)(size < 8 && form.shift < 32 ? (uint32_t)symbol >> form.shift
                                                              : symbol >> form.shift);
        }
        return 0;
    }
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

/* The tokens of one table that occur, ascending, and how often each does. */
typedef struct {
    uint32_t counts[TOKENS + 1];
    uint8_t tokens[TOKENS + 1];
    int present;
    uint64_t total;
} histogram;

static void list_tokens(const uint32_t *counts, histogram *h) {
    enum { RUN = 8 };
    int present = 0;
    uint64_t total = 0;
    for (int from = 0; from < TOKENS; from += RUN) {
        uint64_t any = 0;
        UNROLL for (int k = 0; k < RUN / 2; k++) any |= load(8, counts + from, k);
        if (!any) continue;
        UNROLL for (int t = from; t < from + RUN; t++) {
            const uint32_t count = counts[t];
            h->tokens[present] = (uint8_t)t, h->counts[present] = count;
            present += count != 0, total += count;
        }
    }
    h->present = present, h->total = total;
}

/* `to`, which may be `from`, becomes the histogram of the tokens without their low `bits`. */
static void coarsen(const histogram *from, unsigned bits, histogram *to) {
    int last = -1, previous = -1;
    uint32_t sum = 0;
    for (int k = 0, present = from->present; k < present; k++) {
        const int token = from->tokens[k] >> bits, fresh = token != previous;
        sum = (sum & (uint32_t)(fresh - 1)) + from->counts[k];
        last += fresh, previous = token;
        to->tokens[last] = (uint8_t)token, to->counts[last] = sum;
    }
    to->present = last + 1, to->total = from->total;
}

/* How many low bits of one-byte tokens are not worth their table entries. */
static unsigned coarsening(const histogram *h) {
    enum { MOST = 6 };
    histogram coarse;
    unsigned best = 0;
    float least = 0;
    for (unsigned shift = 0; h->present && shift <= MOST; shift++) {
        if (shift) coarsen(h, 1, &coarse), h = &coarse;
        float bits = (float)h->total * (float)shift;
        for (int k = 0; k < h->present; k++) {
            const float length = gw_log2_of(h->counts[k]);
            bits += 2 + 0.7f * length - (float)h->counts[k] * length;
        }
        bits += (float)(h->tokens[h->present - 1] - h->tokens[0]);
        if (!shift || bits < least) best = shift, least = bits;
    }
    return best;
}

/* What a slot more or less for a token is worth, as an integer that orders as the float does. */
INLINE int32_t gain(uint32_t count, int32_t freq, int step) {
    const float bits = (float)step * (float)count / ((float)freq + 0.5f * (float)step);
    int32_t order;
    memcpy(&order, &bits, sizeof order);
    return freq + MIN(step, 0) <= 0 ? INT32_MIN : order ^ (order >> 31 & INT32_MAX);
}

/* A frequency for each token that occurs. */
static void normalize(const histogram *h, unsigned resolution, int32_t *restrict freq) {
    /* Rare tokens get one slot each, and the others share what is left. */
    const int n = h->present;
    const uint32_t rare_below = (uint32_t)((h->total + low_bits(resolution)) >> resolution);
    uint32_t rare = 0, of_rare = 0;
    for (int k = 0; k < n; k++) {
        rare += h->counts[k] < rare_below;
        of_rare += h->counts[k] < rare_below ? h->counts[k] : 0;
    }
    int32_t slots = 1 << resolution, gains[TOKENS];
    const float factor = (float)(slots - (int32_t)rare) / (float)(h->total - of_rare);
    for (int k = 0; k < n; k++) {
        const int32_t share = (int32_t)((float)h->counts[k] * factor + 0.5f);
        slots -= freq[k] = MAX(share, 1);
    }
    /* What rounding left over goes, a slot at a time, where it does most good or least harm. */
    const int step = slots > 0 ? 1 : -1;
    for (int k = 0; slots && k < n; k++) gains[k] = gain(h->counts[k], freq[k], step);
    for (; slots; slots -= step) {
        int32_t most = INT32_MIN, best = n - 1;
        for (int k = 0; k < n; k++) most = MAX(most, gains[k]);
        for (int k = 0; k < n; k++) best = MIN(best, gains[k] == most ? k : TOKENS);
        freq[best] += step;
        gains[best] = gain(h->counts[best], freq[best], step);
    }
}

INLINE unsigned entry_bits(unsigned freq, unsigned previous) {
    const unsigned order = bitlen(previous | 1) - 1;
    return 2 * bitlen((freq >> order) + 1u) - 1 + order;
}

/* Bits for the table and the tokens together. */
static double cost(const histogram *h, unsigned resolution, const int32_t *freq) {
    unsigned table = TABLE_FIELDS, previous = (1u << resolution) / 8;
    for (int k = 0; k + 1 < h->present; k++) {
        const unsigned own = (unsigned)freq[k], absent = h->tokens[k + 1] - h->tokens[k] - 1u;
        /* After the first of a run of zeros, each takes one bit. */
        table += entry_bits(own, previous) + ((entry_bits(0, own) + absent - 1) & -(absent != 0));
        previous = own & -(absent == 0);
    }
    double saved = 0;
    for (int k = 0; k < h->present; k++)
        saved += (double)h->counts[k] * gw_log2[MIN((unsigned)freq[k], 4096)];
    return table + (double)h->total * resolution - saved;
}

static uint64_t extra_bits(const histogram *h, token_form form) {
    uint64_t bits = 0;
    for (int k = 0; k < h->present; k++)
        bits += (uint64_t)h->counts[k] * token_extra(form, h->tokens[k]);
    return bits;
}

/* No table costs less, with its tokens: their entropy, a bit for each entry, and another for each
 * that is not zero. The last is left out of the table. */
static double least_cost(const histogram *h) {
    double bits = (double)h->total * gw_log2[h->total];
    for (int k = 0; k < h->present; k++) bits -= (double)h->counts[k] * gw_log2[h->counts[k]];
    return bits + TABLE_FIELDS + (h->tokens[h->present - 1] - h->tokens[0]) + (h->present - 1);
}

/* Fits one table, of resolution `lowest` or more. Gives bits for it and its tokens. */
static double fit(const histogram *h, unsigned lowest, uint16_t *frequencies, uint8_t *fitted) {
    memset(frequencies, 0, TOKENS * sizeof *frequencies);
    if (h->present <= 1) {
        *fitted = (uint8_t)lowest;
        frequencies[h->present ? h->tokens[0] : 0] = (uint16_t)(1 << lowest);
        return TABLE_FIELDS;
    }
    lowest = MAX(lowest, bitlen((unsigned)h->present - 1));
    const unsigned highest = MAX(lowest, MIN((unsigned)MAX_RESOLUTION, bitlen(h->total) - 1));
    int32_t trials[2][TOKENS];
    unsigned best = highest;
    double least = 0;
    for (unsigned resolution = highest; resolution >= lowest; resolution--) {
        normalize(h, resolution, trials[resolution % 2]);
        const double bits = cost(h, resolution, trials[resolution % 2]);
        if (resolution < highest && bits >= least) break;
        least = bits, best = resolution;
    }
    *fitted = (uint8_t)best;
    for (int k = 0; k < h->present; k++) frequencies[h->tokens[k]] = (uint16_t)trials[best % 2][k];
    return least;
}

size_t gw_rans_plan_scratch(size_t tables) { return SETS * (tables * TOKENS + SET_PADDING); }

int64_t gw_rans_plan(items_in symbols, size_t width, bool decaying, items_in row_classes,
                     items_in column_classes, size_t tables, size_t floor, size_t useless,
                     bytes_out tokens, u16_out frequencies, bytes_out resolutions, u32_out scratch,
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
    bool copied = symbols.item > 1 || form.shift || width > form.mantissa + 1;
    if (copied)
        REQUIRE(!BY_SIZE(symbols.item, tokenize, symbols.data, n, width, form, tokens.data));
    count(copied ? tokens.data : symbols.data, n, width, c, counts);
    histogram h;
    list_tokens(counts, &h);
    unsigned coarser = decaying || n >= LONG ? 0 : coarsening(&h);
    if (coarser > width - form.shift) coarser = 0;
    if (coarser) {
        form.shift += coarser, copied = true;
        REQUIRE(form.shift < 64);
        coarsen(&h, coarser, &h);
    }
    *result = (gw_rans_model){.bits = useless,
                              .mantissa = form.mantissa,
                              .shift = form.shift,
                              .wrote_tokens = copied,
                              .lone_token = tables == 1 && h.present == 1};
    if (useless && h.present && h.total <= EXACT_LOGARITHMS &&
        least_cost(&h) + (double)extra_bits(&h, form) >= (double)useless)
        return 0;
    /* At least one table has the resolution that is wanted. */
    unsigned wanted = n >= VECTOR_FROM ? VECTOR_RESOLUTION : 0;
    double bits = 0;
    for (size_t table = 0; table < tables; table++) {
        if (table) list_tokens(counts + table * TOKENS, &h);
        if (table && coarser) coarsen(&h, coarser, &h);
        uint8_t *resolution = resolutions.data + table;
        bits += (double)extra_bits(&h, form);
        bits += fit(&h, table + 1 == tables ? wanted : 0, frequencies.data + table * TOKENS,
                    resolution);
        if (*resolution >= wanted) wanted = 0;
    }
    result->bits = (size_t)bits + 1;
    if (coarser && !(useless && result->bits >= useless))
        REQUIRE(!BY_SIZE(symbols.item, tokenize, symbols.data, n, width, form, tokens.data));
    return 0;
}
