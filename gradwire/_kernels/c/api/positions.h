/* Between ascending positions and their index encodings. A segment's positions lie in the `span`
 * places from `start`. */

/* How many places are skipped before each position. */
int64_t gw_gaps_encode(u64_in positions, uint64_t start, items_out gaps);

/* Reads gaps, or else offsets from `start`. */
int64_t gw_positions_decode(items_in symbols, bool are_gaps, uint64_t start, uint64_t span,
                            u64_out positions);

/* Sets the positions' bits in a bitmap that starts as zeros. */
int64_t gw_bitmap_encode(u64_in positions, uint64_t start, bytes_out bitmap);

/* Gives how many positions there are. */
int64_t gw_bitmap_decode(bytes_in bitmap, uint64_t start, uint64_t span, u64_out positions);

/* Sets the bits of the spec's draw of `count` places, in a bitmap that starts as zeros. */
int64_t gw_seeded_draw(uint64_t seed, uint64_t span, uint64_t count, bytes_out bitmap);

/* Draws k distinct positions below d, and counts those in each span of 2^order places. `counts`
 * starts as zeros. */
int64_t gw_seeded_split(uint64_t seed, uint64_t d, uint64_t k, size_t order, u64_out counts);
