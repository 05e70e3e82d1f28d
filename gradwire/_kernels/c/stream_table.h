/* Describing a batch's streams for `write_streams`, as their symbols are made. */
#ifndef GW_STREAM_TABLE_H
#define GW_STREAM_TABLE_H

#include "matrices.h"

/* The rows of the table: where each stream's symbols, row classes and column classes end, and its
 * number of tables and its floor. */
enum { SYMBOL_ENDS, ROW_ENDS, COLUMN_ENDS, TABLE_COUNTS, FLOORS, STREAM_FIELDS };

/* A stream's classes are made at the front of the two arrays, and taken off them if they are used.
 */
typedef struct {
    u64_out table;
    bytes_out row_classes, column_classes;
    size_t streams, ends[COLUMN_ENDS + 1];
} stream_table;

static const gw_context_choice NO_CONTEXTS = {.tables = 1};

INLINE int64_t choose_for(stream_table *t, shape s, const float *scales, double step, f32_in fitted,
                          gw_context_choice *choice) {
    REQUIRE(t->row_classes.n >= s.rows && t->column_classes.n >= s.columns);
    return gw_choose_contexts(ARRAY(f32_in, scales, s.rows + s.columns), step, fitted,
                              ARRAY(bytes_out, t->row_classes.data, s.rows),
                              ARRAY(bytes_out, t->column_classes.data, s.columns), choice);
}

INLINE int64_t add_stream(stream_table *t, shape s, gw_context_choice choice) {
    const size_t count = t->table.n / STREAM_FIELDS;
    const size_t rows = choice.tables > 1 ? s.rows : 0, columns = rows ? s.columns : 0;
    REQUIRE(t->streams < count);
    TAKE(t->row_classes, rows), TAKE(t->column_classes, columns);
    const size_t fields[] = {t->ends[SYMBOL_ENDS] += s.size, t->ends[ROW_ENDS] += rows,
                             t->ends[COLUMN_ENDS] += columns, choice.tables, choice.floor};
    for (size_t k = 0; k < STREAM_FIELDS; k++) t->table.data[k * count + t->streams] = fields[k];
    t->streams++;
    return 0;
}

#endif
