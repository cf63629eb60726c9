// Operations on whole rows: take, combine, copy_blocks, place, reduce, norm, rotate and write_kv.
enum { TASK_FLOATS = 4096 };  // less work than this is not worth handing to another thread

static const char *take(const void *arguments) {
    const Take *op = arguments;
    if (!all_below(op->rows, op->tokens, op->available)) return "take: a row lies outside the tensor";
    for (long i = 0; i < op->tokens; i++)
        memcpy(op->out + i * op->width, op->x + op->rows[i] * op->width, op->width * sizeof(float));
    return NULL;
}

static void combine_tokens(const void *context, long index) {
    const Combine *op = context;
    long count = CEIL_DIV(TASK_FLOATS, op->width);
    for (long token = index * count; token < MIN(op->tokens, (index + 1) * count); token++) {
        Floats y = splat(op->y_is_column ? op->y[token * op->y_stride] : op->number);
        for (long i = 0, left = op->width; left > 0; i += LANES, left -= LANES) {
            Floats x = activate(load_up_to(op->x + token * op->stride + i, left, 0), op->activation);
            if (op->y && !op->y_is_column) y = load_up_to(op->y + token * op->y_stride + i, left, 0);
            store_up_to(op->out + token * op->width + i, left, op->multiply ? gate(x, y, op->activation) : x + y);
        }
    }
}

static const char *combine(const void *arguments) {
    const Combine *op = arguments;
    parallel_for(CEIL_DIV(op->tokens, CEIL_DIV(TASK_FLOATS, op->width)), combine_tokens, op);
    return NULL;
}

static void copy_in_layer(const void *context, long layer) {
    const CopyBlocks *op = context;
    char *blocks = op->pool + layer * op->blocks * op->bytes;
    for (long i = 0; i < op->count; i++)
        memmove(blocks + op->copies[i] * op->bytes, blocks + op->originals[i] * op->bytes, op->bytes);
}

static const char *copy_blocks(const void *arguments) {
    const CopyBlocks *op = arguments;
    if (!all_below(op->copies, op->count, op->blocks) || !all_below(op->originals, op->count, op->blocks))
        return "copy_blocks: a block id lies outside the cache";
    parallel_for(op->layers, copy_in_layer, op);
    return NULL;
}

// Copies one part of a concatenation into its columns.
static void place_token(const void *context, long token) {
    const Place *op = context;
    for (long head = 0; head < op->heads; head++)
        memcpy(op->out + (token * op->heads + head) * op->out_width,
               op->x + token * op->stride + head * op->head_stride, op->width * sizeof(float));
}

static const char *place(const void *arguments) {
    parallel_for(((const Place *)arguments)->tokens, place_token, arguments);
    return NULL;
}

static void reduce_sequence(const void *context, long sequence) {
    const Reduce *op = context;
    float *out = op->out + sequence * op->width;
    for (long i = 0; i < op->width; i++) out[i] = op->weights ? 0 : -INFINITY;
    for (long token = op->starts[sequence]; token < op->starts[sequence + 1]; token++)
        for (long i = 0, left = op->width; left > 0; i += LANES, left -= LANES) {
            Floats x = load_up_to(op->x + token * op->width + i, left, 0), so_far = load_up_to(out + i, left, 0);
            if (op->weights) so_far = mul_add(x, splat(op->weights[token]), so_far);
            else so_far = choose(x != x, x, larger(x, so_far));
            store_up_to(out + i, left, so_far);
        }
}

static const char *reduce(const void *arguments) {
    const Reduce *op = arguments;
    if (!all_below(op->starts, op->sequences + 1, op->tokens + 1)) return "reduce: starts lie outside x";
    parallel_for(op->sequences, reduce_sequence, op);
    return NULL;
}

static void norm_row(const Norm *op, const float *x, float *residual, float *out) {
    long width = op->width;
    if (residual) {
        for (long i = 0, left = width; left > 0; i += LANES, left -= LANES)
            store_up_to(residual + i, left, load_up_to(residual + i, left, 0) + load_up_to(x + i, left, 0));
        x = residual;
    }
    Floats sum = {0}, squares = {0};
    if (op->centered)
        for (long i = 0; i < width; i += LANES) sum += load_up_to(x + i, width - i, 0);
    float mean = sum_of(sum) / width;
    for (long i = 0; i < width; i += LANES) {
        Floats deviation = load_up_to(x + i, width - i, mean) - mean;
        squares = mul_add(deviation, deviation, squares);
    }
    float scale = 1 / sqrtf(sum_of(squares) / width + op->eps);
    for (long i = 0; i < width; i += LANES) {
        Floats y = (load_up_to(x + i, width - i, 0) - mean) * scale * load_up_to(op->weight + i, width - i, 0);
        store_up_to(out + i, width - i, op->bias ? y + load_up_to(op->bias + i, width - i, 0) : y);
    }
}

static long norm_tokens_per_task(const Norm *op) { return CEIL_DIV(TASK_FLOATS, op->heads * op->width); }

static void norm_tokens(const void *context, long index) {
    const Norm *op = context;
    long count = norm_tokens_per_task(op), size = op->heads * op->width;
    for (long token = index * count; token < MIN(op->tokens, (index + 1) * count); token++)
        for (long at = 0; at < size; at += op->width) {
            float *residual = op->residual ? op->residual + token * op->residual_stride + at : NULL;
            norm_row(op, op->x + token * op->stride + at, residual, op->out + token * size + at);
        }
}

static const char *norm(const void *arguments) {
    const Norm *op = arguments;
    parallel_for(CEIL_DIV(op->tokens, norm_tokens_per_task(op)), norm_tokens, op);
    return NULL;
}

static void rotate(float *x, const float *angles, long half) {
    for (long i = 0; i < half; i += LANES) {
        Floats cos = load_up_to(angles + i, half - i, 0), sin = load_up_to(angles + half + i, half - i, 0);
        Floats first = load_up_to(x + i, half - i, 0), second = load_up_to(x + half + i, half - i, 0);
        store_up_to(x + i, half - i, first * cos - second * sin);
        store_up_to(x + half + i, half - i, second * cos + first * sin);
    }
}

static void rotate_token(const void *context, long token) {
    const Rotate *op = context;
    for (long head = 0; head < op->heads; head++)
        rotate(op->q + token * op->stride + head * op->size, op->angles + token * op->angle_stride, op->rotated / 2);
}

static const char *rotate_queries(const void *arguments) {
    parallel_for(((const Rotate *)arguments)->tokens, rotate_token, arguments);
    return NULL;
}

INLINE void write_bfloat16(uint16_t *to, long step, const float *x, long size) {
    uint16_t rounded[MAX_HEAD_SIZE];
    for (long i = 0; i < size; i += LANES) {
        Halves halves = round_to_bfloat16(load_up_to(x + i, size - i, 0));
        memcpy(rounded + i, &halves, sizeof halves);
    }
    if (step == 1) memcpy(to, rounded, size * sizeof *to);
    else _Pragma("GCC unroll 4") for (long i = 0; i < size; i++) to[i * step] = rounded[i];
}

INLINE void write_head(const Cache *cache, long at, long step, const float *x, float factor) {
    long size = cache->head_size;
    uint8_t *bytes = (uint8_t *)cache->data + at;
    if (cache->type == E4M3)
        for (long i = 0; i < size; i++) bytes[i * step] = narrow_to_float8(x[i] * factor, E4M3);
    else if (cache->type == E5M2)
        for (long i = 0; i < size; i++) bytes[i * step] = narrow_to_float8(x[i] * factor, E5M2);
    else if (cache->type == FLOAT16)
        for (long i = 0; i < size; i++) ((uint16_t *)cache->data)[at + i * step] = round_to_float16(x[i]);
    else if (cache->type == BFLOAT16) write_bfloat16((uint16_t *)cache->data + at, step, x, size);
    else if (step == 1) memcpy((float *)cache->data + at, x, size * sizeof(float));
    else for (long i = 0; i < size; i++) ((float *)cache->data)[at + i * step] = x[i];
}

// One head of CHUNK tokens: neighbouring keys share cache lines, which two threads should not both write.
static void write_tokens(const void *context, long index) {
    const WriteKv *op = context;
    const Cache *cache = &op->cache;
    long head = index % cache->heads, first = index / cache->heads * CHUNK, size = cache->head_size;
    for (long token = first; token < MIN(op->tokens, first + CHUNK); token++) {
        float key[MAX_HEAD_SIZE];
        memcpy(key, op->k + token * op->k_stride + head * size, size * sizeof(float));
        if (op->q) {
            const float *angles = op->angles + token * op->angle_stride;
            rotate(key, angles, op->rotated / 2);
            for (long member = 0; member < op->group; member++)
                rotate(op->q + token * op->q_stride + (head * op->group + member) * size, angles, op->rotated / 2);
        }
        long offset = op->slots[token] % cache->block_size;
        long keys = keys_offset(cache, op->slots[token] / cache->block_size, head);
        write_head(cache, keys + offset / CHUNK * CHUNK * size + offset % CHUNK, CHUNK, key, op->key_factor);
        if (cache->parts == 1) continue;
        const float *value = op->v + token * op->v_stride + head * size;
        write_head(cache, keys + values_offset(cache) + offset * size, 1, value, op->value_factor);
    }
}

static const char *write_kv(const void *arguments) {
    const WriteKv *op = arguments;
    if (!all_below(op->slots, op->tokens, op->cache.blocks * op->cache.block_size))
        return "write_kv: a slot lies outside the cache";
    parallel_for(CEIL_DIV(op->tokens, CHUNK) * op->cache.heads, write_tokens, op);
    return NULL;
}
