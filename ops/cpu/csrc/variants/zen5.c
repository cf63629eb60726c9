// Products for AMD's processors from Zen 5 on, whose four vector units have the full 512 bits.
#ifdef __x86_64__
#define FLOATS zen5_floats
#define QUANTIZED zen5_quantized
#define TARGET "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl"
#define LANES 16
#define REGISTERS 32
#define INNER_PRODUCT "../floats/winograd.h"
#define PREFETCHES_TO_L1 true
#define ZEN5
#include "variant.h"
#endif
