// Paged attention. Queries that read the same blocks, of one sequence or of several, do so together.
//
// floats.h and pairs.h are two ways to multiply. Each defines `prepare_query` and `attend_span`.
typedef struct { int32_t first_block, sequence, index; } Token;  // the first block that its sequence's queries see

typedef struct {
    Attention op;
    Token *tokens;  // in order of their first block, which brings the sharers of a prefix together
    long *cuts;     // a task's queries are cuts[i] to cuts[i + 1], counted over [tokens, group]
    long batches;
    bool by_batch;  // the order of the tasks
} Plan;

// Where many batches read the same keys, a head's tasks follow one another, and its keys stay in the cache. Otherwise
// a batch's do: its heads are neighbours in memory, which the processor reads ahead.
INLINE long head_of(const Plan *plan, long task) {
    return (plan->by_batch ? task : task / plan->batches) % plan->op.cache.heads;
}
INLINE long batch_of(const Plan *plan, long task) {
    return (plan->by_batch ? task / plan->op.cache.heads : task) % plan->batches;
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

static void begin_query(const Attention *op, Query *query, Token token, long head) {
    long length = op->lengths[token.sequence], position = length - op->starts[token.sequence + 1] + token.index;
    reset_query(op, query, token.index, head);
    prepare_query(query, op->cache.head_size);
    query->position = position;
    query->begin = window_start(op, position);
    query->end = !op->causal ? length : op->key_ends ? op->key_ends[token.index] : position + 1;
    query->table = op->tables + token.sequence * op->table_stride;
}

// The first keys of a task's first sequence.
static void find_first_keys(const Plan *plan, long index, const char **keys) {
    const Attention *op = &plan->op;
    long sequence = plan->tokens[plan->cuts[batch_of(plan, index)] / op->group].sequence;
    long head = head_of(plan, index), last = (op->lengths[sequence] - 1) / CHUNK;
    for (long c = 0, first = oldest_key(op, sequence) / SPAN * SPAN_CHUNKS; c < SPAN_CHUNKS; c++)
        keys[c] = chunk_keys(&op->cache, op->tables + sequence * op->table_stride, head, MIN(first + c, last) * CHUNK);
}

static void attend(const void *context, long index) {
    const Plan *plan = context;
    const Attention *op = &plan->op;
    long head = head_of(plan, index), batch = batch_of(plan, index);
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
            Span span;
            if (find_span(op, queries + i, next - i, head, start, upcoming, &span))
                attend_span(op, queries + i, next - i, &span, start);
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
    plan.by_batch = plan.batches <= op->sequences;
    parallel_for(plan.batches * op->cache.heads, attend, &plan);
    free(plan.cuts);
    return NULL;
}
