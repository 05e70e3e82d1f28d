/* From the scales of rows and columns to entropy contexts. Scales are counted in half octaves. */
#include "matrices.h"

/* How many log scales are told apart. Lower scales count as the lowest of those. */
enum { LOG_SCALES = 61, JOINT = 2 * LOG_SCALES, MAX_TABLES = 32 };
/* About what the further tables cost. */
enum { TABLE_BITS = 400 };
/* Values this many half octaves below the step all round to zero, so their scales need not differ.
 */
enum { ALL_ZERO = 7 };
/* A context with fewer values than this cannot pay for its table. */
enum { FEWEST = 400 };

/* The bits that a value takes, by how many half octaves the step lies above its scale. A smooth
 * stand-in will do, since it only decides which lines to tell apart. */
INLINE float bits_at(int gap) {
    static const float KNEE[] = {2.3f, 1.8f, 1.27f, 0.69f, 0.13f, 0.016f, 0.0025f, 2e-4f, 2e-5f, 0};
    return KNEE[MIN(MAX(gap, 0), 9)] - 0.5f * (float)MIN(gap, 0);
}

typedef struct {
    uint8_t *classes; /* at first, each line's log scale less `lowest` */
    size_t lines;
    int lowest, size;
    float counts[LOG_SCALES];
    int first; /* the lowest log scale worth telling apart; or the typical one, if `span` is 0 */
    int span; /* how many log scales a class covers */
    float bits;
} side;

static void take_logs(const float *restrict scales, side *s) {
    int32_t lowest = INT32_MAX, highest = INT32_MIN;
    uint8_t *restrict out = s->classes;
    const size_t n = s->lines;
    for (size_t i = 0; i < n; i++) {
        lowest = MIN(lowest, log_scale_of(scales[i]));
        highest = MAX(highest, log_scale_of(scales[i]));
    }
    s->lowest = lowest = MAX(lowest, highest + 1 - LOG_SCALES), s->size = highest - lowest + 1;
    for (size_t i = 0; i < n; i++) out[i] = (uint8_t)MAX(log_scale_of(scales[i]) - lowest, 0);
    /* Four sets of counts, so that a run of equal bytes does not wait on one counter. */
    uint32_t sets[4][64] = {{0}};
    for (size_t i = 0; i < n; i++) sets[i % 4][out[i] % 64]++;
    for (int k = 0; k < LOG_SCALES; k++)
        s->counts[k] = (float)(sets[0][k] + sets[1][k] + sets[2][k] + sets[3][k]);
}

/* Decides whether this side's classes pay, and how fine they should be. */
static void weigh(side *s, const side *other, int step, const constants *c) {
    float costs[LOG_SCALES], counts[LOG_SCALES];
    for (int k = 0; k < s->size; k++) {
        const int gap = step - s->lowest - other->lowest - k;
        costs[k] = 0;
        for (int j = 0; j < other->size; j++) costs[k] += other->counts[j] * bits_at(gap - j);
        costs[k] = MIN(costs[k], (float)other->lines), counts[k] = s->counts[k];
    }
    int first = 0;
    for (; first + 1 < s->size && costs[first] < 0.5f; first++) counts[first + 1] += counts[first];
    const float lines = (float)s->lines;
    float busy = 0, entropy = -count_bits(lines), mean = 0, square = 0;
    for (int k = first; k < s->size; k++)
        busy += counts[k] * costs[k], entropy += count_bits(counts[k]);
    for (int k = first; k < s->size; k++) {
        /* Half by what a line costs now, half evenly: without classes, small lines cost more. */
        const float weight = counts[k] * (costs[k] / (busy + 1e-9f) + 1 / lines) / 2;
        mean += weight * (float)(k - first), square += weight * (float)((k - first) * (k - first));
    }
    /* Knowing its scale saves a value a share of the scales' variance, in bits. */
    const float saved = busy * c->context_gain * MIN(square - mean * mean, 12);
    s->first = first, s->span = busy > 40 * lines ? 1 : 2;
    s->bits = MAX(entropy - lines * (float)(s->span - 1), lines * 0.5f);
    if (!(saved >= s->bits + lines * c->class_bits + TABLE_BITS))
        s->first = first + (int)within(mean + 0.5f, 0, LOG_SCALES), s->span = 0, s->bits = 0;
}

/* Turns log scales into classes that count in `unit` half octaves, and counts those. */
static void make_classes(side *s, int unit) {
    const int first = s->first, down = s->span ? s->span - 1 : 8, up = s->span ? s->span - unit : 0;
    uint8_t *restrict classes = s->classes;
    float counts[LOG_SCALES] = {0};
    for (size_t i = 0, n = s->lines; i < n; i++)
        classes[i] = (uint8_t)(MAX(classes[i] - first, 0) >> down << up);
    for (int k = 0; k < s->size; k++) counts[MAX(k - first, 0) >> down << up] += s->counts[k];
    memcpy(s->counts, counts, sizeof counts);
}

static void join(const side *rows, const side *columns, float *joint) {
    memset(joint, 0, JOINT * sizeof *joint);
    for (int y = 0; y < rows->size; y++)
        for (int x = 0; x < columns->size; x++)
            joint[y + x] += rows->counts[y] * columns->counts[x];
}

int64_t gw_choose_contexts(f32_in scales, double step, f32_in fitted, bytes_out row_classes,
                           bytes_out column_classes, gw_context_choice *result) {
    const constants c = READ_CONSTANTS(fitted);
    REQUIRE(row_classes.n && column_classes.n && scales.n == row_classes.n + column_classes.n);
    side rows = {.classes = row_classes.data, .lines = row_classes.n};
    side columns = {.classes = column_classes.data, .lines = column_classes.n};
    take_logs(scales.data, &rows), take_logs(scales.data + rows.lines, &columns);
    const int log_step = log_scale_of((float)step), gap = log_step - rows.lowest - columns.lowest;
    const float beyond = within(2 * log2_of((float)step) - (float)log_step, -1, 1);
    float joint[JOINT], spent = 1e-30f, weighted = 0;
    join(&rows, &columns, joint);
    for (int k = 0; k < rows.size + columns.size; k++) {
        const float near = bits_at(gap - k),
                    bits = near + (bits_at(gap - k + (beyond > 0 ? 1 : -1)) - near) * fabsf(beyond);
        spent += joint[k] * bits, weighted += joint[k] * bits * bits;
    }
    *result = (gw_context_choice){.tables = 1, .typical_bits = weighted / spent};
    if (rows.lines * columns.lines < GW_CONTEXTS_FROM) return 0;
    weigh(&rows, &columns, log_step, &c), weigh(&columns, &rows, log_step, &c);
    if (!rows.span && !columns.span) return 0;
    /* Sums keep their meaning only if both sides count in one unit. */
    const int unit = rows.span == 1 || columns.span == 1 ? 1 : 2;
    make_classes(&rows, unit), make_classes(&columns, unit);
    join(&rows, &columns, joint);
    int floor = 0, top = JOINT - 1;
    for (float under = joint[0]; under < FEWEST && floor < top;) under += joint[++floor];
    for (float over = joint[top]; over <= FEWEST / 4 && top;) over += joint[--top];
    const int quiet = (gap - ALL_ZERO - rows.first - columns.first) >> (unit - 1);
    floor = MAX(MAX(floor, quiet), top - MAX_TABLES + 1);
    if (top <= floor) return 0;
    result->tables = (size_t)(top - floor + 1), result->floor = (size_t)floor;
    result->by_rows = rows.span, result->by_columns = columns.span;
    result->class_bits = rows.bits + columns.bits;
    return 0;
}
