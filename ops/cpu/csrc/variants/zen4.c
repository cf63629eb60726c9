// The kernels for AMD's processors with AVX-512, whose adders can work beside their multipliers (see winograd.h).
#ifdef __x86_64__
#define VARIANT zen4_variant
#define QUANTIZED avx512_quantized
#define NAME "zen4"
#define TARGET "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl"
#define LANES 16
#define REGISTERS 32
#define WINOGRAD 1
#include "variant.h"
#endif
