// Winograd's inner product (1968), for processors whose adders would idle while their multipliers are busy:
//
//     x0 w0 + x1 w1 = (x0 + w1)(x1 + w0) - x0 x1 - w0 w1
//
// The sum of x0 x1 belongs to the row and that of w0 w1 to the output, so two products cost one multiplication and
// two additions. With a plain product after each pair, all four units are busy. Every other pair is taken as
// x0 x1 + w0 w1 - (x0 - w1)(x1 - w0), so that the offsets cancel even if x or w has a mean.
//
// The additions round away the smaller term, so each row of x and of the matrix is first brought to the same
// length, exactly, by a power of two. The error is then that of a plain float32 sum, relative to |x| |w|.
//
// On Zen 3 the 16 registers of AVX2 make a tile too small for this to pay.
//
// A panel's inputs are padded with zeros to whole STEPs, and followed by a Balance for its outputs.

#define BALANCED
#define weight_offset offset_by_input
#ifdef ZEN5
enum { TILE_ROWS = 8, STREAMED_ROWS = 0 };  // the inputs take registers too, and one stream is read fastest
#else
enum { TILE_ROWS = 11, STREAMED_ROWS = TILE_ROWS / STREAMS };
#endif
enum { STEP = 6, ROUNDS_INPUTS = false };

typedef struct { Floats offset[2], unscale[2]; } Balance;

static long panel_bytes(long inputs, Type type) {
    return CEIL_DIV(inputs, STEP) * STEP * PANEL * type_size(type) + sizeof(Balance);
}

// The power of two that brings a row's root mean square near 128, which float16 has room for.
INLINE Floats balancing_scale(Floats squares, long count) {
    Ints exponent = ((Ints)(squares / (float)count) >> 23) - 127;
    return choose((squares > 0) & (squares < INFINITY), (Floats)((127 + 7 - (exponent >> 1)) << 23), splat(1));
}

// A row of zeros must give zeros, and not the rounding of the other side's offset.
INLINE Floats unscale_of(Floats scale, Floats squares) { return choose(squares == 0, splat(0), 1 / scale); }

INLINE void store_weights(char *to, Type type, Floats low, Floats high) {
    if (type == BFLOAT16) return store(to, (Floats)((Bits)low >> 16 | ((Bits)high & 0xFFFF0000)));
    if (type == FLOAT32) return store(to, low), store(to + sizeof low, high);
    _mm256_storeu_si256((void *)to, _mm512_cvtps_ph(low, 0));
    _mm256_storeu_si256((void *)(to + 2 * LANES), _mm512_cvtps_ph(high, 0));
}

INLINE void balance_panel(const Matrix *matrix, char *panel, Type type) {
    long width = PANEL * type_size(type), inputs = CEIL_DIV(matrix->inputs, STEP) * STEP;
    Floats squares[2] = {0}, scale[2], w[2], previous[2] = {0};
    Balance balance = {0};
    for (long i = 0; i < inputs; i++) {
        load_weights(panel + i * width, type, &w[0], &w[1]);
        UNROLLED for (int v = 0; v < 2; v++) squares[v] = mul_add(w[v], w[v], squares[v]);
    }
    UNROLLED for (int v = 0; v < 2; v++) {
        scale[v] = balancing_scale(squares[v], inputs);
        balance.unscale[v] = unscale_of(scale[v], squares[v]);
    }
    for (long i = 0; i < inputs; i++) {
        load_weights(panel + i * width, type, &w[0], &w[1]);
        UNROLLED for (int v = 0; v < 2; v++) {
            w[v] *= scale[v];
            if (i % 3 == 1) balance.offset[v] = mul_add(i % STEP == 1 ? w[v] : -w[v], previous[v], balance.offset[v]);
            previous[v] = w[v];
        }
        store_weights(panel + i * width, type, w[0], w[1]);
    }
    memcpy(panel + inputs * width, &balance, sizeof balance);
}

// A tile's rows of x lie as [steps + 1, rows, STEP], in the order of their use. The last step has a row's offset
// and unscale.
static long arranged_bytes(long inputs) { return (CEIL_DIV(inputs, STEP) + 1) * STEP * sizeof(float); }

static void arrange_row(const float *x, long inputs, void *tile, long row, long rows) {
    static const Floats signs = {1, 0, 0, -1, 0, 0, 1, 0, 0, -1};
    Floats squares = {0}, offset = {0};
    for (long i = 0; i < inputs; i += LANES) {
        Floats v = load_up_to(x + i, inputs - i, 0);
        squares = mul_add(v, v, squares);
    }
    squares = splat(sum_of(squares));
    Floats scale = balancing_scale(squares, inputs);
    float *out = (float *)tile + row * STEP;
    for (long i = 0; i < inputs; i += 2 * STEP) {
        Floats v = load_up_to(x + i, inputs - i, 0) * scale;
        offset = mul_add(v * signs, (Floats)_mm512_alignr_epi32((__m512i)v, (__m512i)v, 1), offset);
        UNROLLED for (int j = 0; j < 2 * STEP; j += STEP) {  // through memory, each step would wait for its own store
            if (i + j >= inputs) break;
            _mm_storeu_ps(out, _mm512_castps512_ps128(v));
            _mm_storel_pi((__m64 *)(out + 4), _mm512_extractf32x4_ps(v, 1));
            v = (Floats)_mm512_alignr_epi32((__m512i)v, (__m512i)v, STEP), out += rows * STEP;
        }
    }
    out[0] = sum_of(offset);
    out[1] = unscale_of(scale, squares)[0];
}

// On Zen 4 an operand that is broadcast from memory is free, but a broadcast of its own takes a unit. On Zen 5 only
// the load counts, of which there are two a cycle for four units, so both halves of a panel must share it.
#ifdef ZEN5
#define WITH_INPUT(instruction, result, vector, scalar) \
    __asm__(instruction " %2, %1, %0" : result : "v"(vector), "v"(splat(scalar)))
#else
#define WITH_INPUT(instruction, result, vector, scalar) \
    __asm__(instruction " %2%{1to16%}, %1, %0" : result : "v"(vector), "m"(scalar))
#endif

// Three inputs: a pair, and a plain product.
INLINE void add_triple(Floats sums[][2], int rows, const float *x, Panels *panels, int p, Type type, bool negative) {
    long width = PANEL * type_size(type);
    const char *weights = panels->weights + p * panels->gap + negative * 3 * width;
    Floats w[3][2];
    prefetch_inputs(panels, 3, width, rows);
    UNROLLED for (int i = 0; i < 3; i++) load_weights(weights + i * width, type, &w[i][0], &w[i][1]);
    UNROLLED for (int r = 0; r < rows; r++, x += STEP)
        UNROLLED for (int v = 0; v < 2; v++) {
            Floats a, b;
            if (negative) {
                WITH_INPUT("vsubps", "=v"(a), w[1][v], x[0]);
                WITH_INPUT("vsubps", "=v"(b), w[0][v], x[1]);
            } else {
                WITH_INPUT("vaddps", "=v"(a), w[1][v], x[0]);
                WITH_INPUT("vaddps", "=v"(b), w[0][v], x[1]);
            }
            WITH_INPUT("vfmadd231ps", "+v"(sums[r][v]), w[2][v], x[2]);
            sums[r][v] = mul_add(negative ? -a : a, b, sums[r][v]);
        }
}

INLINE void float_tile(const float *x, int rows, long inputs, Panels panels, Type type, Floats out[][2]) {
    Floats sums[TILE_LIMIT][2];
    UNROLLED for (int i = 0; i < panels.count * rows; i++) sums[i][0] = sums[i][1] = splat(0);
    for (; inputs > 0; inputs -= STEP, x += rows * STEP, panels.weights += STEP * PANEL * type_size(type))
        UNROLLED for (int p = 0; p < panels.count; p++) {
            add_triple(sums + p * rows, rows, x, &panels, p, type, false);
            add_triple(sums + p * rows, rows, x + 3, &panels, p, type, true);
        }
    UNROLLED for (int i = 0; i < panels.count * rows; i++) {
        Balance balance;
        memcpy(&balance, panels.weights + i / rows * panels.gap, sizeof balance);
        const float *last = x + i % rows * STEP;
        UNROLLED for (int v = 0; v < 2; v++)
            out[i][v] = (sums[i][v] - balance.offset[v] - last[0]) * balance.unscale[v] * last[1];
    }
}

static void multiply_tile(const void *x, long rows, long inputs, Type type, Panels panels, Floats out[][2]) {
    WITH_TYPE_AND_TILE(float_tile(x, R, inputs, panels, T, out))
}
