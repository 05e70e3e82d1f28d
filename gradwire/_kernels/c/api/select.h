/* Selection by magnitude. A value's key is its bits without the sign. Positions ascend, and ties go
 * to the lower one. */

/* Copies out the values whose key is at least `least`, with their positions counted from `start`.
 * The outputs need room for every value. Gives how many it copied. */
int64_t gw_collect(reals_in values, uint64_t least, uint64_t start, u64_out positions,
                   reals_out kept);

/* Moves the k largest entries to the front of both arrays. Gives the least key kept. */
int64_t gw_keep_largest(u64_out positions, reals_out values, size_t k);

/* Copies out the k largest values, less any zeros. Gives how many it copied, and refuses values
 * that are not finite. */
int64_t gw_largest(reals_in values, size_t k, u64_out positions, reals_out kept);

/* The size that both outputs need, for `count` values. */
size_t gw_largest_bound(size_t count, size_t k);

/* Like `largest`, for each tile of a matrix. A ragged tile keeps its share of k. */
int64_t gw_largest_of_tiles(reals_in values, size_t columns, size_t height, size_t width, size_t k,
                            uint64_t start, reals_out value_scratch, u64_out place_scratch,
                            u64_out positions, reals_out kept);

typedef struct {
    size_t value_scratch, place_scratch, outputs;
} gw_tile_sizes;

/* The sizes that its arrays need, for `count` values. */
int64_t gw_largest_of_tiles_sizes(size_t count, size_t columns, size_t height, size_t width,
                                  size_t k, gw_tile_sizes *result);
