// How a panel of floats is read. A tile is a few rows of x by one panel, summed over all inputs in registers.
//
// Each of direct.h, winograd.h, pairs.h, amx.h and bfmmla.h is one way to sum. It defines `panel_bytes` and
// `weight_offset` for the weights, `arranged_bytes` and `arrange_row` for x, `multiply_tile`, and these constants:
//
//     TILE_ROWS       the most rows in a tile
//     STREAMED_ROWS   the most rows for which a tile reads several panels
//     ROUNDS_INPUTS   as in `FloatKernels`

// The panels that a tile multiplies, `gap` bytes apart. Its sums lie as [count, rows, 2].
typedef struct {
    const char *weights;
    long gap;
    int count;
    const char *ahead;  // memory to fetch meanwhile, `step` bytes for each input
    long step;
} Panels;

// Runs `call` with R rows, and with a count of panels that the compiler knows.
#define WITH_TILE(call)                                                                \
    if (panels.count > 1) WITH_ROWS(rows, STREAMED_ROWS, panels.count = STREAMS; call) \
    else WITH_ROWS(rows, TILE_ROWS, panels.count = 1; call)

// Likewise, with the type T of the weights.
#define WITH_TYPE_AND_TILE(call)                                            \
    if (type == FLOAT32) { const Type T = FLOAT32; WITH_TILE(call) }        \
    else if (type == BFLOAT16) { const Type T = BFLOAT16; WITH_TILE(call) } \
    else { const Type T = FLOAT16; WITH_TILE(call) }

// Several panels at once are left to the hardware's prefetcher, which hints only disturb.
// A tile of few rows only streams. With more, L1 is better left to x.
INLINE void prefetch_inputs(Panels *panels, int inputs, long width, int rows) {
    if (panels->count > 1) return;
    UNROLLED for (long line = 0; line < inputs * width; line += 64) {
        if (rows <= 2) __builtin_prefetch(panels->ahead + line, 0, 3);
        else prefetch(panels->ahead + line);
    }
    panels->ahead += inputs * panels->step;
}

// The bytes from a panel's start to a weight, where inputs come one at a time. In bfloat16 the two vectors are
// interleaved, so that a shift and a mask widen them.
INLINE long offset_by_input(Type type, unsigned long input, unsigned long column) {
    return (input * PANEL + (type == BFLOAT16 ? column % LANES * 2 + column / LANES : column)) * type_size(type);
}

// One input's weights.
INLINE void load_weights(const char *from, Type type, Floats *low, Floats *high) {
    if (type == BFLOAT16) {
        Bits both = (Bits)load(from);
        *low = (Floats)(both << 16);
#if LANES == 8  // a tile has no register to spare for the mask
        static const Ints mask = {-65536, -65536, -65536, -65536, -65536, -65536, -65536, -65536};
        __asm__("vpand %2, %1, %0" : "=x"(*high) : "x"(both), "m"(mask));
#else
        *high = (Floats)(both & 0xFFFF0000);
#endif
    } else {
        *low = widen(from, type);
        *high = widen(from + LANES * type_size(type), type);
    }
}
