// What products with float and quantised matrices share. Each tile of sums ends with the bias, activation and gate.
enum {
    PANEL = 2 * LANES,
    STREAMS = 3,  // few rows wait for memory, which a core reads up to half as fast again from several places at once
    BLOCK_BYTES = 192 << 10,  // the rows of x that stay in L2 while the panels pass
};

INLINE Floats times_sigmoid(Floats x, Floats argument) {
    Floats small = exp_negative(-magnitude(argument));
    return x * choose(argument < 0, small, splat(1)) / (1 + small);
}

// GELU is max(x, 0) less |x| times the normal distribution's tail beyond |x|. The tail is a power of two. The two
// polynomials are minimax fits, to its logarithm up to 6 and to 2^fraction, and leave the result within 1e-7.
// Each operation waits for the last, so several vectors advance together.
enum { GELU_VECTORS = 4 };
INLINE void gelu_in_place(Floats *x, int count) {
    static const float of_logarithm[] = {
        6.46587758e-6f, -3.61701375e-5f, -4.79515072e-4f, 7.47763066e-3f,
        -0.0527530056f, -0.459136236f, -1.15111167f, -1};
    static const float of_power[] = {1.32646515e-3f, 9.67151899e-3f, 0.0555073399f, 0.24022242f, 0.693146977f, 1};
    Floats size[GELU_VECTORS], sum[GELU_VECTORS], fraction[GELU_VECTORS];
    UNROLLED for (int v = 0; v < count; v++) {
        size[v] = -larger(splat(-6), -magnitude(x[v]));
        sum[v] = splat(of_logarithm[0]);
    }
    UNROLLED for (int i = 1; i < 8; i++)
        UNROLLED for (int v = 0; v < count; v++) sum[v] = mul_add(sum[v], size[v], splat(of_logarithm[i]));
    UNROLLED for (int v = 0; v < count; v++) {
        Floats biased = sum[v] + (ROUNDER + 127);
        fraction[v] = sum[v] - (biased - (ROUNDER + 127));
        size[v] *= (Floats)((Bits)biased << 23);
        sum[v] = splat(of_power[0]);
    }
    UNROLLED for (int i = 1; i < 6; i++)
        UNROLLED for (int v = 0; v < count; v++) sum[v] = mul_add(sum[v], fraction[v], splat(of_power[i]));
    UNROLLED for (int v = 0; v < count; v++) x[v] = mul_add(-size[v], sum[v], larger(splat(0), x[v]));
}

INLINE Floats gelu(Floats x) {
    gelu_in_place(&x, 1);
    return x;
}

INLINE Floats hyperbolic_tangent(Floats x) {
    Floats small = exp_negative(-2 * magnitude(x)), square = x * x;
    Floats near_zero = mul_add(mul_add(square, splat(-17.f / 315), splat(2.f / 15)), square, splat(-1.f / 3));
    Floats far = (Floats)((Bits)((1 - small) / (1 + small)) | ((Bits)x & 0x80000000));  // cancels near 0
    return choose(square < 0.02f, mul_add(near_zero * square, x, x), far);
}

INLINE Floats at_most(Floats x, float limit) { return -larger(splat(-limit), -x); }  // NaN stays NaN

static Floats signed_root(Floats x) {
    for (int i = 0; i < LANES; i++)
        if (x[i] != 0) x[i] = copysignf(sqrtf(fabsf(x[i]) < 1e-6f ? 1e-6f : fabsf(x[i])), x[i]);
    return x;
}

INLINE Floats activate(Floats x, Activation activation) {
    switch (activation) {
    case SILU: return times_sigmoid(x, x);
    case GELU: return gelu(x);
    case GELU_TANH: return times_sigmoid(x, x * mul_add(x * x, splat(1.59576912f * 0.044715f), splat(1.59576912f)));
    case RELU: return larger(splat(0), x);
    case RELU2: return larger(splat(0), x) * larger(splat(0), x);
    case SIGMOID: return times_sigmoid(splat(1), x);
    case TANH: return hyperbolic_tangent(x);
    case SIGMOID_OF_ROOT: return times_sigmoid(splat(1), signed_root(x));
    case CLAMPED_SWIGLU: return times_sigmoid(at_most(x, 7), 1.702f * at_most(x, 7));
    default: return x;
    }
}

INLINE Floats gate(Floats activated, Floats up, Activation activation) {
    return activated * (activation == CLAMPED_SWIGLU ? larger(splat(-7), at_most(up, 7)) + 1 : up);
}

// Rows are dealt evenly into tiles, and tiles into blocks.
INLINE long first_row(const Product *product, long tile) { return product->op.tokens * tile / product->tiles; }

// Two rows of a whole panel without a gate, with the bits that they get one by one.
INLINE void finish_pair_with_gelu(const Linear *op, Floats sums[][2], long first, long column) {
    Floats x[GELU_VECTORS];
    UNROLLED for (int v = 0; v < GELU_VECTORS; v++) {
        x[v] = sums[v / 2][v % 2];
        if (op->bias) x[v] += load(op->bias + column + v % 2 * LANES);
    }
    gelu_in_place(x, GELU_VECTORS);
    UNROLLED for (int r = 0; r < 2; r++) {
        float *out = output_row(op, first + r) + column;
        store(out, x[2 * r]);
        store(out + LANES, x[2 * r + 1]);
    }
}

static void finish_tile(const Linear *op, Floats sums[][2], long first, long rows, long column) {
    long outputs = op->matrix.outputs, left = outputs - column, r = 0;
    if (op->activation == GELU && !op->matrix.gated && left >= PANEL)
        for (; r + 2 <= rows; r += 2) finish_pair_with_gelu(op, sums + r, first + r, column);
    for (; r < rows; r++) {
        Floats low = sums[r][0], high = sums[r][1];
        float *out = output_row(op, first + r) + column;
        if (op->bias) {
            low += load_up_to(op->bias + column, left, 0);
            if (op->matrix.gated) high += load_up_to(op->bias + outputs + column, left, 0);
            else if (left > LANES) high += load_up_to(op->bias + column + LANES, left - LANES, 0);
        }
        low = activate(low, op->activation);
        store_up_to(out, left, op->matrix.gated ? gate(low, high, op->activation) : low);
        if (!op->matrix.gated && left > LANES) store_up_to(out + LANES, left - LANES, activate(high, op->activation));
    }
}
