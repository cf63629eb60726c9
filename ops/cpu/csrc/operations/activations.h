// The activations. Each operation in them waits for the last, so up to ABREAST vectors advance together.

INLINE void times_sigmoid(Floats *x, const Floats *arguments, int count) {
    Floats small[ABREAST];
    UNROLLED for (int v = 0; v < count; v++) small[v] = -magnitude(arguments[v]);
    exp_negative_in_place(small, count);
    UNROLLED for (int v = 0; v < count; v++)
        x[v] = x[v] * choose(arguments[v] < 0, small[v], splat(1)) / (1 + small[v]);
}

// GELU is max(x, 0) less |x| times the normal distribution's tail beyond |x|. The tail is a power of two. The two
// polynomials are minimax fits, to its logarithm up to 6 and to 2^fraction, and leave the result within 1e-7.
INLINE void gelu(Floats *x, int count) {
    static const float of_logarithm[] = {
        6.46587758e-6f, -3.61701375e-5f, -4.79515072e-4f, 7.47763066e-3f,
        -0.0527530056f, -0.459136236f, -1.15111167f, -1};
    static const float of_power[] = {1.32646515e-3f, 9.67151899e-3f, 0.0555073399f, 0.24022242f, 0.693146977f, 1};
    Floats size[ABREAST], sum[ABREAST], fraction[ABREAST];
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

INLINE void activate_in_place(Floats *x, int count, Activation activation) {
#define EACH UNROLLED for (int v = 0; v < count; v++)
    Floats linear = splat(1.59576912f), cubic = splat(1.59576912f * 0.044715f);  // of gelu_tanh
    Floats gates[ABREAST];  // what the sigmoid is of
    switch (activation) {
    case GELU: return gelu(x, count);
    case RELU: EACH x[v] = larger(splat(0), x[v]); return;
    case RELU2: EACH x[v] = larger(splat(0), x[v]) * larger(splat(0), x[v]); return;
    case TANH: EACH x[v] = hyperbolic_tangent(x[v]); return;
    case SILU: EACH gates[v] = x[v]; break;
    case GELU_TANH: EACH gates[v] = x[v] * mul_add(x[v] * x[v], cubic, linear); break;
    case SIGMOID: EACH gates[v] = x[v], x[v] = splat(1); break;
    case SIGMOID_OF_ROOT: EACH gates[v] = signed_root(x[v]), x[v] = splat(1); break;
    case CLAMPED_SWIGLU: EACH x[v] = at_most(x[v], 7), gates[v] = 1.702f * x[v]; break;
    default: return;
    }
    times_sigmoid(x, gates, count);
#undef EACH
}

INLINE Floats activate(Floats x, Activation activation) {
    activate_in_place(&x, 1, activation);
    return x;
}

// `count` vectors that lie `step` apart.
static inline void activate_all(Floats *x, long count, long step, Activation activation) {
    for (; count >= ABREAST; count -= ABREAST, x += ABREAST * step) {
        Floats held[ABREAST];
        UNROLLED for (int v = 0; v < ABREAST; v++) held[v] = x[v * step];
        activate_in_place(held, ABREAST, activation);
        UNROLLED for (int v = 0; v < ABREAST; v++) x[v * step] = held[v];
    }
    for (; count; count--, x += step) *x = activate(*x, activation);
}

INLINE Floats gate(Floats activated, Floats up, Activation activation) {
    return activated * (activation == CLAMPED_SWIGLU ? larger(splat(-7), at_most(up, 7)) + 1 : up);
}
