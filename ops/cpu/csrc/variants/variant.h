// Compiles the kernels for the instruction set that the including file describes. That file names what it wants: the
// products with FLOATS, those with QUANTIZED matrices, PAIRED_ATTENTION, or a whole VARIANT. processor.h completes the
// partial ones.
//
// A row's bits never depend on its batch, because each result is summed by one thread, in one lane, in one order.
// Tiles only decide which sums advance together. The compiler must not fuse arithmetic (-ffp-contract=off).
#define PRAGMA_TEXT(...) _Pragma(#__VA_ARGS__)
#define PRAGMA(...) PRAGMA_TEXT(__VA_ARGS__)
#if defined(TARGET) && !defined(__clang__)
PRAGMA(GCC target(TARGET))  // before the headers, whose functions could not be inlined if CFLAGS gave them a richer one
#endif

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "../kernels.h"

#ifdef VARIANT
#define QUANTIZED quantized
#define QUANTIZED_LINKAGE static
#else
#define QUANTIZED_LINKAGE
#endif
#ifndef PREFETCHES_TO_L1
#define PREFETCHES_TO_L1 false
#endif
#ifndef INNER_PRODUCT
#define INNER_PRODUCT "../floats/direct.h"
#endif

#if defined(TARGET) && defined(__clang__)
PRAGMA(clang attribute push(__attribute__((target(TARGET))), apply_to = function))
#endif

#include "vector.h"

#include "../operations/activations.h"
#include "../operations/product.h"

#ifdef FLOATS
#include "../floats/panel.h"
#include INNER_PRODUCT

#include "../floats/linear.h"
#include "../floats/pack.h"

const FloatKernels FLOATS = {{pack, embed, plan_floats, arrange_tile, multiply_panels}, panel_bytes, ROUNDS_INPUTS};
#endif

#if defined(VARIANT) || defined(PAIRED_ATTENTION)
#include "../attention/queries.h"
#include "../attention/spans.h"
#ifdef PAIRED_ATTENTION
#include "../attention/pairs.h"
#else
#include "../attention/floats.h"
#endif

#include "../attention/paged.h"
#endif

#ifdef PAIRED_ATTENTION
const char *PAIRED_ATTENTION(const void *arguments) {
    const Attention *op = arguments;
    return (can_attend_in_pairs(&op->cache) ? attention : avx512_variant.attention)(op);
}
#endif

#ifdef VARIANT
#include "../operations/experts.h"
#include "../operations/low_rank.h"
#include "../operations/recurrent.h"
#include "../operations/rows.h"
#include "../operations/sampling.h"
#include "../operations/sparse.h"
#endif

#ifdef QUANTIZED
#include "integers.h"

#include "../quantized/codes.h"

#include "../quantized/codebooks.h"
#include "../quantized/spans.h"

#include "../quantized/rounding.h"

#include "../quantized/linear.h"
#include "../quantized/pack.h"

QUANTIZED_LINKAGE const MatrixKernels QUANTIZED = {
    pack_codes, embed_quantized, plan_quantized, round_tile, multiply_quantized,
};
#endif

#ifdef VARIANT
const Variant VARIANT = {
    NAME, LANES, &FLOATS, &quantized,
    take, combine, place, norm, rotate_queries, write_kv, attention, route, weighted_sum, convolve, scan,
    copy_blocks, reduce, add_low_rank, log_normalizer, truncate_logits, draw, top,
    write_index_keys, choose_keys, sparse_attention,
};
#endif

#if defined(TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif
