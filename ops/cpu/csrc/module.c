// The Python module. An operation's function checks its arguments and returns a call, which `run` carries out,
// once or many times. A call does not keep its tensors alive.
#include "tensors.h"

const char OUT_OF_MEMORY[] = "out of memory";

static const Variant *variants[4];  // those that this processor can run, best first
static int variant_count;

typedef struct {
    Kernel *kernel;
    union {
        Pack pack; Embed embed; Take take; Linear linear; Norm norm;
        WriteKv write_kv; Attention attention; Sample sample; Top top;
    };
} Call;

static void free_call(PyObject *capsule) { free(PyCapsule_GetPointer(capsule, "call")); }

static PyObject *wrap(const Shapes *shapes, Call call) {
    if (shapes->failed) return NULL;
    Call *copy = malloc(sizeof call);
    if (!copy) return PyErr_NoMemory();
    *copy = call;
    PyObject *capsule = PyCapsule_New(copy, "call", free_call);
    if (!capsule) free(copy);
    return capsule;
}

static int to_variant(PyObject *name, void *result) {
    for (int i = 0; i < variant_count && PyUnicode_Check(name); i++)
        if (PyUnicode_CompareWithASCIIString(name, variants[i]->name) == 0) {
            *(const Variant **)result = variants[i];
            return 1;
        }
    PyErr_Format(PyExc_ValueError, "This processor cannot run the %R kernels", name);
    return 0;
}

// Opens an operation's function: declares `variant` and `s`, and parses the arguments that follow the variant.
#define PARSE(name, format, ...)                                                                  \
    const Variant *variant;                                                                       \
    Shapes s = {.operation = name};                                                               \
    if (!PyArg_ParseTuple(args, "O&" format ":" name, to_variant, &variant, __VA_ARGS__)) return NULL

// A packed matrix is [panels, depth, 2 * lanes]. The depth counts padding, and the floats that lie among the weights.
static long panel_depth(const Variant *variant, long inputs, long weight_size) {
    if (weight_size == 1) return CEIL_DIV(inputs, GROUP) * (GROUP + 4);
    return variant->winograd ? CEIL_DIV(inputs, STEP) * STEP + 8 / weight_size : inputs;
}

static Matrix matrix(Shapes *s, const Variant *variant, PyObject *packed, long inputs, long outputs, int gated) {
    Tensor data = tensor(s, packed, "the packed weight", ANY_WEIGHT, "pzl");
    long panel = 2 * variant->lanes, depth = panel_depth(variant, inputs, type_size(data.type));
    long panels = CEIL_DIV(outputs, gated ? panel / 2 : panel);
    bool fits = s->size['p'] == panels && s->size['z'] == depth && s->size['l'] == panel;
    require(s, fits, "the packed weight", "has the wrong shape");
    return (Matrix){data.data, data.type, gated, panels, depth * panel * type_size(data.type), inputs, outputs};
}

static Cache cache(Shapes *s, PyObject *pool) {
    Tensor data = tensor(s, pool, "cache", ANY_FLOAT, "bwhcd");
    require(s, s->size['w'] == 2, "cache", "must hold keys and values");
    require(s, s->size['c'] % CHUNK == 0, "block_size", "must be a multiple of 16");
    require(s, s->size['d'] <= MAX_HEAD_SIZE, "head_size", "must be at most 256");
    return (Cache){data.data, data.type, s->size['b'], s->size['h'], s->size['c'], s->size['d']};
}

// The query heads ('q') for each KV head ('h').
static long group_size(Shapes *s) {
    require(s, s->failed || s->size['q'] % s->size['h'] == 0, "q's heads", "must be a multiple of the cache's");
    return s->failed ? 0 : s->size['q'] / s->size['h'];
}

static PyObject *packed_shape(PyObject *self, PyObject *args) {
    int rows, inputs, size;
    PARSE("packed_shape", "iii", &rows, &inputs, &size);
    require(&s, rows > 0 && inputs > 0 && size > 0, "weight", "is empty");
    long panel = 2 * variant->lanes;
    return s.failed ? NULL : Py_BuildValue("lll", CEIL_DIV(rows, panel), panel_depth(variant, inputs, size), panel);
}

static PyObject *pack(PyObject *self, PyObject *args) {
    PyObject *packed, *weight, *scales;
    int gated;
    PARSE("pack", "OOOp", &packed, &weight, &scales, &gated);
    Tensor source = tensor(&s, weight, "weight", ANY_WEIGHT | ANY_STRIDES, "oi");
    require(&s, !gated || s.size['o'] % 2 == 0, "a gated weight", "must have an even number of rows");
    Pack op = {.source = source.data, .row_stride = source.stride, .column_stride = source.last_stride};
    op.matrix = matrix(&s, variant, packed, s.size['i'], s.size['o'] >> gated, gated);
    require(&s, op.matrix.type == source.type, "weight", "has the wrong dtype");
    if (source.type == INT8) {
        op.scales = tensor(&s, scales, "scales", F32, "og").data;
        require(&s, s.size['g'] == CEIL_DIV(s.size['i'], GROUP), "scales", "has the wrong shape");
    }
    return wrap(&s, (Call){variant->pack, .pack = op});
}

static PyObject *embed(PyObject *self, PyObject *args) {
    PyObject *out, *ids, *table;
    int rows, gated;
    Embed op;
    PARSE("embed", "OOOipf", &out, &ids, &table, &rows, &gated, &op.scale);
    require(&s, !gated, "the table", "must not be gated");
    op.ids = tensor(&s, ids, "ids", I32, "T").data;
    op.out = tensor(&s, out, "out", F32, "Ti").data;
    op.matrix = matrix(&s, variant, table, s.size['i'], rows, false);
    op.tokens = s.size['T'];
    return wrap(&s, (Call){variant->embed, .embed = op});
}

static PyObject *take(PyObject *self, PyObject *args) {
    PyObject *out, *x, *rows;
    PARSE("take", "OOO", &out, &x, &rows);
    Take op;
    op.x = tensor(&s, x, "x", F32, "Aw").data;
    op.rows = tensor(&s, rows, "rows", I32, "T").data;
    op.out = tensor(&s, out, "out", F32, "Tw").data;
    op.tokens = s.size['T'], op.available = s.size['A'], op.width = s.size['w'];
    return wrap(&s, (Call){variant->take, .take = op});
}

static PyObject *linear(PyObject *self, PyObject *args) {
    PyObject *out, *x, *weight, *bias;
    int inputs, gated;
    Linear op;
    PARSE("linear", "OOOOipi", &out, &x, &weight, &bias, &inputs, &gated, &op.activation);
    require(&s, op.activation >= 0 && op.activation < ACTIVATION_COUNT, "the activation", "is unknown");
    require(&s, !gated || op.activation != IDENTITY, "a gated weight", "needs an activation");
    Tensor input = tensor(&s, x, "x", F32 | ROW_STRIDE, "Ti");
    require(&s, s.size['i'] == inputs, "x", "has the wrong shape");
    op.out = tensor(&s, out, "out", F32, "To").data;
    op.matrix = matrix(&s, variant, weight, inputs, s.size['o'], gated);
    op.bias = tensor(&s, bias, "bias", F32 | OPTIONAL, "b").data;
    require(&s, !op.bias || s.size['b'] == s.size['o'] << gated, "bias", "has the wrong shape");
    op.x = input.data, op.stride = input.stride, op.tokens = s.size['T'];
    return wrap(&s, (Call){variant->linear, .linear = op});
}

static PyObject *norm(PyObject *self, PyObject *args) {
    PyObject *out, *x, *weight, *bias, *residual;
    int has_heads;
    Norm op;
    PARSE("norm", "OOOOOfpp", &out, &x, &weight, &bias, &residual, &op.eps, &op.centered, &has_heads);
    const char *shape = has_heads ? "Thw" : "Tw";
    Tensor input = tensor(&s, x, "x", F32 | ROW_STRIDE, shape);
    Tensor sum = tensor(&s, residual, "residual", F32 | ROW_STRIDE | OPTIONAL, shape);
    op.weight = tensor(&s, weight, "weight", F32, "w").data;
    op.bias = tensor(&s, bias, "bias", F32 | OPTIONAL, "w").data;
    op.out = tensor(&s, out, "out", F32, shape).data;
    op.x = input.data, op.stride = input.stride, op.residual = sum.data, op.residual_stride = sum.stride;
    op.tokens = s.size['T'], op.heads = has_heads ? s.size['h'] : 1, op.width = s.size['w'];
    return wrap(&s, (Call){variant->norm, .norm = op});
}

static PyObject *write_kv(PyObject *self, PyObject *args) {
    PyObject *pool, *slots, *k, *v, *q, *angles;
    PARSE("write_kv", "OOOOOO", &pool, &slots, &k, &v, &q, &angles);
    WriteKv op = {.cache = cache(&s, pool)};
    op.slots = tensor(&s, slots, "slots", I32, "T").data;
    Tensor keys = tensor(&s, k, "k", F32 | ROW_STRIDE, "Thd"), values = tensor(&s, v, "v", F32 | ROW_STRIDE, "Thd");
    op.k = keys.data, op.k_stride = keys.stride, op.v = values.data, op.v_stride = values.stride;
    op.tokens = s.size['T'];
    if (q != Py_None) {
        Tensor queries = tensor(&s, q, "q", F32 | ROW_STRIDE, "Tqd");
        Tensor rope = tensor(&s, angles, "angles", F32 | ROW_STRIDE, "Tr");
        op.q = queries.data, op.q_stride = queries.stride, op.angles = rope.data, op.angle_stride = rope.stride;
        op.group = group_size(&s), op.rotated = s.size['r'];
        require(&s, op.rotated % 2 == 0 && op.rotated <= s.size['d'], "angles", "must be pairs that fit a head");
    }
    return wrap(&s, (Call){variant->write_kv, .write_kv = op});
}

static PyObject *attention(PyObject *self, PyObject *args) {
    PyObject *out, *q, *pool, *starts, *lengths, *tables, *bias;
    Attention op;
    PARSE("attention", "OOOOOOOfpl", &out, &q, &pool, &starts, &lengths, &tables, &bias, &op.scale, &op.causal,
          &op.window);
    require(&s, op.window >= 0, "window", "must not be negative");
    op.cache = cache(&s, pool);
    Tensor queries = tensor(&s, q, "q", F32 | ROW_STRIDE, "Tqd");
    op.out = tensor(&s, out, "out", F32, "To").data;
    require(&s, s.size['o'] == s.size['q'] * s.size['d'], "out", "has the wrong shape");
    op.lengths = tensor(&s, lengths, "kv_lengths", I32, "S").data;
    op.starts = tensor(&s, starts, "query_starts", I32, "s").data;
    require(&s, s.size['s'] == s.size['S'] + 1, "query_starts", "has the wrong shape");
    Tensor blocks = tensor(&s, tables, "block_tables", I32 | ROW_STRIDE, "SW");
    op.bias = tensor(&s, bias, "bias", F32 | OPTIONAL, "qr").data;
    require(&s, !op.bias || s.size['r'] % 2, "bias", "must have an odd width");
    op.q = queries.data, op.q_stride = queries.stride, op.tables = blocks.data, op.table_stride = blocks.stride;
    op.tokens = s.size['T'], op.sequences = s.size['S'], op.table_width = s.size['W'];
    op.group = group_size(&s), op.reach = s.size['r'] / 2;
    return wrap(&s, (Call){variant->attention, .attention = op});
}

static Sample sample(Shapes *s, PyObject *logits) {
    float *data = tensor(s, logits, "logits", F32, "Rv").data;
    return (Sample){.logits = data, .rows = s->size['R'], .vocab = s->size['v']};
}

static PyObject *log_normalizer(PyObject *self, PyObject *args) {
    PyObject *out, *logits;
    PARSE("log_normalizer", "OO", &out, &logits);
    Sample op = sample(&s, logits);
    op.normalizers = tensor(&s, out, "out", F32, "R").data;
    return wrap(&s, (Call){variant->log_normalizer, .sample = op});
}

static PyObject *truncate_logits(PyObject *self, PyObject *args) {
    PyObject *logits, *top_k, *top_p;
    PARSE("truncate", "OOO", &logits, &top_k, &top_p);
    Sample op = sample(&s, logits);
    op.top_k = tensor(&s, top_k, "top_k", I32, "R").data;
    op.top_p = tensor(&s, top_p, "top_p", F32, "R").data;
    return wrap(&s, (Call){variant->truncate, .sample = op});
}

static PyObject *draw(PyObject *self, PyObject *args) {
    PyObject *out, *logits, *keys;
    PARSE("draw", "OOO", &out, &logits, &keys);
    Sample op = sample(&s, logits);
    op.keys = tensor(&s, keys, "keys", I64, "R").data;
    op.ids = tensor(&s, out, "out", I32, "R").data;
    return wrap(&s, (Call){variant->draw, .sample = op});
}

static PyObject *top(PyObject *self, PyObject *args) {
    PyObject *best, *ids, *logits;
    PARSE("top", "OOO", &best, &ids, &logits);
    Top op = {.logits = tensor(&s, logits, "logits", F32, "Rv").data};
    op.best = tensor(&s, best, "best", F32, "RK").data;
    op.ids = tensor(&s, ids, "ids", I64, "RK").data;
    op.rows = s.size['R'], op.vocab = s.size['v'], op.count = s.size['K'];
    require(&s, op.count <= op.vocab, "count", "must not exceed the vocabulary");
    return wrap(&s, (Call){variant->top, .top = op});
}

static PyObject *run(PyObject *self, PyObject *args) {
    PyObject *capsules;
    int threads;
    if (!PyArg_ParseTuple(args, "O!i:run", &PyTuple_Type, &capsules, &threads)) return NULL;
    Py_ssize_t count = PyTuple_Size(capsules);
    const Call **calls = malloc((count + 1) * sizeof *calls);
    if (!calls) return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count; i++)
        if (!(calls[i] = PyCapsule_GetPointer(PyTuple_GetItem(capsules, i), "call"))) return free(calls), NULL;
    const char *error = NULL;
    Py_BEGIN_ALLOW_THREADS
    pool_enter(MAX(threads, 1));
    for (Py_ssize_t i = 0; i < count && !error; i++) error = calls[i]->kernel(&calls[i]->pack);
    pool_leave();
    Py_END_ALLOW_THREADS
    free(calls);
    if (error) return PyErr_Format(error == OUT_OF_MEMORY ? PyExc_MemoryError : PyExc_IndexError, "%s", error);
    Py_RETURN_NONE;
}

static PyObject *list_variants(PyObject *self, PyObject *unused) {
    PyObject *names = PyList_New(variant_count);
    for (int i = 0; names && i < variant_count; i++) {
        PyObject *name = PyUnicode_FromString(variants[i]->name);
        if (!name || PyList_SetItem(names, i, name)) Py_CLEAR(names);
    }
    return names;
}

static PyMethodDef methods[] = {
    {"packed_shape", packed_shape, METH_VARARGS, NULL},
    {"pack", pack, METH_VARARGS, NULL},
    {"embed", embed, METH_VARARGS, NULL},
    {"take", take, METH_VARARGS, NULL},
    {"linear", linear, METH_VARARGS, NULL},
    {"norm", norm, METH_VARARGS, NULL},
    {"write_kv", write_kv, METH_VARARGS, NULL},
    {"attention", attention, METH_VARARGS, NULL},
    {"log_normalizer", log_normalizer, METH_VARARGS, NULL},
    {"truncate", truncate_logits, METH_VARARGS, NULL},
    {"draw", draw, METH_VARARGS, NULL},
    {"top", top, METH_VARARGS, NULL},
    {"run", run, METH_VARARGS, NULL},
    {"variants", list_variants, METH_NOARGS, NULL},
    {0},
};

PyMODINIT_FUNC PyInit__kernels(void) {
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_size = -1, .m_methods = methods};
    variant_count = 0;
#ifdef __x86_64__
#define HAS __builtin_cpu_supports
    bool avx2 = HAS("avx2") && HAS("fma");  // every such processor has F16C
    bool avx512 = avx2 && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl");
    if (avx512 && __builtin_cpu_is("amd")) variants[variant_count++] = &zen4_variant;
    if (avx512) variants[variant_count++] = &avx512_variant;
    if (avx2) variants[variant_count++] = &avx2_variant;
#endif
    variants[variant_count++] = &baseline_variant;
    return PyModule_Create(&module);
}
