// The plain inner product: one multiply-add for each input and output.
//
// A tile's rows of x lie as [steps, rows, PAIR], in the order of their use. Read where they were, rows whose length
// is a power of two would compete for the same sets of L1.
enum { PAIR = 2, TILE_ROWS = REGISTERS == 32 ? 8 : 6, STREAMED_ROWS = TILE_ROWS / STREAMS, ROUNDS_INPUTS = false };
#define weight_offset offset_by_input

static long panel_bytes(long inputs, Type type) { return inputs * PANEL * type_size(type); }
static long arranged_bytes(long inputs) { return CEIL_DIV(inputs, PAIR) * PAIR * sizeof(float); }

static void arrange_row(const float *x, long inputs, void *tile, long row, long rows) {
    float *out = (float *)tile + row * PAIR;
    _Pragma("GCC unroll 4") for (; inputs >= PAIR; inputs -= PAIR, x += PAIR, out += rows * PAIR)
        memcpy(out, x, PAIR * sizeof(float));
    if (inputs) *out = *x;
}

INLINE void add_input(Floats sums[][2], int rows, const float *x, Panels *panels, Type type) {
    UNROLLED for (int p = 0; p < panels->count; p++, sums += rows) {
        Floats low, high;
        load_weights(panels->weights + p * panels->gap, type, &low, &high);
        UNROLLED for (int r = 0; r < rows; r++) {
            Floats input = splat(x[r * PAIR]);
            sums[r][0] = mul_add(input, low, sums[r][0]);
            sums[r][1] = mul_add(input, high, sums[r][1]);
        }
    }
    panels->weights += PANEL * type_size(type);
}

INLINE void float_tile(const float *x, int rows, long inputs, Panels panels, Type type, Floats out[][2]) {
    Floats sums[TILE_LIMIT][2];
    UNROLLED for (int i = 0; i < panels.count * rows; i++) sums[i][0] = sums[i][1] = splat(0);
    for (const float *end = x + inputs / PAIR * PAIR * rows; x < end; x += PAIR * rows) {
        prefetch_inputs(&panels, PAIR, PANEL * type_size(type), rows);
        UNROLLED for (int i = 0; i < PAIR; i++) add_input(sums, rows, x + i, &panels, type);
    }
    if (inputs % PAIR) add_input(sums, rows, x, &panels, type);
    UNROLLED for (int i = 0; i < panels.count * rows; i++) out[i][0] = sums[i][0], out[i][1] = sums[i][1];
}

static void multiply_tile(const void *x, long rows, long inputs, Type type, Panels panels, Floats out[][2]) {
    WITH_TYPE_AND_TILE(float_tile(x, R, inputs, panels, T, out))
}
