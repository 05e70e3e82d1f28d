#include "dispatch.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#define X(name, arguments)                                                                         \
    int64_t gw_##name##_portable(const gw_arg *), gw_##name##_avx2(const gw_arg *),                \
        gw_##name##_avx512(const gw_arg *);
#include "kernels.def"
#undef X

#if defined(GW_HAS_X86_LEVELS)
#define X(name, arguments)                                                                         \
    {#name, arguments, {gw_##name##_portable, gw_##name##_avx2, gw_##name##_avx512}},
#else
#define X(name, arguments) {#name, arguments, {gw_##name##_portable, NULL, NULL}},
#endif

const gw_entry gw_kernels[] = {
#include "kernels.def"
};
const size_t gw_kernel_count = sizeof gw_kernels / sizeof *gw_kernels;

int gw_best_level(void) {
#if defined(GW_HAS_X86_LEVELS)
#define HAS __builtin_cpu_supports
    __builtin_cpu_init();
    if (!(HAS("avx2") && HAS("fma") && HAS("bmi") && HAS("bmi2") && HAS("popcnt"))) return 0;
    /* Ice Lake, Zen 4 and later. Earlier CPUs with AVX-512 slow their clocks for it. */
    return 1 + (HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl") &&
                HAS("avx512vbmi") && HAS("avx512vnni") && HAS("vpclmulqdq"));
#else
    return 0;
#endif
}

int64_t gw_run(gw_kernel kernel, const gw_arg *a) {
#if defined(__x86_64__)
    const unsigned saved = _mm_getcsr(), modes = 0xE040; /* flush to zero, rounding, DAZ */
    if (LIKELY(!(saved & modes))) return kernel(a);
    _mm_setcsr(saved & ~modes);
    int64_t result = kernel(a);
    _mm_setcsr(saved);
    return result;
#elif defined(__aarch64__)
    const uint64_t modes = 0x1C00000; /* flush to zero, rounding */
    uint64_t saved;
    __asm__ volatile("mrs %0, fpcr" : "=r"(saved));
    if (LIKELY(!(saved & modes))) return kernel(a);
    __asm__ volatile("msr fpcr, %0" : : "r"(saved & ~modes) : "memory");
    int64_t result = kernel(a);
    __asm__ volatile("msr fpcr, %0" : : "r"(saved) : "memory");
    return result;
#else
    return kernel(a);
#endif
}
