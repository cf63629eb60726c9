// The arithmetic of one span, which both paths of linear.h share, so that a row has the same bits in either.
//
// Each span of a row of x is rounded to integers with a scale of its own: to 16 bits for int8 and nl4, and to 8 bits
// for other codes. The span's sum is then an exact integer. fp8 takes x as it is. A weight's offset multiplies
// the plain sum of the span's inputs.

// One span of one row of x. A tile's lie as [spans, rows].
typedef struct {
    float scale, sum;
    int32_t start;  // what the products are added to, in order to centre the levels
    char steps[];
} Rounded;

// One span of a panel.
typedef struct {
    Affine affine;
#ifdef ZEN5
    Ints terms[2];  // see winograd.h
#endif
    Ints levels[][2];
} Unpacked;

INLINE long rounded_bytes(const Format *format, Encoding encoding) {
    return sizeof(Rounded) + span_inputs(format, encoding) * step_size(encoding);
}
INLINE long lanes_in_span(const Format *format, Encoding encoding) {
    return span_inputs(format, encoding) * level_size(encoding) / 4;
}
INLINE long unpacked_bytes(const Format *format, Encoding encoding) {
    return sizeof(Unpacked) + lanes_in_span(format, encoding) * 2 * VECTOR;
}

#ifdef DOTPROD
#include "neon.h"
#endif
#ifdef ZEN5
#include "winograd.h"
#else
INLINE bool is_paired(Encoding encoding) { return false; }
#endif

// The products of one span, before any scale. `from` is its codes, or its levels if they are `unpacked`.
INLINE void span_sums(const Format *format, Encoding encoding, bool unpacked, bool vnni, const char *x, int rows,
                      const char *from, Floats out[][2]) {
#ifdef DOTPROD
    if (encoding != FP8) return byte_sums(format, encoding, unpacked, x, rows, from, out);
#endif
#ifdef ZEN5
    if (unpacked && is_paired(encoding)) return paired_sums(x, rounded_bytes(format, encoding), rows, from, out);
#endif
    long turn = has_short_spans(encoding) ? 4 : 8;  // lanes' worth in a turn of the loop
    long size = step_size(encoding), count = lanes_in_span(format, encoding), stride = rounded_bytes(format, encoding);
    bool wide = has_wide_sums(encoding, vnni);
    Ints sums[TILE_LIMIT][2];
    UNROLLED for (int r = 0; r < rows; r++)
        sums[r][0] = sums[r][1] = size == 1 ? broadcast(x + r * stride + offsetof(Rounded, start)) : (Ints){0};
    x += offsetof(Rounded, steps);
    for (const char *end = x + 4 * count; x < end; x += 4 * turn) {
        UNROLLED for (int i = 0; i < turn; i++) {
            Ints levels[2];
            const Ints *ready = (const Ints *)from + 2 * i;
            if (unpacked) levels[0] = ready[0], levels[1] = ready[1];
            else load_levels(format, from, encoding, i, levels);
            UNROLLED for (int r = 0; r < rows; r++) {
                Ints inputs = broadcast(x + r * stride + 4 * i);
                UNROLLED for (int half = 0; half < 2; half++) {
                    Ints *sum = &sums[r][half];
                    if (size == 1 && wide) *sum = dot_wide_quads(levels[half], inputs, *sum, vnni);
                    else if (size == 1) *sum = dot_quads(levels[half], inputs, *sum);
                    else if (size == 2) *sum = dot_pairs(levels[half], inputs, *sum, vnni);
                    else *sum = (Ints)mul_add((Floats)levels[half], (Floats)inputs, (Floats)*sum);
                }
            }
        }
        if (size == 1) break;
        from += unpacked ? turn * 2 * VECTOR : turn * 4 / size * code_bits(encoding) * PANEL / 8;
    }
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int half = 0; half < 2; half++) {
            Ints sum = size == 1 && !wide ? quad_total(sums[r][half]) : sums[r][half];
            out[r][half] = size == 4 ? (Floats)sum : to_floats(sum);
        }
}

INLINE void add_span(Floats sums[][2], const Affine *affine, bool offsets, const char *x, long stride, int rows,
                     Floats totals[][2]) {
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int half = 0; half < 2; half++) {
            Floats scale = affine->scale[half] * ((const Rounded *)(x + r * stride))->scale;
            sums[r][half] = mul_add(sums[r][half], scale, totals[r][half]);
        }
    if (offsets)
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int half = 0; half < 2; half++) {
                Floats inputs = splat(((const Rounded *)(x + r * stride))->sum);
                sums[r][half] = mul_add(affine->offset[half], inputs, sums[r][half]);
            }
    UNROLLED for (int r = 0; r < rows; r++) totals[r][0] = sums[r][0], totals[r][1] = sums[r][1];
}
