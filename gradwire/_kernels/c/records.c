/* Checking a chain of records. */
#include "kernel.h"

/* A record's header is a 4-byte link, a 4-byte checksum, a 3-byte length and a kind. */
enum { LINK_BYTES = 4, CHECKED_FROM = 8, HEADER = 12, MAX_LENGTH = 0xFFFFFF };

int64_t gw_intact_records(bytes_in message, size_t offset, uint32_t link, gw_chain_end *result) {
    REQUIRE(offset <= message.n);
    while (message.n - offset >= HEADER) {
        const uint8_t *record = message.data + offset;
        const uint32_t stated = (uint32_t)load(4, record, 0);
        const uint64_t fields = load(8, record + LINK_BYTES, 0);
        const size_t size = HEADER + (fields >> 32 & MAX_LENGTH);
        if (stated != gw_link(offset, link, fields) || size > message.n - offset) break;
        const bytes_in checked = {record + CHECKED_FROM, size - CHECKED_FROM, 1};
        if (gw_crc32c(checked, 0) != (uint32_t)fields) break;
        offset += size;
        link = stated;
    }
    *result = (gw_chain_end){offset, link};
    return 0;
}
