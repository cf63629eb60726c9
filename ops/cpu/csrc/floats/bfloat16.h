// What the products in bfloat16 share. x is rounded to that type, and the sums are float32.
//
// The including file says how many inputs an instruction wants SIDE_BY_SIDE, and how many make a STEP. A panel lies as
// [inputs / SIDE_BY_SIDE, PANEL, SIDE_BY_SIDE], padded with zeros to whole steps. A tile's rows lie as [steps, rows, STEP].
enum { ROUNDS_INPUTS = true };

static long arranged_bytes(long inputs) { return CEIL_DIV(inputs, STEP) * STEP * sizeof(uint16_t); }
static long panel_bytes(long inputs, Type type) { return arranged_bytes(inputs) * PANEL; }

INLINE long weight_offset(Type type, unsigned long input, unsigned long column) {
    return ((input / SIDE_BY_SIDE * PANEL + column) * SIDE_BY_SIDE + input % SIDE_BY_SIDE) * sizeof(uint16_t);
}

static void arrange_row(const float *x, long inputs, void *tile, long row, long rows) {
    uint16_t *out = (uint16_t *)tile + row * STEP;
    for (long first = 0; first < inputs; first += STEP, out += rows * STEP)
        UNROLLED for (long i = 0; i < STEP; i += LANES) {
            Halves halves = round_to_bfloat16(load_up_to(x + first + i, inputs - first - i, 0));
            memcpy(out + i, &halves, sizeof halves);
        }
}
