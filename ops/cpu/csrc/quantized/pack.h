// Into the quantised panels that codes.h reads, and back out of them for embeddings.

INLINE void put_span(char *to, long column, const uint8_t *codes, Encoding encoding, long count) {
    if (encoding == FP8)
        for (long i = 0; i < count; i++) to[i * PANEL + column] = codes[i];
    else if (encoding == U8)
        for (long i = 0, n = 4 / level_size(U8); i < count; i++) to[(i / n * PANEL + column) * n + i % n] = codes[i] ^ 128;
    else if (encoding == U2 || encoding == U3) {
        uint32_t quads[4], low = 0, high = 0;
        memcpy(quads, codes, sizeof quads);
        UNROLLED for (int q = 0; q < 4; q++) {
            low |= (quads[q] & 0x03030303) << 2 * q;
            high |= (quads[q] >> 2 & 0x01010101) << q;
        }
        ((uint32_t *)to)[column] = low;
        high |= high >> 4;  // the nibbles of the first and the third byte are joined by those of the next
        if (encoding == U3) ((uint16_t *)(to + 2 * VECTOR))[column] = (high & 0xFF) | (high >> 8 & 0xFF00);
    } else {
        uint32_t quads[8], high = 0, extra = code_bits(encoding) - 4;
        memcpy(quads, codes, count);
        UNROLLED for (int q = 0; q < count / 4; q++) {
            high |= (quads[q] >> 4 & ((1 << extra) - 1) * 0x01010101) << q * extra;
            if (encoding == NL4 && level_size(NL4) == 2)
                quads[q] = (quads[q] & 0xFF0000FF) | (quads[q] >> 8 & 0xFF00) | (quads[q] & 0xFF00) << 8;
        }
        uint32_t *lane = (uint32_t *)to + column;
        UNROLLED for (int j = 0; j < count / 8; j++)
            lane[j * PANEL] = (quads[2 * j] & 0x0F0F0F0F) | (quads[2 * j + 1] & 0x0F0F0F0F) << 4;
        if (extra) lane[count / 8 * PANEL] = high;
    }
}

INLINE void pack_row_as(const PackCodes *op, long row, Encoding encoding) {
    const Matrix *matrix = &op->matrix;
    const Format format = matrix->format;
    long source = op->first + row, output = source % matrix->outputs, width = matrix->gated ? LANES : PANEL;
    long column = output % width + source / matrix->outputs * LANES, count = span_inputs(&format, encoding);
    long size = type_size(format.scale_type), spans = format.groups * format.spans;
    char *group = matrix->data + output / width * matrix->panel_bytes;
    const uint8_t *codes = op->codes + row * spans * count;
    for (long g = 0, place = row * format.groups; g < format.groups; g++, place++, group += format.group_bytes) {
        for (Factor f = SCALES; f <= MINS; f += MINS)
            if (op->factors[f])
                memcpy(group + format.at[f] + column * size, op->factors[f] + place * size, size == 2 ? 2 : 4);
        if (op->factors[ZEROS]) group[format.at[ZEROS] + column] = op->factors[ZEROS][place] - centre_of(encoding);
        if (has_codebook(encoding)) {
            const int32_t *indices = op->indices + place * indices_in_group(&format.codebook);
            put_indices(&matrix->format.codebook, (uint8_t *)group + format.codes_at, column, indices, codes);
        }
        for (long span = 0; span < format.spans; span++, codes += count) {
            for (Factor f = SUBSCALES; f <= SUBMINS; f++)
                if (op->factors[f]) {
                    long index = (place * format.spans + span) >> (op->widths[f] < spans);  // two spans may share one
                    group[format.at[f] + span * PANEL + column] = op->factors[f][index];
                }
            if (has_codebook(encoding)) continue;
            put_span(group + format.codes_at + span * code_bytes(&format, encoding), column, codes, encoding, count);
        }
    }
}

// It takes no threads from the pool. No two rows share a byte, so several threads can each pack rows of their own.
static const char *pack_codes(const void *arguments) {
    const PackCodes *op = arguments;
    for (long row = 0; row < op->rows; row++) WITH_ENCODING(op->matrix.format.encoding, pack_row_as(op, row, E))
    return NULL;
}

// One weight's centred level.
static float level_at(const Format *format, const char *codes, long input, long column) {
    Encoding encoding = format->encoding;
    long half = column / LANES, lane = column % LANES;
    long size = level_size(encoding), place = (lane * 4 + input * size % 4) / size;
    Ints levels[2];
    load_levels(format, codes, encoding, input * size / 4, levels);
    if (step_size(encoding) == 1) return ((Bytes)levels[half])[place] - unsigned_excess(encoding);
    if (size == 1) return (int8_t)((Bytes)levels[half])[place];
    return size == 2 ? ((Pairs)levels[half])[place] : ((Floats)levels[half])[place] * FP8_SCALE;
}

static void embed_quantized_token(const void *context, long token) {
    const Embed *op = context;
    const Format *format = &op->matrix.format;
    long column = op->ids[token] % PANEL, half = column / LANES, lane = column % LANES, next = 0;
    const char *group = op->matrix.data + op->ids[token] / PANEL * op->matrix.panel_bytes;
    Factors factors = common_factors(format);
    Expanded expanded;
    for (long g = 0; g < format->groups; g++, group += format->group_bytes) {
        open_group(format, format->encoding, true, group, &factors, &expanded);
        for (long span = 0; span < format->spans; span++) {
            Floats scale[2], min[2];
            load_scale(format, format->encoding, &factors, group, span, scale);
            refine(factors.min, group, format->at[SUBMINS], span, min);
            const char *codes = codes_of(format, format->encoding, group, &expanded);
            codes += span * code_bytes(format, format->encoding);
            for (long i = 0; i < format->span; i++, next++) {
                unsigned long input = format->order ? format->order[next] : next;
                if (input >= (unsigned long)op->matrix.inputs) continue;
                float level = level_at(format, codes, i, column) - factors.zero[half][lane];
                op->out[token * op->matrix.inputs + input] = (scale[half][lane] * level - min[half][lane]) * op->scale;
            }
        }
    }
}

static const char *embed_quantized(const void *arguments) {
    const Embed *op = arguments;
    if (!all_below(op->ids, op->tokens, op->matrix.outputs)) return "embed: an id lies outside the table";
    parallel_for(op->tokens, embed_quantized_token, op);
    return NULL;
}
