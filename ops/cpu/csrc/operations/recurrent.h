// Recurrent layers. Both operations go one token at a time, so the bits do not depend on where a sequence is cut.
enum {
    TASK_CHANNELS = 512,
    STRIP_VECTORS = 4,  // a head's state lies in strips of so many vectors of values, as [key_size, strip], to fit L1
};

// One sequence of a `StateLayout`.
typedef struct { long first, count, row, accepted, drafts; } Run;

static Run run_of(const States *states, long sequence) {
    Run run = {.first = states->starts[sequence], .row = states->rows[sequence]};
    run.count = states->starts[sequence + 1] - run.first;
    if (states->accepted) run.accepted = states->accepted[sequence];
    if (states->drafts) run.drafts = states->drafts[sequence];
    return run;
}

static const char *check_states(const States *states, long tokens) {
    if (states->starts[0] != 0 || states->starts[states->sequences] != tokens)
        return "query_starts must span the tokens";
    for (long s = 0; s < states->sequences; s++) {
        Run run = run_of(states, s);
        if (run.count < 0) return "query_starts must not fall";
        if (MIN(run.accepted, run.drafts) < 0 || MAX(run.accepted, run.drafts) > states->max_drafts)
            return "the drafts lie outside the state";
        if (run.drafts > run.count && run.drafts != run.accepted + run.count)
            return "accepted drafts must all stay drafts, or none";
    }
    return all_below(states->rows, states->sequences, states->available) ? NULL : "a row lies outside the state";
}

static void convolve_channels(const void *context, long index) {
    const Convolve *op = context;
    long parts = CEIL_DIV(op->channels, TASK_CHANNELS), sequence = index / parts, begin = index % parts * TASK_CHANNELS;
    Run run = run_of(&op->states, sequence);
    long first = run.first, count = run.count, row = run.row, width = MIN(op->channels - begin, TASK_CHANNELS);
    long known = op->taps - 1 + run.accepted, kept = op->taps - 1 + run.drafts;  // inputs in the state: now, and after
    float *state = op->states.data + row * op->states.stride + begin, *out = op->out + first * op->channels + begin;
    const float *x = op->x + first * op->stride + begin, *inputs[MAX_TAPS];
#define INPUT(at) ((at) < known ? state + (at) * op->channels : x + ((at) - known) * op->stride)
    for (long t = 0; t < count; t++, out += op->channels) {
        for (long tap = 0; tap < op->taps; tap++) inputs[tap] = INPUT(run.accepted + t + tap);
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
        memmove(state + i * op->channels, INPUT(known + count - kept + i), width * sizeof(float));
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

static long key_offset(const Scan *op, long head) { return head / (op->heads / op->key_heads) * op->key_size; }

static float step_of(const Scan *op, long token, long head) {
    float raw = op->steps[token * op->step_stride + head] + op->step_bias[head];
    return raw > 20 ? raw : log1pf(expf(raw));
}

static float decay_of(const Scan *op, long head, float step) { return expf(-op->rates[head] * step); }

// What a draft token did to a head's state: its key, then the update that the key multiplied, then the decay.
static float *journal_entry(const Scan *op, long row, long head, long draft) {
    long entry_size = op->key_size + op->value_size + 1;
    return op->journal + row * op->journal_stride + (head * op->states.max_drafts + draft) * entry_size;
}

// The same change, to the bit, that `scan_token` made to its copy of the strip.
INLINE void redo_token(const Scan *op, const float *entry, long column, int vectors, long width,
                       float *restrict strip) {
    const float *updates = entry + op->key_size + column, decay = entry[op->key_size + op->value_size];
    Floats update[STRIP_VECTORS];
    UNROLLED for (int j = 0; j < vectors; j++) update[j] = load_up_to(updates + j * LANES, width, 0);
    for (long i = 0; i < op->key_size; i++)
        UNROLLED for (int j = 0; j < vectors; j++) {
            float *at = strip + i * width + j * LANES;
            store_up_to(at, width, mul_add(splat(entry[i]), update[j], load_up_to(at, width, 0) * decay));
        }
}

// One token's step on the `width` values from `column`, which fill `vectors`. `ahead` is memory to fetch meanwhile.
// A draft token has an `entry` of the journal, which gets its update.
INLINE void scan_token(const Scan *op, long token, long head, long column, int vectors, long width,
                       float *restrict strip, const float *ahead, float *entry) {
    long size = op->key_size;
    const float *q = op->q + token * op->q_stride + key_offset(op, head);
    const float *k = op->k + token * op->k_stride + key_offset(op, head);
    const float *v = op->v + token * op->v_stride + head * op->value_size + column;
    float step = step_of(op, token, head), decay = decay_of(op, head, step), q_scale = 1;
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
    if (entry)
        UNROLLED for (int j = 0; j < vectors; j++) store_up_to(entry + size + column + j * LANES, width, update[j]);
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

// Draft tokens change only a copy of the strip, which stays in the processor's cache.
INLINE void scan_strip(const Scan *op, Run run, long head, long column, int vectors, long width) {
    long size = width * op->key_size, end = run.first + run.count;
    long first_draft = end - run.drafts;  // before `first`, if the accepted drafts stay drafts
    float *stored = op->states.data + run.row * op->states.stride + (head * op->value_size + column) * op->key_size;
    float copy[run.drafts ? size : 1] __attribute__((aligned(64))), *strip = stored;
    for (long t = run.first - run.accepted; t < end; t++) {
        if (t == first_draft) strip = memcpy(copy, stored, size * sizeof(float));
        if (t < run.first) {
            const float *entry = journal_entry(op, run.row, head, t - run.first + run.accepted);
            redo_token(op, entry, column, vectors, width, strip);
        } else {
            float *entry = t >= first_draft ? journal_entry(op, run.row, head, t - first_draft) : NULL;
            scan_token(op, t, head, column, vectors, width, strip, t + 1 == end ? stored + size : strip, entry);
        }
    }
}

static void scan_head(const void *context, long index) {
    const Scan *op = context;
    Run run = run_of(&op->states, index / op->heads);
    long head = index % op->heads, end = run.first + run.count, size = op->value_size;
    if (!run.row || !run.count) {
        for (long t = run.first; t < end; t++) memset(op->out + (t * op->heads + head) * size, 0, size * sizeof(float));
        return;
    }
    for (long column = 0, width; column < size; column += width) {
        width = size - column >= STRIP_VECTORS * LANES ? STRIP_VECTORS * LANES : MIN(size - column, LANES);
        if (width > LANES) scan_strip(op, run, head, column, STRIP_VECTORS, STRIP_VECTORS * LANES);
        else scan_strip(op, run, head, column, 1, width);
    }
    // Only now, as every strip reads the keys and decays of the last step's drafts.
    for (long first_draft = end - run.drafts, t = MAX(run.first, first_draft); t < end; t++) {
        float *entry = journal_entry(op, run.row, head, t - first_draft);
        memcpy(entry, op->k + t * op->k_stride + key_offset(op, head), op->key_size * sizeof(float));
        entry[op->key_size + size] = decay_of(op, head, step_of(op, t, head));
    }
}

static const char *scan(const void *arguments) {
    const Scan *op = arguments;
    const char *error = check_states(&op->states, op->tokens);
    if (!error) parallel_for(op->states.sequences * op->heads, scan_head, op);
    return error;
}
