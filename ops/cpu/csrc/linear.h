// Matrix products. A tile is a few rows of x by one panel, summed over all inputs in registers.
enum {
    PANEL = 2 * LANES,
    TILE_ROWS = REGISTERS == 32 ? 8 : 6,
    INT8_TILE_ROWS = REGISTERS == 32 ? 8 : 5,
    GROUP_BYTES = PANEL * (GROUP + 4),  // of an int8 panel: [GROUP / 2, PANEL, 2] steps, then [PANEL] scales
    BLOCK_BYTES = 256 << 10,            // the rows of x that stay in L2 while the panels pass
    STREAM_AHEAD = 8192,                // bytes; covers the latency of memory that is under load
};

// GROUP inputs of one row. 16 bits keep the outliers of real activations from costing accuracy.
typedef struct { int16_t steps[GROUP]; float scale; } Quantized;

typedef struct {
    Linear op;
    Quantized *quantized;  // [tokens, groups], for an int8 matrix
    long groups, tile_rows, block_rows;
} Product;

// Memory to fetch during a tile: `step` bytes for each input.
typedef struct { const char *next; long step; } Prefetch;

// A tile of few rows only streams. With more, L1 is better left to x.
INLINE void prefetch_weights(const char *address, int rows) {
    if (rows <= 2) __builtin_prefetch(address, 0, 3);
    else __builtin_prefetch(address, 0, 2);
}

INLINE Floats times_sigmoid(Floats x, Floats argument) {
    Floats small = exp_negative(-magnitude(argument));
    return x * choose(argument < 0, small, splat(1)) / (1 + small);
}

// The normal distribution's tail is that of Abramowitz and Stegun 7.1.26, within 1e-7.
INLINE Floats gelu(Floats x) {
    static const float terms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    Floats t = 1 / mul_add(magnitude(x), splat(0.3275911f * 0.70710678f), splat(1)), sum = splat(1.061405429f);
    UNROLLED for (int i = 0; i < 4; i++) sum = mul_add(sum, t, splat(terms[i]));
    Floats tail = 0.5f * t * sum * exp_negative(-0.5f * x * x);
    return x * choose(x < 0, tail, 1 - tail);
}

INLINE Floats activate(Floats x, Activation activation) {
    switch (activation) {
    case SILU: return times_sigmoid(x, x);
    case GELU: return gelu(x);
    case GELU_TANH: return times_sigmoid(x, x * mul_add(x * x, splat(1.59576912f * 0.044715f), splat(1.59576912f)));
    case RELU: return larger(splat(0), x);
    default: return x;
    }
}

static void finish_tile(const Linear *op, Floats sums[][2], long first, long rows, long column) {
    long outputs = op->matrix.outputs, left = outputs - column;
    for (long r = 0; r < rows; r++) {
        Floats low = sums[r][0], high = sums[r][1];
        float *out = op->out + (first + r) * outputs + column;
        if (op->bias) {
            low += load_up_to(op->bias + column, left, 0);
            if (op->matrix.gated) high += load_up_to(op->bias + outputs + column, left, 0);
            else if (left > LANES) high += load_up_to(op->bias + column + LANES, left - LANES, 0);
        }
        low = activate(low, op->activation);
        store_up_to(out, left, op->matrix.gated ? low * high : low);
        if (!op->matrix.gated && left > LANES) store_up_to(out + LANES, left - LANES, activate(high, op->activation));
    }
}

// One input's weights. In bfloat16 the two vectors are interleaved, so that a shift and a mask widen them.
INLINE void load_weights(const char *from, Type type, Floats *low, Floats *high) {
    if (type == BFLOAT16) {
        Bits both = (Bits)load(from);
        *low = (Floats)(both << 16);
        *high = (Floats)(both & 0xFFFF0000);
    } else {
        *low = widen(from, type);
        *high = widen(from + LANES * type_size(type), type);
    }
}

INLINE void float_tile(const Linear *op, const char *weights, Type type, long first, int rows, Prefetch ahead,
                       Floats out[][2]) {
    Floats sums[8][2];
    UNROLLED for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = splat(0);
    const float *x = op->x + first * op->stride;
    long stride = op->stride, width = PANEL * type_size(type);
    for (const float *end = x + op->matrix.inputs; x < end; x++, weights += width, ahead.next += ahead.step) {
        UNROLLED for (long line = 0; line < width; line += 64) prefetch_weights(ahead.next + line, rows);
        Floats low, high;
        load_weights(weights, type, &low, &high);
        UNROLLED for (int r = 0; r < rows; r++) {
            Floats input = splat(x[r * stride]);
            sums[r][0] = mul_add(input, low, sums[r][0]);
            sums[r][1] = mul_add(input, high, sums[r][1]);
        }
    }
    UNROLLED for (int r = 0; r < rows; r++) out[r][0] = sums[r][0], out[r][1] = sums[r][1];
}

// Within a group the sums are exact integers.
INLINE void int8_tile(const Product *product, const char *weights, long first, int rows, Prefetch ahead,
                      Floats out[][2]) {
    long groups = product->groups;
    const Quantized *x = product->quantized + first * groups;
    UNROLLED for (int r = 0; r < rows; r++) out[r][0] = out[r][1] = splat(0);
    for (const Quantized *end = x + groups; x < end; x++, weights += GROUP_BYTES) {
        Ints sums[8][2];
        UNROLLED for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = (Ints){0};
        for (int i = 0; i < GROUP; i += 2, ahead.next += 2 * ahead.step) {
            prefetch_weights(ahead.next, rows);
            Ints low = widen_int8(weights + i * PANEL), high = widen_int8(weights + i * PANEL + 2 * LANES);
            UNROLLED for (int r = 0; r < rows; r++) {
                int32_t pair;
                memcpy(&pair, x[r * groups].steps + i, sizeof pair);
                sums[r][0] = dot_pairs(pair + (Ints){0}, low, sums[r][0]);
                sums[r][1] = dot_pairs(pair + (Ints){0}, high, sums[r][1]);
            }
        }
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int half = 0; half < 2; half++) {
                Floats scales = load(weights + GROUP * PANEL + half * sizeof(Floats)) * x[r * groups].scale;
                out[r][half] = mul_add(to_floats(sums[r][half]), scales, out[r][half]);
            }
    }
}

static void multiply_tile(const Product *product, const char *weights, long first, long rows, Prefetch ahead,
                          Floats out[][2]) {
    const Linear *op = &product->op;
    switch (op->matrix.type) {
    case FLOAT32: WITH_CONSTANT(R, rows, TILE_ROWS, float_tile(op, weights, FLOAT32, first, R, ahead, out)) break;
    case BFLOAT16: WITH_CONSTANT(R, rows, TILE_ROWS, float_tile(op, weights, BFLOAT16, first, R, ahead, out)) break;
    case FLOAT16: WITH_CONSTANT(R, rows, TILE_ROWS, float_tile(op, weights, FLOAT16, first, R, ahead, out)) break;
    default: WITH_CONSTANT(R, rows, INT8_TILE_ROWS, int8_tile(product, weights, first, R, ahead, out))
    }
}

// One panel by one block of rows. Each tile fetches its share of the next panel, so memory and arithmetic overlap.
static void multiply_panel(const void *context, long index) {
    const Product *product = context;
    const Linear *op = &product->op;
    long panel = index % op->matrix.panels, first = index / op->matrix.panels * product->block_rows;
    long rows = MIN(product->block_rows, op->tokens - first), tiles = CEIL_DIV(rows, product->tile_rows);
    long bytes = op->matrix.panel_bytes, width = op->matrix.gated ? LANES : PANEL;
    const char *weights = op->matrix.data + panel * bytes;
    Prefetch ahead = {weights + (tiles == 1 ? STREAM_AHEAD : bytes), CEIL_DIV(bytes / op->matrix.inputs, tiles)};
    for (long t = 0; t < tiles; t++, ahead.next += bytes / tiles) {
        long count = rows / tiles + (t < rows % tiles);
        const float *out = op->out + first * op->matrix.outputs + panel * width;
        for (long r = 0; r < count; r++, out += op->matrix.outputs)
            for (long i = 0; i < width; i += 16) __builtin_prefetch(out + i, 1);
        Floats sums[TILE_ROWS][2];
        multiply_tile(product, weights, first, count, ahead, sums);
        finish_tile(op, sums, first, count, panel * width);
        first += count;
    }
}

static void quantize_row(const void *context, long row) {
    const Product *product = context;
    for (long group = 0; group < product->groups; group++) {
        Quantized *out = product->quantized + row * product->groups + group;
        Floats x[GROUP / LANES], top = {0}, poison = {0};
        UNROLLED for (int i = 0; i < GROUP / LANES; i++) {
            long at = group * GROUP + i * LANES;
            x[i] = load_up_to(product->op.x + row * product->op.stride + at, product->op.matrix.inputs - at, 0);
            top = larger(top, magnitude(x[i]));
            poison += x[i] * 0;  // NaN and infinity must reach the result
        }
        out->scale = fmaxf(max_of(top) / 32767, FLT_MIN) + sum_of(poison);
        UNROLLED for (int i = 0; i < GROUP / LANES; i++) {
            Shorts steps = __builtin_convertvector((Ints)(x[i] * (1 / out->scale) + ROUNDER), Shorts);
            memcpy(out->steps + i * LANES, &steps, sizeof steps);
        }
    }
}

static const char *linear(const void *arguments) {
    Product product = {.op = *(const Linear *)arguments};
    const Matrix *matrix = &product.op.matrix;
    long tokens = product.op.tokens;
    if (!tokens) return NULL;
    if (matrix->type == INT8) {
        product.groups = CEIL_DIV(matrix->inputs, GROUP);
        if (!(product.quantized = malloc(tokens * product.groups * sizeof(Quantized)))) return OUT_OF_MEMORY;
        parallel_for(tokens, quantize_row, &product);
    }
    long blocks = CEIL_DIV(tokens, MAX(BLOCK_BYTES / (4 * matrix->inputs), 64));
    product.tile_rows = matrix->type == INT8 ? INT8_TILE_ROWS : TILE_ROWS;
    product.block_rows = CEIL_DIV(tokens, blocks * product.tile_rows) * product.tile_rows;
    parallel_for(CEIL_DIV(tokens, product.block_rows) * matrix->panels, multiply_panel, &product);
    free(product.quantized);
    return NULL;
}
