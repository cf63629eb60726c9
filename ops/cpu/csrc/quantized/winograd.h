// Winograd's inner product for codes of 4 bits, which keeps Zen 5's adders busy beside its multipliers. As in
// floats/winograd.h, two products cost one multiplication and two additions:
//
//     x0 w0 + x1 w1 = (x0 + w1 + 128)(x1 + w0) - (x0 + 128) x1 - (w1 + 128) w0
//
// Levels lie from -8 to 7 and steps from -120 to 120, so the first factor fits an unsigned byte and the second a signed
// one. The sums are exact, so a row has the same bits with or without this. Of each four quads the first two are
// paired. Only strips do it, since they find the outputs' terms once for many rows.
enum { SPAN_QUADS = 8 };

INLINE bool is_paired(Encoding encoding) { return encoding == U4; }
INLINE Ints add_bytes(Ints a, Ints b) { return (Ints)((Bytes)a + (Bytes)b); }

// What multiplies each step of four quads in the row's term: 0, x0 + 128, and then what centres the other two's levels.
INLINE Ints paired_factors(Ints steps) {
    Ints quad = lane_numbers() / 4, firsts = ((Ints)swap_lanes((Floats)steps, 4) + 128) & 0xFF;
    return ((quad == 1) & firsts) | ((quad > 1) & centre_of(U4));
}

// Turns the codes of the paired quads into w0 and w1 + 128, and finds the outputs' terms.
INLINE void pair_levels(Ints levels[SPAN_QUADS][2], Ints terms[2]) {
    UNROLLED for (int half = 0; half < 2; half++) {
        Ints term = {0};
        UNROLLED for (int quad = 0; quad < SPAN_QUADS; quad += 4) {
            levels[quad][half] = (Ints)((Bytes)levels[quad][half] - 8);
            levels[quad + 1][half] = (Ints)((Bytes)levels[quad + 1][half] + 120);
            term = dot_wide_quads(levels[quad + 1][half], levels[quad][half], term, true);
        }
        terms[half] = term;
    }
}

// As `span_sums`, from what `pair_levels` made.
INLINE void paired_sums(const char *x, long stride, int rows, const char *levels, Floats out[][2]) {
    const Unpacked *span = (const Unpacked *)(levels - offsetof(Unpacked, levels));
    Ints sums[TILE_LIMIT][2];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int half = 0; half < 2; half++)
            sums[r][half] = broadcast(x + r * stride + offsetof(Rounded, start)) - span->terms[half];
    x += offsetof(Rounded, steps);
    UNROLLED for (int quad = 0; quad < SPAN_QUADS; quad += 2)
        UNROLLED for (int r = 0; r < rows; r++) {
            Ints x0 = broadcast(x + r * stride + 4 * quad), x1 = broadcast(x + r * stride + 4 * quad + 4);
            UNROLLED for (int half = 0; half < 2; half++) {
                Ints w0 = span->levels[quad][half], w1 = span->levels[quad + 1][half], *sum = &sums[r][half];
                if (quad % 4 == 0) *sum = dot_wide_quads(add_bytes(x0, w1), add_bytes(x1, w0), *sum, true);
                else *sum = dot_wide_quads(w1, x1, dot_wide_quads(w0, x0, *sum, true), true);
            }
        }
    UNROLLED for (int r = 0; r < rows; r++) out[r][0] = to_floats(sums[r][0]), out[r][1] = to_floats(sums[r][1]);
}
