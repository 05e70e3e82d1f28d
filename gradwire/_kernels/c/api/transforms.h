/* The spec's transforms, in place. */

/* Each tile X in rows `top` to `bottom` and columns `left` to `right` becomes (L X) R, where L and
 * R are the two bases. */
int64_t gw_tile_products(reals_out matrix, size_t columns, size_t top, size_t bottom, size_t left,
                         size_t right, size_t tile_height, size_t tile_width, reals_in left_basis,
                         reals_in right_basis, reals_out scratch);

size_t gw_tile_products_scratch(size_t tile_height, size_t tile_width);

/* The orthonormal Hadamard transform of each block of 2^order values. What remains at the end goes
 * in ever smaller powers of two. */
int64_t gw_hadamard(reals_out values, size_t order);

/* Negates the values that the seed picks. */
void gw_flip_signs(reals_out values, uint64_t seed);
