/* The `affine` block. */

/* Fits a scale and a zigzagged zero point to each group of values, and rounds to `levels` levels.
 * With `fixed_range` every group covers `low` to `high`, and the values are not checked. */
int64_t gw_affine_quantize(reals_in values, size_t group, size_t levels, bool symmetric,
                           bool stochastic, uint64_t key, bool fixed_range, double low, double high,
                           reals_out scales, items_out zero_points, items_out codes);

/* Writes the decoded values to `sum`, or adds them. `scales` has a real for each group, and
 * `zero_points` a zigzagged integer for each group or one for all. */
int64_t gw_affine_expand(items_in codes, size_t group, bytes_in scales, items_in zero_points,
                         reals_out sum, bool add);
