// Which variants of the kernels this processor can run.
#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif
#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

bool processor_has_vnni, processor_has_avx_vnni;

static Variant variants[8];  // best first
static int variant_count;

#ifdef __x86_64__
// Plain AVX-512, with other products for floats.
static Variant *offer_floats(const char *name, const FloatKernels *floats) {
    Variant *variant = variants + variant_count++;
    *variant = avx512_variant;
    variant->name = name, variant->floats = floats;
    return variant;
}

// Linux lets a process use AMX's registers only once it has asked, since they enlarge its signal frames.
static inline bool may_use_amx(void) {
#ifdef __linux__
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
#else
    return false;
#endif
}

static void offer_x86_variants(void) {
#define HAS __builtin_cpu_supports
    bool amd = __builtin_cpu_is("amd"), avx2 = HAS("avx2") && HAS("fma");  // every such processor has F16C
    bool avx512 = avx2 && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl");
    unsigned eax = 0, edx = 0, unused;  // the extended features
    __get_cpuid_count(7, 0, &unused, &unused, &unused, &edx);
    __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused);
    processor_has_vnni = HAS("avx512vnni");  // Skylake has not
    processor_has_avx_vnni = eax >> 4 & 1;
    bool zen5 = avx512 && amd && processor_has_avx_vnni;  // which Zen 4 lacks
#ifdef COMPILER_KNOWS_BFLOAT16
    bool avx512_bfloat16 = eax >> 5 & 1, amx_bfloat16 = edx >> 22 & 1 && edx >> 24 & 1;
    if (avx512 && amx_bfloat16 && may_use_amx()) offer_floats("amx", &amx_floats);
    if (avx512 && avx512_bfloat16 && amd) {  // on Intel's processors AVX-512 multiplies bfloat16 no faster than float32
        Variant *variant = offer_floats("zen4-bfloat16", &zen4_bfloat16_floats);
        variant->attention = zen4_bfloat16_attention;
        if (zen5) variant->quantized = &zen5_quantized;
    }
#endif
    if (zen5) offer_floats("zen5", &zen5_floats)->quantized = &zen5_quantized;
    if (avx512 && amd) offer_floats("zen4", &zen4_floats);
    if (avx512) variants[variant_count++] = avx512_variant;
    if (avx2) variants[variant_count++] = avx2_variant;
}
#endif

#ifdef COMPILER_KNOWS_ARM_EXTENSIONS
// The extensions that are worth using. Apple's cores have i8mm and bf16 from the M2 on, but multiply no faster with
// the first than with dotprod, and slower with the second than in float32.
typedef struct { bool dotprod, i8mm, bf16; } ArmExtensions;

static ArmExtensions find_arm_extensions(void) {
    ArmExtensions found = {0};
#if defined(__linux__)
    enum { CPUID_BIT = 11, DOTPROD_BIT = 20, I8MM_BIT = 13, BF16_BIT = 14, APPLE = 0x61 };
    unsigned long first = getauxval(AT_HWCAP), second = getauxval(AT_HWCAP2), identity = 0;
    if (first >> CPUID_BIT & 1) __asm__ volatile("mrs %0, midr_el1" : "=r"(identity));
    found.dotprod = first >> DOTPROD_BIT & 1;
    if ((identity >> 24 & 0xFF) != APPLE) {
        found.i8mm = second >> I8MM_BIT & 1;
        found.bf16 = second >> BF16_BIT & 1;
    }
#elif defined(__APPLE__)
    int present = 0;
    size_t size = sizeof present;
    found.dotprod = sysctlbyname("hw.optional.arm.FEAT_DotProd", &present, &size, NULL, 0) == 0 && present;
#endif
    return found;
}

// A variant that differs from plain NEON only in its products.
static void offer_products(const char *name, const FloatKernels *floats, const MatrixKernels *quantized) {
    Variant variant = baseline_variant;
    variant.name = name, variant.floats = floats, variant.quantized = quantized;
    variants[variant_count++] = variant;
}

static void offer_arm_variants(void) {
    ArmExtensions has = find_arm_extensions();
    if (!has.dotprod) return;
    if (has.bf16) offer_products("neon-bfloat16", &neon_bfloat16_floats, has.i8mm ? &i8mm_quantized : &dotprod_quantized);
    if (has.i8mm) offer_products("i8mm", baseline_variant.floats, &i8mm_quantized);
    offer_products("dotprod", baseline_variant.floats, &dotprod_quantized);
}
#endif

static void find_variants(void) {
    variant_count = 0;
#ifdef __x86_64__
    offer_x86_variants();
#elif defined(COMPILER_KNOWS_ARM_EXTENSIONS)
    offer_arm_variants();
#endif
    variants[variant_count++] = baseline_variant;
}
