// Attention's two products in AVX-512's bfloat16 instruction, for keys and values of that type, which are read where
// they lie. Queries and shares are rounded to it, and sums are float32.
enum { HALVES = 2 * LANES };  // in a vector

static bool can_attend_in_pairs(const Cache *cache) {
    return cache->type == BFLOAT16 && cache->parts == 2 && cache->head_size % HALVES == 0;
}

// Rounds floats to bfloat16, into the first half of their own place.
INLINE void narrow_in_place(float *x, long count) {
    for (long i = 0; i < count; i += HALVES)
        store(x + i / 2, (Floats)_mm512_cvtne2ps_pbh(load(x + i + LANES), load(x + i)));
}

INLINE void prepare_query(Query *query, long head_size) { narrow_in_place(query->q, head_size); }

// Each float of `pair` is two narrow ones.
INLINE void add_pairs_to(Floats *sums, const float *pair, const Floats *vectors, int count) {
    Bits both;
    __asm__("vpbroadcastd %1, %0" : "=v"(both) : "m"(*pair));
    UNROLLED for (int v = 0; v < count; v++) sums[v] = _mm512_dpbf16_ps(sums[v], (__m512bh)both, (__m512bh)vectors[v]);
}

INLINE void score_tile(Query *queries, int count, const Span *span) {
    Floats sums[TILE_LIMIT][SPAN_CHUNKS];
    UNROLLED for (int r = 0; r < count; r++)
        UNROLLED for (int c = 0; c < SPAN_CHUNKS; c++) sums[r][c] = splat(0);
    Ints side_by_side = lane_numbers() | (lane_numbers() + CHUNK) << 16;  // a vector has two dimensions of a chunk
    for (long pair = 0; pair < span->head_size / 2; pair++) {
        Floats keys[SPAN_CHUNKS];
        UNROLLED for (int c = 0; c < SPAN_CHUNKS; c++) {
            prefetch(span->after_keys[c] + pair * sizeof(Floats));
            Floats two = load(span->keys[c] + pair * sizeof(Floats));
            keys[c] = (Floats)_mm512_permutexvar_epi16((__m512i)side_by_side, (__m512i)two);
        }
        UNROLLED for (int r = 0; r < count; r++) add_pairs_to(sums[r], queries[r].q + pair, keys, SPAN_CHUNKS);
    }
    UNROLLED for (int r = 0; r < count; r++)
        UNROLLED for (int c = 0; c < SPAN_CHUNKS; c++) store(queries[r].shares + c * LANES, sums[r][c]);
}

// Adds the values of `key` and the next, if that has been written. Of each eight dimensions, an even vector of sums
// gets the first four and the next vector the others.
INLINE void add_two_values(Floats sums[][4], const Query *queries, int count, const Span *span, unsigned long key,
                           bool has_next, long first, int vectors) {
    long row = span->head_size * sizeof(uint16_t), at = key % CHUNK * row + first * sizeof(uint16_t);
    const char *from = span->values[key / CHUNK] + at, *ahead = span->after_values[key / CHUNK] + at;
    Floats values[4];
    UNROLLED for (int v = 0; v < vectors; v += 2, from += sizeof(Floats), ahead += sizeof(Floats)) {
        prefetch(ahead);
        prefetch(ahead + row);
        __m512i own = (__m512i)load(from), next = (__m512i)(has_next ? load(from + row) : splat(0));
        values[v] = (Floats)_mm512_unpacklo_epi16(own, next);
        values[v + 1] = (Floats)_mm512_unpackhi_epi16(own, next);
    }
    UNROLLED for (int r = 0; r < count; r++) add_pairs_to(sums[r], queries[r].shares + key / 2, values, vectors);
}

INLINE void value_tile(Query *queries, int count, const Span *span, long first, int vectors) {
    Floats sums[TILE_LIMIT][4];
    UNROLLED for (int r = 0; r < count; r++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = splat(0);
    long key = span->begin / 2 * 2;
    for (; key + 1 < span->end; key += 2) add_two_values(sums, queries, count, span, key, true, first, vectors);
    if (key < span->end) add_two_values(sums, queries, count, span, key, false, first, vectors);
    const Ints in_order = {0, 1, 2, 3, 16, 17, 18, 19, 4, 5, 6, 7, 20, 21, 22, 23};
    UNROLLED for (int r = 0; r < count; r++)
        UNROLLED for (int v = 0; v < vectors; v++) {
            const Floats *two = &sums[r][v / 2 * 2];
            Floats sum = _mm512_permutex2var_ps(two[0], (__m512i)(in_order + v % 2 * 8), two[1]);
            float *out = queries[r].out + first + v * LANES;
            store(out, mul_add(load(out), splat(queries[r].decay), sum));
        }
}

static void score(Query *queries, long count, const Span *span) {
    WITH_ROWS(count, TILE_QUERIES, score_tile(queries, R, span))
}

static void add_values(Query *queries, long count, const Span *span) {
    long first = 0;
    for (; first + 4 * LANES <= span->head_size; first += 4 * LANES)
        WITH_ROWS(count, TILE_QUERIES, value_tile(queries, R, span, first, 4))
    if (first < span->head_size) WITH_ROWS(count, TILE_QUERIES, value_tile(queries, R, span, first, 2))
}

static void attend_span(const Attention *op, Query *queries, long count, Span *span, long start) {
    for (long i = 0; i < count; i += TILE_QUERIES) score(queries + i, MIN(count - i, TILE_QUERIES), span);
    weigh(op, queries, count, start);
    for (long i = 0; i < count; i++) narrow_in_place(queries[i].shares, SPAN);
    for (long i = 0; i < count; i += TILE_QUERIES) add_values(queries + i, MIN(count - i, TILE_QUERIES), span);
}
