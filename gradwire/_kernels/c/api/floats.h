/* The float dtypes narrower than float32, by their ids in the spec. */

/* Converts to float32, exactly. */
int64_t gw_widen(items_in elements, size_t dtype_id, f32_out out);

/* Rounds to the nearest element, saturating. Refuses values that are not finite. */
int64_t gw_narrow(f32_in values, size_t dtype_id, items_out out);
