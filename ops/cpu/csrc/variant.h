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

#include "kernels.h"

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

#include "panel.h"
#if WINOGRAD
#include "winograd.h"
#else
#include "direct.h"
#endif

#include "attention.h"
#include "linear.h"
#include "pack.h"
#include "rows.h"
#include "sampling.h"

#if defined(TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif

const Variant VARIANT = {
    NAME, LANES, WINOGRAD,
    pack, embed, take, linear, norm, write_kv, attention, log_normalizer, truncate_logits, draw, top,
};
