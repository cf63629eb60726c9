// The plain inner product: one multiply-add for each input and output.
//
// A tile's rows of x lie as [steps, rows, PAIR], in the order of their use. Read where they were, rows whose length
// is a power of two would compete for the same sets of L1.
enum { PAIR = 2, TILE_ROWS = REGISTERS == 32 ? 8 : 6 };

static long arranged_width(long inputs) { return CEIL_DIV(inputs, PAIR) * PAIR; }

static void arrange_row(const float *x, long inputs, float *out, long row, long rows) {
    out += row * PAIR;
    _Pragma("GCC unroll 4") for (; inputs >= PAIR; inputs -= PAIR, x += PAIR, out += rows * PAIR)
        memcpy(out, x, PAIR * sizeof(float));
    if (inputs) *out = *x;
}

INLINE void add_input(Floats sums[][2], int rows, const float *x, const char *weights, Type type) {
    Floats low, high;
    load_weights(weights, type, &low, &high);
    UNROLLED for (int r = 0; r < rows; r++) {
        Floats input = splat(x[r * PAIR]);
        sums[r][0] = mul_add(input, low, sums[r][0]);
        sums[r][1] = mul_add(input, high, sums[r][1]);
    }
}

INLINE void float_tile(const float *x, const Matrix *matrix, const char *weights, Type type, int rows, Prefetch ahead,
                       Floats out[][2]) {
    long width = PANEL * type_size(type);
    Floats sums[TILE_LIMIT][2];
    UNROLLED for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = splat(0);
    for (const float *end = x + matrix->inputs / PAIR * PAIR * rows; x < end; x += PAIR * rows) {
        UNROLLED for (long line = 0; line < PAIR * width; line += 64) prefetch_weights(ahead.next + line, rows);
        UNROLLED for (int i = 0; i < PAIR; i++, weights += width) add_input(sums, rows, x + i, weights, type);
        ahead.next += PAIR * ahead.step;
    }
    if (matrix->inputs % PAIR) add_input(sums, rows, x, weights, type);
    UNROLLED for (int r = 0; r < rows; r++) out[r][0] = sums[r][0], out[r][1] = sums[r][1];
}
