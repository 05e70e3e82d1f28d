/* CRC-32C, and the links that chain records. */

/* Continues `crc`, which is 0 at the start, over `data`. */
uint32_t gw_crc32c(bytes_in data, uint32_t crc);

/* The link of a record at `offset`. `fields` is the eight bytes of its header after the link. */
uint32_t gw_link(uint64_t offset, uint32_t previous, uint64_t fields);

/* The first place at or after `start` with a header for that offset and previous link, or the size
 * of the data. */
size_t gw_find_link(bytes_in data, size_t start, uint64_t offset, uint32_t previous);

/* The first place at or after `start` whose header is followed by one that is chained to it, if a
 * record's offset is its place plus `shift`; or the size of the data. */
size_t gw_find_pair(bytes_in data, size_t start, int64_t shift);
