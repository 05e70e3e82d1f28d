/* Expanding the `grid` block. */

/* Puts the value of each code in `sum`, or adds it. `magnitudes` is the step and then up to three
 * centroids, as reals like those of `sum`. Refuses magnitudes that are not finite. */
int64_t gw_grid_expand(items_in codes, bool trellis, bytes_in magnitudes, reals_out sum, bool add);

/* Adds them, and gives the sum of squares then, of which each few hundred are added in float32. */
int64_t gw_add_grid(items_in codes, bool trellis, bytes_in magnitudes, f32_out sum, double *result);
