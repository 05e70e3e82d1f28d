/* The helpers that every kernel shares. api.h says how to declare one.
 *
 * Each kernel file is compiled once for each SIMD level, and every level gives the same bytes. A
 * kernel gets whole buffers with their sizes, checks that they fit together, allocates nothing, and
 * stays inside them whatever they hold, even if another thread is changing them.
 */
#ifndef GW_KERNEL_H
#define GW_KERNEL_H

#include <string.h>

#include "kernel_api.h" /* written by the build: api.h, and every header of api/ */

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "gradwire's kernels need a little-endian machine"
#endif

#include "simd/level.h"

#define INLINE static inline __attribute__((always_inline))
/* For a hot function whose loops compile worse inside their caller. */
#define NOT_INLINE static __attribute__((noinline))
#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define REQUIRE(condition)                                                                         \
    do {                                                                                           \
        if (!LIKELY(condition)) return GW_MISUSE;                                                  \
    } while (0)
#define bytes_of(array) ((array).n * (array).item)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

#if defined(__clang__)
#define UNROLL _Pragma("unroll")
#define NO_OVERLAP
#else
#define UNROLL _Pragma("GCC unroll 16")
#define NO_OVERLAP _Pragma("GCC ivdep")
#endif

/* Calls `f(size, ...)` with a constant size, so that each gets its own vectorized loop. */
#define BY_SIZE(item, f, ...)                                                                      \
    ((item) == 1   ? f(1, __VA_ARGS__)                                                             \
     : (item) == 2 ? f(2, __VA_ARGS__)                                                             \
     : (item) == 4 ? f(4, __VA_ARGS__)                                                             \
     : (item) == 8 ? f(8, __VA_ARGS__)                                                             \
                   : GW_MISUSE)

/* Calls the instance of `f` that each_real.h made for reals of `item` bytes. */
#define BY_REAL(item, f, ...) ((item) == 4 ? f##_f32(__VA_ARGS__) : f##_f64(__VA_ARGS__))

/* Symbols may lie anywhere in a message, so they are read without regard to alignment. */
typedef uint16_t loose16 __attribute__((aligned(1), may_alias));
typedef uint32_t loose32 __attribute__((aligned(1), may_alias));
typedef uint64_t loose64 __attribute__((aligned(1), may_alias));

INLINE uint64_t load(int size, const void *p, size_t i) {
    if (size == 1) return ((const uint8_t *)p)[i];
    if (size == 2) return ((const loose16 *)p)[i];
    if (size == 4) return ((const loose32 *)p)[i];
    return ((const loose64 *)p)[i];
}

INLINE void store(int size, void *p, size_t i, uint64_t value) {
    if (size == 1) ((uint8_t *)p)[i] = (uint8_t)value;
    if (size == 2) ((loose16 *)p)[i] = (uint16_t)value;
    if (size == 4) ((loose32 *)p)[i] = (uint32_t)value;
    if (size == 8) ((loose64 *)p)[i] = value;
}

INLINE unsigned bitlen(uint64_t v) { return v ? 64 - (unsigned)__builtin_clzll(v) : 0; }
INLINE uint64_t low_bits(unsigned count) { return count < 64 ? (1ull << count) - 1 : ~0ull; }
INLINE int32_t unzigzag32(uint32_t v) { return (int32_t)((v >> 1) ^ (0u - (v & 1))); }
INLINE int64_t unzigzag64(uint64_t v) { return (int64_t)((v >> 1) ^ (0ull - (v & 1))); }

/* Asks for memory that a later pass will read. The address may lie past the buffer. */
INLINE void prefetch(const void *p, size_t ahead, size_t bytes) {
    for (size_t at = 0; at < bytes; at += 64)
        __builtin_prefetch((const void *)((uintptr_t)p + ahead + at), 0, 2);
}

/* 32 random bits for value `i` of a draw. Rounding needs no generator of the spec's, only one that
 * vectorizes and gives the same bits at every level. */
INLINE uint32_t noise(uint64_t key, uint32_t i) {
    uint32_t x = (i + (uint32_t)key) * 0x9E3779B1u;
    x = (x ^ (x >> 16) ^ (uint32_t)(key >> 32)) * 0x85EBCA6Bu;
    x = (x ^ (x >> 13)) * 0xC2B2AE35u;
    return x ^ (x >> 16);
}

#endif
