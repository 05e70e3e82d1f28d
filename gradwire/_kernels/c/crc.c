/* CRC-32C, and the links that chain records. */
#include "kernel.h"
#include "tables.h"

#define HOOKS crc.h
#include "simd/hooks.h"

INLINE uint32_t step8(uint32_t crc, uint64_t bytes) {
    if (simd_step8(&crc, bytes)) return crc;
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

INLINE uint32_t link_of(uint64_t offset, uint32_t previous, uint64_t fields) {
    uint32_t crc = step8(step8(~0u, offset), previous | fields << 32);
    /* Leading zeros do nothing to a zero register, so four bytes can go through an 8-byte step. */
    return ~step8(0, (uint64_t)(crc ^ (uint32_t)(fields >> 32)) << 32);
}

/* crc32c(data, crc so far) -> crc */
KERNEL(crc32c) { return (uint32_t)~update(~(uint32_t)a[1].i, a[0].data, bytes_of(a[0])); }

/* link(offset, previous link, checksum | length << 32 | kind << 56) -> link */
KERNEL(link) { return link_of(a[0].i, (uint32_t)a[1].i, a[2].i); }

/* find_link(data, from, offset, previous link) -> the first place at or after `from` with a header
 * for that offset and link, or the size of the data */
KERNEL(find_link) {
    const uint8_t *data = a[0].data;
    size_t n = bytes_of(a[0]);
    for (size_t at = MIN(a[1].i, n); n - at >= 12; at++)
        if (load(4, data + at, 0) == link_of(a[2].i, (uint32_t)a[3].i, load(8, data + at + 4, 0)))
            return (int64_t)at;
    return (int64_t)n;
}

/* find_pair(data, from, shift) -> the first place at or after `from` whose header is followed by
 * one that is chained to it, if a record's offset is its place plus `shift`; or the size */
KERNEL(find_pair) {
    const uint8_t *data = a[0].data;
    size_t n = bytes_of(a[0]);
    for (size_t at = MIN(a[1].i, n); n - at >= 24; at++) {
        size_t next = at + 12 + (load(4, data + at + 8, 0) & 0xFFFFFF);
        if (next > n - 12) continue;
        uint32_t previous = (uint32_t)load(4, data + at, 0);
        if (load(4, data + next, 0) ==
            link_of(next + a[2].i, previous, load(8, data + next + 4, 0)))
            return (int64_t)at;
    }
    return (int64_t)n;
}
