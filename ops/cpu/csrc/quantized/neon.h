// The sums of one span in Arm's instructions for bytes. They are exact, so both instructions give a row the same bits.
//
// Neither multiplies int16. So inputs of 16 bits lie as two planes of signed bytes, and are 256 * first + second.
//
// sdot multiplies four columns by one row over four inputs, and takes codes as they lie on any processor.
// smmla multiplies two columns by two rows over eight inputs. Only strips use it, since they can pair their columns
// once for many rows. A tile's rows are paired once too, when they are rounded.
enum { CHUNK_QUADS = VECTOR / 4 };  // a chunk is the inputs that fill one vector of a plane

#ifdef I8MM
// Two rows' chunks become the first eight inputs of both, and the last eight of both. An odd last row stays as it is.
static void pair_rows(const Format *format, char *tile, long rows) {
    long stride = rounded_bytes(format, format->encoding);
    for (long span = 0; span < format->groups * format->spans; span++, tile += rows * stride)
        for (long r = 0; r + 1 < rows; r += 2)
            for (long at = sizeof(Rounded); at < stride; at += VECTOR) {
                char *chunk = tile + r * stride + at;
                Ints upper = (Ints)load(chunk), lower = (Ints)load(chunk + stride);
                store(chunk, (Floats)join_halves(upper, lower, 0));
                store(chunk + stride, (Floats)join_halves(upper, lower, 1));
            }
}

// Two quads of four columns become eight inputs of the first two columns, and of the last two.
INLINE void pair_columns(Ints levels[][2], long quads) {
    UNROLLED for (long quad = 0; quad < quads; quad += 2)
        UNROLLED for (int half = 0; half < 2; half++) {
            int32x4x2_t paired = vzipq_s32(levels[quad][half], levels[quad + 1][half]);
            levels[quad][half] = paired.val[0], levels[quad + 1][half] = paired.val[1];
        }
}

// Meanwhile the sums lie as the instruction has them: sums[r] has two columns of the rows r and r + 1, and sums[r + 1]
// the other two. Turning them once more puts them back.
INLINE void turn_sums(Ints sums[][2], int rows) {
    UNROLLED for (int r = 0; r < rows; r += 2)
        UNROLLED for (int half = 0; half < 2; half++) {
            Ints upper = sums[r][half], lower = sums[r + 1][half];
            sums[r][half] = join_halves(upper, lower, 0), sums[r + 1][half] = join_halves(upper, lower, 1);
        }
}

INLINE void add_chunk(Ints sums[][2], Ints levels[CHUNK_QUADS][2], const char *x, long stride, int rows) {
    UNROLLED for (int eight = 0; eight < 2; eight++)
        UNROLLED for (int r = 0; r < rows; r += 2) {
            Ints inputs;
            if (r + 1 < rows) inputs = (Ints)load(x + (r + eight) * stride);
            else inputs = (Ints)vcombine_s8(vld1_s8((const int8_t *)x + r * stride + 8 * eight), vdup_n_s8(0));
            UNROLLED for (int c = 0; c < 2; c++)
                UNROLLED for (int half = 0; half < 2; half++)
                    __asm__("smmla %0.4s, %1.16b, %2.16b"
                            : "+w"(sums[r + c][half]) : "w"(inputs), "w"(levels[2 * eight + c][half]));
        }
}
#else
INLINE void turn_sums(Ints sums[][2], int rows) {}

#define ADD_QUAD(quad)                                                                                        \
    UNROLLED for (int half = 0; half < 2; half++)                                                             \
        __asm__("sdot %0.4s, %1.16b, %2.4b[" #quad "]" : "+w"(sums[r][half]) : "w"(levels[quad][half]), "w"(inputs))

INLINE void add_chunk(Ints sums[][2], Ints levels[CHUNK_QUADS][2], const char *x, long stride, int rows) {
    UNROLLED for (int r = 0; r < rows; r++) {
        Floats inputs = load(x + r * stride);
        ADD_QUAD(0); ADD_QUAD(1); ADD_QUAD(2); ADD_QUAD(3);
    }
}
#endif

// As `span_sums`.
INLINE void byte_sums(const Format *format, Encoding encoding, bool unpacked, const char *x, int rows,
                      const char *from, Floats out[][2]) {
    long inputs = span_inputs(format, encoding), stride = rounded_bytes(format, encoding);
    int chunks = has_short_spans(encoding) ? 1 : 2, even_rows = rows + rows % 2;
    Ints sums[TILE_LIMIT + 1][2];
    UNROLLED for (int r = 0; r < even_rows; r++) {
        sums[r][0] = sums[r][1] = (Ints){0};
        if (step_size(encoding) == 1 && r < rows)
            sums[r][0] = sums[r][1] = broadcast(x + r * stride + offsetof(Rounded, start));
    }
    turn_sums(sums, rows);
    x += offsetof(Rounded, steps);
    UNROLLED for (int plane = 0; plane < step_size(encoding); plane++) {
        if (plane)
            UNROLLED for (int r = 0; r < even_rows; r++) sums[r][0] *= 256, sums[r][1] *= 256;
        const char *codes = from;
        long left = inputs;
        do {  // only int8 goes round twice, and its levels are its codes
            UNROLLED for (int chunk = 0; chunk < chunks; chunk++, x += VECTOR) {
                Ints levels[CHUNK_QUADS][2];
                UNROLLED for (int i = 0; i < CHUNK_QUADS; i++) {
                    const Ints *ready = (const Ints *)codes + 2 * (chunk * CHUNK_QUADS + i);
                    if (unpacked) levels[i][0] = ready[0], levels[i][1] = ready[1];
                    else load_levels(format, codes, encoding, chunk * CHUNK_QUADS + i, levels[i]);
                }
                add_chunk(sums, levels, x, stride, rows);
            }
            codes += chunks * VECTOR * PANEL;
        } while ((left -= chunks * VECTOR) > 0);
    }
    turn_sums(sums, rows);
    UNROLLED for (int r = 0; r < rows; r++) out[r][0] = to_floats(sums[r][0]), out[r][1] = to_floats(sums[r][1]);
}
