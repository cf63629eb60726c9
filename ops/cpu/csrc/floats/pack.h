// Into the panels of floats that linear.h multiplies, and back out of them for embeddings.

// The row of the stored matrix that a panel's column holds, or -1 for padding.
static long source_row(const Matrix *matrix, long panel, long column) {
    long output = matrix->gated ? panel * LANES + column % LANES : panel * PANEL + column;
    if (output >= matrix->outputs) return -1;
    return matrix->gated && column >= LANES ? matrix->outputs + output : output;
}

enum { STRIP = 64 };  // inputs that are packed at a time, so that both sides of the transposition stay in L1

INLINE void pack_as(const Pack *op, long panel, Type type) {
    char *to = op->matrix.data + panel * op->matrix.panel_bytes;
    long size = type_size(type), step = op->column_stride * size, strips = CEIL_DIV(op->matrix.inputs, STRIP);
    memset(to, 0, op->matrix.panel_bytes);
    for (long strip = 0; strip < strips; strip++)
        for (long column = 0; column < PANEL; column++) {
            long row = source_row(&op->matrix, panel, column), end = MIN(op->matrix.inputs, (strip + 1) * STRIP);
            if (row < 0) continue;
            const char *from = op->source + row * op->row_stride * size;
            _Pragma("GCC unroll 4") for (long input = strip * STRIP; input < end; input++)
                memcpy(to + weight_offset(type, input, column), from + input * step, size);
        }
#ifdef BALANCED
    balance_panel(&op->matrix, to, type);
#endif
}

static void pack_panel(const void *context, long panel) {
    const Pack *op = context;
    switch (op->matrix.type) {
    case FLOAT32: pack_as(op, panel, FLOAT32); break;
    case BFLOAT16: pack_as(op, panel, BFLOAT16); break;
    default: pack_as(op, panel, FLOAT16);
    }
}

static const char *pack(const void *arguments) {
    parallel_for(((const Pack *)arguments)->matrix.panels, pack_panel, arguments);
    return NULL;
}

static void embed_token(const void *context, long token) {
    const Embed *op = context;
    Type type = op->matrix.type;
    long column = op->ids[token] % PANEL, inputs = op->matrix.inputs;
    const char *panel = op->matrix.data + op->ids[token] / PANEL * op->matrix.panel_bytes;
    float unscale = 1;
#ifdef BALANCED
    unscale = ((const float *)(panel + op->matrix.panel_bytes))[column - PANEL];  // the end of its Balance
#endif
    for (long first = 0; first < inputs; first += LANES) {
        Floats row = {0};
        Halves halves = {0};
        for (long i = 0; i < MIN(LANES, inputs - first); i++) {
            const void *weight = panel + weight_offset(type, first + i, column);
            if (type == FLOAT32) row[i] = *(const float *)weight;
            else halves[i] = *(const uint16_t *)weight;
        }
        if (type != FLOAT32) row = widen(&halves, type);
        store_up_to(op->out + token * inputs + first, inputs - first, row * unscale * op->scale);
    }
}

static const char *embed(const void *arguments) {
    const Embed *op = arguments;
    if (!all_below(op->ids, op->tokens, op->matrix.outputs)) return "embed: an id lies outside the table";
    parallel_for(op->tokens, embed_token, op);
    return NULL;
}
