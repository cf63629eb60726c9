// The functions of module.c for sparse attention.

// The tokens that share a key of 'k' values in an indexer's cache.
static long run_length(Shapes *s) {
    require(s, s->size['w'] == 1 && s->size['h'] == 1, "cache", "must hold one head of keys alone");
    require(s, s->size['k'] <= MAX_HEAD_SIZE, "a key", "must have at most 576 values");
    require(s, s->failed || s->size['k'] % s->size['d'] == 0, "a key", "must fill whole slots");
    long run = s->failed ? 1 : s->size['k'] / s->size['d'];
    require(s, s->size['c'] % run == 0, "a run", "must divide block_size");
    return run;
}

static PyObject *write_index_keys(PyObject *self, PyObject *args) {
    PyObject *pool, *slots, *keys;
    PARSE("write_index_keys", "OOO", &pool, &slots, &keys);
    WriteKv op = {.cache = cache(&s, pool)};
    op.slots = tensor(&s, slots, "slots", I32, "T").data;
    op.k = tensor(&s, keys, "keys", F32, "Tk").data;
    op.tokens = s.size['T'], op.k_stride = s.size['k'], op.group = run_length(&s);
    return wrap(&s, (Call){variant->write_index_keys, .write_kv = op});
}

static PyObject *choose_keys(PyObject *self, PyObject *args) {
    PyObject *chosen, *q, *weights, *pool, *starts, *lengths, *tables;
    ChooseKeys op = {.layout.causal = true};
    PARSE("choose_keys", "OOOOOOOl", &chosen, &q, &weights, &pool, &starts, &lengths, &tables, &op.budget);
    op.layout.cache = cache(&s, pool);
    op.q = tensor(&s, q, "q", F32, "Tqk").data;
    Tensor by_head = tensor(&s, weights, "weights", F32 | ROW_STRIDE | OPTIONAL, "Tq");
    op.chosen = tensor(&s, chosen, "chosen", I32, "Tn").data;
    read_layout(&s, &op.layout, starts, lengths, tables);
    op.weights = by_head.data, op.weight_stride = by_head.stride;
    op.heads = s.size['q'], op.key_size = s.size['k'], op.run = run_length(&s);
    require(&s, op.heads <= MAX_INDEX_HEADS, "q", "must have at most 128 heads");
    require(&s, op.budget > 0 && op.budget % op.run == 0, "budget", "must be whole runs");
    require(&s, s.size['n'] == op.budget + op.run - 1, "chosen", "has the wrong shape");
    return wrap(&s, (Call){variant->choose_keys, .choose_keys = op});
}

static PyObject *sparse_attention(PyObject *self, PyObject *args) {
    PyObject *out, *q, *pool, *starts, *lengths, *tables, *chosen;
    Attention op = {.causal = true};
    PARSE("sparse_attention", "OOOOOOOflf", &out, &q, &pool, &starts, &lengths, &tables, &chosen, &op.scale,
          &op.value_size, &op.value_scale);
    read_queries(&s, &op, out, q, pool);
    read_layout(&s, &op, starts, lengths, tables);
    const int32_t *positions = tensor(&s, chosen, "chosen", I32, "Tn").data;
    return wrap(&s, (Call){variant->sparse_attention, .sparse_attention = {op, positions, s.size['n']}});
}
