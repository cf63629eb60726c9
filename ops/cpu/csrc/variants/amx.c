// Products in bfloat16 for Intel's processors with AMX.
#include "../kernels.h"

#ifdef COMPILER_KNOWS_BFLOAT16
#define FLOATS amx_floats
#define TARGET "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,amx-tile,amx-bf16"
#define LANES 16
#define REGISTERS 32
#define INNER_PRODUCT "../floats/amx.h"
#include "variant.h"
#endif
