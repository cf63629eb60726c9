// Matrix products, with the bias, the activation and the gate applied to each tile as it ends.
enum {
    INT8_TILE_ROWS = REGISTERS == 32 ? 8 : 5,
    BLOCK_BYTES = 192 << 10,  // the rows of x that stay in L2 while the panels pass
    STREAM_AHEAD = 8192,      // bytes; covers the latency of memory that is under load
};

// GROUP inputs of one row. 16 bits keep the outliers of real activations from costing accuracy.
typedef struct { int16_t steps[GROUP]; float scale; } Quantized;

typedef struct {
    Linear op;
    Quantized *quantized;  // [tokens, groups], for an int8 matrix
    float *arranged;       // `arranged_width` floats a token, for any other
    long groups, tiles, blocks;
} Product;

// Rows are dealt evenly into tiles, and tiles into blocks.
INLINE long first_row(const Product *product, long tile) { return product->op.tokens * tile / product->tiles; }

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

static void arrange_tile(const void *context, long tile) {
    const Product *product = context;
    const Linear *op = &product->op;
    long first = first_row(product, tile), rows = first_row(product, tile + 1) - first, inputs = op->matrix.inputs;
    float *out = product->arranged + first * arranged_width(inputs);
    for (long r = 0; r < rows; r++) arrange_row(op->x + (first + r) * op->stride, inputs, out, r, rows);
}

// Within a group the sums are exact integers.
INLINE void int8_tile(const Product *product, const char *weights, long first, int rows, bool vnni, Prefetch ahead,
                      Floats out[][2]) {
    long groups = product->groups;
    const Quantized *x = product->quantized + first * groups;
    UNROLLED for (int r = 0; r < rows; r++) out[r][0] = out[r][1] = splat(0);
    for (const Quantized *end = x + groups; x < end; x++, weights += GROUP_BYTES) {
        Ints sums[TILE_LIMIT][2];
        UNROLLED for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = (Ints){0};
        for (int i = 0; i < GROUP; i += 2, ahead.next += 2 * ahead.step) {
            prefetch_weights(ahead.next, rows);
            Ints low = widen_int8(weights + i * PANEL), high = widen_int8(weights + i * PANEL + 2 * LANES);
            UNROLLED for (int r = 0; r < rows; r++) {
                int32_t pair;
                memcpy(&pair, x[r * groups].steps + i, sizeof pair);
                sums[r][0] = dot_pairs(pair + (Ints){0}, low, sums[r][0], vnni);
                sums[r][1] = dot_pairs(pair + (Ints){0}, high, sums[r][1], vnni);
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
    const Matrix *matrix = &product->op.matrix;
    const float *x = product->arranged ? product->arranged + first * arranged_width(matrix->inputs) : NULL;
    switch (matrix->type) {
    case FLOAT32: WITH_ROWS(rows, TILE_ROWS, float_tile(x, matrix, weights, FLOAT32, R, ahead, out)) break;
    case BFLOAT16: WITH_ROWS(rows, TILE_ROWS, float_tile(x, matrix, weights, BFLOAT16, R, ahead, out)) break;
    case FLOAT16: WITH_ROWS(rows, TILE_ROWS, float_tile(x, matrix, weights, FLOAT16, R, ahead, out)) break;
    default:
        if (HAS_VNNI) WITH_ROWS(rows, INT8_TILE_ROWS, int8_tile(product, weights, first, R, true, ahead, out))
        else WITH_ROWS(rows, INT8_TILE_ROWS, int8_tile(product, weights, first, R, false, ahead, out))
    }
}

// One panel by one block of rows. Each tile fetches its share of the next panel, so memory and arithmetic overlap.
static void multiply_panel(const void *context, long index) {
    const Product *product = context;
    const Linear *op = &product->op;
    long panel = index % op->matrix.panels, block = index / op->matrix.panels;
    long begin = product->tiles * block / product->blocks, end = product->tiles * (block + 1) / product->blocks;
    long tiles = end - begin, bytes = op->matrix.panel_bytes, width = op->matrix.gated ? LANES : PANEL;
    const char *weights = op->matrix.data + panel * bytes;
    Prefetch ahead = {weights + (tiles == 1 ? STREAM_AHEAD : bytes), CEIL_DIV(bytes / op->matrix.inputs, tiles)};
    for (long t = begin, first = first_row(product, t); t < end; t++, ahead.next += bytes / tiles) {
        long count = first_row(product, t + 1) - first;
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
    product.tiles = CEIL_DIV(tokens, matrix->type == INT8 ? INT8_TILE_ROWS : TILE_ROWS);
    product.blocks = CEIL_DIV(tokens, MAX(BLOCK_BYTES / (4 * matrix->inputs), 48));
    if (matrix->type == INT8) {
        product.groups = CEIL_DIV(matrix->inputs, GROUP);
        if (!(product.quantized = malloc(tokens * product.groups * sizeof(Quantized)))) return OUT_OF_MEMORY;
        parallel_for(tokens, quantize_row, &product);
    } else {
        if (!(product.arranged = malloc(tokens * arranged_width(matrix->inputs) * 4))) return OUT_OF_MEMORY;
        parallel_for(product.tiles, arrange_tile, &product);
    }
    parallel_for(product.blocks * matrix->panels, multiply_panel, &product);
    free(product.quantized);
    free(product.arranged);
    return NULL;
}
