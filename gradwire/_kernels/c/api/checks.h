/* The checks of a difference's parts. A check is the top half of a total, and totals add up. */

/* The total of bytes that lie from byte `at` of their part on. */
uint64_t gw_check_total(bytes_in data, uint64_t at);

/* The check of each run of `part_bytes`. */
int64_t gw_check_parts(bytes_in data, size_t part_bytes, u32_out checks);

/* What a part's total gains when its elements at these offsets go from `old` to `new`. */
int64_t gw_check_change(u32_in offsets, items_in old, items_in new, uint64_t *result);
