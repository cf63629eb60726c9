// Products of many rows with quantised matrices, for Arm's processors that multiply small matrices of bytes.
#include "../kernels.h"

#ifdef COMPILER_KNOWS_ARM_EXTENSIONS
#define QUANTIZED i8mm_quantized
#define TARGET ARM_EXTENSION("i8mm")
#define LANES 4
#define REGISTERS 32
#define DOTPROD
#define I8MM
#include "variant.h"
#endif
