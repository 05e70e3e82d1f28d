/* Constant tables, shared by every level. gw_fill_tables() must run once before any kernel. */
#ifndef GW_TABLES_H
#define GW_TABLES_H

#include <stdbool.h>
#include <stdint.h>

enum { GW_CRC_STRIDE = 1024, GW_CHECK_BLOCK = 1024 };

extern bool gw_has_arm_crc; /* the instruction is optional before Armv8.1 */
extern uint32_t gw_crc_slices[8][256];
extern uint32_t gw_crc_skip[4][256]; /* advances a CRC over GW_CRC_STRIDE zero bytes */
extern uint64_t gw_crc_fold[2][2]; /* carry-less multipliers that skip 256 and 64 bytes */
extern uint32_t gw_check_weights[GW_CHECK_BLOCK]; /* the inner ones */
extern uint8_t gw_set_bits[256][8]; /* the places of a mask's set bits, in order */
extern uint8_t gw_bit_ranks[256][8]; /* for each place, how many set bits lie below it */
extern uint8_t gw_words_to_top[256][16]; /* a byte shuffle: the masked 16-bit words, last */
extern float gw_log2[4097];
extern uint64_t gw_inverses[4097]; /* x / n is (x + 1) * gw_inverses[n] >> 64, for 32-bit x */

void gw_fill_tables(void);

/* The spec's `mix`, which gives the weights of a part's check. */
static inline uint64_t gw_mix(uint64_t n) {
    uint64_t z = (n + 1) * 0x9E3779B97F4A7C15;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
    z = (z ^ z >> 27) * 0x94D049BB133111EB;
    return z ^ z >> 31;
}

/* To about three decimal places, and 0 for 0. */
static inline float gw_log2_of(uint32_t count) {
    unsigned excess = count < 4096 ? 0 : 20 - (unsigned)__builtin_clz(count);
    return gw_log2[count >> excess] + (float)excess;
}

#endif
