/* Vectors of 128 bits, which SSE2 and NEON both have, for loops that compilers do not vectorize. */
#ifndef GW_VECTORS_H
#define GW_VECTORS_H

#include "kernel.h"

#define LOOSE_VECTOR __attribute__((vector_size(16), aligned(1), may_alias))
typedef uint8_t u8x16 LOOSE_VECTOR;
typedef int8_t i8x16 LOOSE_VECTOR;
typedef uint16_t u16x8 LOOSE_VECTOR;
typedef int16_t i16x8 LOOSE_VECTOR;
typedef uint32_t u32x4 LOOSE_VECTOR;
typedef uint64_t u64x2 LOOSE_VECTOR;
typedef float f32x4 LOOSE_VECTOR;

/* Eight 32-bit integers. */
typedef struct {
    u16x8 low, high;
} halves;

#if defined(__clang__)
#define SHUFFLE(type, a, b, ...) __builtin_shufflevector((type)(a), (type)(b), __VA_ARGS__)
#else
#define SHUFFLE(type, a, b, ...) __builtin_shuffle((type)(a), (type)(b), (type){__VA_ARGS__})
#endif

#endif
