// Products of small integers. Each 32-bit lane belongs to one output, and holds four bytes or two int16.
//
// widen_int8: 2 * LANES signed bytes to int16.      widen_bytes: LANES bytes to floats.
// look_up: each byte, below 16, to its entry in a table.
// dot_pairs: c plus the two products of int16 in each lane.
// dot_wide_quads: c plus the four products of a's bytes, from 0 to 127, and b's signed bytes in each lane.
// dot_quads: the same, and faster without VNNI, but the lane is two sums of int16, each of two products. They may wrap
// around on the way; `quad_total` then adds the two.
typedef int16_t Pairs __attribute__((vector_size(4 * LANES)));
typedef uint16_t UnsignedPairs __attribute__((vector_size(4 * LANES)));
typedef uint8_t Bytes __attribute__((vector_size(4 * LANES)));

INLINE Ints broadcast(const void *from) { int32_t lane; memcpy(&lane, from, sizeof lane); return lane + (Ints){0}; }
INLINE Ints add_pairs(Ints a, Ints b) { return (Ints)((UnsignedPairs)a + (UnsignedPairs)b); }

#if LANES == 16
#ifdef ZEN5
#define HAS_VNNI true
#else
#define HAS_VNNI processor_has_vnni
#endif
INLINE Ints widen_int8(const void *from) { return (Ints)_mm512_cvtepi8_epi16(_mm256_loadu_si256(from)); }
INLINE Floats widen_bytes(const void *from) { return to_floats((Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(from))); }
INLINE Ints look_up(const void *table, Ints v) {
    return (Ints)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table)), (__m512i)v);
}
INLINE Ints multiply_pairs(Ints a, Ints b) { return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
INLINE Ints multiply_quads(Ints a, Ints b) { return (Ints)_mm512_maddubs_epi16((__m512i)a, (__m512i)b); }
#define WITH_VNNI(instruction, a, b, c) __asm__(instruction " %2, %1, %0" : "+v"(c) : "v"(a), "v"(b))
#elif LANES == 8
INLINE Ints widen_int8(const void *from) { return (Ints)_mm256_cvtepi8_epi16(_mm_loadu_si128(from)); }
INLINE Floats widen_bytes(const void *from) { return to_floats((Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from))); }
INLINE Ints look_up(const void *table, Ints v) {
    return (Ints)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table)), (__m256i)v);
}
INLINE Ints multiply_pairs(Ints a, Ints b) { return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
INLINE Ints multiply_quads(Ints a, Ints b) { return (Ints)_mm256_maddubs_epi16((__m256i)a, (__m256i)b); }
#if __GNUC__ >= 12 || __clang_major__ >= 12  // older ones come with assemblers that lack AVX-VNNI
#define HAS_VNNI processor_has_avx_vnni
#define WITH_VNNI(instruction, a, b, c) __asm__("%{vex%} " instruction " %2, %1, %0" : "+x"(c) : "x"(a), "x"(b))
#endif
#elif defined(__aarch64__)
INLINE Ints widen_int8(const void *from) { return (Ints)vmovl_s8(vld1_s8(from)); }
INLINE Floats widen_bytes(const void *from) { return to_floats(vmovl_s16((int16x4_t)extend_bytes(from))); }
INLINE Ints look_up(const void *table, Ints v) { return (Ints)vqtbl1q_u8(vld1q_u8(table), (Bytes)v); }
INLINE Ints multiply_pairs(Ints a, Ints b) {
    int32x4_t low = vmull_s16(vget_low_s16((Pairs)a), vget_low_s16((Pairs)b));
    return vpaddq_s32(low, vmull_high_s16((Pairs)a, (Pairs)b));
}
INLINE Ints multiply_quads(Ints a, Ints b) {
    int16x8_t low = vmull_s8(vget_low_s8((int8x16_t)a), vget_low_s8((int8x16_t)b));
    return (Ints)vpaddq_s16(low, vmull_high_s8((int8x16_t)a, (int8x16_t)b));
}
#else
INLINE Ints widen_int8(const void *from) {
    int8_t __attribute__((vector_size(2 * LANES))) bytes;
    memcpy(&bytes, from, sizeof bytes);
    return (Ints)__builtin_convertvector(bytes, Pairs);
}
INLINE Floats widen_bytes(const void *from) {
    int8_t __attribute__((vector_size(LANES))) bytes;
    memcpy(&bytes, from, sizeof bytes);
    return __builtin_convertvector(bytes, Floats);
}
static Ints look_up(const void *table, Ints v) {
    Bytes entries = (Bytes)v;
    for (int i = 0; i < 4 * LANES; i++) entries[i] = ((const uint8_t *)table)[entries[i]];
    return (Ints)entries;
}
INLINE Ints multiply_pairs(Ints a, Ints b) {
#ifdef __x86_64__
    return (Ints)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
    return ((Ints)((Bits)a << 16) >> 16) * ((Ints)((Bits)b << 16) >> 16) + (a >> 16) * (b >> 16);
#endif
}
INLINE Ints multiply_quads(Ints a, Ints b) {
    UnsignedPairs codes = (UnsignedPairs)a;
    return (Ints)((Pairs)(codes & 255) * ((Pairs)((UnsignedPairs)b << 8) >> 8) + (Pairs)(codes >> 8) * ((Pairs)b >> 8));
}
#endif

// The low `size` bytes of each lane, side by side.
INLINE void store_narrowed(void *to, Ints v, long size) {
#if LANES == 16  // compilers do this one lane at a time
    if (size == 2) _mm256_storeu_si256(to, _mm512_cvtepi32_epi16((__m512i)v));
    else _mm_storeu_si128(to, _mm512_cvtepi32_epi8((__m512i)v));
#elif LANES == 8
    v &= size == 2 ? 0xFFFF : 0xFF;
    __m128i halves = _mm_packus_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
    if (size == 2) _mm_storeu_si128(to, halves);
    else _mm_storel_epi64(to, _mm_packus_epi16(halves, halves));
#else
    typedef uint8_t Narrow __attribute__((vector_size(LANES)));
    Halves halves = __builtin_convertvector(v, Halves);
    Narrow bytes = __builtin_convertvector(v, Narrow);
    memcpy(to, size == 2 ? (void *)&halves : (void *)&bytes, size * LANES);
#endif
}

#ifdef DOTPROD
enum { MULTIPLIES_ONLY_BYTES = true };  // see quantized/neon.h
#else
enum { MULTIPLIES_ONLY_BYTES = false };
#endif

#ifndef HAS_VNNI
#define HAS_VNNI false
#define WITH_VNNI(instruction, a, b, c)
#endif

INLINE Ints dot_pairs(Ints a, Ints b, Ints c, bool vnni) {
    if (vnni) { WITH_VNNI("vpdpwssd", a, b, c); }
    else c += multiply_pairs(a, b);
    IN_ORDER(c);
    return c;
}

INLINE Ints dot_quads(Ints a, Ints b, Ints c) {
    c = add_pairs(c, multiply_quads(a, b));
    IN_ORDER(c);
    return c;
}

INLINE Ints quad_total(Ints sums) { return multiply_pairs(sums, 0x10001 + (Ints){0}); }

INLINE Ints dot_wide_quads(Ints a, Ints b, Ints c, bool vnni) {
    if (vnni) { WITH_VNNI("vpdpbusd", a, b, c); }
    else c += quad_total(multiply_quads(a, b));
    IN_ORDER(c);
    return c;
}
