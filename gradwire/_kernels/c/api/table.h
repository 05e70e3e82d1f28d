/* The `table` block, and the roundings whose results are not evenly spaced. */

/* Writes the decoded values to `sum`, or adds them. Each group has a table of `table_size`. */
int64_t gw_table_expand(items_in codes, size_t group, size_t table_size, reals_in tables,
                        reals_out sum, bool add);

/* Each value's code is how many of the ascending edges are at or below it. */
int64_t gw_bucket(reals_in values, reals_in edges, items_out codes);

/* Adds value * factor, and one, to the sum and the count that are its code's pair. */
int64_t gw_bucket_sums(reals_in values, double factor, items_in codes, f64_out pairs);

/* Each pair's sum over its count, times the unit, saturating. */
int64_t gw_bucket_means(f64_in pairs, double unit, reals_out table);

/* Edges `spacing` deviations apart, times the unit. One bucket has the mean at its centre. */
void gw_even_edges(double mean, double deviation, double spacing, double unit, f64_out edges);

/* The least reals at or above the edges, so that comparing with them is exact. */
int64_t gw_round_up(f64_in edges, reals_out out);

/* Rounds to the least or the greatest value of each group, which it writes to `tables`. With
 * `fixed_range` it reads them from there instead, and the values are not checked. */
int64_t gw_two_levels(reals_in values, size_t group, bool stochastic, uint64_t key,
                      bool fixed_range, reals_out tables, bytes_out codes);

/* Rounds to a neighbouring power of two, without bias. Gives 1 if any value may have saturated
 * instead, and refuses values that are not finite. */
int64_t gw_natural_round(reals_in values, uint64_t key, reals_out out);

/* Rounds value / norm without bias. Code `levels` is zero, and each step away from it is the next
 * of 2^(1 - levels), ..., 1/2, 1. */
int64_t gw_natural_dither(reals_in values, double norm, size_t levels, uint64_t key,
                          bytes_out codes);
