/* Hooks of pairs.h. */

/* A constant, since GCC copies registers in the inner loop if a hook takes the sum by address. */
enum { HAS_SIMD_ADD_PAIRS = false };

/* Adds to each lane of `sum` the products of the two signed halves of x and y. Every lane of x
 * holds the same. */
INLINE pair_vector simd_add_pairs(pair_vector sum, pair_vector x, pair_vector y) { return sum; }
