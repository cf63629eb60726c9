// Makes a stretch of every layer resident, on all threads at once. No byte changes.
#include "kernels.h"

enum { SMALLEST_PAGE = 4096 };

// A read would map only the system's page of zeros. The write is atomic, as an offloaded block may be arriving.
static void touch_byte(char *byte) {
    char zero = 0;
    __asm__("" : "+r"(zero));  // or the compiler might turn the write into a read
    __atomic_fetch_or(byte, zero, __ATOMIC_RELAXED);
}

static void touch_layer(const void *context, long layer) {
    const Touch *op = context;
    char *start = op->start + layer * op->layer_stride;
    for (long at = 0; at < op->bytes; at += SMALLEST_PAGE) touch_byte(start + at);
    touch_byte(start + op->bytes - 1);
}

const char *touch(const void *arguments) {
    const Touch *op = arguments;
    if (op->bytes) parallel_for(op->layers, touch_layer, op);
    return NULL;
}
