// Products for AMD's processors with AVX-512, whose adders can work beside their multipliers.
#ifdef __x86_64__
#define FLOATS zen4_floats
#define TARGET "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl"
#define LANES 16
#define REGISTERS 32
#define INNER_PRODUCT "../floats/winograd.h"
#include "variant.h"
#endif
