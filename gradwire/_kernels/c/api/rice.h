/* The `rice` coder, for symbols of `width` bits and a divisor of 2^shift. */

typedef struct {
    uint64_t bits;
    size_t shift;
} gw_rice_code;

/* The best shift, and the bits that the symbols take with it. */
int64_t gw_rice_plan(items_in symbols, size_t width, gw_rice_code *result);

/* Gives the bytes written. */
int64_t gw_rice_encode(items_in symbols, size_t width, size_t shift, bytes_out out);

/* Fills `symbols`, and refuses data that they do not use up exactly. */
int64_t gw_rice_decode(bytes_in data, size_t width, size_t shift, items_out symbols);
