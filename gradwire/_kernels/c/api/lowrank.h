/* The `lowrank` block. */

/* sum = clamp(onto + scale * product), for as many rows from `first_row` on as `sum` holds. `onto`
 * may be `sum`, or empty for zeros. The factors are 16-bit symbols, and `scale` is one real. A
 * row whose left factor is zero is only copied from `onto`. All the reals must be finite. */
int64_t gw_lowrank_expand(items_in weights, items_in left, items_in right, bytes_in scale,
                          size_t first_row, reals_in onto, reals_out sum, u32_out scratch);

size_t gw_lowrank_expand_scratch(size_t rank, size_t columns);
