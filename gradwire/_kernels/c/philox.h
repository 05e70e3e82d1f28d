/* The spec's generator, Philox4x32-10. */
#ifndef GW_PHILOX_H
#define GW_PHILOX_H

#include "kernel.h"

enum { PHILOX_BATCH = 64 };

/* PHILOX_BATCH words from word `from`, a multiple of four. The counters run side by side. */
static inline void philox(uint64_t seed, uint64_t from, uint32_t *words) {
    for (size_t i = 0; i < PHILOX_BATCH / 4; i++) {
        uint64_t counter = from / 4 + i;
        uint32_t c0 = (uint32_t)counter, c1 = (uint32_t)(counter >> 32), c2 = 0, c3 = 0;
        uint32_t k0 = (uint32_t)seed, k1 = (uint32_t)(seed >> 32);
        UNROLL for (int round = 0; round < 10; round++, k0 += 0x9E3779B9, k1 += 0xBB67AE85) {
            uint64_t a = 0xD2511F53ull * c0, b = 0xCD9E8D57ull * c2;
            c0 = (uint32_t)(b >> 32) ^ c1 ^ k0;
            c1 = (uint32_t)b;
            c2 = (uint32_t)(a >> 32) ^ c3 ^ k1;
            c3 = (uint32_t)a;
        }
        words[4 * i] = c0;
        words[4 * i + 1] = c1;
        words[4 * i + 2] = c2;
        words[4 * i + 3] = c3;
    }
}

#endif
