/* Runs kernels for check.py, over standard input and output, in 64-bit words.
 * A call is the kernel's number, then each argument: a value, or a size, an item size and bytes.
 * The reply is the result, then the bytes of each writable buffer.
 */
#include <stdio.h>
#include <stdlib.h>

#include "dispatch.h"
#include "tables.h"

static void take(void *data, size_t size) {
    if (fread(data, 1, size, stdin) != size) exit(0);
}

int main(void) {
    gw_fill_tables();
    for (;;) {
        uint64_t number, sizes[2];
        gw_arg a[GW_MAX_ARGS] = {{0}};
        take(&number, 8);
        const char *kinds = gw_kernels[number].arguments;
        for (int k = 0; kinds[k]; k++) {
            if (kinds[k] == 'i' || kinds[k] == 'f') {
                take(kinds[k] == 'i' ? (void *)&a[k].i : (void *)&a[k].f, 8);
                continue;
            }
            take(sizes, 16);
            a[k] =
                (gw_arg){.data = malloc(sizes[0] + 1), .n = sizes[0] / sizes[1], .item = sizes[1]};
            take(a[k].data, sizes[0]);
        }
        int64_t result = gw_run(gw_kernels[number].at_level[0], a);
        fwrite(&result, 8, 1, stdout);
        for (int k = 0; kinds[k]; k++) {
            if (kinds[k] == 'w') fwrite(a[k].data, 1, bytes_of(a[k]), stdout);
            free(a[k].data);
        }
        fflush(stdout);
    }
}
