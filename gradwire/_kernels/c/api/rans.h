/* The `rans` coder. A symbol's table is its row's class plus its column's, less `floor`; with one
 * table the classes are not read. `frequencies` has 256 entries for each table, and `resolutions`
 * has one. */

/* The entropy of a sample of 4,096 tokens, in thousandths of a bit for each. */
int64_t gw_sampled_entropy(bytes_in tokens);

typedef struct {
    size_t bits; /* for the tables, tokens and extra bits together */
    size_t mantissa, shift;
    bool wrote_tokens; /* if not, the symbols are their own tokens */
    bool lone_token; /* there is one table, and only one token occurs */
} gw_rans_model;

/* Chooses how symbols become tokens, and fits tables to those. `decaying` says that small symbols
 * are the common ones. It may stop once it knows that the bits reach `useless`, unless that is 0.
 */
int64_t gw_rans_plan(items_in symbols, size_t width, bool decaying, items_in row_classes,
                     items_in column_classes, size_t tables, size_t floor, size_t useless,
                     bytes_out tokens, u16_out frequencies, bytes_out resolutions, u32_out scratch,
                     gw_rans_model *result);

size_t gw_rans_plan_scratch(size_t tables);

/* Writes the tables and the symbols' extra bits. Gives how many bytes it wrote. */
int64_t gw_rans_side(items_in symbols, bytes_in tokens, size_t mantissa, size_t shift,
                     u16_in frequencies, bytes_in resolutions, bytes_out out);

/* The size that `out` needs, for a model of that many bits. */
size_t gw_rans_side_bound(size_t bits);

/* Writes the states and words at the end of `out`. Gives the index where they begin. */
int64_t gw_rans_encode(bytes_in tokens, items_in row_classes, items_in column_classes,
                       size_t tables, size_t floor, u16_in frequencies, bytes_in resolutions,
                       size_t lanes, u16_out out);

/* The size that `out` needs, for `count` tokens. */
size_t gw_rans_encode_bound(size_t count, size_t lanes);

/* `side` is the tables and extra bits, and `coded` the states and words. Gives 0 or a refusal. */
int64_t gw_rans_decode(bytes_in side, bytes_in coded, size_t lanes, size_t width, size_t mantissa,
                       size_t shift, items_in row_classes, items_in column_classes, size_t tables,
                       size_t floor, u32_out scratch, items_out symbols);

size_t gw_rans_decode_scratch(size_t tables);
