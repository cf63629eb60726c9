// Products with a matrix of floats.
enum { STREAM_AHEAD = 8192 };  // bytes; covers the latency of memory that is under load

static void arrange_tile(const void *context, long tile) {
    const Product *product = context;
    const Linear *op = &product->op;
    long first = first_row(product, tile), rows = first_row(product, tile + 1) - first, inputs = op->matrix.inputs;
    char *out = product->prepared + first * product->row_bytes;
    for (long r = 0; r < rows; r++) arrange_row(input_row(op, first + r), inputs, out, r, rows);
}

// One block of rows by one panel or, for few rows, by one panel of each stream. The panels left over come last.
// Each tile fetches its share of the next panel, so memory and arithmetic overlap.
static void multiply_panels(const void *context, long index) {
    const Product *product = context;
    const Linear *op = &product->op;
    long block = index / product->tasks, task = index % product->tasks, length = op->matrix.panels / product->streams;
    long panel = task < length ? task : task + length * (product->streams - 1);
    long begin = product->tiles * block / product->blocks, end = product->tiles * (block + 1) / product->blocks;
    long tiles = end - begin, bytes = op->matrix.panel_bytes, width = op->matrix.gated ? LANES : PANEL;
    const char *weights = op->matrix.data + panel * bytes;
    Panels panels = {weights, length * bytes, task < length ? product->streams : 1,
                     weights + (tiles == 1 ? STREAM_AHEAD : bytes), CEIL_DIV(bytes / op->matrix.inputs, tiles)};
    for (long t = begin, first = first_row(product, t); t < end; t++, panels.ahead += bytes / tiles) {
        long rows = first_row(product, t + 1) - first;
        for (long r = 0; r < rows; r++)
            for (long i = 0; i < width; i += 16) __builtin_prefetch(output_row(op, first + r) + panel * width + i, 1);
        Floats sums[MAX((int)TILE_ROWS, TILE_LIMIT)][2];
        const char *x = product->prepared + first * product->row_bytes;
        multiply_tile(x, rows, op->matrix.inputs, op->matrix.type, panels, sums);
        for (long p = 0; p < panels.count; p++)
            finish_tile(op, sums + p * rows, first, rows, (panel + p * length) * width);
        first += rows;
    }
}

static void plan_floats(Product *product) {
    const Matrix *matrix = &product->op.matrix;
    long tokens = product->op.tokens;
    product->row_bytes = arranged_bytes(matrix->inputs);
    product->tiles = CEIL_DIV(tokens, TILE_ROWS);
    product->streams = tokens <= STREAMED_ROWS ? STREAMS : 1;
    product->tasks = matrix->panels / product->streams + matrix->panels % product->streams;
    product->blocks = CEIL_DIV(tokens, MAX(BLOCK_BYTES / product->row_bytes, MAX(2 * TILE_ROWS, 48)));
}
