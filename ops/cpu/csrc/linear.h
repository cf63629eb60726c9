// Matrix products, with the bias, the activation and the gate applied to each tile as it ends.
enum {
    INT8_TILE_ROWS = REGISTERS == 32 ? 8 : 5,
    STREAMS = 3,
    BLOCK_BYTES = 192 << 10,  // the rows of x that stay in L2 while the panels pass
    STREAM_AHEAD = 8192,      // bytes; covers the latency of memory that is under load
};

// GROUP inputs of one row. 16 bits keep the outliers of real activations from costing accuracy.
typedef struct { int16_t steps[GROUP]; float scale; } Quantized;

typedef struct {
    Linear op;
    Quantized *quantized;  // [tokens, groups], for an int8 matrix
    float *arranged;       // `arranged_width` floats a token, for any other
    long groups, tiles, blocks, streams, tasks;  // the last for each block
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
INLINE void int8_tile(const Quantized *x, int rows, long groups, Panels panels, bool vnni, Floats out[][2]) {
    int count = panels.count * rows;
    UNROLLED for (int i = 0; i < count; i++) out[i][0] = out[i][1] = splat(0);
    for (const Quantized *end = x + groups; x < end; x++, panels.weights += GROUP_BYTES) {
        Ints sums[TILE_LIMIT][2];
        UNROLLED for (int i = 0; i < count; i++) sums[i][0] = sums[i][1] = (Ints){0};
        for (int input = 0; input < GROUP; input += 2) {
            prefetch_inputs(&panels, 2, PANEL, rows);
            UNROLLED for (int i = 0; i < count; i++) {
                const char *weights = panels.weights + i / rows * panels.gap + input * PANEL;
                int32_t pair;
                memcpy(&pair, x[i % rows * groups].steps + input, sizeof pair);
                sums[i][0] = dot_pairs(pair + (Ints){0}, widen_int8(weights), sums[i][0], vnni);
                sums[i][1] = dot_pairs(pair + (Ints){0}, widen_int8(weights + 2 * LANES), sums[i][1], vnni);
            }
        }
        UNROLLED for (int i = 0; i < count; i++)
            UNROLLED for (int half = 0; half < 2; half++) {
                const char *scales = panels.weights + i / rows * panels.gap + GROUP * PANEL + half * sizeof(Floats);
                Floats scale = load(scales) * x[i % rows * groups].scale;
                out[i][half] = mul_add(to_floats(sums[i][half]), scale, out[i][half]);
            }
    }
}

// Runs `call` with R rows, and with a count of panels that the compiler knows.
#define WITH_TILE(limit, call)                                                           \
    if (panels.count > 1) WITH_ROWS(rows, limit / STREAMS, panels.count = STREAMS; call) \
    else WITH_ROWS(rows, limit, panels.count = 1; call)

static void multiply_tile(const Product *product, long first, long rows, Panels panels, Floats out[][2]) {
    Type type = product->op.matrix.type;
    long inputs = product->op.matrix.inputs, groups = product->groups;
    if (type == INT8) {
        const Quantized *x = product->quantized + first * groups;
        if (HAS_VNNI) { WITH_TILE(INT8_TILE_ROWS, int8_tile(x, R, groups, panels, true, out)) }
        else { WITH_TILE(INT8_TILE_ROWS, int8_tile(x, R, groups, panels, false, out)) }
        return;
    }
    const float *x = product->arranged + first * arranged_width(inputs);
    if (type == FLOAT32) { WITH_TILE(TILE_ROWS, float_tile(x, R, inputs, panels, FLOAT32, out)) }
    else if (type == BFLOAT16) { WITH_TILE(TILE_ROWS, float_tile(x, R, inputs, panels, BFLOAT16, out)) }
    else { WITH_TILE(TILE_ROWS, float_tile(x, R, inputs, panels, FLOAT16, out)) }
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
        const float *out = op->out + first * op->matrix.outputs + panel * width;
        for (long r = 0; r < rows; r++, out += op->matrix.outputs)
            for (long i = 0; i < width; i += 16) __builtin_prefetch(out + i, 1);
        Floats sums[TILE_LIMIT][2];
        multiply_tile(product, first, rows, panels, sums);
        for (long p = 0; p < panels.count; p++)
            finish_tile(op, sums + p * rows, first, rows, (panel + p * length) * width);
        first += rows;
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
    long limit = matrix->type == INT8 ? INT8_TILE_ROWS : TILE_ROWS;
    product.tiles = CEIL_DIV(tokens, limit);
    // Few rows wait for memory, which a core reads up to half as fast again from several places at once.
    product.streams = tokens * STREAMS <= limit ? STREAMS : 1;
    product.tasks = matrix->panels / product.streams + matrix->panels % product.streams;
    product.blocks = CEIL_DIV(tokens, MAX(BLOCK_BYTES / (4 * matrix->inputs), 48));
    if (matrix->type == INT8) {
        product.groups = CEIL_DIV(matrix->inputs, GROUP);
        if (!(product.quantized = malloc(tokens * product.groups * sizeof(Quantized)))) return OUT_OF_MEMORY;
        parallel_for(tokens, quantize_row, &product);
    } else {
        if (!(product.arranged = malloc(tokens * arranged_width(matrix->inputs) * 4))) return OUT_OF_MEMORY;
        parallel_for(product.tiles, arrange_tile, &product);
    }
    parallel_for(product.blocks * product.tasks, multiply_panels, &product);
    free(product.quantized);
    free(product.arranged);
    return NULL;
}
