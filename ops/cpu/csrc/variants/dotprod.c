// Products with quantised matrices for Arm's processors with the dot product of bytes.
#include "../kernels.h"

#ifdef COMPILER_KNOWS_ARM_EXTENSIONS
#define QUANTIZED dotprod_quantized
#define TARGET ARM_EXTENSION("dotprod")
#define LANES 4
#define REGISTERS 32
#define DOTPROD
#include "variant.h"
#endif
