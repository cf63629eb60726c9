// Choosing each token's experts, and summing their results.

// The index of the largest rating, which is then struck out. The ratings are padded to whole vectors with -INFINITY.
static long take_best(float *ratings, long count) {
    Floats top = splat(-INFINITY);
    for (long i = 0; i < count; i += LANES) top = larger(load(ratings + i), top);
    Floats best = splat(max_of(top));
    long index = 0;
    while (!any(load(ratings + index) == best)) index += LANES;
    while (ratings[index] != best[0]) index++;
    ratings[index] = -INFINITY;
    return index;
}

static void score_experts(const Route *op, const float *logits, float *scores) {
    Floats top = splat(-INFINITY), total = {0};
    for (long i = 0; i < op->experts; i += LANES) top = larger(load_up_to(logits + i, op->experts - i, -INFINITY), top);
    float best = max_of(top);
    for (long i = 0; i < op->experts; i += LANES) {
        Floats x = load_up_to(logits + i, op->experts - i, -INFINITY);
        Floats score = op->sigmoid ? activate(x, SIGMOID) : exp_negative(x - best);
        store(scores + i, score);
        total += score;
    }
    float sum = sum_of(total);
    for (long i = 0; i < op->experts && !op->sigmoid; i += LANES) store(scores + i, load(scores + i) / sum);
}

static void drop_groups(const Route *op, float *ratings) {
    long size = op->experts / op->groups;
    float merits[MAX_EXPERTS + LANES];
    for (long g = 0; g < op->groups; g++) {
        float first = -FLT_MAX, second = -FLT_MAX;
        for (const float *rating = ratings + g * size; rating < ratings + (g + 1) * size; rating++)
            second = MAX(second, MIN(first, *rating)), first = MAX(first, *rating);
        merits[g] = MAX(first + second, -FLT_MAX);
    }
    store(merits + op->groups, splat(-INFINITY));
    for (long kept = 0; kept < op->kept_groups; kept++) take_best(merits, op->groups);
    for (long g = 0; g < op->groups; g++)
        for (long i = 0; i < size && merits[g] != -INFINITY; i++) ratings[g * size + i] = -FLT_MAX;
}

static void route_token(const void *context, long token) {
    const Route *op = context;
    float scores[MAX_EXPERTS + LANES], ratings[MAX_EXPERTS + LANES], sum = 0;
    score_experts(op, op->logits + token * op->experts, scores);
    for (long i = 0; i < op->experts; i += LANES) {
        Floats rating = load(scores + i) + (op->bias ? load_up_to(op->bias + i, op->experts - i, 0) : splat(0));
        store(ratings + i, larger(rating, splat(-FLT_MAX)));  // so that NaN too can be chosen, last
    }
    store(ratings + op->experts, splat(-INFINITY));
    if (op->kept_groups < op->groups) drop_groups(op, ratings);
    int32_t *chosen = op->chosen + token * op->count;
    for (long j = 0; j < op->count; j++) sum += scores[chosen[j] = take_best(ratings, op->experts)];
    for (long j = 0; j < op->count; j++) {
        float weight = op->normalize ? scores[chosen[j]] / (sum + 1e-20f) : scores[chosen[j]];
        op->weights[token * op->count + j] = op->scales ? weight * op->scales[chosen[j]] : weight;
    }
}

static const char *route(const void *arguments) {
    parallel_for(((const Route *)arguments)->tokens, route_token, arguments);
    return NULL;
}

static void sum_token(const void *context, long token) {
    const WeightedSum *op = context;
    const float *x = op->x + token * op->count * op->width, *weights = op->weights + token * op->count;
    for (long i = 0, left = op->width; left > 0; i += LANES, left -= LANES) {
        Floats sum = {0};
        for (long j = 0; j < op->count; j++)
            sum = mul_add(load_up_to(x + j * op->width + i, left, 0), splat(weights[j]), sum);
        store_up_to(op->out + token * op->width + i, left, sum);
    }
}

static const char *weighted_sum(const void *arguments) {
    parallel_for(((const WeightedSum *)arguments)->tokens, sum_token, arguments);
    return NULL;
}
