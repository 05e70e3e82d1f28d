/* Sealing and linking many small records at once. */
#include "batch.h"

/* A record's header is a 4-byte link, a 4-byte checksum, a 3-byte length and a kind. */
enum { HEADER = 12, CHECKED_FROM = 8 };

int64_t gw_seal_records(bytes_out records, uint64_t offset, uint32_t previous) {
    for (size_t at = 0, end; at < records.n; at = end) {
        uint8_t *header = records.data + at;
        REQUIRE(records.n - at >= HEADER);
        end = at + HEADER + (load(4, header, 2) & low_bits(24));
        REQUIRE(end <= records.n);
        store(4, header, 1, gw_crc32c(SLICE(bytes_in, records, at + CHECKED_FROM, end), 0));
        previous = gw_link(offset + at, previous, load(8, header + 4, 0));
        store(4, header, 0, previous);
    }
    return previous;
}
