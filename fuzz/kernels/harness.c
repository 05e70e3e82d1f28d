/* A libFuzzer target for any one kernel. It runs each input at every SIMD level that the CPU has,
 * and aborts unless all give the same result. GW_KERNEL names the kernel, and GW_ROLES gives the
 * part that each argument plays (see __init__.py).
 *
 * An input is a head and then the buffers' contents, which continue as zeros if they run out. The
 * head has eight bytes for an integer. For a buffer it has a form, whose low two bits are log2 of
 * the item size and whose next says "as many items as the first buffer", and a 24-bit count.
 * Sizes are fuzzed with the rest, since a kernel must itself check that its buffers fit together.
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "dispatch.h"
#include "tables.h"

/* Enough for several of any kernel's chunks, and for the scratch of 32 rANS tables. */
enum { MAX_ITEMS = 1 << 14, MAX_SCRATCH = 1 << 18, SAME_COUNT = 4 };

static size_t number;
static const char *roles;
static int levels;

typedef struct {
    const uint8_t *data;
    size_t left;
} input;

typedef struct {
    gw_arg args[GW_MAX_ARGS];
    uint8_t *blocks[GW_MAX_ARGS];
    int status;
    gw_scalar results[GW_MAX_RESULTS];
} call;

static void take(input *in, void *out, size_t size) {
    size_t have = MIN(size, in->left);
    memcpy(out, in->data, have);
    in->data += have;
    in->left -= have;
}

static uint64_t take_integer(input *in, size_t size) {
    uint64_t value = 0;
    take(in, &value, size);
    return value;
}

/* Kernels may count on what a sum cannot hold, for example by adding +0 in place of -0. */
static void make_sum(gw_arg sum) {
    for (size_t i = 0; i < sum.n; i++) {
        double x = sum.item == 4 ? ((float *)sum.data)[i] : ((double *)sum.data)[i];
        if (x == 0 || !isfinite(x)) store((int)sum.item, sum.data, i, 0);
    }
}

/* Each buffer ends where its allocation does, so that ASan sees the first byte too many. */
static void prepare(input in, call *c) {
    memset(c, 0, sizeof *c);
    const gw_arg *first = NULL;
    for (size_t k = 0; roles[k]; k++) {
        gw_arg *arg = c->args + k;
        if (roles[k] == 'i') {
            arg->i = take_integer(&in, 8);
            continue;
        }
        uint64_t form = take_integer(&in, 1), count = take_integer(&in, 3);
        arg->item = (size_t)1 << (form & 3);
        arg->n = first && form & SAME_COUNT ? first->n
                                            : count % (roles[k] == 's' ? MAX_SCRATCH : MAX_ITEMS);
        if (!first) first = arg;
    }
    for (size_t k = 0; roles[k]; k++) {
        if (roles[k] == 'i') continue;
        size_t skew = roles[k] == 'm';
        c->blocks[k] = calloc(bytes_of(c->args[k]) + skew, 1);
        c->args[k].data = c->blocks[k] + skew;
        if (strchr("mrwfa", roles[k])) take(&in, c->args[k].data, bytes_of(c->args[k]));
        if (roles[k] == 'a' && c->args[k].item >= 4) make_sum(c->args[k]);
    }
}

static void run(input in, int level, call *c) {
    const gw_kernel *kernel = gw_kernels(level) + number;
    prepare(in, c);
    for (size_t k = 0; roles[k]; k++) c->args[k].n = bytes_of(c->args[k]);
    c->status =
        gw_check_items(kernel, c->args) ? GW_MISUSE : gw_run(kernel->call, c->args, c->results);
}

static void release(call *c) {
    for (size_t k = 0; roles[k]; k++) free(c->blocks[k]);
}

static bool is_nan(gw_arg reals, size_t i) {
    return reals.item == 4 ? isnan(((float *)reals.data)[i]) : isnan(((double *)reals.data)[i]);
}

static bool same(const call *x, const call *y) {
    if (x->status != y->status || memcmp(x->results, y->results, sizeof x->results)) return false;
    /* After a refusal the outputs are unspecified. */
    const int64_t result = (int64_t)x->results[0].i;
    for (size_t k = 0; roles[k] && !x->status && result >= 0; k++) {
        const gw_arg p = x->args[k], q = y->args[k];
        if (!strchr("wopfa", roles[k])) continue;
        size_t n = roles[k] == 'p' ? (size_t)result : p.n;
        if (!memcmp(p.data, q.data, n * p.item)) continue;
        if (roles[k] != 'f') return false;
        for (size_t i = 0; i < n; i++) {
            bool equal = load((int)p.item, p.data, i) == load((int)q.item, q.data, i);
            if (!equal && !(is_nan(p, i) && is_nan(q, i))) return false;
        }
    }
    return true;
}

int LLVMFuzzerInitialize(int *argc, char ***argv) {
    (void)argc, (void)argv;
    const char *name = getenv("GW_KERNEL");
    roles = getenv("GW_ROLES");
    const gw_kernel *kernels = gw_kernels(0);
    while (name && kernels[number].name && strcmp(name, kernels[number].name)) number++;
    if (!name || !kernels[number].name || !roles ||
        strlen(roles) != kernels[number].parameter_count) {
        fputs("GW_KERNEL must name a kernel, and GW_ROLES must fit its arguments\n", stderr);
        exit(2);
    }
    gw_fill_tables();
    levels = gw_best_level() + 1;
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    call portable, other;
    run((input){data, size}, 0, &portable);
    for (int level = 1; level < levels; level++) {
        run((input){data, size}, level, &other);
        if (!same(&portable, &other)) {
            fprintf(stderr, "ERROR: %s differs between SIMD levels 0 and %d\n",
                    gw_kernels(0)[number].name, level);
            abort();
        }
        release(&other);
    }
    release(&portable);
    return 0;
}
