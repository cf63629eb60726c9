// What the Python binding, the thread pool and the kernels of each instruction set know of one another.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

enum {
    MAX_HEAD_SIZE = 256,
    CHUNK = 16,  // a block's keys lie as [block_size / CHUNK, head_size, CHUNK], its values as [block_size, head_size]
    STEP = 6,    // inputs in a turn of winograd.h's loop
};

typedef enum { FLOAT32, BFLOAT16, FLOAT16, INT8, UINT8, INT32, INT64, TYPE_COUNT } Type;
typedef enum { IDENTITY, SILU, GELU, GELU_TANH, RELU, ACTIVATION_COUNT } Activation;

static inline long type_size(Type type) {
    return type == INT64 ? 8 : type == INT8 || type == UINT8 ? 1 : type == FLOAT32 || type == INT32 ? 4 : 2;
}

static inline bool all_below(const int32_t *indices, long count, long limit) {
    for (long i = 0; i < count; i++)
        if (indices[i] < 0 || indices[i] >= limit) return false;
    return true;
}

// As in ops/quantization.py, after PLAIN for a matrix of floats.
typedef enum { PLAIN, U4, U5, U6, U8, NL4, FP4, FP8, ENCODING_COUNT } Encoding;
typedef enum { SCALES, ZEROS, MINS, SUBSCALES, SUBMINS, FACTOR_COUNT } Factor;

static inline long code_bits(Encoding encoding) {
    return encoding == U5 ? 5 : encoding == U6 ? 6 : encoding == U8 || encoding == FP8 ? 8 : 4;
}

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
    char *data;  // [blocks, 2, heads, block_size, head_size]
    Type type;
    long blocks, heads, block_size, head_size;
} Cache;

// Where a head's keys begin in a block, in elements. Its values lie `values_offset` further on.
static inline long values_offset(const Cache *cache) { return cache->heads * cache->block_size * cache->head_size; }
static inline long keys_offset(const Cache *cache, long block, long head) {
    return (block * 2 * cache->heads + head) * cache->block_size * cache->head_size;
}

// The arguments of each operation. Strides count elements; optional pointers are NULL when absent.
typedef struct { Matrix matrix; const char *source; long row_stride, column_stride; } Pack;
typedef struct {
    Matrix matrix;
    const uint8_t *codes;
    const char *factors[FACTOR_COUNT];
    long first, rows, widths[FACTOR_COUNT];  // the rows that are given, and each factor's values in a row
} PackCodes;
typedef struct { Matrix matrix; const int32_t *ids; float *out, scale; long tokens; } Embed;
typedef struct { const float *x; const int32_t *rows; float *out; long tokens, available, width; } Take;
typedef struct { const float *x, *y; float *out, number; long tokens, width, stride, y_stride; int multiply; } Combine;
typedef struct {
    Matrix matrix;
    const float *x, *bias;
    float *out;
    long tokens, stride, out_stride;
    int activation;
} Linear;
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
    float *q;
    long tokens, group, rotated, k_stride, v_stride, q_stride, angle_stride;
} WriteKv;
typedef struct {
    Cache cache;
    const int32_t *starts, *lengths, *tables;
    const float *q, *bias;
    float *out, scale;
    int causal;
    long tokens, sequences, group, q_stride, table_width, table_stride, window, reach;
} Attention;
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

typedef struct { Kernel *pack, *embed, *linear; } MatrixKernels;
extern const MatrixKernels avx512_quantized;

typedef struct {
    const char *name;
    long lanes;
    bool winograd;
    MatrixKernels floats;
    const MatrixKernels *quantized;
    Kernel *take, *combine, *norm, *write_kv, *attention, *log_normalizer, *truncate, *draw, *top;
} Variant;
extern bool processor_has_vnni, processor_has_avx_vnni;  // with AVX-512, and with AVX2
extern const Variant zen4_variant, avx512_variant, avx2_variant, baseline_variant;

// The pool serves one caller at a time, between `pool_enter` and `pool_leave`.
typedef void Task(const void *context, long index);
void pool_enter(int threads);
void pool_leave(void);
void parallel_for(long count, Task *task, const void *context);
