// Products and attention in bfloat16 for AMD's processors with AVX-512.
#include "../kernels.h"

#ifdef COMPILER_KNOWS_BFLOAT16
#define FLOATS zen4_bfloat16_floats
#define PAIRED_ATTENTION zen4_bfloat16_attention
#define TARGET "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16"
#define LANES 16
#define REGISTERS 32
#define PREFETCHES_TO_L1 true
#define INNER_PRODUCT "../floats/pairs.h"
#include "variant.h"
#endif
