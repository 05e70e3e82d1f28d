#include "dispatch.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

extern const gw_kernel gw_kernels_portable[], gw_kernels_avx2[], gw_kernels_avx512[];

const gw_kernel *gw_kernels(int level) {
    static const gw_kernel *const tables[] = {
        gw_kernels_portable,
#if defined(GW_HAS_X86_LEVELS)
        gw_kernels_avx2,
        gw_kernels_avx512,
#endif
    };
    return tables[level];
}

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

const gw_field *gw_check_items(const gw_kernel *kernel, gw_arg *args) {
    size_t real_size = 0;
    bool empty_reals = false;
    for (size_t k = 0; k < kernel->parameter_count; k++) {
        const gw_field *parameter = kernel->parameters + k;
        const unsigned sizes = parameter->item_sizes;
        gw_arg *array = args + k;
        if (parameter->kind > GW_WRITE) continue;
        const bool fits = array->item & sizes && !(array->item & (array->item - 1));
        if (!fits && array->n && sizes != GW_AS_BYTES) return parameter;
        if (!fits) array->item = MAX(sizes & -sizes, 1);
        array->n >>= __builtin_ctzll(array->item);
        if (sizes != GW_REAL_SIZES) continue;
        if (array->n && real_size && array->item != real_size) return parameter;
        if (array->n) real_size = array->item;
        empty_reals |= !array->n;
    }
    /* So that a kernel may take the size from any of its reals. */
    for (size_t k = 0; empty_reals && k < kernel->parameter_count; k++)
        if (kernel->parameters[k].item_sizes == GW_REAL_SIZES) args[k].item = MAX(real_size, 4);
    return NULL;
}

int gw_run(gw_call call, const gw_arg *args, gw_scalar *results) {
#if defined(__x86_64__)
    const unsigned saved = _mm_getcsr(), modes = 0xE040; /* flush to zero, rounding, DAZ */
    if (LIKELY(!(saved & modes))) return call(args, results);
    _mm_setcsr(saved & ~modes);
    const int status = call(args, results);
    _mm_setcsr(saved);
    return status;
#elif defined(__aarch64__)
    const uint64_t modes = 0x1C00000; /* flush to zero, rounding */
    uint64_t saved;
    __asm__ volatile("mrs %0, fpcr" : "=r"(saved));
    if (LIKELY(!(saved & modes))) return call(args, results);
    __asm__ volatile("msr fpcr, %0" : : "r"(saved & ~modes) : "memory");
    const int status = call(args, results);
    __asm__ volatile("msr fpcr, %0" : : "r"(saved) : "memory");
    return status;
#else
    return call(args, results);
#endif
}
