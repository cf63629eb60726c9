// Where the keys and values of a span lie in the cache.

// The keys of the chunk that begins at `position`.
static const char *chunk_keys(const Cache *cache, const int32_t *table, long head, uint32_t position) {
    uint32_t size = cache->block_size;
    long at = keys_offset(cache, table[position / size], head) + position % size * cache->head_size;
    return cache->data + at * type_size(cache->type);
}

// One head's keys and values in a span, and memory to fetch while each chunk of them is in use.
typedef struct {
    const char *keys[SPAN_CHUNKS], *values[SPAN_CHUNKS];
    const char *after_keys[SPAN_CHUNKS], *after_values[SPAN_CHUNKS];
    long begin, end;  // the part of the span that some query sees
    long head_size, value_stride;
    long stored_size;  // of an element in the memory that is fetched
} Span;

// The span at `start`, for queries whose tables agree on it. `upcoming` has keys that the next task will read.
// Returns whether any query sees it.
INLINE bool find_span(const Attention *op, const Query *queries, long count, long head, long start,
                      const char **upcoming, Span *span) {
    const Cache *cache = &op->cache;
    const Query *longest = queries;
    long begin = queries->begin;
    for (long i = 1; i < count; i++) {
        if (queries[i].end > longest->end) longest = queries + i;
        begin = MIN(begin, queries[i].begin);
    }
    span->begin = MAX(begin - start, 0), span->end = MIN(longest->end - start, SPAN);
    if (span->begin >= span->end) return false;
    span->head_size = cache->head_size, span->value_stride = CEIL_DIV(op->value_size, LANES) * LANES;
    span->stored_size = type_size(cache->type);
    long to_values = (cache->parts - 1) * values_offset(cache) * span->stored_size;
    for (long c = 0; c < SPAN_CHUNKS; c++) {
        // A chunk past the end repeats the last one, and its scores are masked.
        long last = (longest->end - 1) / CHUNK * CHUNK, position = MIN(start + c * CHUNK, last);
        span->keys[c] = chunk_keys(cache, longest->table, head, position);
        span->values[c] = span->after_keys[c] = span->keys[c] + to_values;
        span->after_values[c] = upcoming[c];
        if (position + SPAN <= last) span->after_values[c] = chunk_keys(cache, longest->table, head, position + SPAN);
    }
    return true;
}
