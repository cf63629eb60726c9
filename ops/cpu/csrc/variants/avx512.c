// The kernels for AVX-512: 32 registers of 16 floats.
#ifdef __x86_64__
#define VARIANT avx512_variant
#define FLOATS avx512_floats
#define NAME "avx512"
#define TARGET "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl"
#define LANES 16
#define REGISTERS 32
#include "variant.h"
#endif
