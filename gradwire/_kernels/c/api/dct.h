/* The encoder's fast DCT. */

/* Transforms the whole tiles of a matrix, whose `side` is 16, 32 or 64, and only copies its ragged
 * edges. `cosines` is cos(pi i / 128) for i below 64. Gives whether any magnitude in `values` is
 * above `limit`, and refuses values that are not finite. */
int64_t gw_dct_tiles(reals_in values, size_t columns, size_t side, reals_in cosines, double limit,
                     reals_out out);
