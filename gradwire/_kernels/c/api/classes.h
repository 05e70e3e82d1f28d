/* From the scales of a matrix's rows or columns to entropy contexts. A line is a row or a column,
 * and a log scale is a scale's logarithm in half octaves, rounded. */

/* How many log scales are told apart. Lower scales count as the lowest of those. */
enum { GW_LOG_SCALES = 61 };

typedef struct {
    int64_t lowest;
    size_t length;
} gw_log_scale_range;

/* Each line's log scale, counted from the lowest, and how many lines have each. `counts` has room
 * for LOG_SCALES. */
int64_t gw_log_scales(f32_in scales, bytes_out log_scales, f64_out counts,
                      gw_log_scale_range *result);

typedef struct {
    size_t first; /* the lowest log scale at which a line costs bits; lower ones count as it */
    double entropy; /* of a line's log scale, in bits */
    double costly_values; /* how many values cost bits */
    double mean, variance; /* of those values' log scales, counted from `first` */
} gw_class_statistics;

/* What decides whether classes would pay. `counts` has the lines at each log scale, and `costs`
 * the bits that one line takes at each, from the highest down. */
int64_t gw_weigh_classes(f64_in counts, f64_in costs, double line_length,
                         gw_class_statistics *result);

/* classes = max(log_scales - first, 0) >> shift_down << shift_up, and how many lines have each.
 * `counts` has room for LOG_SCALES. */
int64_t gw_make_classes(bytes_in log_scales, size_t first, size_t shift_down, size_t shift_up,
                        bytes_out classes, f64_out counts);
