// What the Python binding, the thread pool and the kernels of each instruction set know of one another.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__x86_64__) && (__has_include(<amxintrin.h>) || __has_include(<amxtileintrin.h>))
#define COMPILER_KNOWS_BFLOAT16  // from GCC 11 and Clang 11
#endif

#if defined(__aarch64__) && __clang_major__ >= 12
#define COMPILER_KNOWS_ARM_EXTENSIONS
#define ARM_EXTENSION(name) name
#elif defined(__aarch64__) && __GNUC__ >= 10
#define COMPILER_KNOWS_ARM_EXTENSIONS
#define ARM_EXTENSION(name) "arch=armv8.2-a+" name
#endif

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

enum {
    MAX_HEAD_SIZE = 576,
    MAX_EXPERTS = 4096,
    MAX_INDEX_HEADS = 128,
    MAX_TAPS = 16,
    MAX_DRAFT_KEY_SIZE = 1024,  // a strip of a state is copied to the stack for drafts
    MAX_RANK = 4096,
    LOW_RANK_STRIP = 16,
    CHUNK = 16,  // a block's keys lie as [block_size / CHUNK, head_size, CHUNK], its values as [block_size, head_size]
};

typedef enum { FLOAT32, BFLOAT16, FLOAT16, INT8, UINT8, INT32, INT64, E4M3, E5M2, TYPE_COUNT } Type;
typedef enum {
    IDENTITY, SILU, GELU, GELU_TANH, RELU, SIGMOID, TANH, CLAMPED_SWIGLU, RELU2, SIGMOID_OF_ROOT, ACTIVATION_COUNT
} Activation;

static inline bool is_float8(Type type) { return type == E4M3 || type == E5M2; }

static inline long type_size(Type type) {
    if (type == INT8 || type == UINT8 || is_float8(type)) return 1;
    return type == INT64 ? 8 : type == FLOAT32 || type == INT32 ? 4 : 2;
}

static inline bool all_below(const int32_t *indices, long count, long limit) {
    for (long i = 0; i < count; i++)
        if (indices[i] < 0 || indices[i] >= limit) return false;
    return true;
}

// As in ops/quantization.py, after PLAIN for a matrix of floats. The last is a codebook with spans of 16 inputs.
typedef enum {
    PLAIN, U2, U3, U4, U5, U6, U8, NL4, ODD4, FP4, FP8, NVFP4, CODEBOOK, SHORT_CODEBOOK, ENCODING_COUNT
} Encoding;
typedef enum { SCALES, ZEROS, MINS, SUBSCALES, SUBMINS, FACTOR_COUNT } Factor;

static inline bool has_codebook(Encoding encoding) { return encoding >= CODEBOOK; }
static inline bool has_levels(Encoding encoding) { return encoding > U8 && encoding != FP8; }  // in a table of 16
static inline bool has_short_spans(Encoding encoding) {
    return encoding == U2 || encoding == U3 || encoding == U6 || encoding == NVFP4 || encoding == SHORT_CODEBOOK;
}

// A codebook's codes have 4 bits once they are expanded.
static inline long code_bits(Encoding encoding) {
    if (encoding <= U6) return 2 + encoding - U2;
    return encoding == U8 || encoding == FP8 ? 8 : 4;
}

// What is taken from an integer's code to centre it. Other levels are centred already.
static inline int centre_of(Encoding encoding) { return encoding <= U8 ? 1 << (code_bits(encoding) - 1) : 0; }

// What a level of one byte has above its centred value, since it is multiplied as unsigned.
static inline int unsigned_excess(Encoding encoding) {
    if (has_codebook(encoding)) return 64;
    return has_levels(encoding) && encoding != NL4 ? 16 : centre_of(encoding);
}

// As in ops/codebooks.py.
enum { CODEBOOK_GROUP = 256 };
typedef struct { const uint32_t *entries; int width, high_bits, has_signs; float unit; } Codebook;

// How a quantised panel lies. It is a list of groups. A group holds its factors, and then the codes of its spans.
// A span is the inputs whose products are summed before a scale is applied.
typedef struct {
    Encoding encoding;
    Type scale_type;
    int zero;
    long groups, spans, span;  // groups in a row, spans in a group, inputs in a span
    long at[FACTOR_COUNT];     // the bytes from a group's start to each factor; -1 if there is none
    long codes_at, group_bytes;
    const int32_t *order;      // the input of each column, if they are not in order
    int8_t levels[16];         // with their `unsigned_excess`
    Codebook codebook;
} Format;

// A packed matrix is a list of panels. A panel holds two vectors' worth of outputs for each input in turn.
typedef struct {
    char *data;
    Type type;
    int gated;  // a panel is then one vector of gates and the vector that they multiply
    long panels, panel_bytes, inputs, outputs;
    Format format;
} Matrix;

typedef struct {
    char *data;  // [blocks, parts, heads, block_size, head_size]: keys and values, or the keys of a latent cache
    Type type;
    long blocks, parts, heads, block_size, head_size;
} Cache;

// A recurrent layer's state, and a `StateLayout` of ops/interface.py.
typedef struct {
    float *data;
    const int32_t *starts, *rows, *accepted, *drafts;
    long sequences, available, stride, max_drafts;
} States;

// Where a head's keys begin in a block, in elements. Its values lie `values_offset` further on.
static inline long values_offset(const Cache *cache) { return cache->heads * cache->block_size * cache->head_size; }
static inline long keys_offset(const Cache *cache, long block, long head) {
    return (block * cache->parts * cache->heads + head) * cache->block_size * cache->head_size;
}

// The arguments of each operation. Strides count elements; optional pointers are NULL when absent.
typedef struct { Matrix matrix; const char *source; long row_stride, column_stride; } Pack;
typedef struct {
    Matrix matrix;
    const uint8_t *codes;
    const int32_t *indices;
    const char *factors[FACTOR_COUNT];
    long first, rows, widths[FACTOR_COUNT];  // the rows that are given, and each factor's values in a row
} PackCodes;
typedef struct { Matrix matrix; const int32_t *ids; float *out, scale; long tokens; } Embed;
typedef struct { const float *x; const int32_t *rows; float *out; long tokens, available, width; } Take;
typedef struct {
    const float *x, *y;
    float *out, number;
    long tokens, width, stride, y_stride;
    int multiply, activation, y_is_column;
} Combine;
typedef struct { char *pool; const int32_t *copies, *originals; long layers, blocks, bytes, count; } CopyBlocks;
typedef struct { char *start; long layers, layer_stride, bytes; } Touch;
typedef struct { const float *x; float *out; long tokens, heads, width, stride, head_stride, out_width; } Place;
typedef struct {
    Matrix matrix;
    const struct MatrixKernels *kernels;
    const float *x, *bias;
    float *out;
    long tokens, stride, out_stride;
    int activation;
    const int32_t *picks;  // for one group of a grouped product, its rows among [tokens, picks_per_token]
    long picks_per_token, pick_stride;
} Linear;
typedef struct { Linear linear; const int32_t *chosen; long groups; } GroupedLinear;
typedef struct {
    const float *logits, *bias, *scales;
    int32_t *chosen;
    float *weights;
    long tokens, experts, count, groups, kept_groups;
    int sigmoid, normalize;
} Route;
typedef struct {
    const float *x, *down, *up;
    const int32_t *chosen, *ranks;
    float *y;
    long tokens, slots, capacity, inputs, outputs, stride, y_stride, down_stride, up_stride;
} LowRank;
typedef struct { const float *x, *weights; float *out; long tokens, count, width; } WeightedSum;
typedef struct { const float *x, *weights; const int32_t *starts; float *out; long tokens, sequences, width; } Reduce;
typedef struct {
    States states;
    const float *x, *kernel, *bias;
    float *out;
    long tokens, stride, channels, taps;
    int activation;
} Convolve;
typedef struct {
    States states;
    const float *q, *k, *v, *steps, *betas, *rates, *step_bias, *skip;
    float *out, *journal;
    long tokens, heads, key_heads, key_size, value_size, q_stride, k_stride, v_stride, step_stride, beta_stride;
    long journal_stride;
} Scan;
typedef struct { float *q; const float *angles; long tokens, heads, size, rotated, stride, angle_stride; } Rotate;
typedef struct {
    const float *x, *weight, *bias;
    float *residual, *out, eps;
    int centered;
    long tokens, heads, width, stride, residual_stride;
} Norm;
typedef struct {
    Cache cache;
    const int32_t *slots;
    const float *k, *v, *angles;
    float *q, key_factor, value_factor;  // these multiply what goes to a cache of 8-bit floats
    long tokens, group, rotated, k_stride, v_stride, q_stride, angle_stride;
} WriteKv;
typedef struct {
    Cache cache;
    const int32_t *starts, *lengths, *tables, *key_ends;
    const float *q, *bias, *sinks;
    float *out, scale, cap, value_scale;
    int causal, chunked;
    long tokens, sequences, group, q_stride, table_width, table_stride, window, reach, value_size;
} Attention;
typedef struct {
    Attention layout;  // only its cache, and where the sequences lie
    const float *q, *weights;
    int32_t *chosen;
    long heads, key_size, weight_stride, run, budget;
} ChooseKeys;
typedef struct { Attention attention; const int32_t *chosen; long width; } SparseAttention;
typedef struct {
    float *logits, *normalizers;
    const int32_t *top_k;
    const float *top_p;
    const int64_t *keys;
    int32_t *ids;
    long rows, vocab;
} Sample;
typedef struct { const float *logits; float *best; int64_t *ids; long rows, vocab, count; } Top;

// A kernel checks the indices that it is about to follow. It returns NULL, or what is wrong.
typedef const char *Kernel(const void *arguments);
extern const char OUT_OF_MEMORY[];

// A product has two phases: `prepare` copies each tile of rows into the form that the tasks of `multiply` read.
typedef struct {
    Linear op;
    char *prepared;  // `row_bytes` for each token
    long row_bytes, tiles, blocks, streams, tasks;  // the last for each block
} Product;

static inline const float *input_row(const Linear *op, long row) {
    if (!op->picks) return op->x + row * op->stride;
    uint32_t pick = op->picks[row], each = op->picks_per_token;
    return op->x + pick / each * op->stride + pick % each * op->pick_stride;
}
static inline float *output_row(const Linear *op, long row) {
    return op->out + (op->picks ? op->picks[row] : row) * op->out_stride;
}

typedef void Task(const void *context, long index);
typedef struct MatrixKernels { Kernel *pack, *embed; void (*plan)(Product *); Task *prepare, *multiply; } MatrixKernels;
typedef struct {
    MatrixKernels kernels;
    long (*panel_bytes)(long inputs, Type type);
    bool rounds_inputs;  // to bfloat16, which must also be the type of the weights
} FloatKernels;
extern const FloatKernels zen4_floats, zen5_floats, zen4_bfloat16_floats, amx_floats, neon_bfloat16_floats;
extern const MatrixKernels zen5_quantized, dotprod_quantized, i8mm_quantized;
Kernel linear, grouped_linear, touch, zen4_bfloat16_attention;

typedef struct {
    const char *name;
    long lanes;
    const FloatKernels *floats;
    const MatrixKernels *quantized;
    Kernel *take, *combine, *place, *norm, *rotate, *write_kv, *attention, *route, *weighted_sum, *convolve, *scan;
    Kernel *copy_blocks, *reduce, *add_low_rank, *log_normalizer, *truncate, *draw, *top;
    Kernel *write_index_keys, *choose_keys, *sparse_attention;
} Variant;
extern bool processor_has_vnni, processor_has_avx_vnni;  // with AVX-512, and with AVX2
extern const Variant avx512_variant, avx2_variant, baseline_variant;

// The pool serves one caller at a time, between `pool_enter` and `pool_leave`.
void pool_enter(int threads);
void pool_leave(void);
void parallel_for(long count, Task *task, const void *context);
