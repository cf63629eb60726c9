// Sparse attention, as ops/reference/sparse.py specifies it. Each token is scored, ranked and attended for by itself,
// so nothing depends on its batch.
enum {
    WAVE_TOKENS = 64,  // whose scores are held at once, so that memory is linear in the length
    TASK_RUNS = 1024,
    TILE_KEYS = 6,
    DIGIT_BITS = 8,
    NO_KEY = -1,
};

typedef struct { const int32_t *table; long position; } Whereabouts;  // of a token; padding has no table

static Whereabouts whereabouts(const Attention *op, long token) {
    long low = 0, high = op->sequences;  // the last sequence that starts at or before the token
    if (token < op->starts[0] || token >= op->starts[high]) return (Whereabouts){0};
    while (high - low > 1) {
        long middle = (low + high) / 2;
        if (op->starts[middle] <= token) low = middle;
        else high = middle;
    }
    if (!op->lengths[low]) return (Whereabouts){0};
    return (Whereabouts){op->tables + low * op->table_stride, op->lengths[low] - op->starts[low + 1] + token};
}

static const char *write_index_keys(const void *arguments) {
    const WriteKv *op = arguments;
    if (!all_below(op->slots, op->tokens, op->cache.blocks * op->cache.block_size))
        return "write_index_keys: a slot lies outside the cache";
    Cache by_run = op->cache;
    by_run.head_size *= op->group;
    for (long token = 0; token < op->tokens; token++) {
        long slot = op->slots[token];
        if (slot % op->group != op->group - 1) continue;
        write_head(&by_run, slot / op->group * by_run.head_size, 1, op->k + token * op->k_stride, 1);
    }
    return NULL;
}

typedef struct {
    const ChooseKeys *op;
    uint32_t *ranks;  // [WAVE_TOKENS, most_runs]: scores, as integers in the same order
    long first_token, most_runs, tasks_each;
} Wave;

// The key of a run as float32: where it lies, or else widened into `room`, which holds whole vectors.
static const float *index_key(const ChooseKeys *op, const int32_t *table, uint32_t position, float *room) {
    const Cache *cache = &op->layout.cache;
    uint32_t block_size = cache->block_size;
    long slot = (long)table[position / block_size] * block_size + position % block_size, size = type_size(cache->type);
    const char *key = cache->data + slot * cache->head_size * size;
    if (cache->type == FLOAT32) return (const float *)key;
    long whole = op->key_size / LANES * LANES;
    widen_all(key, cache->type, room, whole);
    if (whole < op->key_size) {
        Floats ragged = {0};
        memcpy(&ragged, key + whole * size, (op->key_size - whole) * size);
        widen_all((const char *)&ragged, cache->type, room + whole, LANES);
    }
    return room;
}

// Adds the terms of some vectors of heads to each key's total. A lane is a head. `q` is [key_size, stride].
INLINE void add_heads(Floats *totals, const float **keys, long key_size, const float *q, long stride,
                      const float *weights, int vectors) {
    Floats sums[TILE_KEYS][2];
    UNROLLED for (int k = 0; k < TILE_KEYS; k++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[k][v] = splat(0);
    for (long i = 0; i < key_size; i++, q += stride)
        UNROLLED for (int k = 0; k < TILE_KEYS; k++)
            UNROLLED for (int v = 0; v < vectors; v++)
                sums[k][v] = mul_add(splat(keys[k][i]), load(q + v * LANES), sums[k][v]);
    UNROLLED for (int k = 0; k < TILE_KEYS; k++)
        UNROLLED for (int v = 0; v < vectors; v++)
            totals[k] = mul_add(larger(splat(0), sums[k][v]), load(weights + v * LANES), totals[k]);
}

static void score_runs(const void *context, long index) {
    const Wave *wave = context;
    const ChooseKeys *op = wave->op;
    long row = index / wave->tasks_each, token = wave->first_token + row, size = op->key_size;
    Whereabouts query = whereabouts(&op->layout, token);
    long runs = (query.position + 1) / op->run, first = index % wave->tasks_each * TASK_RUNS;
    long end = MIN(runs, first + TASK_RUNS);
    if (!query.table || runs <= op->budget / op->run || first >= end) return;

    long stride = CEIL_DIV(op->heads, LANES) * LANES;
    float q[size * stride], weights[stride], room[TILE_KEYS][size + LANES];
    for (long head = 0; head < stride; head++) {
        bool real = head < op->heads;
        weights[head] = real;
        if (real && op->weights) weights[head] = op->weights[token * op->weight_stride + head];
        for (long i = 0; i < size; i++) q[i * stride + head] = real ? op->q[(token * op->heads + head) * size + i] : 0;
    }
    for (long run = first; run < end; run += TILE_KEYS) {
        const float *keys[TILE_KEYS];
        Floats totals[TILE_KEYS] = {0};
        for (long k = 0; k < TILE_KEYS; k++)  // past the end they repeat the last
            keys[k] = index_key(op, query.table, MIN(run + k, end - 1) * op->run, room[k]);
        long head = 0;
        for (; head + 2 * LANES <= stride; head += 2 * LANES)
            add_heads(totals, keys, size, q + head, stride, weights + head, 2);
        if (head < stride) add_heads(totals, keys, size, q + head, stride, weights + head, 1);
        for (long k = 0; k < MIN(TILE_KEYS, end - run); k++)
            wave->ranks[row * wave->most_runs + run + k] = rank_of(splat(sum_of(totals[k]) + 0.0f))[0];
    }
}

// The lowest of the `*wanted` highest ranks, found digit by digit. `*wanted` becomes how many of them are that low.
static uint32_t lowest_chosen(const uint32_t *ranks, long count, long *wanted) {
    uint32_t lowest = 0, known = 0;
    for (int shift = 32 - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        int32_t counts[1 << DIGIT_BITS] = {0};
        uint32_t largest = (1 << DIGIT_BITS) - 1, digit = largest;
        for (long i = 0; i < count; i++)
            if ((ranks[i] & known) == lowest) counts[ranks[i] >> shift & largest]++;
        for (; counts[digit] < *wanted; digit--) *wanted -= counts[digit];
        lowest |= digit << shift;
        known |= largest << shift;
    }
    return lowest;
}

static void choose_for_token(const void *context, long row) {
    const Wave *wave = context;
    const ChooseKeys *op = wave->op;
    long token = wave->first_token + row, width = op->budget + op->run - 1;
    Whereabouts query = whereabouts(&op->layout, token);
    int32_t *out = op->chosen + token * width, *end = out + width;
    long runs = (query.position + 1) / op->run, ties = op->budget / op->run, unranked = 0;
    if (query.table && runs > ties) {
        const uint32_t *ranks = wave->ranks + row * wave->most_runs;
        uint32_t lowest = lowest_chosen(ranks, runs, &ties);
        for (long run = 0; run < runs; run++)
            if (ranks[run] > lowest || (ranks[run] == lowest && ties-- > 0))
                for (long i = 0; i < op->run; i++) *out++ = run * op->run + i;
        unranked = runs * op->run;
    }
    for (long position = unranked; query.table && position <= query.position; position++) *out++ = position;
    while (out < end) *out++ = NO_KEY;
}

static const char *choose_keys(const void *arguments) {
    const ChooseKeys *op = arguments;
    const Attention *layout = &op->layout;
    const char *error = check_layout(layout);
    if (error) return error;
    Wave wave = {op, .most_runs = 1};
    for (long s = 0; s < layout->sequences; s++) wave.most_runs = MAX(wave.most_runs, layout->lengths[s] / op->run);
    wave.tasks_each = CEIL_DIV(wave.most_runs, TASK_RUNS);
    if (!(wave.ranks = malloc((MIN(layout->tokens, WAVE_TOKENS) * wave.most_runs + 1) * sizeof(uint32_t))))
        return OUT_OF_MEMORY;
    for (; wave.first_token < layout->tokens; wave.first_token += WAVE_TOKENS) {
        long tokens = MIN(layout->tokens - wave.first_token, WAVE_TOKENS);
        parallel_for(tokens * wave.tasks_each, score_runs, &wave);
        parallel_for(tokens, choose_for_token, &wave);
    }
    free(wave.ranks);
    return NULL;
}

// Copies one key into a lane of a chunk.
INLINE void copy_lane(char *to, const char *from, long count, long size) {
    for (long i = 0; i < count; i++) memcpy(to + i * CHUNK * size, from + i * CHUNK * size, size);
}

// Stages the keys at `count` positions as if they were a chunk. Past the last they repeat it, and are masked.
static void stage_chosen(const Attention *op, const int32_t *table, long head, const int32_t *positions, long count,
                         float *to, long value_stride) {
    const Cache *cache = &op->cache;
    long size = type_size(cache->type), head_size = cache->head_size, row = head_size * size;
    long to_values = (cache->parts - 1) * values_offset(cache) * size;
    bool is_chunk = count >= CHUNK && positions[0] % CHUNK == 0;
    for (long lane = 1; is_chunk && lane < CHUNK; lane++) is_chunk = positions[lane] == positions[0] + lane;
    if (is_chunk) {
        const char *keys = chunk_keys(cache, table, head, positions[0]);
        return stage_chunk(cache, keys, keys + to_values, to, op->value_size, value_stride);
    }
    char keys[CHUNK * row], values[CHUNK * row];
    for (long lane = 0; lane < CHUNK; lane++) {
        long position = positions[MIN(lane, count - 1)], within = position % CHUNK;
        const char *chunk = chunk_keys(cache, table, head, position - within);
        if (size == 1) copy_lane(keys + lane, chunk + within, head_size, 1);
        else if (size == 2) copy_lane(keys + 2 * lane, chunk + 2 * within, head_size, 2);
        else copy_lane(keys + 4 * lane, chunk + 4 * within, head_size, 4);
        if (to_values) memcpy(values + lane * row, chunk + to_values + within * row, row);
    }
    stage_chunk(cache, keys, values, to, op->value_size, value_stride);
}

static long count_chosen(const int32_t *chosen, long width) {
    long count = 0;
    while (count < width && chosen[count] != NO_KEY) count++;
    return count;
}

// Some heads of one token, which share a KV head. The chosen keys stand for a sequence, so the spans count among them.
static void attend_to_chosen(const void *context, long index) {
    const SparseAttention *sparse = context;
    const Attention *op = &sparse->attention;
    long tasks_each = CEIL_DIV(op->group, TASK_QUERIES), task = index % tasks_each;
    long head = index / tasks_each % op->cache.heads, token = index / tasks_each / op->cache.heads;
    long first = op->group * task / tasks_each, count = op->group * (task + 1) / tasks_each - first;
    const int32_t *table = whereabouts(op, token).table, *chosen = sparse->chosen + token * sparse->width;
    long keys = table ? count_chosen(chosen, sparse->width) : 0;
    if (!keys) {
        long at = (token * op->cache.heads + head) * op->group + first;
        memset(op->out + at * op->value_size, 0, count * op->value_size * sizeof(float));
        return;
    }
    Query queries[TASK_QUERIES];
    for (long i = 0; i < count; i++) {
        reset_query(op, queries + i, token, head * op->group + first + i);
        queries[i].begin = 0;
        queries[i].end = keys;
    }
    Span span = {.head_size = op->cache.head_size, .value_stride = CEIL_DIV(op->value_size, LANES) * LANES};
    Floats staged[SPAN_CHUNKS][CHUNK * (span.head_size + span.value_stride) / LANES];
    for (long start = 0; start < keys; start += SPAN) {
        span.end = MIN(keys - start, SPAN);
        for (long c = 0; c < SPAN_CHUNKS; c++) {
            long at = start + c * CHUNK;
            float *chunk = (float *)staged[at < keys ? c : 0];  // the scores of one past the end are masked
            if (at < keys) stage_chosen(op, table, head, chosen + at, keys - at, chunk, span.value_stride);
            span.keys[c] = span.after_keys[c] = span.after_values[c] = (const char *)chunk;
            span.values[c] = (const char *)(chunk + CHUNK * span.head_size);
        }
        fold_span(op, queries, count, &span, start);
    }
    for (long i = 0; i < count; i++) finish_query(op, queries + i);
}

static const char *sparse_attention(const void *arguments) {
    const SparseAttention *sparse = arguments;
    const Attention *op = &sparse->attention;
    const char *error = check_layout(op);
    if (error) return error;
    for (long token = 0; token < op->tokens; token++) {
        Whereabouts query = whereabouts(op, token);
        const int32_t *chosen = sparse->chosen + token * sparse->width;
        if (query.table && !all_below(chosen, count_chosen(chosen, sparse->width), query.position + 1))
            return "sparse_attention: a chosen position lies outside its sequence, or after its query";
    }
    parallel_for(op->tokens * op->cache.heads * CEIL_DIV(op->group, TASK_QUERIES), attend_to_chosen, sparse);
    return NULL;
}
