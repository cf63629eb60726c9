// The functions of module.c for experts, adapters and recurrent layers.

static PyObject *route(PyObject *self, PyObject *args) {
    PyObject *chosen, *weights, *logits, *bias, *scales;
    Route op;
    PARSE("route", "OOOOOppll", &chosen, &weights, &logits, &bias, &scales, &op.sigmoid, &op.normalize, &op.groups,
          &op.kept_groups);
    op.logits = tensor(&s, logits, "logits", F32, "Te").data;
    op.chosen = tensor(&s, chosen, "experts", I32, "Tc").data;
    op.weights = tensor(&s, weights, "weights", F32, "Tc").data;
    op.bias = tensor(&s, bias, "bias", F32 | OPTIONAL, "e").data;
    op.scales = tensor(&s, scales, "scales", F32 | OPTIONAL, "e").data;
    op.tokens = s.size['T'], op.experts = s.size['e'], op.count = s.size['c'];
    require(&s, op.count <= op.experts && op.experts <= MAX_EXPERTS, "the experts", "must number from count to 4096");
    require(&s, op.groups > 0 && op.kept_groups > 0 && op.experts % op.groups == 0, "groups", "must be equal");
    return wrap(&s, (Call){variant->route, .route = op});
}

static PyObject *weighted_sum(PyObject *self, PyObject *args) {
    PyObject *out, *x, *weights;
    PARSE("weighted_sum", "OOO", &out, &x, &weights);
    WeightedSum op;
    op.x = tensor(&s, x, "x", F32, "Tcw").data;
    op.weights = tensor(&s, weights, "weights", F32, "Tc").data;
    op.out = tensor(&s, out, "out", F32, "Tw").data;
    op.tokens = s.size['T'], op.count = s.size['c'], op.width = s.size['w'];
    return wrap(&s, (Call){variant->weighted_sum, .weighted_sum = op});
}

static PyObject *add_low_rank(PyObject *self, PyObject *args) {
    PyObject *y, *x, *down, *up, *ranks, *chosen;
    PARSE("add_low_rank", "OOOOOO", &y, &x, &down, &up, &ranks, &chosen);
    Tensor output = tensor(&s, y, "y", F32 | ROW_STRIDE, "To"), input = tensor(&s, x, "x", F32 | ROW_STRIDE, "Ti");
    Tensor downs = tensor(&s, down, "down", F32 | ROW_STRIDE, "gdiw");
    Tensor ups = tensor(&s, up, "up", F32 | ROW_STRIDE, "gurw");
    LowRank op = {input.data, downs.data, ups.data, .y = output.data, .stride = input.stride};
    op.chosen = tensor(&s, chosen, "slots", I32, "T").data, op.ranks = tensor(&s, ranks, "ranks", I32, "g").data;
    op.tokens = s.size['T'], op.slots = s.size['g'], op.capacity = s.size['r'];
    op.inputs = s.size['i'], op.outputs = s.size['o'];
    op.y_stride = output.stride, op.down_stride = downs.stride, op.up_stride = ups.stride;
    require(&s, s.size['w'] == LOW_RANK_STRIP, "a strip", "has the wrong width");
    require(&s, s.size['d'] * LOW_RANK_STRIP == op.capacity, "down", "has the wrong shape");
    require(&s, s.size['u'] == CEIL_DIV(op.outputs, LOW_RANK_STRIP), "up", "has the wrong shape");
    require(&s, op.capacity <= MAX_RANK, "the rank", "must be at most 4096");
    return wrap(&s, (Call){variant->add_low_rank, .low_rank = op});
}

static PyObject *reduce(PyObject *self, PyObject *args) {
    PyObject *out, *x, *starts, *weights;
    PARSE("reduce", "OOOO", &out, &x, &starts, &weights);
    Reduce op;
    op.x = tensor(&s, x, "x", F32, "Tw").data;
    op.starts = tensor(&s, starts, "starts", I32, "s").data;
    op.weights = tensor(&s, weights, "weights", F32 | OPTIONAL, "T").data;
    op.out = tensor(&s, out, "out", F32, "Sw").data;
    require(&s, s.size['s'] == s.size['S'] + 1, "starts", "has the wrong shape");
    op.tokens = s.size['T'], op.sequences = s.size['S'], op.width = s.size['w'];
    return wrap(&s, (Call){variant->reduce, .reduce = op});
}

// The state's first dimension must be 'r'.
static States states(Shapes *s, PyObject *state, const char *dimensions, PyObject *starts, PyObject *rows,
                     PyObject *accepted, PyObject *drafts) {
    Tensor data = tensor(s, state, "state", F32 | ROW_STRIDE, dimensions);
    States result = {data.data, .available = s->size['r'], .stride = data.stride};
    result.rows = tensor(s, rows, "rows", I32, "S").data;
    result.accepted = tensor(s, accepted, "accepted", I32 | OPTIONAL, "S").data;
    result.drafts = tensor(s, drafts, "drafts", I32 | OPTIONAL, "S").data;
    result.starts = tensor(s, starts, "query_starts", I32, "s").data;
    require(s, s->size['s'] == s->size['S'] + 1, "query_starts", "has the wrong shape");
    result.sequences = s->size['S'];
    return result;
}

static PyObject *convolve(PyObject *self, PyObject *args) {
    PyObject *out, *x, *kernel, *bias, *state, *starts, *rows, *accepted = Py_None, *drafts = Py_None;
    Convolve op;
    PARSE("convolve", "OOOOOOOi|OO", &out, &x, &kernel, &bias, &state, &starts, &rows, &op.activation, &accepted,
          &drafts);
    check_activation(&s, op.activation, false);
    op.states = states(&s, state, "rkc", starts, rows, accepted, drafts);
    Tensor input = tensor(&s, x, "x", F32 | ROW_STRIDE, "Tc");
    op.kernel = tensor(&s, kernel, "kernel", F32, "tc").data;
    op.bias = tensor(&s, bias, "bias", F32 | OPTIONAL, "c").data;
    op.out = tensor(&s, out, "out", F32, "Tc").data;
    op.x = input.data, op.stride = input.stride, op.tokens = s.size['T'], op.channels = s.size['c'];
    op.taps = s.size['t'];
    op.states.max_drafts = s.size['k'] - (op.taps - 1);
    require(&s, op.states.max_drafts >= 0 && op.taps <= MAX_TAPS, "kernel", "must fit the state and 16 taps");
    return wrap(&s, (Call){variant->convolve, .convolve = op});
}

static PyObject *scan(PyObject *self, PyObject *args) {
    PyObject *out, *q, *k, *v, *steps, *betas, *rates, *step_bias, *skip, *state, *starts, *rows;
    PyObject *accepted = Py_None, *drafts = Py_None, *journal = Py_None;
    PARSE("scan", "OOOOOOOOOOOO|OOO", &out, &q, &k, &v, &steps, &betas, &rates, &step_bias, &skip, &state, &starts,
          &rows, &accepted, &drafts, &journal);
    Scan op = {.states = states(&s, state, "rqkv", starts, rows, accepted, drafts)};
    Tensor entries = tensor(&s, journal, "journal", F32 | ROW_STRIDE | OPTIONAL, "rqde");
    Tensor queries = tensor(&s, q, "q", F32 | ROW_STRIDE, "Thk"), keys = tensor(&s, k, "k", F32 | ROW_STRIDE, "Thk");
    Tensor values = tensor(&s, v, "v", F32 | ROW_STRIDE, "Tqv");
    Tensor raw_steps = tensor(&s, steps, "steps", F32 | ROW_STRIDE, "Tq");
    Tensor raw_betas = tensor(&s, betas, "betas", F32 | ROW_STRIDE | OPTIONAL, "Tq");
    op.rates = tensor(&s, rates, "rates", F32, "q").data;
    op.step_bias = tensor(&s, step_bias, "step_bias", F32, "q").data;
    op.skip = tensor(&s, skip, "skip", F32 | OPTIONAL, "q").data;
    op.out = tensor(&s, out, "out", F32, "Tqv").data;
    op.q = queries.data, op.q_stride = queries.stride, op.k = keys.data, op.k_stride = keys.stride;
    op.v = values.data, op.v_stride = values.stride, op.steps = raw_steps.data, op.step_stride = raw_steps.stride;
    op.betas = raw_betas.data, op.beta_stride = raw_betas.stride, op.tokens = s.size['T'];
    op.heads = s.size['q'], op.key_heads = s.size['h'], op.key_size = s.size['k'], op.value_size = s.size['v'];
    if (entries.data) {
        op.journal = entries.data, op.journal_stride = entries.stride, op.states.max_drafts = s.size['d'];
        require(&s, s.size['e'] == op.key_size + op.value_size + 1, "journal", "has the wrong shape");
        require(&s, op.key_size <= MAX_DRAFT_KEY_SIZE, "keys", "may have at most 1024 values, with drafts");
    }
    require(&s, s.failed || op.heads % op.key_heads == 0, "v's heads", "must be a multiple of k's");
    return wrap(&s, (Call){variant->scan, .scan = op});
}
