// The kernels for what every processor of an architecture has: SSE2 on x86-64, NEON on Arm.
#define VARIANT baseline_variant
#define FLOATS baseline_floats
#define NAME "baseline"
#define LANES 4
#ifdef __x86_64__
#define REGISTERS 16
#else
#define REGISTERS 32
#endif
#include "variant.h"
