/* Writing whole streams, from the coder's id on: under one of the coders that the spec defines in
 * full, or under the smallest of them. */

enum { GW_CODER_NONE = 0, GW_CODER_RICE = 1, GW_CODER_RANS = 2, GW_CODER_SMALLEST = 256 };
/* In place of a width: that of the largest symbol. */
enum { GW_FIND_WIDTH = 65 };

/* A stream is the first `head` bytes of `out`, and then either those from `tail` on or, if
 * `verbatim`, the symbols as they lie in memory. */
typedef struct {
    size_t head, tail;
    bool verbatim;
} gw_stream_parts;

/* `decaying` says that small symbols are the common ones, and `prefer_speed` that the stream's size
 * matters less than usual. A stream with no column classes has no contexts. */
int64_t gw_write_stream(items_in symbols, size_t coder, size_t width, bool decaying,
                        bool prefer_speed, items_in row_classes, items_in column_classes,
                        size_t tables, size_t floor, u32_out scratch, bytes_out out,
                        gw_stream_parts *result);

/* The same for each stream of a batch, one after the other in `out`. The six arrays of contexts are
 * empty if no stream has any. Gives how many bytes it wrote. */
int64_t gw_write_streams(items_in symbols, u64_in ends, size_t coder, size_t width, bool decaying,
                         bool prefer_speed, bytes_in row_classes, u64_in row_ends,
                         bytes_in column_classes, u64_in column_ends, bytes_in tables,
                         bytes_in floors, u32_out scratch, bytes_out out, u64_out out_ends);

/* For streams of up to `count` symbols and `tables` tables. */
size_t gw_write_stream_scratch(size_t count, size_t tables);

/* The size that `out` needs, for these totals over all streams. */
size_t gw_write_streams_bound(size_t coder, size_t streams, size_t tables, size_t count,
                              size_t item, size_t classes);
