// The inner product in AMX's registers, each of which holds up to 16 rows of 64 bytes. The instruction sums each
// row by itself and in a fixed order, so a row's bits do not depend on how many others there are.
//
// Registers 0 to 3 hold the sums, 4 and 5 the upper and the lower rows of x, and 6 and 7 a step of the panel.
enum { SIDE_BY_SIDE = 2, STEP = 32 };
#include "bfloat16.h"

enum { REGISTER_ROWS = 16, ROW_BYTES = 64, TILE_ROWS = 2 * REGISTER_ROWS, STREAMED_ROWS = 0 };

// This also sets every register to zero. It is done for each tile, as other libraries on the thread may use AMX too.
INLINE void configure(long rows) {
    struct { uint8_t palette, reserved[15]; uint16_t bytes[16]; uint8_t rows[16]; } shapes = {.palette = 1};
    long upper = MIN(rows, REGISTER_ROWS), lower = rows - upper;
    long counts[8] = {upper, upper, lower, lower, upper, lower, STEP / 2, STEP / 2};
    UNROLLED for (int i = 0; i < 8; i++) shapes.rows[i] = counts[i], shapes.bytes[i] = counts[i] ? ROW_BYTES : 0;
    __asm__ volatile("" : : "r"(&shapes) : "memory");  // GCC does not know how much these instructions read
    _tile_loadconfig(&shapes);
}

static void multiply_tile(const void *tile, long rows, long inputs, Type type, Panels panels, Floats out[][2]) {
    const long stride = 2 * sizeof(Floats);  // of the panel's pairs, and of the rows of `out`
    configure(rows);
    for (const char *x = tile; inputs > 0; inputs -= STEP, x += rows * ROW_BYTES, panels.weights += STEP / 2 * stride) {
        for (long line = 0; line < STEP * panels.step; line += 64) prefetch(panels.ahead + line);
        panels.ahead += STEP * panels.step;
        _tile_loadd(4, x, ROW_BYTES);
        _tile_loadd(6, panels.weights, stride);
        _tile_dpbf16ps(0, 4, 6);
        _tile_loadd(7, panels.weights + ROW_BYTES, stride);
        _tile_dpbf16ps(1, 4, 7);
        if (rows <= REGISTER_ROWS) continue;
        _tile_loadd(5, x + REGISTER_ROWS * ROW_BYTES, ROW_BYTES);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
    }
    _tile_stored(0, &out[0][0], stride);
    _tile_stored(1, &out[0][1], stride);
    if (rows > REGISTER_ROWS) {
        _tile_stored(2, &out[REGISTER_ROWS][0], stride);
        _tile_stored(3, &out[REGISTER_ROWS][1], stride);
    }
    _tile_release();  // or the core could not enter its deeper sleep, and each switch of threads would save 8 kB
}
