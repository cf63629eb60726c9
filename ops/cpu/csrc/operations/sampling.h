// Operations on rows of logits.

static float row_max(const float *logits, long vocab) {
    Floats top = splat(-INFINITY);
    for (long i = 0; i < vocab; i += LANES) top = larger(load_up_to(logits + i, vocab - i, -INFINITY), top);
    return max_of(top);
}

static void normalize_row(const void *context, long row) {
    enum { RUN = 1024 };  // longer sums in float32 would lose the small terms
    const Sample *op = context;
    const float *logits = op->logits + row * op->vocab;
    float top = row_max(logits, op->vocab);
    double total = 0;
    for (long first = 0; first < op->vocab; first += RUN) {
        Floats sum = {0};
        for (long i = first; i < MIN(op->vocab, first + RUN); i += LANES) {
            Floats x = load_up_to(logits + i, op->vocab - i, -FLT_MAX);
            sum += mul_add(x, splat(0), exp_negative(x - top));  // 0 * x is NaN unless x is finite
        }
        total += sum_of(sum);
    }
    op->normalizers[row] = top + log(total);
}

static const char *log_normalizer(const void *arguments) {
    parallel_for(((const Sample *)arguments)->rows, normalize_row, arguments);
    return NULL;
}

// Integers in the order of the floats.
INLINE Bits rank_of(Floats x) {
    Ints bits = (Ints)(x + 0.0f);
    return (Bits)bits ^ ((Bits)(bits >> 31) | 0x80000000);
}

// A bound on the logits that top-p keeps: all those under it together hold at most half of what it drops.
// `mass` is set to the sum of e^(logit - top).
static float lowest_candidate(const float *logits, long vocab, float top, double share, double *mass) {
    enum { RUN = 256 };
    *mass = 0;
    for (long first = 0; first < vocab; first += RUN) {
        Floats sum = {0};
        for (long i = first; i < MIN(vocab, first + RUN); i += LANES)
            sum += exp_negative(load_up_to(logits + i, vocab - i, -INFINITY) - top);
        *mass += sum_of(sum);
    }
    return MIN(top, nextafterf(top + log((1 - share) * *mass / (2 * vocab)), -INFINITY));
}

// Keeps the best `count` tokens or, if that is 0, the best that hold `share` of the mass; and their equals.
// The lowest rank to keep is found by histogram, 11 bits at a time. Mass is in fixed point, so every pass agrees on it.
static void keep_best(float *logits, long vocab, long count, double share) {
    enum { DIGIT = 11, BINS = 1 << DIGIT };
    float top = count ? 0 : row_max(logits, vocab);
    if (!isfinite(top)) return;
    double mass = 0;
    float lowest = count ? -FLT_MAX : lowest_candidate(logits, vocab, top, share, &mass);
    if (mass != mass) return;
    uint32_t floor = 0, known = 0;
    int64_t wanted = count ? count : MAX((int64_t)ceil(share * mass * 0x1p38), 1);
    for (int pass = 0; pass < 3; pass++) {
        int shift = MAX(32 - DIGIT * (pass + 1), 0);
        int64_t bins[BINS] = {0}, total = 0;
        for (long i = 0; i < vocab; i += LANES) {
            Floats x = load_up_to(logits + i, vocab - i, -INFINITY);
            Ints open = ((rank_of(x) & known) == floor) & (x >= lowest);
            if (!any(open)) continue;
            Floats weights = choose(open, count ? splat(1) : exp_negative(x - top) * 0x1p38f, splat(0));
            Bits digits = rank_of(x) >> shift & (BINS - 1);
            UNROLLED for (int lane = 0; lane < LANES; lane++) bins[digits[lane]] += (int64_t)weights[lane];
        }
        for (int bin = 0; bin < BINS; bin++) total += bins[bin];
        if (total < wanted) return;
        uint32_t bin = BINS - 1;
        while (bins[bin] < wanted) wanted -= bins[bin--];
        floor |= bin << shift;
        known = UINT32_MAX << shift;
    }
    for (long i = 0; i < vocab; i += LANES) {
        Floats x = load_up_to(logits + i, vocab - i, 0);
        store_up_to(logits + i, vocab - i, choose((rank_of(x) < floor) & (x == x), splat(-INFINITY), x));
    }
}

static void truncate_row(const void *context, long row) {
    const Sample *op = context;
    float *logits = op->logits + row * op->vocab;
    if (op->top_k[row] > 0 && op->top_k[row] < op->vocab) keep_best(logits, op->vocab, op->top_k[row], 0);
    if (op->top_p[row] < 1) keep_best(logits, op->vocab, 0, MAX(op->top_p[row], 0));
}

static const char *truncate_logits(const void *arguments) {
    parallel_for(((const Sample *)arguments)->rows, truncate_row, arguments);
    return NULL;
}

INLINE Bits mix(Bits x) {
    x = (x ^ x >> 16) * 0x85EBCA6B;
    x = (x ^ x >> 13) * 0xC2B2AE35;
    return x ^ x >> 16;
}

// The noise -log(-log(1 - u)) is below -log(u), which u's exponent bounds. Few tokens need the logarithms.
static int32_t draw_from(const float *logits, long vocab, uint64_t key) {
    float best = -INFINITY;
    int32_t winner = -1;
    for (int32_t i = 0; i < vocab; i += LANES) {
        Floats x = load_up_to(logits + i, vocab - i, -INFINITY), u = {0}, bound = x;
        if (key) {
            Bits bits = mix(mix((Bits)(lane_numbers() + i) ^ (uint32_t)key) ^ (uint32_t)(key >> 32));
            u = (to_floats((Ints)(bits >> 1)) + 0.5f) * 0x1p-31f;
            bound += to_floats(127 - ((Ints)u >> 23)) * 0.7f;
        }
        if (!any(~(bound <= best))) continue;
        for (int lane = 0; lane < LANES; lane++) {
            if (bound[lane] <= best) continue;
            float value = key ? x[lane] - logf(-log1pf(-MIN(u[lane], 1 - 0x1p-24f))) : x[lane];
            if (value != value) return -1;
            if (value > best) best = value, winner = i + lane;
        }
    }
    return winner;
}

static void draw_row(const void *context, long row) {
    const Sample *op = context;
    op->ids[row] = draw_from(op->logits + row * op->vocab, op->vocab, op->keys[row]);
}

static const char *draw(const void *arguments) {
    parallel_for(((const Sample *)arguments)->rows, draw_row, arguments);
    return NULL;
}

// Few logits beat the worst of those kept so far, so most vectors cost one comparison.
static void top_row(const void *context, long row) {
    const Top *op = context;
    const float *logits = op->logits + row * op->vocab;
    float *best = op->best + row * op->count;
    int64_t *ids = op->ids + row * op->count;
    long last = op->count - 1;
    for (long first = 0; first < op->vocab; first += LANES) {
        if (first > last && !any(load_up_to(logits + first, op->vocab - first, -INFINITY) > best[last])) continue;
        for (long id = first; id < MIN(op->vocab, first + LANES); id++) {
            if (id > last && !(logits[id] > best[last])) continue;
            long at = MIN(id, last);
            for (; at && logits[id] > best[at - 1]; at--) best[at] = best[at - 1], ids[at] = ids[at - 1];
            best[at] = logits[id], ids[at] = id;
        }
    }
}

static const char *top(const void *arguments) {
    const Top *op = arguments;
    if (op->count) parallel_for(op->rows, top_row, op);
    return NULL;
}
