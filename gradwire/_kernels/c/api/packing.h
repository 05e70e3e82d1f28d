/* The `none` coder: symbols of a fixed width, packed into a bit string. */

/* The number of bits in the largest symbol. */
int64_t gw_symbol_width(items_in symbols);

/* Gives how many bytes it wrote. `out` needs eight more than that. */
int64_t gw_pack(items_in symbols, size_t width, bytes_out out);

/* Refuses data that does not hold exactly that many symbols. */
int64_t gw_unpack(bytes_in data, size_t width, items_out symbols);
