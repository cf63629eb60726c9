// The inner product in AVX-512's bfloat16 instruction, which adds the products of two inputs to each sum.
enum { SIDE_BY_SIDE = 2, STEP = 32 };
#include "bfloat16.h"

enum { TILE_ROWS = 11, STREAMED_ROWS = TILE_ROWS / STREAMS };

INLINE void add_pair(Floats sums[][2], int rows, const uint16_t *x, const char *weights) {
    Floats w[2] = {load(weights), load(weights + sizeof(Floats))};
    UNROLLED for (int r = 0; r < rows; r++) {
        uint32_t pair;
        memcpy(&pair, x + r * STEP, sizeof pair);
        UNROLLED for (int v = 0; v < 2; v++)
            sums[r][v] = _mm512_dpbf16_ps(sums[r][v], (__m512bh)(pair + (Bits){0}), (__m512bh)w[v]);
    }
}

INLINE void pair_tile(const uint16_t *x, int rows, long inputs, Panels panels, Floats out[][2]) {
    Floats sums[TILE_LIMIT][2];
    UNROLLED for (int i = 0; i < panels.count * rows; i++) sums[i][0] = sums[i][1] = splat(0);
    for (; inputs > 0; inputs -= STEP, x += rows * STEP)
        for (int i = 0; i < STEP; i += 2, panels.weights += 2 * sizeof(Floats)) {
            prefetch_inputs(&panels, 2, PANEL * sizeof(uint16_t), rows);
            UNROLLED for (int p = 0; p < panels.count; p++)
                add_pair(sums + p * rows, rows, x + i, panels.weights + p * panels.gap);
        }
    UNROLLED for (int i = 0; i < panels.count * rows; i++) out[i][0] = sums[i][0], out[i][1] = sums[i][1];
}

static void multiply_tile(const void *x, long rows, long inputs, Type type, Panels panels, Floats out[][2]) {
    WITH_TILE(pair_tile(x, R, inputs, panels, out))
}
