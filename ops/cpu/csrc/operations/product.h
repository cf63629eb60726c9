// What products with float and quantised matrices share. Each tile of sums ends with the bias, activation and gate.
enum {
    PANEL = 2 * LANES,
    STREAMS = 3,  // few rows wait for memory, which a core reads up to half as fast again from several places at once
    BLOCK_BYTES = 192 << 10,  // the rows of x that stay in L2 while the panels pass
};

// Rows are dealt evenly into tiles, and tiles into blocks.
INLINE long first_row(const Product *product, long tile) { return product->op.tokens * tile / product->tiles; }

static void add_bias(const Linear *op, Floats sums[][2], long rows, long column) {
    long outputs = op->matrix.outputs, left = outputs - column;
    Floats low = load_up_to(op->bias + column, left, 0), high = {0};
    if (op->matrix.gated) high = load_up_to(op->bias + outputs + column, left, 0);
    else if (left > LANES) high = load_up_to(op->bias + column + LANES, left - LANES, 0);
    for (long r = 0; r < rows; r++) sums[r][0] += low, sums[r][1] += high;
}

static void finish_tile(const Linear *op, Floats sums[][2], long first, long rows, long column) {
    long left = op->matrix.outputs - column;
    bool gated = op->matrix.gated;
    if (op->bias) add_bias(op, sums, rows, column);
    if (gated) activate_all((Floats *)sums, rows, 2, op->activation);
    else if (op->activation != IDENTITY) activate_all((Floats *)sums, 2 * rows, 1, op->activation);
    for (long r = 0; r < rows; r++) {
        float *out = output_row(op, first + r) + column;
        store_up_to(out, left, gated ? gate(sums[r][0], sums[r][1], op->activation) : sums[r][0]);
        if (!gated && left > LANES) store_up_to(out + LANES, left - LANES, sums[r][1]);
    }
}
