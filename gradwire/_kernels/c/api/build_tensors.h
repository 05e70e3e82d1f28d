/* Building many small tensors in one call, from the fields that Python has parsed and checked. */

/* `fields` has six integers for each tensor: the byte of `out` at which it goes, a multiple of 8;
 * its dtype's id and size; its number of elements; whether it is wanted as entries; and how many
 * integers follow for its segments. Entries are the positions of a lone segment, and then its
 * values; their number stands for that of the elements.
 *
 * Sets built[k] to 1 for each tensor that it builds. It sets 0 for one that breaks a rule, has an
 * id that it does not know, or needs more than `scratch`, and leaves those to the caller. */
int64_t gw_build_tensors(bytes_in message, u64_in fields, u64_out scratch, u64_out out,
                         bytes_out built);
