// Vectors of LANES floats. Only this folder, floats/, attention/pairs.h and quantized/neon.h know the instruction set.
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));  // comparisons give these: -1 where true
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

INLINE Floats load(const void *from) { Floats v; memcpy(&v, from, sizeof v); return v; }
INLINE void store(void *to, Floats v) { memcpy(to, &v, sizeof v); }
INLINE Floats splat(float x) { return x - (Floats){0}; }
INLINE Floats to_floats(Ints v) { return __builtin_convertvector(v, Floats); }
INLINE Floats choose(Ints mask, Floats yes, Floats no) { return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no)); }
INLINE Floats magnitude(Floats v) { return (Floats)((Bits)v & 0x7FFFFFFF); }

// A line that will be read soon. Zen 5 keeps more of them in flight if they go all the way to L1. Elsewhere, L2.
INLINE void prefetch(const void *line) { __builtin_prefetch(line, 0, PREFETCHES_TO_L1 ? 3 : 2); }

INLINE Ints lane_numbers(void) {
    static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (Ints)load(numbers);
}

INLINE Floats widen_bfloat16(const void *from) {
#if LANES == 16  // GCC would widen each half apart
    return (Floats)((Bits)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)) << 16);
#elif LANES == 8
    return (Floats)((Bits)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)) << 16);
#elif defined(__aarch64__)
    return (Floats)vshll_n_u16(vreinterpret_u16_u8(vld1_u8(from)), 16);
#else
    Halves halves;
    memcpy(&halves, from, sizeof halves);
    return (Floats)(__builtin_convertvector(halves, Bits) << 16);
#endif
}

// mul_add: a * b + c.  larger: b if either is NaN.
#if LANES == 16
INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE bool any(Ints mask) { return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask); }
INLINE Floats widen_float16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
#elif LANES == 8
INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE bool any(Ints mask) { return _mm256_movemask_ps((Floats)mask); }
INLINE Floats widen_float16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
#elif defined(__aarch64__)
INLINE Floats mul_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats larger(Floats a, Floats b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
INLINE bool any(Ints mask) { return vmaxvq_u32((Bits)mask); }
INLINE Floats widen_float16(const void *from) { return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from))); }

// The low or the high halves of two vectors, side by side.
INLINE Ints join_halves(Ints a, Ints b, bool high) {
    if (high) return (Ints)vzip2q_s64((int64x2_t)a, (int64x2_t)b);
    return (Ints)vzip1q_s64((int64x2_t)a, (int64x2_t)b);
}
#else
INLINE Floats mul_add(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats larger(Floats a, Floats b) { return choose(a > b, a, b); }
INLINE bool any(Ints mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }
INLINE Floats widen_float16(const void *from) {
    Bits high = (Bits)widen_bfloat16(from);
    Floats size = (Floats)((high & 0x7FFF0000) >> 3) * 0x1p112f;  // rebiases the exponent, of subnormals too
    return (Floats)((Bits)size | (high & 0x80000000) | ((Bits)(size >= 65536.0f) & 0x7F800000));
}
#endif

// The ragged end of a row: `count` floats, if that is fewer than a vector.
INLINE Floats load_up_to(const float *from, long count, float filler) {
    if (count >= LANES) return load(from);
#if LANES == 16
    return _mm512_mask_loadu_ps(splat(filler), (1 << MAX(count, 0)) - 1, from);
#else
    Floats v = splat(filler);
    for (long i = 0; i < count; i++) v[i] = from[i];
    return v;
#endif
}

INLINE void store_up_to(float *to, long count, Floats v) {
    if (count >= LANES) store(to, v);
    else for (long i = 0; i < count; i++) to[i] = v[i];
}

// Lane i takes the value of lane i ^ distance.
INLINE Floats swap_lanes(Floats v, int distance) {
#ifdef __clang__
    Floats swapped;
    UNROLLED for (int i = 0; i < LANES; i++) swapped[i] = v[i ^ distance];
    return swapped;
#else
    return __builtin_shuffle(v, lane_numbers() ^ distance);
#endif
}

INLINE float sum_of(Floats v) {
    UNROLLED for (int distance = LANES / 2; distance; distance /= 2) v += swap_lanes(v, distance);
    return v[0];
}

INLINE float max_of(Floats v) {
    UNROLLED for (int distance = LANES / 2; distance; distance /= 2) v = larger(v, swap_lanes(v, distance));
    return v[0];
}

// Keeps the compiler from regrouping chains of operations, which would then wait for one another or for registers.
#ifdef __x86_64__
#define IN_ORDER(sum) __asm__("" : "+v"(sum))
#elif defined(__aarch64__)
#define IN_ORDER(sum) __asm__("" : "+w"(sum))
#else
#define IN_ORDER(sum)
#endif

// Adding this rounds a small float to an integer, which is left in the low bits.
#define ROUNDER 0x1.8p23f

// e^x for x <= 0, within 2 units in the last place. Exactly 1 at 0, and 0 below -87.7; NaN stays NaN.
// Each operation waits for the last, so several vectors advance together.
enum { ABREAST = 4 };
INLINE void exp_negative_in_place(Floats *x, int count) {
    static const float taylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    Floats biased[ABREAST], power[ABREAST];
    UNROLLED for (int v = 0; v < count; v++) {
        x[v] = larger(splat(-88), x[v]);
        biased[v] = mul_add(x[v], splat(1.44269504f), splat(ROUNDER + 127));
        Floats n = biased[v] - (ROUNDER + 127);
        x[v] = mul_add(n, splat(-1.42860677e-6f), mul_add(n, splat(-0.693145752f), x[v]));  // x - n ln 2, in two parts
        power[v] = splat(1.f / 5040);
    }
    UNROLLED for (int i = 0; i < 7; i++)
        UNROLLED for (int v = 0; v < count; v++) {
            power[v] = mul_add(power[v], x[v], splat(taylor[i]));
            IN_ORDER(power[v]);
        }
    UNROLLED for (int v = 0; v < count; v++) x[v] = power[v] * (Floats)((Bits)biased[v] << 23);
}

INLINE Floats exp_negative(Floats x) {
    exp_negative_in_place(&x, 1);
    return x;
}

INLINE Floats widen(const void *from, Type type) {
    return type == FLOAT32 ? load(from) : type == BFLOAT16 ? widen_bfloat16(from) : widen_float16(from);
}

// LANES signed bytes.
INLINE Halves extend_bytes(const void *from) {
#if LANES == 16
    return (Halves)_mm256_cvtepi8_epi16(_mm_loadu_si128(from));
#elif LANES == 8
    return (Halves)_mm_cvtepi8_epi16(_mm_loadl_epi64(from));
#elif defined(__aarch64__)
    uint32_t bytes;
    memcpy(&bytes, from, sizeof bytes);
    return (Halves)vget_low_s16(vmovl_s8(vreinterpret_s8_u32(vdup_n_u32(bytes))));
#else
    const int8_t *bytes = from;
    return (Halves){bytes[0], bytes[1], bytes[2], bytes[3]};
#endif
}

// An E5M2 is the high byte of a float16. An E4M3's bits, one place lower, are those of a float16 256 times smaller.
INLINE Floats widen_float8(const void *from, Type type) {
    if (type == E5M2) {
        Halves halves = extend_bytes(from) << 8;
        return widen_float16(&halves);
    }
    Halves halves = extend_bytes(from) << 7 & 0xBFFF;
    halves |= (halves + 0x80) & 0x4000;  // only NaN, which is all ones, carries into the exponent's top bit
    return widen_float16(&halves) * 256;
}

// To the nearest finite 8-bit float, ties to even. NaN stays NaN.
INLINE uint8_t narrow_to_float8(float x, Type type) {
    if (x != x) return 0x7F;
    int dropped = type == E4M3 ? 20 : 21, bias = type == E4M3 ? 7 : 15;  // bits of the mantissa; the exponent's bias
    float largest = type == E4M3 ? 448 : 57344, least_normal = type == E4M3 ? 0x1p-6f : 0x1p-14f;
    union { float value; uint32_t bits; } in = {x}, size = {MIN(fabsf(x), largest)};
    uint8_t sign = in.bits >> 24 & 0x80;
    if (size.value < least_normal)
        return sign | (uint8_t)(size.value * ((1 << (23 - dropped)) / least_normal) + ROUNDER - ROUNDER);
    uint32_t half = (1 << (dropped - 1)) - 1 + (size.bits >> dropped & 1);
    return sign | (size.bits - ((127 - bias) << 23) + half) >> dropped;
}

// These two go to the nearest, ties to even.
INLINE Halves round_to_bfloat16(Floats x) {
    Bits rounded = (Bits)x + 0x7FFF + ((Bits)x >> 16 & 1);
    return __builtin_convertvector((Bits)choose(x != x, splat(NAN), (Floats)rounded) >> 16, Halves);
}

INLINE uint16_t round_to_float16(float x) {
    union { float value; uint32_t bits; } in = {x}, size = {fabsf(x)};
    if (x != x) return 0x7FFF;
    uint16_t sign = in.bits >> 16 & 0x8000;
    if (size.value >= 65520.0f) return sign | 0x7C00;
    if (size.value < 0x1p-14f) return sign | (uint16_t)(size.value * 0x1p24f + ROUNDER - ROUNDER);
    return sign | (size.bits - (112u << 23) + 0xFFF + (size.bits >> 13 & 1)) >> 13;
}

// Runs `call` with the constant R equal to `rows`, from 1 to `limit`, so that a tile's sums stay in registers.
#define TILE_LIMIT 11
#define ROWS_CASE(n, limit, call) case n: if (n <= limit) { enum { R = n }; call; } break;
#define WITH_ROWS(rows, limit, call)                                                                             \
    switch (rows) {                                                                                              \
        ROWS_CASE(1, limit, call) ROWS_CASE(2, limit, call) ROWS_CASE(3, limit, call) ROWS_CASE(4, limit, call)  \
        ROWS_CASE(5, limit, call) ROWS_CASE(6, limit, call) ROWS_CASE(7, limit, call) ROWS_CASE(8, limit, call)  \
        ROWS_CASE(9, limit, call) ROWS_CASE(10, limit, call) ROWS_CASE(11, limit, call)                          \
    }
