// How a quantised panel is read: its codes as levels, and its factors as a scale and an offset for each span.
//
// Levels are centred on 0, which keeps a span's sum within int16. Then weight = scale * level + offset.
enum { VECTOR = 4 * LANES, FP8_SCALE = 256 };

// Applies `each` to every encoding that has code of its own. odd4 is read as fp4 is, with another table.
#define EACH_ENCODING(each, ...)                                                                                 \
    each(U2, __VA_ARGS__) each(U3, __VA_ARGS__) each(U4, __VA_ARGS__) each(U5, __VA_ARGS__)                      \
    each(U6, __VA_ARGS__) each(U8, __VA_ARGS__) each(NL4, __VA_ARGS__) each(FP4, __VA_ARGS__)                    \
    each(FP8, __VA_ARGS__) each(NVFP4, __VA_ARGS__) each(CODEBOOK, __VA_ARGS__) each(SHORT_CODEBOOK, __VA_ARGS__)
INLINE Encoding read_as(Encoding encoding) { return encoding == ODD4 ? FP4 : encoding; }

// Runs `call` with the constant E equal to `encoding`.
#define ENCODING_CASE(name, ...) case name: { const Encoding E = name; __VA_ARGS__; } break;
#define WITH_ENCODING(encoding, call) switch (read_as(encoding)) { EACH_ENCODING(ENCODING_CASE, call) default: break; }

// Whether a span's products are summed in int32 from the start. A codebook's levels are too large for int16.
INLINE bool has_wide_sums(Encoding encoding, bool vnni) { return MULTIPLIES_ONLY_BYTES || vnni || has_codebook(encoding); }

// The bytes of an input as it is multiplied, and of the level that it meets: int8, int16 or float.
INLINE long step_size(Encoding encoding) { return encoding == FP8 ? 4 : encoding == U8 || encoding == NL4 ? 2 : 1; }
INLINE long level_size(Encoding encoding) { return MULTIPLIES_ONLY_BYTES && encoding != FP8 ? 1 : step_size(encoding); }
INLINE long span_inputs(const Format *format, Encoding encoding) {
    return encoding == U8 ? format->span : has_short_spans(encoding) ? 16 : 32;
}
INLINE long code_bytes(const Format *format, Encoding encoding) {
    return span_inputs(format, encoding) * code_bits(encoding) * PANEL / 8;
}

// The codes of a span lie as vectors, those of a panel's two halves in turn.
//   4 bits: vector j has the inputs 8j to 8j + 3 in the low halves of a lane's bytes, and the next four in the high.
//   5 and 6 bits: the same, and then one vector of the high bits, those of the first four inputs lowest in each byte.
//   2 bits: one vector, which lies as those high bits do.
//   3 bits: the same, and then [PANEL, 4] nibbles of the high bits. Bit q of nibble i belongs to the input 4q + i.
//   int8: [inputs / n, PANEL, n], centred, where n levels fill a lane.    fp8: [inputs, PANEL].
INLINE Ints load_quad(const Format *format, const char *codes, Encoding encoding, int quad, int half) {
    if (encoding == U2 || encoding == U3) {
        Bits low = (Bits)load(codes + half * VECTOR) >> 2 * quad & 0x03030303;
        if (encoding == U2) return (Ints)low;
        UnsignedPairs nibbles = (UnsignedPairs)widen_int8(codes + 2 * VECTOR + half * PANEL);
        Bits high = (Bits)((nibbles & 15) | nibbles << 4);  // each nibble is now lowest in a byte of its own
        return (Ints)(low | ((quad < 2 ? high << (2 - quad) : high >> (quad - 2)) & 0x04040404));
    }
    Bits low = (Bits)load(codes + (quad / 2 * 2 + half) * VECTOR) >> quad % 2 * 4 & 0x0F0F0F0F;
    if (has_levels(encoding)) return look_up(format->levels, (Ints)low);
    if (encoding == U4) return (Ints)low;
    int extra = code_bits(encoding) - 4, shift = 4 - quad * extra;
    Bits high = (Bits)load(codes + (8 / extra + half) * VECTOR);
    return (Ints)(low | ((shift > 0 ? high << shift : high >> -shift) & (extra == 1 ? 0x10101010 : 0x30303030)));
}

// The levels of the inputs that fill a lane: four bytes, two int16 or one float. `index` counts lanes' worth.
INLINE void load_levels(const Format *format, const char *codes, Encoding encoding, long index, Ints out[2]) {
    UNROLLED for (int half = 0; half < 2; half++)
        if (encoding == FP8) {  // over FP8_SCALE, an E4M3's bits are those of a float16
            UnsignedPairs halves = (UnsignedPairs)widen_int8(codes + index * PANEL) << 7 & 0xBFFF;
            out[half] = (Ints)widen_float16((const char *)&halves + half * PANEL);
        } else if (encoding == U8 && level_size(U8) == 1) out[half] = (Ints)load(codes + (index * 2 + half) * VECTOR);
        else if (encoding == U8) out[half] = widen_int8(codes + (index * 2 + half) * PANEL);
        else if (encoding == NL4 && level_size(NL4) == 2) {  // its quads hold their inputs in the order 0, 2, 1, 3
            UnsignedPairs quad = (UnsignedPairs)load_quad(format, codes, encoding, index / 2, half);
            out[half] = (Ints)((Pairs)(index % 2 ? quad : quad << 8) >> 8);
        } else out[half] = load_quad(format, codes, encoding, index, half);
}

// A group's factors, for each half of a panel.
typedef struct { Floats scale[2], min[2], zero[2]; } Factors;

INLINE bool has_offsets(const Format *format) {
    return format->zero != centre_of(format->encoding) || format->at[ZEROS] >= 0 || format->at[MINS] >= 0;
}

INLINE void load_halves(const char *from, Type type, Floats out[2]) {
    if (__builtin_expect(type == FLOAT16, 1)) out[0] = widen_float16(from), out[1] = widen_float16(from + 2 * LANES);
    else if (type == BFLOAT16) out[0] = widen_bfloat16(from), out[1] = widen_bfloat16(from + 2 * LANES);
    else out[0] = load(from), out[1] = load(from + VECTOR);
}

// What holds for every group that has no mins or no zeros.
INLINE Factors common_factors(const Format *format) {
    Floats zero = splat(format->zero - centre_of(format->encoding));
    return (Factors){.zero = {zero, zero}};
}

INLINE void load_factors(const Format *format, Encoding encoding, bool offsets, const char *group, Factors *out) {
    load_halves(group, format->scale_type, out->scale);
    if (has_codebook(encoding)) out->scale[0] *= format->codebook.unit, out->scale[1] *= format->codebook.unit;
    if (!offsets) return;
    if (format->at[MINS] >= 0) load_halves(group + format->at[MINS], format->scale_type, out->min);
    if (format->at[ZEROS] >= 0)
        UNROLLED for (int half = 0; half < 2; half++)
            out->zero[half] = widen_bytes(group + format->at[ZEROS] + half * LANES);
}

// A group's scale or min, times a span's subscale or submin.
INLINE void refine(const Floats coarse[2], const char *group, long at, long span, Floats out[2]) {
    out[0] = coarse[0], out[1] = coarse[1];
    if (at < 0) return;
    UNROLLED for (int half = 0; half < 2; half++) out[half] *= widen_bytes(group + at + span * PANEL + half * LANES);
}

// A span's scale. The subscales of nvfp4 are E4M3 numbers, and lie as the codes of fp8 do.
INLINE void load_scale(const Format *format, Encoding encoding, const Factors *factors, const char *group, long span,
                       Floats out[2]) {
    if (encoding != NVFP4) return refine(factors->scale, group, format->at[SUBSCALES], span, out);
    Ints subscales[2];
    load_levels(format, group + format->at[SUBSCALES], FP8, span, subscales);
    UNROLLED for (int half = 0; half < 2; half++) out[half] = factors->scale[half] * FP8_SCALE * (Floats)subscales[half];
}

typedef struct { Floats scale[2], offset[2]; } Affine;

INLINE void load_affine(const Format *format, Encoding encoding, bool offsets, const Factors *factors,
                        const char *group, long span, Affine *out) {
    Floats scale[2], min[2];
    load_scale(format, encoding, factors, group, span, scale);
    out->scale[0] = scale[0], out->scale[1] = scale[1];
    if (!offsets) return;
    refine(factors->min, group, format->at[SUBMINS], span, min);
    UNROLLED for (int half = 0; half < 2; half++)
        out->offset[half] = mul_add(-factors->zero[half], scale[half], -min[half]);
}
