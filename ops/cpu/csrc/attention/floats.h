// Attention's two products in float32, for a cache of any type.
enum { TILE_VECTORS = REGISTERS == 32 ? 4 : 2 };

// Fewer queries leave registers for a wider tile, which reads more chunks at once.
INLINE int tile_vectors(int count) { return MIN(SPAN / LANES, TILE_VECTORS * (count == 1 ? 4 : count <= 3 ? 2 : 1)); }

// sums[r][v] += scalars[r] * vectors[v], where each query's scalar lies as `scalar` does in the first. The smaller
// side is held in registers, since there are too few for both.
INLINE void add_outer(Floats sums[][SPAN / LANES], const float *scalar, int count, const float **from, int vectors) {
    enum { APART = sizeof(Query) / sizeof(float) };
    Floats held[MAX(TILE_LIMIT, SPAN / LANES)];
    if (vectors < count) {
        UNROLLED for (int v = 0; v < vectors; v++) held[v] = load(from[v]);
        UNROLLED for (int r = 0; r < count; r++)
            UNROLLED for (int v = 0; v < vectors; v++)
                sums[r][v] = mul_add(splat(scalar[r * APART]), held[v], sums[r][v]);
    } else {
        UNROLLED for (int r = 0; r < count; r++) held[r] = splat(scalar[r * APART]);
        UNROLLED for (int v = 0; v < vectors; v++)
            UNROLLED for (int r = 0; r < count; r++) sums[r][v] = mul_add(held[r], load(from[v]), sums[r][v]);
    }
}

INLINE void score_tile(Query *queries, int count, const Span *span, long first) {
    int vectors = tile_vectors(count);
    Floats sums[TILE_LIMIT][SPAN / LANES];
    const float *keys[SPAN / LANES];
    const char *ahead[SPAN / LANES];
    UNROLLED for (int v = 0; v < vectors; v++) {
        long chunk = first / CHUNK + v * LANES / CHUNK;
        keys[v] = (const float *)span->keys[chunk] + (first + v * LANES) % CHUNK;
        ahead[v] = span->after_keys[chunk];
        UNROLLED for (int r = 0; r < count; r++) sums[r][v] = splat(0);
    }
    _Pragma("GCC unroll 2") for (long i = 0; i < span->head_size; i++) {
        const float *from[SPAN / LANES];
        UNROLLED for (int v = 0; v < vectors; v++) {
            if (v * LANES % CHUNK == 0) prefetch(ahead[v] + i * CHUNK * span->stored_size);
            from[v] = keys[v] + i * CHUNK;
        }
        add_outer(sums, queries->q + i, count, from, vectors);
    }
    UNROLLED for (int r = 0; r < count; r++)
        UNROLLED for (int v = 0; v < vectors; v++) store(queries[r].shares + first + v * LANES, sums[r][v]);
}

INLINE void value_tile(Query *queries, int count, const Span *span, long first, int vectors) {
    Floats sums[TILE_LIMIT][SPAN / LANES];
    UNROLLED for (int r = 0; r < count; r++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = splat(0);
    for (long key = span->begin, stride = span->value_stride, size = span->stored_size; key < span->end;) {
        long chunk = key / CHUNK, end = MIN(span->end, (chunk + 1) * CHUNK), at = key % CHUNK * stride + first;
        const float *values = (const float *)span->values[chunk] + at;
        const char *ahead = span->after_values[chunk] + at * size;
        for (; key < end; key++, values += stride, ahead += stride * size) {
            const float *from[SPAN / LANES];
            UNROLLED for (int v = 0; v < vectors; v++) {
                if (v * LANES % 16 == 0) prefetch(ahead + v * LANES * size);
                from[v] = values + v * LANES;
            }
            add_outer(sums, queries->shares + key, count, from, vectors);
        }
    }
    UNROLLED for (int r = 0; r < count; r++)
        UNROLLED for (int v = 0; v < vectors; v++) {
            float *out = queries[r].out + first + v * LANES;
            store(out, mul_add(load(out), splat(queries[r].decay), sums[r][v]));
        }
}

static void score(Query *queries, long count, const Span *span) {
    long width = tile_vectors(count) * LANES;
    for (long first = span->begin / width * width; first < span->end; first += width)
        WITH_ROWS(count, TILE_QUERIES, score_tile(queries, R, span, first))
}

static void add_values(Query *queries, long count, const Span *span) {
    long first = 0, width = tile_vectors(count) * LANES;
    for (; first + width <= span->value_stride; first += width)
        WITH_ROWS(count, TILE_QUERIES, value_tile(queries, R, span, first, tile_vectors(R)))
    for (; first + 2 * LANES <= span->value_stride; first += 2 * LANES)
        WITH_ROWS(count, TILE_QUERIES, value_tile(queries, R, span, first, 2))
    for (; first < span->value_stride; first += LANES)
        WITH_ROWS(count, TILE_QUERIES, value_tile(queries, R, span, first, 1))
}

// [size, CHUNK], as keys lie -> [CHUNK, stride], as values do.
static void transpose_latent(const float *from, float *to, long size, long stride) {
    for (long key = 0; key < CHUNK; key++) store(to + (key + 1) * stride - LANES, splat(0));
    for (long i = 0; i < size; i++)
        UNROLLED for (long key = 0; key < CHUNK; key++) to[key * stride + i] = from[i * CHUNK + key];
}

static void widen_all(const char *from, Type type, float *to, long count) {
    if (type == BFLOAT16) for (long i = 0; i < count; i += LANES) store(to + i, widen(from + 2 * i, BFLOAT16));
    else if (type == FLOAT16) for (long i = 0; i < count; i += LANES) store(to + i, widen(from + 2 * i, FLOAT16));
    else if (type == E4M3) for (long i = 0; i < count; i += LANES) store(to + i, widen_float8(from + i, E4M3));
    else if (type == E5M2) for (long i = 0; i < count; i += LANES) store(to + i, widen_float8(from + i, E5M2));
    else memcpy(to, from, count * sizeof(float));
}

// Copies a chunk that cannot be read where it lies: it has narrow floats, or its values are a part of its keys or do
// not fill whole vectors.
static void stage_chunk(const Cache *cache, const char *keys, const char *values, float *to, long value_size,
                        long value_stride) {
    long size = type_size(cache->type), head_size = cache->head_size;
    widen_all(keys, cache->type, to, CHUNK * head_size);
    to += CHUNK * head_size;
    if (cache->parts == 1) return transpose_latent(to - CHUNK * value_size, to, value_size, value_stride);
    if (value_stride == head_size) return widen_all(values, cache->type, to, CHUNK * head_size);
    for (long key = 0; key < CHUNK; key++)
        for (long i = 0; i < head_size; i += LANES) {
            const void *from = values + (key * head_size + i) * size;
            Floats ragged = {0};
            if (i + LANES > head_size) from = memcpy(&ragged, from, (head_size - i) * size);
            Floats widened = is_float8(cache->type) ? widen_float8(from, cache->type) : widen(from, cache->type);
            store(to + key * value_stride + i, widened);
        }
}

static void fold_span(const Attention *op, Query *queries, long count, const Span *span, long start) {
    for (long i = 0; i < count; i += TILE_QUERIES) score(queries + i, MIN(count - i, TILE_QUERIES), span);
    weigh(op, queries, count, start);
    for (long i = 0; i < count; i += TILE_QUERIES) add_values(queries + i, MIN(count - i, TILE_QUERIES), span);
}

static void attend_span(const Attention *op, Query *queries, long count, Span *span, long start) {
    const Cache *cache = &op->cache;
    if (cache->type == FLOAT32 && cache->parts == 2 && span->value_stride == span->head_size)
        return fold_span(op, queries, count, span, start);
    Floats staged[SPAN_CHUNKS][CHUNK * (span->head_size + span->value_stride) / LANES];
    for (long c = 0; c < SPAN_CHUNKS; c++) {
        span->after_keys[c] = span->after_values[c];  // staging reads keys and values at once, so both come ahead
        span->after_values[c] += span->values[c] - span->keys[c];
        float *chunk = (float *)staged[c];
        stage_chunk(cache, span->keys[c], span->values[c], chunk, op->value_size, span->value_stride);
        span->keys[c] = (const char *)chunk;
        span->values[c] = (const char *)(chunk + CHUNK * span->head_size);
    }
    fold_span(op, queries, count, span, start);
}

INLINE void prepare_query(Query *query, long head_size) {}
