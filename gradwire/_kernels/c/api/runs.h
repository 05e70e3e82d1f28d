/* Decoding a run of streams in one call, from the fields that Python has parsed and checked. */

/* `fields` has each stream's count, and then its own fields. Gives 0 if a stream breaks a rule, or
 * needs a coder or memory that this lacks, and leaves those to the caller. */
int64_t gw_decode_run(bytes_in body, u64_in fields, bytes_out scratch, items_out symbols);

/* For symbols of this many bytes. */
size_t gw_decode_run_scratch(size_t bytes);
