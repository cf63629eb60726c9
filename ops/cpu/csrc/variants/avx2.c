// The kernels for AVX2: 16 registers of 8 floats.
#ifdef __x86_64__
#define VARIANT avx2_variant
#define FLOATS avx2_floats
#define NAME "avx2"
#define TARGET "avx2,fma,f16c"
#define LANES 8
#define REGISTERS 16
#include "variant.h"
#endif
