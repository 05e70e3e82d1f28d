/* A conditional move that compilers cannot turn into a branch. */
#ifndef GW_SIMD_IF_BELOW_H
#define GW_SIMD_IF_BELOW_H

#include "../kernel.h"

/* a < b ? yes : no, for a comparison that is as random as the data. */
INLINE uint32_t if_below(uint32_t a, uint32_t b, uint32_t yes, uint32_t no) {
#if defined(__x86_64__)
    __asm__("cmp %2, %1\n\tcmovb %3, %0" : "+r"(no) : "r"(a), "ri"(b), "r"(yes) : "cc");
    return no;
#elif defined(__aarch64__)
    __asm__("cmp %w1, %w2\n\tcsel %w0, %w3, %w0, lo" : "+r"(no) : "r"(a), "r"(b), "r"(yes) : "cc");
    return no;
#else
    return no ^ ((no ^ yes) & (0u - (a < b)));
#endif
}

#endif
