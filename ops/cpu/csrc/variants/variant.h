// Compiles every kernel for the instruction set that the including file describes.
//
// A row's bits never depend on its batch, because each result is summed by one thread, in one lane, in one order.
// Tiles only decide which sums advance together. The compiler must not fuse arithmetic (-ffp-contract=off).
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

#ifndef WINOGRAD
#define WINOGRAD 0
#endif

#define PRAGMA_TEXT(...) _Pragma(#__VA_ARGS__)
#define PRAGMA(...) PRAGMA_TEXT(__VA_ARGS__)
#if defined(TARGET) && defined(__clang__)
PRAGMA(clang attribute push(__attribute__((target(TARGET))), apply_to = function))
#elif defined(TARGET)
PRAGMA(GCC target(TARGET))
#endif

#include "vector.h"

#include "../operations/product.h"

#include "../operations/attention.h"
#include "../operations/experts.h"
#include "../operations/low_rank.h"
#include "../operations/recurrent.h"
#include "../operations/rows.h"
#include "../operations/sampling.h"

#include "../floats/panel.h"
#if WINOGRAD
#include "../floats/winograd.h"
#else
#include "../floats/direct.h"
#endif
#include "../floats/linear.h"
#include "../floats/pack.h"

#if !WINOGRAD  // that variant shares the quantised kernels of plain AVX-512
#include "integers.h"

#include "../quantized/codes.h"
#include "../quantized/spans.h"

#include "../quantized/linear.h"
#include "../quantized/pack.h"

const MatrixKernels QUANTIZED = {pack_codes, embed_quantized, plan_quantized, round_tile, multiply_quantized};
#endif

#if defined(TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif

const Variant VARIANT = {
    NAME, LANES, WINOGRAD, {pack, embed, plan_floats, arrange_tile, multiply_panels}, &QUANTIZED,
    take, combine, place, norm, rotate_queries, write_kv, attention, route, weighted_sum, convolve, scan,
    reduce, add_low_rank, log_normalizer, truncate_logits, draw, top,
};
