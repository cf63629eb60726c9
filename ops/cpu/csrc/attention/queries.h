// A query's running softmax. Every query folds in the keys SPAN absolute positions at a time, from left to right,
// whether it is prefilling or decoding.
enum { SPAN = 64, SPAN_CHUNKS = SPAN / CHUNK, TASK_QUERIES = 48, TILE_QUERIES = 6 };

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

INLINE Floats bias_from(const float *bias, long reach, long distance) {
    if (distance >= -reach && distance + LANES - 1 <= reach) return load(bias + reach + distance);
    if (distance >= reach) return splat(bias[2 * reach]);
    if (distance + LANES - 1 <= -reach) return splat(bias[0]);
    Floats clamped;
    for (long i = 0; i < LANES; i++) clamped[i] = bias[reach + MIN(MAX(distance + i, -reach), reach)];
    return clamped;
}

// Scales and masks the scores of a span. Returns the best score so far.
INLINE float adjust_scores(const Attention *op, Query *query, int start) {
    Floats top = splat(query->top);
    float scale = op->scale;
    bool whole = query->begin <= start && start + SPAN <= query->end;
    UNROLLED for (int v = 0; v < SPAN / LANES; v++) {
        Floats scores = load(query->shares + v * LANES) * scale;
        if (op->cap) scores = hyperbolic_tangent(scores * (1 / op->cap)) * op->cap;
        if (query->bias) scores += bias_from(query->bias, op->reach, start + v * LANES - query->position);
        Ints keys = lane_numbers() + (start + v * LANES);
        if (!whole) scores = choose((keys >= query->begin) & (keys < query->end), scores, splat(-INFINITY));
        store(query->shares + v * LANES, scores);
        top = larger(scores, top);
    }
    return max_of(top);
}

#ifdef PAIRED_ATTENTION
// e^x within 1e-4 of itself, which is forty times finer than the bfloat16 that it becomes. Exactly 1 at 0.
INLINE Floats rough_exp(Floats x) {
    Floats power = x * 1.44269504f, fraction = _mm512_reduce_ps(power, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    Floats sum = mul_add(mul_add(fraction, splat(0.07706704f), splat(0.22764499f)), fraction, splat(0.69511679f));
    return _mm512_scalef_ps(mul_add(sum, fraction, splat(1)), power);
}
#endif

INLINE void exponentiate(Query *query) {
    Floats shares[SPAN / LANES], total = query->total * query->decay;
    UNROLLED for (int v = 0; v < SPAN / LANES; v++) shares[v] = load(query->shares + v * LANES) - query->top;
#ifdef PAIRED_ATTENTION
    UNROLLED for (int v = 0; v < SPAN / LANES; v++) shares[v] = rough_exp(shares[v]);
#else
    UNROLLED for (int v = 0; v < SPAN / LANES; v += ABREAST) exp_negative_in_place(shares + v, ABREAST);
#endif
    UNROLLED for (int v = 0; v < SPAN / LANES; v++) {
        store(query->shares + v * LANES, shares[v]);
        total += shares[v];
    }
    query->total = total;
}

// Scores to shares. A span that a query does not see leaves its sums exactly as they were.
// Each stage waits for the one before, so all queries pass a stage together.
static void weigh(const Attention *op, Query *queries, long count, int start) {
    float decays[TASK_QUERIES] = {0};
    for (long i = 0; i < count; i++) {
        float best = adjust_scores(op, queries + i, start);
        decays[i] = queries[i].top - best;
        queries[i].top = best;
    }
    for (long i = 0; i < count; i += LANES) store(decays + i, exp_negative(load(decays + i)));
    for (long i = 0; i < count; i++) {
        queries[i].decay = decays[i];
        exponentiate(queries + i);
    }
}

static void finish_query(const Attention *op, const Query *query) {
    float scale = op->value_scale / sum_of(query->total);
    for (long i = 0; i < op->value_size; i += LANES)  // adding 0 drops the sign of a zero, which masked keys can change
        store_up_to(query->result + i, op->value_size - i, load(query->out + i) * scale + 0.0f);
}
