/* The instruction set of this compilation: the folder that holds its hooks, and its vector width.
 * The portable level uses what the compiler's target has without any flag.
 */
#ifndef GW_SIMD_LEVEL_H
#define GW_SIMD_LEVEL_H

#if defined(GW_AVX512)
#include <immintrin.h>
#define SIMD_FOLDER avx512
#define VECTOR_BYTES 64
#elif defined(GW_AVX2)
#include <immintrin.h>
#define SIMD_FOLDER avx2
#define VECTOR_BYTES 32
#elif defined(__SSE2__)
#include <emmintrin.h>
#define SIMD_FOLDER sse2
#define VECTOR_BYTES 16
#elif defined(__aarch64__) && defined(__ARM_NEON)
#include <arm_neon.h>
#define SIMD_FOLDER neon
#define VECTOR_BYTES 16
#else
#define SIMD_FOLDER none
#define VECTOR_BYTES 16
#endif

#endif
