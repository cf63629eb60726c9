// Rounds rows of x as spans.h describes. What a span needs from all of its lanes is found for LANES spans at once.
enum { LONGEST_SPAN = 64 };

// A step of 16 bits may be split into two signed bytes, of which the first must not pass 127. One to which
// winograd.h adds a level leaves room for that.
INLINE float largest_step(Encoding encoding) {
    if (step_size(encoding) == 2) return MULTIPLIES_ONLY_BYTES ? 127 * 256 : 32767;
    return is_paired(encoding) ? 120 : 127;
}

typedef enum { LARGEST, SUM, INTEGER_SUM, PAIR_SUM } Reduction;

INLINE Floats reduce_two(Floats a, Floats b, Reduction how) {
    if (how == LARGEST) return larger(a, b);
    if (how == SUM) return a + b;
    return (Floats)(how == INTEGER_SUM ? (Ints)a + (Ints)b : add_pairs((Ints)a, (Ints)b));
}

// Lane i of the result stands for all lanes of vectors[i].
INLINE Floats reduce_each(Floats vectors[LANES], Reduction how) {
    UNROLLED for (int distance = LANES / 2; distance; distance /= 2)
        UNROLLED for (int i = 0; i < distance; i++) {
            Ints is_upper = (lane_numbers() & distance) != 0;
            Floats kept = choose(is_upper, vectors[i + distance], vectors[i]);
            Floats given = choose(is_upper, vectors[i], vectors[i + distance]);
            vectors[i] = reduce_two(kept, swap_lanes(given, distance), how);
        }
    return vectors[0];
}

// The scale and the sum of each span.
INLINE void measure_spans(const float *x, long spans, long count, Encoding encoding, Floats *scales, Floats *sums) {
    Floats tops[LANES], totals[LANES];
    for (long s = 0; s < LANES; s++, x += count) {
        Floats top = {0}, total = {0};
        for (long i = 0; i < count && s < spans; i += LANES) {
            top = larger(top, magnitude(load(x + i)));
            total += load(x + i);
        }
        tops[s] = top, totals[s] = total;
    }
    *sums = reduce_each(totals, SUM);
    Floats exact = reduce_each(tops, LARGEST) / largest_step(encoding);
    Floats poison = *sums * 0;  // NaN and infinity must reach the result
    *scales = encoding == FP8 ? splat(FP8_SCALE) : larger(exact, splat(FLT_MIN)) + poison;
}

// Stores a span's steps. Returns what each lane takes from its `start`.
INLINE Ints store_steps(const float *x, long count, float inverse, Encoding encoding, bool paired, char *out) {
    Ints terms = {0};
    for (long i = 0; i < count; i += LANES) {
        Ints steps = (Ints)(load(x + i) * inverse + ROUNDER), factors = unsigned_excess(encoding) + (Ints){0};
        if (step_size(encoding) > level_size(encoding)) {
            store_narrowed(out + i, (steps + 128) >> 8, 1);
            store_narrowed(out + count + i, steps, 1);
        } else store_narrowed(out + i * step_size(encoding), steps, step_size(encoding));
#ifdef ZEN5
        if (paired) factors = paired_factors(steps);
#endif
        terms += multiply_pairs(steps, factors);  // the high half of each factor is zero
    }
    return terms;
}

INLINE Ints find_starts(Floats terms[LANES], Encoding encoding) {
    if (has_wide_sums(encoding, HAS_VNNI)) return -(Ints)reduce_each(terms, INTEGER_SUM);
    Ints is_high = (lane_numbers() & 2) != 0;  // the last two inputs of each quad have the high int16
    for (long s = 0; s < LANES; s++) {
        Bits negated = -(Bits)terms[s];
        terms[s] = choose(is_high, (Floats)(negated << 16), (Floats)(negated & 0xFFFF));
    }
    return (Ints)reduce_each(terms, PAIR_SUM);
}

// Up to LANES spans of `count` inputs, to places `gap` bytes apart.
INLINE void round_spans(const float *x, long spans, long count, Encoding encoding, bool paired, char *out, long gap) {
    Floats scales, sums, terms[LANES];
    measure_spans(x, spans, count, encoding, &scales, &sums);
    Floats inverses = 1 / scales;
    for (long s = 0; s < LANES; s++) {
        terms[s] = splat(0);
        if (s >= spans) continue;
        char *steps = out + s * gap + offsetof(Rounded, steps);
        if (encoding == FP8) memcpy(steps, x + s * count, count * sizeof(float));
        else terms[s] = (Floats)store_steps(x + s * count, count, inverses[s], encoding, paired, steps);
    }
    Ints starts = find_starts(terms, encoding);
    for (long s = 0; s < spans; s++) *(Rounded *)(out + s * gap) = (Rounded){scales[s], sums[s], starts[s]};
}

// Rounds one row of x into its place in a tile of `rows`. It is `paired` if it is for winograd.h.
static void round_row(const Matrix *matrix, const float *x, bool paired, char *out, long row, long rows) {
    const Format *format = &matrix->format;
    long count = format->span, stride = rounded_bytes(format, format->encoding), all = format->groups * format->spans;
    for (long span = 0; span < all; span += LANES) {
        long spans = MIN(all - span, LANES), first = span * count;
        float gathered[LANES * LONGEST_SPAN];
        bool plain = !format->order && first + spans * count <= matrix->inputs;
        for (long i = 0; i < spans * count && !plain; i++) {
            unsigned long input = format->order ? format->order[first + i] : first + i;
            gathered[i] = input < (unsigned long)matrix->inputs ? x[input] : 0;
        }
        const float *from = plain ? x + first : gathered;
        round_spans(from, spans, count, format->encoding, paired, out + (span * rows + row) * stride, rows * stride);
    }
}
