// Recurrent layers. Both operations go one token at a time, so the bits do not depend on where a sequence is cut.
enum {
    TASK_CHANNELS = 512,
    STRIP_VECTORS = 4,  // a head's state lies in strips of so many vectors of values, as [key_size, strip], to fit L1
};

static const char *check_states(const States *states, long tokens) {
    if (states->starts[0] != 0 || states->starts[states->sequences] != tokens)
        return "query_starts must span the tokens";
    for (long s = 0; s < states->sequences; s++)
        if (states->starts[s + 1] < states->starts[s]) return "query_starts must not fall";
    return all_below(states->rows, states->sequences, states->available) ? NULL : "a row lies outside the state";
}

static void convolve_channels(const void *context, long index) {
    const Convolve *op = context;
    long parts = CEIL_DIV(op->channels, TASK_CHANNELS), sequence = index / parts, begin = index % parts * TASK_CHANNELS;
    long first = op->states.starts[sequence], count = op->states.starts[sequence + 1] - first, kept = op->taps - 1;
    long width = MIN(op->channels - begin, TASK_CHANNELS), row = op->states.rows[sequence];
    float *state = op->states.data + row * op->states.stride + begin, *out = op->out + first * op->channels + begin;
    const float *x = op->x + first * op->stride + begin, *inputs[MAX_TAPS];
#define INPUT(at) ((at) < kept ? state + (at) * op->channels : x + ((at) - kept) * op->stride)
    for (long t = 0; t < count; t++, out += op->channels) {
        for (long tap = 0; tap < op->taps; tap++) inputs[tap] = INPUT(t + tap);
        if (!row) memset(out, 0, width * sizeof(float));
        for (long i = 0, left = width; left > 0 && row; i += LANES, left -= LANES) {
            Floats sum = op->bias ? load_up_to(op->bias + begin + i, left, 0) : splat(0);
            for (long tap = 0; tap < op->taps; tap++) {
                Floats weight = load_up_to(op->kernel + tap * op->channels + begin + i, left, 0);
                sum = mul_add(load_up_to(inputs[tap] + i, left, 0), weight, sum);
            }
            store_up_to(out + i, left, activate(sum, op->activation));
        }
    }
    for (long i = 0; i < kept && count && row; i++)
        memcpy(state + i * op->channels, INPUT(count + i), width * sizeof(float));
#undef INPUT
}

static const char *convolve(const void *arguments) {
    const Convolve *op = arguments;
    const char *error = check_states(&op->states, op->tokens);
    if (!error) parallel_for(op->states.sequences * CEIL_DIV(op->channels, TASK_CHANNELS), convolve_channels, op);
    return error;
}

static float inverse_length(const float *x, long size) {
    Floats squares = {0};
    for (long i = 0; i < size; i += LANES) {
        Floats part = load_up_to(x + i, size - i, 0);
        squares = mul_add(part, part, squares);
    }
    return 1 / sqrtf(sum_of(squares) + 1e-6f);
}

// One token's step on the `width` values from `column`, which fill `vectors`. `ahead` is memory to fetch meanwhile.
INLINE void scan_token(const Scan *op, long token, long head, long column, int vectors, long width,
                       float *restrict strip, const float *ahead) {
    long size = op->key_size, key_head = head / (op->heads / op->key_heads);
    const float *q = op->q + token * op->q_stride + key_head * size;
    const float *k = op->k + token * op->k_stride + key_head * size;
    const float *v = op->v + token * op->v_stride + head * op->value_size + column;
    float raw = op->steps[token * op->step_stride + head] + op->step_bias[head];
    float step = raw > 20 ? raw : log1pf(expf(raw)), decay = expf(-op->rates[head] * step), q_scale = 1;
    Floats update[STRIP_VECTORS], sums[STRIP_VECTORS];
    UNROLLED for (int j = 0; j < vectors; j++) update[j] = load_up_to(v + j * LANES, width, 0), sums[j] = splat(0);
    if (op->betas) {
        float k_scale = inverse_length(k, size), beta = 1 / (1 + expf(-op->betas[token * op->beta_stride + head]));
        q_scale = inverse_length(q, size) / sqrtf(size);
        for (long i = 0; i < size; i++)
            UNROLLED for (int j = 0; j < vectors; j++)
                sums[j] = mul_add(load_up_to(strip + i * width + j * LANES, width, 0), splat(k[i]), sums[j]);
        UNROLLED for (int j = 0; j < vectors; j++)
            update[j] = (update[j] - sums[j] * (decay * k_scale)) * (beta * k_scale), sums[j] = splat(0);
    } else UNROLLED for (int j = 0; j < vectors; j++) update[j] *= step;
    for (long i = 0; i < size; i++)
        UNROLLED for (int j = 0; j < vectors; j++) {
            long at = i * width + j * LANES;
            if (j * LANES % 16 == 0) __builtin_prefetch(ahead + at, 1, 2);
            Floats memory = mul_add(splat(k[i]), update[j], load_up_to(strip + at, width, 0) * decay);
            store_up_to(strip + at, width, memory);
            sums[j] = mul_add(memory, splat(q[i]), sums[j]);
        }
    float *out = op->out + (token * op->heads + head) * op->value_size + column;
    UNROLLED for (int j = 0; j < vectors; j++) {
        Floats skipped = op->skip ? load_up_to(v + j * LANES, width, 0) * op->skip[head] : splat(0);
        store_up_to(out + j * LANES, width, sums[j] * q_scale + skipped);
    }
}

static void scan_head(const void *context, long index) {
    const Scan *op = context;
    long sequence = index / op->heads, head = index % op->heads, row = op->states.rows[sequence];
    long first = op->states.starts[sequence], end = op->states.starts[sequence + 1], size = op->value_size;
    for (long t = first; t < end && !row; t++) memset(op->out + (t * op->heads + head) * size, 0, size * sizeof(float));
    for (long column = 0, width; column < size && row; column += width) {
        width = size - column >= STRIP_VECTORS * LANES ? STRIP_VECTORS * LANES : MIN(size - column, LANES);
        float *strip = op->states.data + row * op->states.stride + (head * size + column) * op->key_size;
        for (long t = first; t < end; t++) {
            const float *ahead = strip + (t + 1 == end) * width * op->key_size;
            if (width > LANES) scan_token(op, t, head, column, STRIP_VECTORS, STRIP_VECTORS * LANES, strip, ahead);
            else scan_token(op, t, head, column, 1, width, strip, ahead);
        }
    }
}

static const char *scan(const void *arguments) {
    const Scan *op = arguments;
    const char *error = check_states(&op->states, op->tokens);
    if (!error) parallel_for(op->states.sequences * op->heads, scan_head, op);
    return error;
}
