// Products in bfloat16 for Arm's processors.
#include "../kernels.h"

#ifdef COMPILER_KNOWS_ARM_EXTENSIONS
#define FLOATS neon_bfloat16_floats
#define TARGET ARM_EXTENSION("bf16")
#define LANES 4
#define REGISTERS 32
#define INNER_PRODUCT "../floats/bfmmla.h"
#include "variant.h"
#endif
