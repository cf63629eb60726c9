// The Python module. An operation's function checks its arguments and returns a call, which `run` carries out,
// once or many times. A call does not keep its tensors alive.
#include "tensors.h"

#include "matrices.h"
#include "processor.h"

const char OUT_OF_MEMORY[] = "out of memory";

typedef struct {
    Kernel *kernel;
    union {
        Pack pack; Embed embed; Take take; Combine combine; Linear linear; Norm norm;
        WriteKv write_kv; Attention attention; Sample sample; Top top; Place place; Rotate rotate;
        GroupedLinear grouped; Route route; WeightedSum weighted_sum;
        LowRank low_rank; Convolve convolve; Scan scan; Reduce reduce; CopyBlocks copy_blocks;
        ChooseKeys choose_keys; SparseAttention sparse_attention; Touch touch;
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
        if (PyUnicode_CompareWithASCIIString(name, variants[i].name) == 0) {
            *(const Variant **)result = variants + i;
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

static Cache cache(Shapes *s, PyObject *pool) {
    Tensor data = tensor(s, pool, "cache", ANY_FLOAT | FLOAT8, "bwhcd");
    require(s, s->size['w'] <= 2, "cache", "must hold keys and values, or keys alone");
    require(s, s->size['c'] % CHUNK == 0, "block_size", "must be a multiple of 16");
    require(s, s->size['d'] <= MAX_HEAD_SIZE, "head_size", "must be at most 576");
    return (Cache){data.data, data.type, s->size['b'], s->size['w'], s->size['h'], s->size['c'], s->size['d']};
}

// The query heads ('q') for each KV head ('h').
static long group_size(Shapes *s) {
    require(s, s->failed || s->size['q'] % s->size['h'] == 0, "q's heads", "must be a multiple of the cache's");
    return s->failed ? 0 : s->size['q'] / s->size['h'];
}

static void check_activation(Shapes *s, int activation, bool gated) {
    require(s, activation >= 0 && activation < ACTIVATION_COUNT, "the activation", "is unknown");
    require(s, gated || activation != CLAMPED_SWIGLU, "clamped_swiglu", "needs a gate");
}

static PyObject *packed_shape(PyObject *self, PyObject *args) {
    PyObject *packing;
    PARSE("packed_shape", "O!", &PyTuple_Type, &packing);
    Matrix shape = describe_matrix(&s, variant, packing);
    return s.failed ? NULL : Py_BuildValue("ll", shape.panels, shape.panel_bytes);
}

static PyObject *pack(PyObject *self, PyObject *args) {
    PyObject *packed, *packing, *weight;
    PARSE("pack", "OO!O", &packed, &PyTuple_Type, &packing, &weight);
    Tensor source = tensor(&s, weight, "weight", ANY_FLOAT | ANY_STRIDES, "oi");
    Pack op = {matrix(&s, variant, packed, packing, Py_None), source.data, source.stride, source.last_stride};
    bool fits = s.size['o'] == op.matrix.outputs << op.matrix.gated && s.size['i'] == op.matrix.inputs;
    require(&s, fits, "weight", "has the wrong shape");
    require(&s, op.matrix.format.encoding == PLAIN && op.matrix.type == source.type, "weight", "has the wrong dtype");
    return wrap(&s, (Call){variant->floats->kernels.pack, .pack = op});
}

// This operation runs at once, on the calling thread, so that several threads can each read and pack some rows.
static PyObject *pack_codes(PyObject *self, PyObject *args) {
    PyObject *packed, *packing, *codes, *f[FACTOR_COUNT], *indices;
    PackCodes op = {0};
    PARSE("pack_codes", "OO!lOOOOOOO", &packed, &PyTuple_Type, &packing, &op.first, &codes,
          f, f + 1, f + 2, f + 3, f + 4, &indices);
    op.matrix = matrix(&s, variant, packed, packing, Py_None);
    const Format *format = &op.matrix.format;
    op.codes = tensor(&s, codes, "codes", BYTES, "rc").data;
    op.rows = s.size['r'];
    bool inside = op.first >= 0 && op.first <= (op.matrix.outputs << op.matrix.gated) - op.rows;
    require(&s, inside && s.size['c'] == columns_of(format), "codes", "has the wrong shape");
    static const char *const shapes[FACTOR_COUNT] = {"rg", "rg", "rg", "rs", "rm"};
    int rules[FACTOR_COUNT] = {1 << format->scale_type, BYTES, 1 << format->scale_type, I8, I8};
    for (Factor i = 0; i < FACTOR_COUNT; i++) {
        op.factors[i] = format->at[i] < 0 ? NULL : tensor(&s, f[i], "a factor", rules[i], shapes[i]).data;
        long width = op.widths[i] = s.size[(int)shapes[i][1]];
        bool by_span = width * 32 == s.size['c'] || width * format->span == s.size['c'];
        bool fits = i < SUBSCALES ? width == format->groups : by_span;
        require(&s, !op.factors[i] || fits, "a factor", "has the wrong shape");
    }
    if (has_codebook(format->encoding)) {
        op.indices = tensor(&s, indices, "indices", I32, "rn").data;
        require(&s, s.size['n'] * format->codebook.width == s.size['c'], "indices", "has the wrong shape");
    }
    if (s.failed) return NULL;
    Py_BEGIN_ALLOW_THREADS
    variant->quantized->pack(&op);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *embed(PyObject *self, PyObject *args) {
    PyObject *out, *ids, *table, *packing, *order;
    Embed op;
    PARSE("embed", "OOOO!Of", &out, &ids, &table, &PyTuple_Type, &packing, &order, &op.scale);
    op.ids = tensor(&s, ids, "ids", I32, "T").data;
    op.out = tensor(&s, out, "out", F32, "Ti").data;
    op.matrix = matrix(&s, variant, table, packing, order);
    require(&s, !op.matrix.gated, "the table", "must not be gated");
    require(&s, s.size['i'] == op.matrix.inputs, "out", "has the wrong shape");
    op.tokens = s.size['T'];
    return wrap(&s, (Call){kernels_for(variant, &op.matrix)->embed, .embed = op});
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

static PyObject *combine(PyObject *self, PyObject *args) {
    PyObject *out, *x, *y;
    Combine op;
    PARSE("combine", "OOOfpi", &out, &x, &y, &op.number, &op.multiply, &op.activation);
    check_activation(&s, op.activation, y != Py_None);
    Tensor left = tensor(&s, x, "x", F32 | ROW_STRIDE, "Tw");
    Tensor right = tensor(&s, y, "y", F32 | ROW_STRIDE | OPTIONAL, "Tv");
    op.y_is_column = right.data && s.size['v'] == 1;
    require(&s, y == Py_None || s.size['v'] == 1 || s.size['v'] == s.size['w'], "y", "has the wrong shape");
    op.out = tensor(&s, out, "out", F32, "Tw").data;
    op.x = left.data, op.stride = left.stride, op.y = right.data, op.y_stride = right.stride;
    op.tokens = s.size['T'], op.width = s.size['w'];
    return wrap(&s, (Call){variant->combine, .combine = op});
}

static PyObject *copy_blocks(PyObject *self, PyObject *args) {
    PyObject *pool, *copies, *originals;
    PARSE("copy_blocks", "OOO", &pool, &copies, &originals);
    CopyBlocks op;
    op.pool = tensor(&s, pool, "kv", BYTES, "lbw").data;
    op.copies = tensor(&s, copies, "copies", I32, "n").data;
    op.originals = tensor(&s, originals, "originals", I32, "n").data;
    op.layers = s.size['l'], op.blocks = s.size['b'], op.bytes = s.size['w'], op.count = s.size['n'];
    return wrap(&s, (Call){variant->copy_blocks, .copy_blocks = op});
}

static PyObject *touch_call(PyObject *self, PyObject *args) {
    PyObject *memory;
    PARSE("touch", "O", &memory);
    Tensor bytes = tensor(&s, memory, "kv", BYTES | ROW_STRIDE, "lw");
    return wrap(&s, (Call){touch, .touch = {bytes.data, s.size['l'], bytes.stride, s.size['w']}});
}

static PyObject *place(PyObject *self, PyObject *args) {
    PyObject *out, *x;
    long column;
    PARSE("concatenate", "OlO", &out, &column, &x);
    Tensor part = tensor(&s, x, "a part", F32 | ROW_STRIDE | HEAD_STRIDE, "Thw");
    float *whole = tensor(&s, out, "out", F32, "Tho").data;
    require(&s, column >= 0 && column <= s.size['o'] - s.size['w'], "a part", "lies outside the result");
    Place op = {part.data, whole + column, s.size['T'], s.size['h'], s.size['w'], part.stride, part.head_stride,
                s.size['o']};
    return wrap(&s, (Call){variant->place, .place = op});
}

// What both products do once their tensors are read: x's last dimension is 'i', out's is 'o' and the bias's is 'b'.
static void finish_linear(Shapes *s, const Variant *variant, Linear *op) {
    check_activation(s, op->activation, op->matrix.gated);
    require(s, !op->matrix.gated || op->activation != IDENTITY, "a gated weight", "needs an activation");
    require(s, s->size['i'] == op->matrix.inputs, "x", "has the wrong shape");
    require(s, s->size['o'] == op->matrix.outputs, "out", "has the wrong shape");
    require(s, !op->bias || s->size['b'] == s->size['o'] << op->matrix.gated, "bias", "has the wrong shape");
    op->kernels = kernels_for(variant, &op->matrix), op->tokens = s->size['T'];
}

static PyObject *linear_call(PyObject *self, PyObject *args) {
    PyObject *out, *x, *weight, *packing, *order, *bias;
    Linear op = {0};
    PARSE("linear", "OOOO!OOi", &out, &x, &weight, &PyTuple_Type, &packing, &order, &bias, &op.activation);
    op.matrix = matrix(&s, variant, weight, packing, order);
    Tensor input = tensor(&s, x, "x", F32 | ROW_STRIDE, "Ti"), output = tensor(&s, out, "out", F32 | ROW_STRIDE, "To");
    op.bias = tensor(&s, bias, "bias", F32 | OPTIONAL, "b").data;
    op.x = input.data, op.stride = input.stride, op.out = output.data, op.out_stride = output.stride;
    finish_linear(&s, variant, &op);
    return wrap(&s, (Call){linear, .linear = op});
}

static PyObject *grouped_linear_call(PyObject *self, PyObject *args) {
    PyObject *out, *x, *weight, *packing, *order, *bias, *chosen;
    Linear op = {0};
    int groups;
    PARSE("grouped_linear", "OOOO!OOiiO", &out, &x, &weight, &PyTuple_Type, &packing, &order, &bias, &op.activation,
          &groups, &chosen);
    op.matrix = matrices(&s, variant, weight, packing, order, groups);
    Tensor input = tensor(&s, x, "x", F32 | ROW_STRIDE | HEAD_STRIDE, "Tci");
    op.out = tensor(&s, out, "out", F32, "Tco").data;
    op.bias = tensor(&s, bias, "bias", F32 | OPTIONAL, "gb").data;
    require(&s, !op.bias || s.size['g'] == groups, "bias", "has the wrong shape");
    const int32_t *experts = tensor(&s, chosen, "experts", I32 | OPTIONAL, "Tc").data;
    require(&s, chosen != Py_None || s.size['c'] == groups, "x", "must have a row for each group");
    require(&s, s.size['T'] * s.size['c'] < INT32_MAX, "x", "is too large");
    op.x = input.data, op.stride = input.stride, op.pick_stride = input.head_stride;
    op.picks_per_token = s.size['c'], op.out_stride = s.size['o'];
    finish_linear(&s, variant, &op);
    return wrap(&s, (Call){grouped_linear, .grouped = {op, experts, groups}});
}

#include "mixers.h"

static PyObject *rotate(PyObject *self, PyObject *args) {
    PyObject *q, *angles;
    PARSE("rotate", "OO", &q, &angles);
    Tensor queries = tensor(&s, q, "q", F32 | ROW_STRIDE, "Tqd");
    Tensor rope = tensor(&s, angles, "angles", F32 | ROW_STRIDE, "Tr");
    Rotate op = {queries.data, rope.data, s.size['T'], s.size['q'], s.size['d'], s.size['r'],
                 queries.stride, rope.stride};
    require(&s, op.rotated % 2 == 0 && op.rotated <= op.size, "angles", "must be pairs that fit a head");
    return wrap(&s, (Call){variant->rotate, .rotate = op});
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
    WriteKv op = {.key_factor = 1, .value_factor = 1};
    PARSE("write_kv", "OOOOOO|ff", &pool, &slots, &k, &v, &q, &angles, &op.key_factor, &op.value_factor);
    op.cache = cache(&s, pool);
    require(&s, is_float8(op.cache.type) || (op.key_factor == 1 && op.value_factor == 1), "scales", "need FP8");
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

// These two read what every kind of attention takes. The queries come first, after the `value_size`.
static void read_queries(Shapes *s, Attention *op, PyObject *out, PyObject *q, PyObject *pool) {
    op->cache = cache(s, pool);
    Tensor queries = tensor(s, q, "q", F32 | ROW_STRIDE, "Tqd");
    op->out = tensor(s, out, "out", F32, "To").data;
    long size = s->size['d'];
    bool fits = s->size['w'] == 1 ? op->value_size > 0 && op->value_size <= size : op->value_size == size;
    require(s, fits, "value_size", "does not fit the cache");
    require(s, s->size['o'] == s->size['q'] * op->value_size, "out", "has the wrong shape");
    op->q = queries.data, op->q_stride = queries.stride, op->group = group_size(s);
}

static void read_layout(Shapes *s, Attention *op, PyObject *starts, PyObject *lengths, PyObject *tables) {
    op->lengths = tensor(s, lengths, "kv_lengths", I32, "S").data;
    op->starts = tensor(s, starts, "query_starts", I32, "s").data;
    require(s, s->size['s'] == s->size['S'] + 1, "query_starts", "has the wrong shape");
    Tensor blocks = tensor(s, tables, "block_tables", I32 | ROW_STRIDE, "SW");
    op->tables = blocks.data, op->table_stride = blocks.stride;
    op->tokens = s->size['T'], op->sequences = s->size['S'], op->table_width = s->size['W'];
}

static PyObject *attention(PyObject *self, PyObject *args) {
    PyObject *out, *q, *pool, *starts, *lengths, *tables, *key_ends, *bias, *sinks;
    Attention op = {.value_scale = 1};
    PARSE("attention", "OOOOOOOOOfplfl|fp", &out, &q, &pool, &starts, &lengths, &tables, &key_ends, &bias, &sinks,
          &op.scale, &op.causal, &op.window, &op.cap, &op.value_size, &op.value_scale, &op.chunked);
    require(&s, op.window >= 0, "window", "must not be negative");
    read_queries(&s, &op, out, q, pool);
    op.key_ends = tensor(&s, key_ends, "key_ends", I32 | OPTIONAL, "T").data;
    op.sinks = tensor(&s, sinks, "sinks", F32 | OPTIONAL, "q").data;
    read_layout(&s, &op, starts, lengths, tables);
    op.bias = tensor(&s, bias, "bias", F32 | OPTIONAL, "qr").data;
    require(&s, !op.bias || s.size['r'] % 2, "bias", "must have an odd width");
    op.reach = s.size['r'] / 2;
    return wrap(&s, (Call){variant->attention, .attention = op});
}

#include "sparse.h"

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

static PyObject *list_variants(PyObject *self, PyObject *args) {
    int bfloat16 = false;
    if (!PyArg_ParseTuple(args, "|p:variants", &bfloat16)) return NULL;
    PyObject *names = PyList_New(0);
    for (int i = 0; names && i < variant_count; i++) {
        if (variants[i].floats->rounds_inputs && !bfloat16) continue;
        PyObject *name = PyUnicode_FromString(variants[i].name);
        if (!name || PyList_Append(names, name)) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static PyMethodDef methods[] = {
    {"packed_shape", packed_shape, METH_VARARGS, NULL},
    {"pack", pack, METH_VARARGS, NULL},
    {"pack_codes", pack_codes, METH_VARARGS, NULL},
    {"embed", embed, METH_VARARGS, NULL},
    {"take", take, METH_VARARGS, NULL},
    {"combine", combine, METH_VARARGS, NULL},
    {"copy_blocks", copy_blocks, METH_VARARGS, NULL},
    {"touch", touch_call, METH_VARARGS, NULL},
    {"place", place, METH_VARARGS, NULL},
    {"linear", linear_call, METH_VARARGS, NULL},
    {"grouped_linear", grouped_linear_call, METH_VARARGS, NULL},
    {"route", route, METH_VARARGS, NULL},
    {"weighted_sum", weighted_sum, METH_VARARGS, NULL},
    {"add_low_rank", add_low_rank, METH_VARARGS, NULL},
    {"reduce", reduce, METH_VARARGS, NULL},
    {"convolve", convolve, METH_VARARGS, NULL},
    {"scan", scan, METH_VARARGS, NULL},
    {"rotate", rotate, METH_VARARGS, NULL},
    {"norm", norm, METH_VARARGS, NULL},
    {"write_kv", write_kv, METH_VARARGS, NULL},
    {"attention", attention, METH_VARARGS, NULL},
    {"write_index_keys", write_index_keys, METH_VARARGS, NULL},
    {"choose_keys", choose_keys, METH_VARARGS, NULL},
    {"sparse_attention", sparse_attention, METH_VARARGS, NULL},
    {"log_normalizer", log_normalizer, METH_VARARGS, NULL},
    {"truncate", truncate_logits, METH_VARARGS, NULL},
    {"draw", draw, METH_VARARGS, NULL},
    {"top", top, METH_VARARGS, NULL},
    {"run", run, METH_VARARGS, NULL},
    {"variants", list_variants, METH_VARARGS, NULL},
    {0},
};

PyMODINIT_FUNC PyInit__kernels(void) {
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_size = -1, .m_methods = methods};
    find_variants();
    return PyModule_Create(&module);
}
