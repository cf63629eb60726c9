// Products with a quantised matrix.
//
// Few rows wait for memory, so they unpack the codes in registers as they stream by. More rows share the unpacking: a
// strip of a panel is unpacked into L1, and then every tile of rows passes over it.
enum { IS_RARELY_RUN = LANES == 4 && REGISTERS == 16 };  // x86 without AVX2 gets fewer loops, for a shorter build
enum {
#ifdef ZEN5
    FEW_ROWS = 8,
    FEW_ROWS_FOR_STREAMS = 0,  // one stream that is fetched ahead is faster there
    STRIP_TILE_ROWS = 6,
    STRIP_BYTES = 24 << 10,
    LEAST_BLOCK_ROWS = 132,
#else
    FEW_ROWS = IS_RARELY_RUN ? 2 : 4,
    FEW_ROWS_FOR_STREAMS = 2,
    STRIP_TILE_ROWS = REGISTERS == 32 ? 8 : 5,
    STRIP_BYTES = 12 << 10,
    LEAST_BLOCK_ROWS = 48,
#endif
    CODES_AHEAD = 3072,    // bytes that each stream fetches ahead
    MAX_BLOCK_TILES = 32,  // their totals wait on the stack
};

INLINE void fetch(const char *from, long bytes) {
    UNROLLED for (long line = 0; line < bytes; line += 64) prefetch(from + line);
}

// All rows by `count` whole panels, which lie `gap` bytes apart. The totals lie as [count, rows, 2].
INLINE void stream_as(const Format *given, Encoding encoding, bool vnni, const char *x, int rows, const char *weights,
                      long gap, int count, Floats totals[restrict][2]) {
    const Format format = *given;
    long stride = rounded_bytes(&format, encoding), bytes = code_bytes(&format, encoding);
    bool offsets = has_offsets(&format);
    Factors factors[STREAMS];
    Affine affine;
    Expanded expanded[STREAMS];
    long ahead = CODES_AHEAD, share = format.group_bytes / format.spans;  // each span fetches some of the factors too
    if (rows > FEW_ROWS_FOR_STREAMS) count = 1, ahead *= STREAMS;
    for (int p = 0; p < count; p++) factors[p] = common_factors(&format);
    for (int i = 0; i < count * rows; i++) totals[i][0] = totals[i][1] = splat(0);
    for (long g = 0; g < format.groups; g++, weights += format.group_bytes)
        for (long span = 0; span < format.spans; span++, x += rows * stride)
            for (int p = 0; p < count; p++) {
                const char *group = weights + p * gap;
                fetch(group + span * share + ahead, (encoding == U8 ? 64 * PANEL : bytes) + 2 * VECTOR);  // unrolled
                if (span == 0) open_group(&format, encoding, offsets, group, factors + p, expanded + p);
                load_affine(&format, encoding, offsets, factors + p, group, span, &affine);
                __asm__("" : : "r"(factors), "r"(&affine) : "memory");  // leaves the registers to the sums
                Floats sums[TILE_LIMIT][2];
                const char *codes = codes_of(&format, encoding, group, expanded + p) + span * bytes;
                span_sums(&format, encoding, false, vnni, x, rows, codes, sums);
                add_span(sums, &affine, offsets, x, stride, rows, totals + p * rows);
            }
}

// The same for one row and all streams, whose factors and totals then fit the registers. Codes of few bits need this,
// as their arithmetic takes nearly as long as memory does.
INLINE void stream_row_as(const Format *given, Encoding encoding, bool vnni, const char *x, const char *weights,
                          long gap, Floats out[restrict][2]) {
    const Format format = *given;
    long stride = rounded_bytes(&format, encoding), bytes = code_bytes(&format, encoding);
    long share = format.group_bytes / format.spans;
    bool offsets = has_offsets(&format);
    Factors factors[STREAMS];
    Expanded expanded[STREAMS];
    Floats totals[STREAMS][2] = {0};
    UNROLLED for (int p = 0; p < STREAMS; p++) factors[p] = common_factors(&format);
    for (long g = 0; g < format.groups; g++, weights += format.group_bytes) {
        UNROLLED for (int p = 0; p < STREAMS; p++)
            open_group(&format, encoding, offsets, weights + p * gap, factors + p, expanded + p);
        for (long span = 0; span < format.spans; span++, x += stride)
            UNROLLED for (int p = 0; p < STREAMS; p++) {
                const char *group = weights + p * gap;
                fetch(group + span * share + CODES_AHEAD, bytes + 2 * VECTOR);
                Floats sums[TILE_LIMIT][2];
                Affine affine;
                const char *codes = codes_of(&format, encoding, group, expanded + p) + span * bytes;
                span_sums(&format, encoding, false, vnni, x, 1, codes, sums);
                load_affine(&format, encoding, offsets, factors + p, group, span, &affine);
                add_span(sums, &affine, offsets, x, stride, 1, totals + p);
            }
    }
    UNROLLED for (int p = 0; p < STREAMS; p++) out[p][0] = totals[p][0], out[p][1] = totals[p][1];
}

INLINE void unpack_strip_as(const Format *given, Encoding encoding, const char *panel, long first, long count,
                            char *restrict strip) {
    const Format format = *given;
    const char *group = panel + first / format.spans * format.group_bytes;
    bool offsets = has_offsets(&format);
    Factors factors = common_factors(&format);
    Expanded expanded;
    for (long i = 0, span = first % format.spans; i < count; i++, strip += unpacked_bytes(&format, encoding)) {
        Unpacked *out = (Unpacked *)strip;
        const char *codes = codes_of(&format, encoding, group, &expanded) + span * code_bytes(&format, encoding);
        if (i == 0 || span == 0) open_group(&format, encoding, offsets, group, &factors, &expanded);
        load_affine(&format, encoding, offsets, &factors, group, span, &out->affine);
        UNROLLED for (long index = 0; index < lanes_in_span(&format, encoding); index++)
            load_levels(&format, codes, encoding, index, out->levels[index]);
#ifdef ZEN5
        if (is_paired(encoding)) pair_levels(out->levels, out->terms);
#endif
#ifdef I8MM
        pair_columns(out->levels, lanes_in_span(&format, encoding));
#endif
        if (++span == format.spans) span = 0, group += format.group_bytes;
    }
}

// A tile of rows by the `count` spans of a strip. Each span fetches the next `step` bytes from `ahead`.
INLINE void multiply_strip_as(const Format *given, Encoding encoding, bool vnni, const char *x, int rows,
                              const char *strip, long count, const char *ahead, long step, Floats totals[restrict][2]) {
    if (2 * rows < STRIP_TILE_ROWS) return;  // rows are dealt evenly, so no tile is this small
    const Format format = *given;
    long stride = rounded_bytes(&format, encoding);
    bool offsets = has_offsets(&format);
    for (; count--; x += rows * stride, strip += unpacked_bytes(&format, encoding), ahead += step) {
        const Unpacked *span = (const Unpacked *)strip;
        for (long line = 0; line < step; line += 64) fetch(ahead + line, 1);
        Floats sums[TILE_LIMIT][2];
        span_sums(&format, encoding, true, vnni, x, rows, (const char *)span->levels, sums);
        add_span(sums, &span->affine, offsets, x, stride, rows, totals);
    }
}

// Runs `call` with the constant V equal to whether there is VNNI. Needs E.
#define VNNI_OR_NOT(call) if (E != FP8 && HAS_VNNI) { const bool V = true; call; } else { const bool V = false; call; }

#ifndef I8MM
INLINE void stream_encoding(const Format *format, Encoding E, const char *x, long rows, const char *weights, long gap,
                            int count, Floats totals[][2]) {
    bool has_own_loop = !IS_RARELY_RUN && FEW_ROWS_FOR_STREAMS > 0 && step_size(E) == 1;
    bool is_one_row = has_own_loop && rows == 1 && count == STREAMS;
    VNNI_OR_NOT(
        if (is_one_row) stream_row_as(format, E, V, x, weights, gap, totals);
        else WITH_ROWS(rows, FEW_ROWS, stream_as(format, E, V, x, R, weights, gap, count, totals)))
}

// Each encoding has a function, since one function with all their loops takes the compiler far longer.
#define STREAM_FUNCTION(E, ...)                                                                                      \
    static void stream_##E(const Format *format, const char *x, long rows, const char *weights, long gap, int count, \
                           Floats totals[][2]) {                                                                     \
        stream_encoding(format, E, x, rows, weights, gap, count, totals);                                            \
    }
#define STREAM_ENTRY(E, ...) [E] = stream_##E,
EACH_ENCODING(STREAM_FUNCTION)
static __typeof__(stream_U2) *const streams[ENCODING_COUNT] = {EACH_ENCODING(STREAM_ENTRY)};

// One panel or, for very few rows, one panel of each stream. The panels left over come last.
static void stream_panels(const void *context, long task) {
    const Product *product = context;
    const Matrix *matrix = &product->op.matrix;
    long rows = product->op.tokens, length = matrix->panels / product->streams, gap = length * matrix->panel_bytes;
    long panel = task < length ? task : task + length * (product->streams - 1);
    int count = task < length ? product->streams : 1;
    const char *x = product->prepared, *weights = matrix->data + panel * matrix->panel_bytes;
    Floats totals[MAX(STREAMS * FEW_ROWS_FOR_STREAMS, FEW_ROWS)][2];
    streams[read_as(matrix->format.encoding)](&matrix->format, x, rows, weights, gap, count, totals);
    for (long p = 0; p < count; p++)
        finish_tile(&product->op, totals + p * rows, 0, rows, (panel + p * length) * (matrix->gated ? LANES : PANEL));
}
#endif

static void multiply_strip(const Format *format, const char *x, int rows, const char *strip, long count,
                           const char *ahead, long step, Floats totals[][2]) {
#define TILE VNNI_OR_NOT( \
    WITH_ROWS(rows, STRIP_TILE_ROWS, multiply_strip_as(format, E, V, x, R, strip, count, ahead, step, totals)))
    switch (format->encoding) {  // once unpacked, several encodings are alike
#ifdef ZEN5
    ENCODING_CASE(U4, TILE)
#else
    case U4:
#endif
    case ODD4: case FP4: ENCODING_CASE(U5, TILE)
    case NL4: ENCODING_CASE(U8, TILE)
    case U2: case U3: case NVFP4: ENCODING_CASE(U6, TILE)
    ENCODING_CASE(CODEBOOK, TILE)
    ENCODING_CASE(SHORT_CODEBOOK, TILE)
    default: ENCODING_CASE(FP8, TILE)
    }
#undef TILE
}

// One block of rows by one panel. Each tile fetches its share of the next strip.
static void multiply_strips(const void *context, long index) {
    const Product *product = context;
    const Matrix *matrix = &product->op.matrix;
    const Format *format = &matrix->format;
    long block = index / matrix->panels, panel = index % matrix->panels, starts[MAX_BLOCK_TILES + 1];
    long begin = product->tiles * block / product->blocks;
    long tiles = product->tiles * (block + 1) / product->blocks - begin;
    for (long t = 0; t <= tiles; t++) starts[t] = first_row(product, begin + t);
    long spans = format->groups * format->spans, most = STRIP_BYTES / unpacked_bytes(format, format->encoding);
    if (has_codebook(format->encoding) && most > format->spans) most -= most % format->spans;  // expands a group once
    long span_bytes = CEIL_DIV(matrix->panel_bytes, spans), step = CEIL_DIV(span_bytes, tiles);
    const char *weights = matrix->data + panel * matrix->panel_bytes;
    _Alignas(64) char strip[STRIP_BYTES];
    Floats totals[MAX_BLOCK_TILES * STRIP_TILE_ROWS][2];
    memset(totals, 0, (starts[tiles] - starts[0]) * sizeof *totals);
    for (long first = 0, count; (count = MIN(most, spans - first)) > 0; first += count) {
        WITH_ENCODING(format->encoding, unpack_strip_as(format, E, weights, first, count, strip))
        const char *ahead = weights + (first + most) * span_bytes;
        for (long t = 0; t < tiles; t++, ahead += count * step) {
            long rows = starts[t + 1] - starts[t];
            const char *tile = product->prepared + starts[t] * product->row_bytes;
            const char *x = tile + first * rows * rounded_bytes(format, format->encoding);
            multiply_strip(format, x, rows, strip, count, ahead, step, totals + starts[t] - starts[0]);
        }
    }
    finish_tile(&product->op, totals, starts[0], starts[tiles] - starts[0], panel * (matrix->gated ? LANES : PANEL));
}

#ifdef I8MM
// Few rows would spend on pairing their columns what the larger instruction saves, and fp8 is multiplied as floats.
static bool is_left_to_dotprod(const Linear *op) { return op->tokens <= FEW_ROWS || op->matrix.format.encoding == FP8; }
#endif

static void round_tile(const void *context, long tile) {
    const Product *product = context;
    const Linear *op = &product->op;
    long first = first_row(product, tile), rows = first_row(product, tile + 1) - first;
    char *out = product->prepared + first * product->row_bytes;
    bool paired = op->tokens > FEW_ROWS && is_paired(op->matrix.format.encoding);
    for (long r = 0; r < rows; r++) round_row(&op->matrix, input_row(op, first + r), paired, out, r, rows);
#ifdef I8MM
    if (!is_left_to_dotprod(op)) pair_rows(&op->matrix.format, out, rows);
#endif
}

static void multiply_quantized(const void *context, long task) {
    const Linear *op = &((const Product *)context)->op;
#ifdef I8MM
    (is_left_to_dotprod(op) ? dotprod_quantized.multiply : multiply_strips)(context, task);
#else
    (op->tokens > FEW_ROWS ? multiply_strips : stream_panels)(context, task);
#endif
}

static void plan_quantized(Product *product) {
    const Format *format = &product->op.matrix.format;
    long tokens = product->op.tokens, panels = product->op.matrix.panels;
    product->row_bytes = format->groups * format->spans * rounded_bytes(format, format->encoding);
    product->tiles = tokens <= FEW_ROWS ? 1 : CEIL_DIV(tokens, STRIP_TILE_ROWS);
    long block_rows = MAX(BLOCK_BYTES / product->row_bytes, LEAST_BLOCK_ROWS);
    product->blocks = CEIL_DIV(product->tiles, MIN(block_rows / STRIP_TILE_ROWS, MAX_BLOCK_TILES));
    product->streams = tokens <= FEW_ROWS_FOR_STREAMS ? STREAMS : 1;
    product->tasks = panels / product->streams + panels % product->streams;
}
