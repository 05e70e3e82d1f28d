/* Runs kernels for check.py, over standard input and output, in 64-bit words.
 * A call is the kernel's number, then each argument: a value, or a size, an item size and bytes.
 * The reply is the status, each value of the result, then the bytes of each writable array.
 * Before any call, it says whether it uses the CRC instruction.
 */
#include <stdio.h>
#include <stdlib.h>
#include <sys/auxv.h>

#include "dispatch.h"
#include "tables.h"

static void take(void *data, size_t size) {
    if (fread(data, 1, size, stdin) != size) exit(0);
}

/* Every CPU that qemu models has the instruction, so an argument hides it. */
static bool hide_crc;

unsigned long __real_getauxval(unsigned long type);

unsigned long __wrap_getauxval(unsigned long type) {
    return __real_getauxval(type) & ~(hide_crc && type == AT_HWCAP ? HWCAP_CRC32 : 0ul);
}

int main(int argc, char **argv) {
    hide_crc = argc > 1 && !strcmp(argv[1], "no-crc");
    gw_fill_tables();
    putchar(gw_has_arm_crc);
    fflush(stdout);
    for (;;) {
        uint64_t number;
        take(&number, 8);
        const gw_kernel *kernel = gw_kernels(0) + number;
        gw_arg args[GW_MAX_ARGS] = {{0}};
        size_t bytes[GW_MAX_ARGS];
        for (size_t k = 0; k < kernel->parameter_count; k++) {
            const gw_kind kind = kernel->parameters[k].kind;
            if (kind > GW_WRITE) {
                take(kind == GW_FLOAT ? (void *)&args[k].f : (void *)&args[k].i, 8);
                continue;
            }
            take(bytes + k, 8);
            args[k] = (gw_arg){.data = malloc(bytes[k] + 1), .n = bytes[k]};
            take(&args[k].item, 8);
            take(args[k].data, bytes[k]);
        }
        gw_scalar results[GW_MAX_RESULTS] = {{0}};
        const int64_t status =
            gw_check_items(kernel, args) ? GW_MISUSE : gw_run(kernel->call, args, results);
        fwrite(&status, 8, 1, stdout);
        fwrite(results, 8, kernel->result_count, stdout);
        for (size_t k = 0; k < kernel->parameter_count; k++) {
            if (kernel->parameters[k].kind == GW_WRITE) fwrite(args[k].data, 1, bytes[k], stdout);
            free(args[k].data);
        }
        fflush(stdout);
    }
}
