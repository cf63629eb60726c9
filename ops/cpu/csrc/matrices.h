// The size and the layout of a packed matrix, from its description in Python: a `Packing` of ops/cpu/weights.py.

static Format lay_out(Shapes *s, long lanes, Format format, long group, const int present[FACTOR_COUNT]) {
    require(s, group > 0 && group % 32 == 0 && format.groups > 0, "a group", "must be a multiple of 32 inputs");
    require(s, present[MINS] || !present[SUBMINS], "submins", "need mins");
    require(s, present[SUBSCALES] || format.encoding != NVFP4, "nvfp4", "needs subscales");
    bool uniform = !present[SUBSCALES] && !present[SUBMINS];
    format.span = 32;
    if (has_short_spans(format.encoding)) format.span = 16;
    if (format.encoding == U8 && uniform && group % 64 == 0) format.span = 64;
    format.spans = group / format.span;
    long size = type_size(format.scale_type), bytes = 0;
    long sizes[FACTOR_COUNT] = {size, 1, size, format.spans, format.spans};  // for one output
    for (Factor f = 0; f < FACTOR_COUNT; f++) {
        format.at[f] = present[f] ? bytes : -1;
        bytes += present[f] ? sizes[f] * 2 * lanes : 0;
    }
    format.codes_at = CEIL_DIV(bytes, 4 * lanes) * 4 * lanes;  // so that no vector straddles two cache lines
    long bits = group * code_bits(format.encoding);  // of one output
    if (has_codebook(format.encoding)) {
        const Codebook *book = &format.codebook;
        require(s, group == CODEBOOK_GROUP, "a codebook", "needs groups of 256 inputs");
        bits = s->failed ? 0 : group / book->width * (8 + book->high_bits) + group * book->has_signs;
    }
    format.group_bytes = format.codes_at + bits / 8 * 2 * lanes;
    return format;
}

static void read_levels(Shapes *s, PyObject *levels, Format *format) {
    require(s, PyBytes_Size(levels) == sizeof format->levels, "the levels", "must be 16 bytes");
    for (size_t i = 0; i < sizeof format->levels && !s->failed; i++)
        format->levels[i] = PyBytes_AsString(levels)[i] + unsigned_excess(format->encoding);
}

// From a `PanelCodebook`, which owns the entries.
static void read_codebook(Shapes *s, PyObject *description, Format *format) {
    Codebook *book = &format->codebook;
    PyObject *words;
    int short_spans;
    require(s, PyTuple_Check(description), "the codebook", "is missing");
    if (s->failed || !PyArg_ParseTuple(description, "Siipfp", &words, &book->width, &book->high_bits, &book->has_signs,
                                       &book->unit, &short_spans)) {
        s->failed = true;
        return;
    }
    bool known = book->width == 8 && (book->high_bits == 2 || book->high_bits == 4);
    known |= (book->width == 8 || book->width == 4) && book->high_bits == 0;
    require(s, known && PyBytes_Size(words) == 4 * 256 << book->high_bits, "the codebook", "has the wrong shape");
    book->entries = (const uint32_t *)PyBytes_AsString(words);
    format->encoding = short_spans ? SHORT_CODEBOOK : CODEBOOK;
}

// Everything but the data.
static Matrix describe_matrix(Shapes *s, const Variant *variant, PyObject *packing) {
    Matrix matrix = {0};
    Format format = {0};
    int inputs, outputs, type, encoding, groups, group, present[FACTOR_COUNT] = {true};
    PyObject *levels, *codebook;
    if (s->failed || !PyArg_ParseTuple(packing, "iipiiiiippppSO", &inputs, &outputs, &matrix.gated, &type, &encoding,
                                       &groups, &group, &format.zero, &present[ZEROS], &present[MINS],
                                       &present[SUBSCALES], &present[SUBMINS], &levels, &codebook)) {
        s->failed = true;
        return matrix;
    }
    require(s, inputs > 0 && outputs > 0, "weight", "is empty");
    require(s, type >= 0 && type <= FLOAT16 && encoding >= 0 && encoding < ENCODING_COUNT, "the format", "is unknown");
    long panel = 2 * variant->lanes;
    matrix.type = type, matrix.inputs = inputs, matrix.outputs = outputs;
    matrix.panels = CEIL_DIV(matrix.outputs, matrix.gated ? panel / 2 : panel);
    if (encoding == PLAIN) {
        require(s, type == BFLOAT16 || !variant->floats->rounds_inputs, "weight", "must be bfloat16");
        matrix.panel_bytes = variant->floats->panel_bytes(inputs, type);
        return matrix;
    }
    require(s, (long)groups * group >= inputs, "the groups", "must hold every input");
    format.encoding = encoding, format.scale_type = type, format.groups = groups;
    if (has_levels(encoding)) read_levels(s, levels, &format);
    if (has_codebook(encoding)) read_codebook(s, codebook, &format);
    matrix.format = lay_out(s, variant->lanes, format, group, present);
    matrix.panel_bytes = groups * matrix.format.group_bytes;
    return matrix;
}

static long columns_of(const Format *format) { return format->groups * format->spans * format->span; }

// The first of `count` matrices that lie end to end.
static Matrix matrices(Shapes *s, const Variant *variant, PyObject *packed, PyObject *packing, PyObject *order,
                       long count) {
    Matrix result = describe_matrix(s, variant, packing);
    result.data = tensor(s, packed, "the packed weight", BYTES, "pz").data;
    bool fits = s->size['p'] == count * result.panels && s->size['z'] == result.panel_bytes;
    require(s, fits, "the packed weight", "has the wrong shape");
    result.format.order = tensor(s, order, "order", I32 | OPTIONAL, "k").data;
    require(s, !result.format.order || s->size['k'] == columns_of(&result.format), "order", "has the wrong shape");
    return result;
}

static Matrix matrix(Shapes *s, const Variant *variant, PyObject *packed, PyObject *packing, PyObject *order) {
    return matrices(s, variant, packed, packing, order, 1);
}

static const MatrixKernels *kernels_for(const Variant *variant, const Matrix *matrix) {
    return matrix->format.encoding == PLAIN ? &variant->floats->kernels : variant->quantized;
}
