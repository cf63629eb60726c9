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

// The normal distribution's tail is that of Abramowitz and Stegun 7.1.26, within 1e-7.
INLINE Floats gelu(Floats x) {
    static const float terms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    Floats t = 1 / mul_add(magnitude(x), splat(0.3275911f * 0.70710678f), splat(1)), sum = splat(1.061405429f);
    UNROLLED for (int i = 0; i < 4; i++) sum = mul_add(sum, t, splat(terms[i]));
    Floats tail = 0.5f * t * sum * exp_negative(-0.5f * x * x);
    return x * choose(x < 0, tail, 1 - tail);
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

static void finish_tile(const Linear *op, Floats sums[][2], long first, long rows, long column) {
    long outputs = op->matrix.outputs, left = outputs - column;
    for (long r = 0; r < rows; r++) {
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
