/* Choosing a stream's coder, and writing the stream with its fields. */
#include "batch.h"
#include "rans.h"

enum { RANS_WITH_CONTEXTS = 3 };
/* An entropy coder must save a hundredth of the packed size to be worth its time on both sides. */
static const double SAVING = 0.01;
/* Coding a plane of fractions would double the time, for less than a hundredth of the element. */
static const double SAVING_FOR_SPEED = 0.035;
/* Beyond this a table costs less than a Rice code's rounding to whole bits. */
enum { RICE_UP_TO = 1 << 13 };
enum { SAMPLED_FROM = 1 << 15 };
/* No stream of these coders is shorter, after its coder and width. */
enum { LEAST_RICE = 3, LEAST_RANS = 12 };
/* What an rANS stream has besides its model's bits: fields, and a state for each lane. */
enum { RANS_FIELDS = 5, LANE_BYTES = 3 };
/* Room for the fields before a payload, and for a table: 20 bits, and up to 25 for each token. */
enum { FIELDS = 4 + 2 * MAX_VARINT, TABLE_BYTES = 3 + TOKENS * 25 / 8 };
/* Room for the states of every lane, and for stores that reach past what they keep. */
enum { SLACK = 4 * MAX_LANES + 256 };

typedef struct {
    items_in symbols, row_classes, column_classes;
    size_t width, tables, floor;
    bool decaying, prefer_speed;
} stream;

typedef struct {
    gw_rans_model model;
    bytes_in tokens;
    u16_in frequencies;
    bytes_in resolutions;
    size_t lanes, size;
} rans_plan;

/* Lanes buy speed at three bytes each: 0.3% of the stream, or up to 1% with `prefer_speed`. */
static size_t lanes_for(size_t count, size_t size, bool prefer_speed) {
    if (size < 600) return 1;
    const size_t for_speed = prefer_speed ? MIN(count >> 10, size / 300) : 0;
    const size_t wanted = MAX(MAX(size / 1000, for_speed), 1);
    return (size_t)1 << (bitlen(MIN(wanted, MAX_LANES)) - 1);
}

/* The plan's size is true to within a few bytes, unless it is `useless` or more. */
static int64_t plan_rans(const stream *s, size_t useless, u32_out scratch, rans_plan *plan) {
    const size_t n = s->symbols.n, tables = s->tables, counts = gw_rans_plan_scratch(tables);
    REQUIRE(tables <= MAX_TABLES && scratch.n >= gw_write_stream_scratch(n, tables));
    const u16_out frequencies = {(uint16_t *)(scratch.data + counts), tables * TOKENS, 2};
    const bytes_out resolutions = {(uint8_t *)(frequencies.data + frequencies.n), tables, 1};
    const bytes_out tokens = {resolutions.data + MAX_TABLES, n, 1};
    const size_t useless_bits = useless ? 8 * (useless - RANS_FIELDS - LANE_BYTES) : 0;
    REQUIRE(!gw_rans_plan(s->symbols, s->width, s->decaying, s->row_classes, s->column_classes,
                          tables, s->floor, useless_bits, tokens, frequencies, resolutions,
                          SLICE(u32_out, scratch, 0, counts), &plan->model));
    const size_t bits = plan->model.bits;
    plan->tokens = (bytes_in){plan->model.wrote_tokens ? tokens.data : s->symbols.data, n, 1};
    plan->frequencies = SLICE(u16_in, frequencies, 0, frequencies.n);
    plan->resolutions = SLICE(bytes_in, resolutions, 0, tables);
    plan->lanes = lanes_for(n, bits >> 3, s->prefer_speed);
    plan->size = (bits >> 3) + LANE_BYTES * plan->lanes + RANS_FIELDS + (bits > 2048);
    return 0;
}

/* From the form on, at `at`. */
static int64_t write_rans(const stream *s, const rans_plan *plan, bytes_out out, size_t at,
                          gw_stream_parts *result) {
    const gw_rans_model *model = &plan->model;
    REQUIRE(out.n >= at + FIELDS + 1);
    /* The words fill the end of `out`, which must be aligned for them. */
    const size_t end = out.n - ((uintptr_t)out.data + out.n) % 2, room = (end - at - FIELDS) / 2;
    const u16_out words = {(uint16_t *)(out.data + end) - room, room, 2};
    /* A lone token leaves the state as it is, so there is nothing to walk through. */
    const bytes_in tokens = model->lone_token ? NO_ARRAY(bytes_in) : plan->tokens;
    const int64_t first =
        gw_rans_encode(tokens, s->row_classes, s->column_classes, s->tables, s->floor,
                       plan->frequencies, plan->resolutions, plan->lanes, words);
    REQUIRE(first >= 0);
    const size_t count = room - (size_t)first, tail = out.n - 2 * count;
    if (end < out.n) memmove(out.data + tail, words.data + first, 2 * count);
    const bytes_out side = SLICE(bytes_out, out, at + FIELDS, tail);
    const int64_t length = gw_rans_side(s->symbols, plan->tokens, model->mantissa, model->shift,
                                        plan->frequencies, plan->resolutions, side);
    REQUIRE(length >= 0);
    out.data[at++] = (uint8_t)((bitlen(plan->lanes) - 1) | model->mantissa << 3);
    out.data[at++] = (uint8_t)model->shift;
    at += put_varint(out.data + at, (uint64_t)length);
    at += put_varint(out.data + at, count - 2 * plan->lanes);
    memmove(out.data + at, side.data, (size_t)length);
    *result = (gw_stream_parts){at + (size_t)length, tail, false};
    return 0;
}

static size_t rice_size(gw_rice_code code) {
    return 1 + varint_size((code.bits + 7) / 8) + (code.bits + 7) / 8;
}

static int64_t write_rice(const stream *s, gw_rice_code code, bytes_out out,
                          gw_stream_parts *result) {
    out.data[0] = GW_CODER_RICE, out.data[2] = (uint8_t)code.shift;
    const size_t at = 3 + put_varint(out.data + 3, (code.bits + 7) / 8);
    const int64_t length =
        gw_rice_encode(s->symbols, s->width, code.shift, SLICE(bytes_out, out, at, out.n));
    REQUIRE(length >= 0);
    *result = (gw_stream_parts){at + (size_t)length, out.n, false};
    return 0;
}

static int64_t write_packed(const stream *s, bytes_out out, gw_stream_parts *result) {
    const bool verbatim = s->width == 8 * s->symbols.item;
    const int64_t length =
        verbatim || !s->width ? 0 : gw_pack(s->symbols, s->width, SLICE(bytes_out, out, 2, out.n));
    REQUIRE(length >= 0);
    out.data[0] = GW_CODER_NONE;
    *result = (gw_stream_parts){2 + (size_t)length, out.n, verbatim};
    return 0;
}

/* Whether a sample shows that a coder would fall well short of the saving. */
static bool looks_uniform(const stream *s, double saving) {
    if (s->symbols.item > 1 || s->symbols.n < SAMPLED_FROM) return false;
    const int64_t entropy = gw_sampled_entropy(SLICE(bytes_in, s->symbols, 0, s->symbols.n));
    return (double)entropy > (double)(1000 * s->width) * (1 - 0.75 * saving);
}

static int64_t write_smallest(const stream *s, u32_out scratch, bytes_out out,
                              gw_stream_parts *result) {
    const size_t n = s->symbols.n;
    /* Decaying symbols that prefer speed are rounded values, where each bit halves the noise. */
    const double saving = !s->prefer_speed ? SAVING : s->decaying ? 0 : SAVING_FOR_SPEED;
    double least = (double)((n * s->width + 7) / 8) * (1 - saving);
    gw_rice_code code = {0};
    bool rice = s->decaying && least > LEAST_RICE && n <= RICE_UP_TO;
    if (rice) REQUIRE(!gw_rice_plan(s->symbols, s->width, &code));
    rice = rice && (double)rice_size(code) < least;
    if (rice) least = (double)rice_size(code);
    if (least > LEAST_RANS && !looks_uniform(s, saving)) {
        rans_plan plan;
        REQUIRE(!plan_rans(s, (size_t)least + !rice, scratch, &plan));
        if ((double)plan.size < least) {
            /* Symbols of a fraction of a bit each would be left too few lanes to vectorize. */
            if (16 * plan.size < n) plan.lanes = lanes_for(n, plan.size * 3 / 2, true);
            out.data[0] = GW_CODER_RANS;
            return write_rans(s, &plan, out, 2, result);
        }
    }
    return rice ? write_rice(s, code, out, result) : write_packed(s, out, result);
}

static int64_t write_joined(stream s, size_t coder, u32_out scratch, bytes_out out);

static int64_t write_with_contexts(const stream *s, u32_out scratch, bytes_out out,
                                   gw_stream_parts *result) {
    out.data[0] = RANS_WITH_CONTEXTS;
    size_t at = 2 + put_varint(out.data + 2, s->column_classes.n);
    out.data[at++] = (uint8_t)s->tables;
    out.data[at++] = (uint8_t)s->floor;
    for (int side = 0; side < 2; side++) {
        const stream classes = {.symbols = side ? s->column_classes : s->row_classes,
                                .width = GW_FIND_WIDTH};
        const int64_t length =
            write_joined(classes, GW_CODER_SMALLEST, scratch, SLICE(bytes_out, out, at, out.n));
        REQUIRE(length > 0);
        at += (size_t)length;
    }
    rans_plan plan;
    REQUIRE(!plan_rans(s, 0, scratch, &plan));
    return write_rans(s, &plan, out, at, result);
}

static int64_t write_parts(stream s, size_t coder, u32_out scratch, bytes_out out,
                           gw_stream_parts *result) {
    *result = (gw_stream_parts){0, out.n, false};
    if (!s.symbols.n) return 0;
    if (s.width == GW_FIND_WIDTH) s.width = (size_t)gw_symbol_width(s.symbols);
    REQUIRE(s.width <= 8 * s.symbols.item && out.n >= FIELDS);
    out.data[1] = (uint8_t)s.width;
    if (s.column_classes.n && s.width && (coder == GW_CODER_SMALLEST || coder == GW_CODER_RANS))
        return write_with_contexts(&s, scratch, out, result);
    s.tables = 1, s.floor = 0;
    if (coder == GW_CODER_SMALLEST) return write_smallest(&s, scratch, out, result);
    if (coder == GW_CODER_NONE) return write_packed(&s, out, result);
    if (coder == GW_CODER_RICE) {
        gw_rice_code code;
        REQUIRE(!gw_rice_plan(s.symbols, s.width, &code));
        return write_rice(&s, code, out, result);
    }
    rans_plan plan;
    s.prefer_speed = false;
    REQUIRE(coder == GW_CODER_RANS && !plan_rans(&s, 0, scratch, &plan));
    out.data[0] = GW_CODER_RANS;
    return write_rans(&s, &plan, out, 2, result);
}

/* In one piece, at the start of `out`. Gives its size. */
static int64_t write_joined(stream s, size_t coder, u32_out scratch, bytes_out out) {
    /* The end of a batch's buffer is far away, and out of the cache. */
    const size_t classes = s.row_classes.n + s.column_classes.n;
    const size_t most =
        gw_write_streams_bound(coder, 1, MAX(s.tables, 1), s.symbols.n, s.symbols.item, classes);
    out.n = MIN(out.n, most);
    out.n -= out.n ? ((uintptr_t)out.data + out.n) % 2 : 0;
    gw_stream_parts parts;
    REQUIRE(!write_parts(s, coder, scratch, out, &parts));
    const size_t rest = parts.verbatim ? bytes_of(s.symbols) : out.n - parts.tail;
    REQUIRE(rest <= out.n - parts.head);
    if (rest)
        memmove(out.data + parts.head, parts.verbatim ? s.symbols.data : out.data + parts.tail,
                rest);
    return (int64_t)(parts.head + rest);
}

size_t gw_write_stream_scratch(size_t count, size_t tables) {
    return gw_rans_plan_scratch(tables) + (2 * tables * TOKENS + MAX_TABLES + count + 3) / 4;
}

/* A fitted token costs less than a byte more than its symbol, and a Rice escape three more. */
size_t gw_write_streams_bound(size_t coder, size_t streams, size_t tables, size_t count,
                              size_t item, size_t classes) {
    const size_t each = item + (coder == GW_CODER_RICE ? 3 : 1);
    return count * each + 2 * classes + streams * 3 * FIELDS + (tables + 1) * TABLE_BYTES + SLACK;
}

int64_t gw_write_stream(items_in symbols, size_t coder, size_t width, bool decaying,
                        bool prefer_speed, items_in row_classes, items_in column_classes,
                        size_t tables, size_t floor, u32_out scratch, bytes_out out,
                        gw_stream_parts *result) {
    const stream s = {symbols, row_classes, column_classes, width,
                      tables,  floor,       decaying,       prefer_speed};
    return write_parts(s, coder, scratch, out, result);
}

int64_t gw_write_streams(items_in symbols, u64_in ends, size_t coder, size_t width, bool decaying,
                         bool prefer_speed, bytes_in row_classes, u64_in row_ends,
                         bytes_in column_classes, u64_in column_ends, bytes_in tables,
                         bytes_in floors, u32_out scratch, bytes_out out, u64_out out_ends) {
    REQUIRE(out_ends.n == ends.n && (!tables.n || tables.n == ends.n));
    REQUIRE(floors.n == tables.n && row_ends.n == tables.n && column_ends.n == tables.n);
    part own = {0}, rows = {0}, columns = {0};
    size_t at = 0;
    for (size_t k = 0; k < ends.n; k++) {
        REQUIRE(next_part(ends, k, symbols.n, &own));
        stream s = {.symbols = PART(items_in, symbols, own),
                    .width = width,
                    .decaying = decaying,
                    .prefer_speed = prefer_speed};
        if (tables.n) {
            REQUIRE(next_part(row_ends, k, row_classes.n, &rows));
            REQUIRE(next_part(column_ends, k, column_classes.n, &columns));
            s.row_classes = (items_in){row_classes.data + rows.from, rows.to - rows.from, 1};
            s.column_classes =
                (items_in){column_classes.data + columns.from, columns.to - columns.from, 1};
            s.tables = tables.data[k], s.floor = floors.data[k];
        }
        const bytes_out rest = {out.data + at, out.n - at, 1};
        const int64_t length = write_joined(s, coder, scratch, rest);
        REQUIRE(length >= 0);
        out_ends.data[k] = at += (size_t)length;
    }
    return (int64_t)at;
}
