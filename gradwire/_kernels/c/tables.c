#include "tables.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#define CRC_POLYNOMIAL 0x82F63B78u

bool gw_has_arm_crc;
uint32_t gw_crc_slices[8][256];
uint32_t gw_crc_skip[4][256];
uint64_t gw_crc_fold[2][2];
uint32_t gw_check_weights[GW_CHECK_BLOCK];
uint8_t gw_set_bits[256][8];
uint8_t gw_bit_ranks[256][8];
uint8_t gw_words_to_top[256][16];
float gw_log2[4097];
uint64_t gw_inverses[4097];

/* Multiplies a reflected polynomial by x^count. */
static uint32_t times_x(uint32_t value, int count) {
    while (count--) value = (value >> 1) ^ (value & 1 ? CRC_POLYNOMIAL : 0);
    return value;
}

static bool has_arm_crc(void) {
#if defined(__ARM_FEATURE_CRC32) || (defined(__aarch64__) && defined(__APPLE__))
    return true;
#elif defined(__aarch64__) && defined(__linux__)
    enum { CRC32_CAPABILITY = 1 << 7 }; /* HWCAP_CRC32, which not every C library declares */
    return getauxval(AT_HWCAP) & CRC32_CAPABILITY;
#else
    return false;
#endif
}

static void fill_crc(void) {
    gw_has_arm_crc = has_arm_crc();
    uint32_t skipped[32];
    skipped[31] = times_x(1u << 31, 8 * GW_CRC_STRIDE);
    for (int bit = 30; bit >= 0; bit--) skipped[bit] = times_x(skipped[bit + 1], 1);
    for (uint32_t byte = 0; byte < 256; byte++) {
        for (int slice = 0; slice < 8; slice++)
            gw_crc_slices[slice][byte] = times_x(slice ? gw_crc_slices[slice - 1][byte] : byte, 8);
        for (int bit = 0; bit < 32; bit++)
            if (byte >> (bit % 8) & 1) gw_crc_skip[bit / 8][byte] ^= skipped[bit];
    }
    /* A reflected carry-less product comes out one bit short, hence 31 and 33 for 32. */
    for (int fold = 0; fold < 2; fold++) {
        int bits = fold ? 8 * 64 : 8 * 256;
        gw_crc_fold[fold][0] = times_x(1u << 31, bits + 31);
        gw_crc_fold[fold][1] = times_x(1u << 31, bits - 33);
    }
}

static void fill_masks(void) {
    for (int mask = 0; mask < 256; mask++) {
        int rank = 0, top = 8 - __builtin_popcount((unsigned)mask);
        for (int bit = 0; bit < 8; bit++) {
            gw_bit_ranks[mask][bit] = (uint8_t)rank;
            if (!(mask >> bit & 1)) continue;
            gw_set_bits[mask][rank] = (uint8_t)bit;
            gw_words_to_top[mask][2 * (top + rank)] = (uint8_t)(2 * bit);
            gw_words_to_top[mask][2 * (top + rank) + 1] = (uint8_t)(2 * bit + 1);
            rank++;
        }
    }
}

/* The encoder's choices rest on these, so they come from plain arithmetic and not from a libm
 * that differs between machines: ln(n / (n - 1)) = 2 atanh(1 / (2n - 1)). */
static void fill_log2(void) {
    double sum = 1;
    gw_log2[2] = 1;
    for (int n = 3; n <= 4096; n++) {
        double z = 1.0 / (2 * n - 1), s = z * z;
        sum += 2 * z * (1 + s * (1.0 / 3 + s * (1.0 / 5 + s * (1.0 / 7 + s / 9)))) /
               0.6931471805599453;
        gw_log2[n] = (float)sum;
    }
}

void gw_fill_tables(void) {
    if (gw_log2[2] != 0) return;
    fill_crc();
    fill_masks();
    for (uint64_t j = 0; j < GW_CHECK_BLOCK; j++)
        gw_check_weights[j] = (uint32_t)(gw_mix(j) >> 32) | 1;
    for (uint64_t n = 1; n <= 4096; n++) gw_inverses[n] = UINT64_MAX / n;
    fill_log2();
}
