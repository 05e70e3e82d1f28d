/* CRC-32C, and the links that chain records. */
#include "kernel.h"
#include "tables.h"

#define HOOKS crc.h
#include "simd/hooks.h"

INLINE uint32_t step8(uint32_t crc, uint64_t bytes) {
    if (simd_has_step8()) return simd_step8(crc, bytes);
    uint32_t next = 0;
    bytes ^= crc;
    UNROLL for (int i = 0; i < 8; i++) next ^= gw_crc_slices[7 - i][(bytes >> 8 * i) & 255];
    return next;
}

INLINE uint32_t skip(uint32_t crc) {
    return gw_crc_skip[0][crc & 255] ^ gw_crc_skip[1][(crc >> 8) & 255] ^
           gw_crc_skip[2][(crc >> 16) & 255] ^ gw_crc_skip[3][crc >> 24];
}

static uint32_t update(uint32_t crc, const uint8_t *p, size_t n) {
    simd_update(&crc, &p, &n);
    /* Three chains at once hide the latency of each step. */
    for (; n >= 3 * GW_CRC_STRIDE; p += 3 * GW_CRC_STRIDE, n -= 3 * GW_CRC_STRIDE) {
        uint32_t second = 0, third = 0;
        for (size_t i = 0; i < GW_CRC_STRIDE / 8; i++) {
            prefetch(p + 24 * i, 6 * GW_CRC_STRIDE, 1);
            crc = step8(crc, load(8, p, i));
            second = step8(second, load(8, p + GW_CRC_STRIDE, i));
            third = step8(third, load(8, p + 2 * GW_CRC_STRIDE, i));
        }
        crc = skip(skip(crc) ^ second) ^ third;
    }
    for (; n >= 8; p += 8, n -= 8) crc = step8(crc, load(8, p, 0));
    for (; n; p++, n--) crc = (crc >> 8) ^ gw_crc_slices[0][(crc ^ *p) & 255];
    return crc;
}

/* A record's header is a 4-byte link, a 4-byte checksum, a 3-byte length and a kind. */
enum { HEADER = 12 };

INLINE uint32_t link_of(uint64_t offset, uint32_t previous, uint64_t fields) {
    uint32_t crc = step8(step8(~0u, offset), previous | fields << 32);
    /* Leading zeros do nothing to a zero register, so four bytes can go through an 8-byte step. */
    return ~step8(0, (uint64_t)(crc ^ (uint32_t)(fields >> 32)) << 32);
}

uint32_t gw_crc32c(bytes_in data, uint32_t crc) { return ~update(~crc, data.data, data.n); }

uint32_t gw_link(uint64_t offset, uint32_t previous, uint64_t fields) {
    return link_of(offset, previous, fields);
}

size_t gw_find_link(bytes_in data, size_t start, uint64_t offset, uint32_t previous) {
    for (size_t at = MIN(start, data.n); data.n - at >= HEADER; at++) {
        const uint8_t *header = data.data + at;
        if (load(4, header, 0) == link_of(offset, previous, load(8, header + 4, 0))) return at;
    }
    return data.n;
}

size_t gw_find_pair(bytes_in data, size_t start, int64_t shift) {
    for (size_t at = MIN(start, data.n); data.n - at >= 2 * HEADER; at++) {
        const size_t next = at + HEADER + (load(4, data.data + at + 8, 0) & 0xFFFFFF);
        if (next > data.n - HEADER) continue;
        const uint32_t previous = (uint32_t)load(4, data.data + at, 0);
        const uint64_t fields = load(8, data.data + next + 4, 0);
        if (load(4, data.data + next, 0) == link_of(next + (uint64_t)shift, previous, fields))
            return at;
    }
    return data.n;
}
