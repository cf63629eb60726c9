// The inner product in Arm's bfloat16 instruction, which multiplies two rows by two columns over four inputs.
//
// Each of its four sums depends only on its own row and column, and is taken in a fixed order. A row without a partner
// goes through the same instruction, beside zeros, so its bits do not depend on how many others there are.
enum { SIDE_BY_SIDE = 4, STEP = 4 };
#include "bfloat16.h"

enum { TILE_ROWS = 10, STREAMED_ROWS = TILE_ROWS / STREAMS, COLUMN_PAIRS = PANEL / 2 };

// A vector of `sums` has two columns of the upper row, and then of the lower. They lie as [pairs of rows, COLUMN_PAIRS].
INLINE void add_step(Floats sums[][COLUMN_PAIRS], int rows, const uint16_t *x, const char *weights) {
    Floats columns[COLUMN_PAIRS];
    UNROLLED for (int c = 0; c < COLUMN_PAIRS; c++) columns[c] = load(weights + c * sizeof(Floats));
    UNROLLED for (int r = 0; r < rows; r += 2) {
        Floats inputs;
        if (r + 1 < rows) inputs = load(x + r * STEP);
        else inputs = (Floats)vcombine_u16(vld1_u16(x + r * STEP), vdup_n_u16(0));
        UNROLLED for (int c = 0; c < COLUMN_PAIRS; c++)
            __asm__("bfmmla %0.4s, %1.8h, %2.8h" : "+w"(sums[r / 2][c]) : "w"(inputs), "w"(columns[c]));
    }
}

INLINE void matrix_tile(const uint16_t *x, int rows, long inputs, Panels panels, Floats out[][2]) {
    int pairs = CEIL_DIV(rows, 2);
    Floats sums[TILE_LIMIT][COLUMN_PAIRS];
    UNROLLED for (int i = 0; i < panels.count * pairs; i++)
        UNROLLED for (int c = 0; c < COLUMN_PAIRS; c++) sums[i][c] = splat(0);
    for (; inputs > 0; inputs -= STEP, x += rows * STEP, panels.weights += COLUMN_PAIRS * sizeof(Floats)) {
        prefetch_inputs(&panels, STEP, PANEL * sizeof(uint16_t), rows);
        UNROLLED for (int p = 0; p < panels.count; p++)
            add_step(sums + p * pairs, rows, x, panels.weights + p * panels.gap);
    }
    UNROLLED for (int p = 0; p < panels.count; p++)
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int half = 0; half < 2; half++) {
                const Floats *both = &sums[p * pairs + r / 2][2 * half];
                out[p * rows + r][half] = (Floats)join_halves((Ints)both[0], (Ints)both[1], r % 2);
            }
}

static void multiply_tile(const void *x, long rows, long inputs, Type type, Panels panels, Floats out[][2]) {
    WITH_TILE(matrix_tile(x, R, inputs, panels, out))
}
