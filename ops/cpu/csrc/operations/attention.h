// Paged attention. Every query folds in the keys SPAN absolute positions at a time, from left to right, whether
// it is prefilling or decoding. Queries that read the same blocks, of one sequence or of several, do so together.
enum {
    SPAN = 64,
    SPAN_CHUNKS = SPAN / CHUNK,
    TASK_QUERIES = 48,
    TILE_QUERIES = 6,
    TILE_VECTORS = REGISTERS == 32 ? 4 : 2,
};

typedef struct { int32_t first_block, sequence, index; } Token;  // the first block that its sequence's queries see

typedef struct {
    Attention op;
    Token *tokens;  // in order of their first block, which brings the sharers of a prefix together
    long *cuts;     // a task's queries are cuts[i] to cuts[i + 1], counted over [tokens, group]
    long batches;
} Plan;

// One head of one token.
typedef struct {
    float q[MAX_HEAD_SIZE], out[MAX_HEAD_SIZE];
    float shares[SPAN];  // of this span: first scores, then exp(score - top)
    Floats total;        // the shares so far, lane by lane
    float top, decay;    // the best score so far, and what this span's rise in it does to older sums
    int position, begin, end;  // it sees the keys from begin to end
    const int32_t *table;
    const float *bias;
    float *result;
} Query;

// One head's keys and values in a span, as float32, and memory to fetch while each chunk is in use.
typedef struct {
    const float *keys[SPAN_CHUNKS], *values[SPAN_CHUNKS];
    const char *after_keys[SPAN_CHUNKS], *after_values[SPAN_CHUNKS];
    long begin, end;  // the part of the span that some query sees
    long head_size, value_stride;
    long stored_size;  // of an element in that memory
} Span;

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
        keys[v] = span->keys[chunk] + (first + v * LANES) % CHUNK;
        ahead[v] = span->after_keys[chunk];
        UNROLLED for (int r = 0; r < count; r++) sums[r][v] = splat(0);
    }
    _Pragma("GCC unroll 2") for (long i = 0; i < span->head_size; i++) {
        const float *from[SPAN / LANES];
        UNROLLED for (int v = 0; v < vectors; v++) {
            if (v * LANES % CHUNK == 0) __builtin_prefetch(ahead[v] + i * CHUNK * span->stored_size, 0, 2);
            from[v] = keys[v] + i * CHUNK;
        }
        add_outer(sums, queries->q + i, count, from, vectors);
    }
    UNROLLED for (int r = 0; r < count; r++)
        UNROLLED for (int v = 0; v < vectors; v++) store(queries[r].shares + first + v * LANES, sums[r][v]);
}

INLINE Floats bias_from(const float *bias, long reach, long distance) {
    if (distance >= -reach && distance + LANES - 1 <= reach) return load(bias + reach + distance);
    if (distance >= reach) return splat(bias[2 * reach]);
    if (distance + LANES - 1 <= -reach) return splat(bias[0]);
    Floats clamped;
    for (long i = 0; i < LANES; i++) clamped[i] = bias[reach + MIN(MAX(distance + i, -reach), reach)];
    return clamped;
}

// Scores to shares. A span that the query does not see leaves its sums exactly as they were.
static void weigh(const Attention *op, Query *query, int start) {
    Floats scores[SPAN / LANES], top = splat(query->top);
    bool whole = query->begin <= start && start + SPAN <= query->end;
    UNROLLED for (int v = 0; v < SPAN / LANES; v++) {
        scores[v] = load(query->shares + v * LANES) * op->scale;
        if (op->cap) scores[v] = hyperbolic_tangent(scores[v] * (1 / op->cap)) * op->cap;
        if (query->bias) scores[v] += bias_from(query->bias, op->reach, start + v * LANES - query->position);
        Ints keys = lane_numbers() + (start + v * LANES);
        if (!whole) scores[v] = choose((keys >= query->begin) & (keys < query->end), scores[v], splat(-INFINITY));
        top = larger(scores[v], top);
    }
    float best = max_of(top);
    query->decay = exp_negative(splat(query->top - best))[0];
    query->top = best;
    Floats total = query->total * query->decay;
    UNROLLED for (int v = 0; v < SPAN / LANES; v++) {
        Floats shares = exp_negative(scores[v] - best);
        store(query->shares + v * LANES, shares);
        total += shares;
    }
    query->total = total;
}

INLINE void value_tile(Query *queries, int count, const Span *span, long first, int vectors) {
    Floats sums[TILE_LIMIT][SPAN / LANES];
    UNROLLED for (int r = 0; r < count; r++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = splat(0);
    for (long key = span->begin, stride = span->value_stride, size = span->stored_size; key < span->end;) {
        long chunk = key / CHUNK, end = MIN(span->end, (chunk + 1) * CHUNK), at = key % CHUNK * stride + first;
        const float *values = span->values[chunk] + at;
        const char *ahead = span->after_values[chunk] + at * size;
        for (; key < end; key++, values += stride, ahead += stride * size) {
            const float *from[SPAN / LANES];
            UNROLLED for (int v = 0; v < vectors; v++) {
                if (v * LANES % 16 == 0) __builtin_prefetch(ahead + v * LANES * size, 0, 2);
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

// The keys of the chunk that begins at `position`.
static const char *chunk_keys(const Cache *cache, const int32_t *table, long head, uint32_t position) {
    uint32_t size = cache->block_size;
    long at = keys_offset(cache, table[position / size], head) + position % size * cache->head_size;
    return cache->data + at * type_size(cache->type);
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
    for (long i = 0; i < count; i++) weigh(op, queries + i, start);
    for (long i = 0; i < count; i += TILE_QUERIES) add_values(queries + i, MIN(count - i, TILE_QUERIES), span);
}

// Folds the span at `start` into queries whose tables agree on it. `upcoming` has keys that the next task will read.
static void attend_span(const Attention *op, Query *queries, long count, long head, long start, const char **upcoming) {
    const Cache *cache = &op->cache;
    const Query *longest = queries;
    long begin = queries->begin;
    for (long i = 1; i < count; i++) {
        if (queries[i].end > longest->end) longest = queries + i;
        begin = MIN(begin, queries[i].begin);
    }
    Span span = {.begin = MAX(begin - start, 0), .end = MIN(longest->end - start, SPAN), .head_size = cache->head_size,
                 .value_stride = CEIL_DIV(op->value_size, LANES) * LANES, .stored_size = type_size(cache->type)};
    if (span.begin >= span.end) return;
    bool in_place = cache->type == FLOAT32 && cache->parts == 2 && span.value_stride == span.head_size;
    Floats staged[SPAN_CHUNKS][in_place ? 1 : CHUNK * (span.head_size + span.value_stride) / LANES];
    for (long c = 0; c < SPAN_CHUNKS; c++) {
        // A chunk past the end repeats the last one, and its scores are masked.
        long last = (longest->end - 1) / CHUNK * CHUNK, position = MIN(start + c * CHUNK, last);
        const char *keys = chunk_keys(cache, longest->table, head, position);
        const char *values = keys + (cache->parts - 1) * values_offset(cache) * span.stored_size;
        span.keys[c] = (const float *)keys;
        span.values[c] = (const float *)values;
        span.after_keys[c] = values;
        span.after_values[c] = upcoming[c];
        if (position + SPAN <= last) span.after_values[c] = chunk_keys(cache, longest->table, head, position + SPAN);
        if (in_place) continue;
        span.after_keys[c] = span.after_values[c];  // staging reads keys and values at once, so both are fetched ahead
        span.after_values[c] += values - keys;
        stage_chunk(cache, keys, values, (float *)staged[c], op->value_size, span.value_stride);
        span.keys[c] = (const float *)staged[c];
        span.values[c] = span.keys[c] + CHUNK * span.head_size;
    }
    fold_span(op, queries, count, &span, start);
}

// Whether two queries find the span at `start` in the same slots, and every one that either reads is written.
static bool share_span(const Query *a, const Query *b, int start, int block_size) {
    if (a->table == b->table) return true;
    int end = MIN(a->end, start + SPAN);
    if (end <= start || end != MIN(b->end, start + SPAN)) return false;
    for (int i = start / block_size; i * block_size < end; i++)
        if (a->table[i] != b->table[i]) return false;
    return true;
}

static long window_start(const Attention *op, long position) {
    if (!op->causal || !op->window) return 0;
    return op->chunked ? position / op->window * op->window : MAX(position + 1 - op->window, 0);
}

// The first key that any query of a sequence sees.
static long oldest_key(const Attention *op, long sequence) {
    return window_start(op, op->lengths[sequence] - op->starts[sequence + 1] + op->starts[sequence]);
}

// All but which keys it sees.
static void reset_query(const Attention *op, Query *query, long token, long head) {
    long size = op->cache.head_size;
    memcpy(query->q, op->q + token * op->q_stride + head * size, size * sizeof(float));
    for (long i = 0; i < op->value_size; i += LANES) store(query->out + i, splat(0));
    query->total = (Floats){op->sinks ? 1 : 0};
    query->top = op->sinks ? op->sinks[head] : -FLT_MAX;
    query->bias = op->bias ? op->bias + head * (2 * op->reach + 1) : NULL;
    query->result = op->out + (token * op->cache.heads * op->group + head) * op->value_size;
}

static void begin_query(const Attention *op, Query *query, Token token, long head) {
    long length = op->lengths[token.sequence], position = length - op->starts[token.sequence + 1] + token.index;
    reset_query(op, query, token.index, head);
    query->position = position;
    query->begin = window_start(op, position);
    query->end = !op->causal ? length : op->key_ends ? op->key_ends[token.index] : position + 1;
    query->table = op->tables + token.sequence * op->table_stride;
}

static void finish_query(const Attention *op, const Query *query) {
    float scale = op->value_scale / sum_of(query->total);
    for (long i = 0; i < op->value_size; i += LANES)  // adding 0 drops the sign of a zero, which masked keys can change
        store_up_to(query->result + i, op->value_size - i, load(query->out + i) * scale + 0.0f);
}

// The first keys of a task's first sequence.
static void find_first_keys(const Plan *plan, long index, const char **keys) {
    const Attention *op = &plan->op;
    long sequence = plan->tokens[plan->cuts[index % plan->batches] / op->group].sequence;
    long head = index / plan->batches % op->cache.heads, last = (op->lengths[sequence] - 1) / CHUNK;
    for (long c = 0, first = oldest_key(op, sequence) / SPAN * SPAN_CHUNKS; c < SPAN_CHUNKS; c++)
        keys[c] = chunk_keys(&op->cache, op->tables + sequence * op->table_stride, head, MIN(first + c, last) * CHUNK);
}

static void attend(const void *context, long index) {
    const Plan *plan = context;
    const Attention *op = &plan->op;
    long head = index / plan->batches, batch = index % plan->batches;
    long first = plan->cuts[batch], count = plan->cuts[batch + 1] - first, begin = INT32_MAX, end = 0;
    const char *upcoming[SPAN_CHUNKS];
    find_first_keys(plan, index + 1, upcoming);
    Query queries[TASK_QUERIES];
    for (long i = 0; i < count; i++) {
        begin_query(op, queries + i, plan->tokens[(first + i) / op->group], head * op->group + (first + i) % op->group);
        begin = MIN(begin, queries[i].begin);
        end = MAX(end, queries[i].end);
    }
    for (long start = begin / SPAN * SPAN; start < end; start += SPAN)
        for (long i = 0, next = 1; i < count; i = next++) {
            while (next < count && share_span(queries + next - 1, queries + next, start, op->cache.block_size)) next++;
            attend_span(op, queries + i, next - i, head, start, upcoming);
        }
    for (long i = 0; i < count; i++) finish_query(op, queries + i);
}

static const char *check_layout(const Attention *op) {
    if (op->starts[0] < 0 || op->starts[op->sequences] > op->tokens) return "attention: query_starts lie outside q";
    for (long s = 0; s < op->sequences; s++) {
        long length = op->lengths[s], queries = (long)op->starts[s + 1] - op->starts[s];
        if (queries < 0) return "attention: query_starts must not fall";
        if (length < 0 || length > op->table_width * op->cache.block_size)
            return "attention: a kv_length lies outside its block table";
        if (op->causal && length && length < queries) return "attention: a causal sequence has more queries than keys";
        if (!all_below(op->tables + s * op->table_stride, CEIL_DIV(length, op->cache.block_size), op->cache.blocks))
            return "attention: a block id lies outside the cache";
        for (long t = op->starts[s]; op->key_ends && length && t < op->starts[s + 1]; t++)
            if (op->key_ends[t] > length || op->key_ends[t] <= length - op->starts[s + 1] + t)
                return "attention: a key_end lies outside its sequence, or before its query";
    }
    return NULL;
}

static int by_first_block(const void *left, const void *right) {
    const Token *a = left, *b = right;
    return a->first_block != b->first_block ? a->first_block - b->first_block : a->index - b->index;
}

static const char *attention(const void *arguments) {
    Plan plan = {.op = *(const Attention *)arguments};
    const Attention *op = &plan.op;
    const char *error = check_layout(op);
    if (error) return error;
    if (!(plan.cuts = malloc((op->tokens * op->group + 1) * sizeof(long) + op->tokens * sizeof(Token))))
        return OUT_OF_MEMORY;
    plan.tokens = (Token *)(plan.cuts + op->tokens * op->group + 1);
    long count = 0, block_size = op->cache.block_size;
    for (int32_t s = 0; s < op->sequences; s++)
        for (int32_t index = op->starts[s]; op->lengths[s] && index < op->starts[s + 1]; index++)
            plan.tokens[count++] = (Token){op->tables[s * op->table_stride + oldest_key(op, s) / block_size], s, index};
    if (count < op->tokens) memset(op->out, 0, op->tokens * op->cache.heads * op->group * op->value_size * 4);
    qsort(plan.tokens, count, sizeof(Token), by_first_block);
    long queries = count * op->group;
    for (long i = 0; i < queries; i++)
        if (!i || i - plan.cuts[plan.batches - 1] == TASK_QUERIES ||
            plan.tokens[i / op->group].first_block != plan.tokens[(i - 1) / op->group].first_block)
            plan.cuts[plan.batches++] = i;
    plan.cuts[plan.batches] = queries;
    parallel_for(plan.batches * op->cache.heads, attend, &plan);
    free(plan.cuts);
    return NULL;
}
