/* The two large products of a subspace iteration. */

/* For a matrix A that is seen as wide: longs = start A, back = longs A^T and gram = longs longs^T.
 * `longs` is stored by columns. `values` has rows of `columns`, and is A^T if `turned`. They are
 * multiplied by `multiplier` and rounded, and A is those integers over POWER_NORM. The results mean
 * nothing unless they fit 16 bits, and any POWER_RUN of them in a line have a norm of at most
 * POWER_NORM. */
enum { GW_POWER_RUN = 128, GW_POWER_NORM = 64000 };
int64_t gw_power_step(f32_in values, size_t columns, bool turned, double multiplier, f32_in start,
                      f32_out longs, f32_out back, f32_out gram, f32_out scratch);

/* The size that `scratch` needs, where A has `height` rows. */
size_t gw_power_step_scratch(size_t height, size_t rank);
