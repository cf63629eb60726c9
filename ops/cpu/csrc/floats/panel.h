// How a panel of floats is read. A tile is a few rows of x by one panel, summed over all inputs in registers.

// The panels that a tile multiplies, `gap` bytes apart. Its sums lie as [count, rows, 2].
typedef struct {
    const char *weights;
    long gap;
    int count;
    const char *ahead;  // memory to fetch meanwhile, `step` bytes for each input
    long step;
} Panels;

// Several panels at once are left to the hardware's prefetcher, which hints only disturb.
// A tile of few rows only streams. With more, L1 is better left to x.
INLINE void prefetch_inputs(Panels *panels, int inputs, long width, int rows) {
    if (panels->count > 1) return;
    UNROLLED for (long line = 0; line < inputs * width; line += 64) {
        if (rows <= 2) __builtin_prefetch(panels->ahead + line, 0, 3);
        else __builtin_prefetch(panels->ahead + line, 0, 2);
    }
    panels->ahead += inputs * panels->step;
}

// One input's weights. In bfloat16 the two vectors are interleaved, so that a shift and a mask widen them.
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
