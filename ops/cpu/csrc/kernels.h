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
    GROUP = 64,  // inputs that share an int8 scale, as in ops/quantization.py
    STEP = 6,    // inputs in a turn of winograd.h's loop
};

typedef enum { FLOAT32, BFLOAT16, FLOAT16, INT8, INT32, INT64, TYPE_COUNT } Type;
typedef enum { IDENTITY, SILU, GELU, GELU_TANH, RELU, ACTIVATION_COUNT } Activation;

static inline long type_size(Type type) {
    return type == INT64 ? 8 : type == INT8 ? 1 : type == FLOAT32 || type == INT32 ? 4 : 2;
}

static inline bool all_below(const int32_t *indices, long count, long limit) {
    for (long i = 0; i < count; i++)
        if (indices[i] < 0 || indices[i] >= limit) return false;
    return true;
}

// A packed matrix is a list of panels. A panel holds two vectors' worth of outputs for each input in turn.
typedef struct {
    char *data;
    Type type;
    int gated;  // a panel is then one vector of gates and the vector that they multiply
    long panels, panel_bytes, inputs, outputs;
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
typedef struct { Matrix matrix; const char *source; const float *scales; long row_stride, column_stride; } Pack;
typedef struct { Matrix matrix; const int32_t *ids; float *out, scale; long tokens; } Embed;
typedef struct { const float *x; const int32_t *rows; float *out; long tokens, available, width; } Take;
typedef struct { Matrix matrix; const float *x, *bias; float *out; long tokens, stride; int activation; } Linear;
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

typedef struct {
    const char *name;
    long lanes;
    bool winograd;
    Kernel *pack, *embed, *take, *linear, *norm, *write_kv, *attention, *log_normalizer, *truncate, *draw, *top;
} Variant;
extern const Variant zen4_variant, avx512_variant, avx2_variant, baseline_variant;

// The pool serves one caller at a time, between `pool_enter` and `pool_leave`.
typedef void Task(const void *context, long index);
void pool_enter(int threads);
void pool_leave(void);
void parallel_for(long count, Task *task, const void *context);
