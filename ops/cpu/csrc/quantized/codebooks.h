// Codes that are stored as indices into a codebook. A group of them is expanded at once, into a buffer in L1 that
// lies as codes of 4 bits do: a word for each column's eight inputs.
//
// After its factors, a stored group has three parts:
//   [indices, PANEL] bytes: the low byte of each index.
//   [indices * high_bits / 8, PANEL] bytes: their high bits, those of the earliest index lowest in each byte.
//   [runs of 32 inputs, PANEL] words, if it has signs: a nibble's bit j is the sign of that nibble of the run's word j.
enum { GROUP_WORDS = CODEBOOK_GROUP / 8 * PANEL };

typedef struct { _Alignas(64) uint32_t words[GROUP_WORDS]; } Expanded;

INLINE long indices_in_group(const Codebook *book) { return CODEBOOK_GROUP / book->width; }
INLINE long high_bits_at(const Codebook *book) { return indices_in_group(book) * PANEL; }
INLINE long signs_at(const Codebook *book) { return high_bits_at(book) * (8 + book->high_bits) / 8; }

INLINE void join_indices(const uint8_t *stored, const Codebook *book, int high_bits, uint16_t *restrict indices) {
    int in_byte = 8 / high_bits;
    const uint8_t *high = stored + high_bits_at(book);
    for (long first = 0, count = indices_in_group(book); first < count; first += in_byte, high += PANEL) {
        UnsignedPairs fields = (UnsignedPairs)widen_int8(high);
        UNROLLED for (int i = 0; i < in_byte; i++) {
            UnsignedPairs low = (UnsignedPairs)widen_int8(stored + (first + i) * PANEL) & 255;
            UnsignedPairs top = fields << (8 - i * high_bits) & (uint16_t)(((1 << high_bits) - 1) << 8);
            store(indices + (first + i) * PANEL, (Floats)(low | top));
        }
    }
}

INLINE long index_at(const void *indices, long size, long place) {
    return size == 1 ? ((const uint8_t *)indices)[place] : ((const uint16_t *)indices)[place];
}

// From indices of `size` bytes. Entries are fetched one by one, as many processors have slow gather instructions.
INLINE void fetch_entries(const uint32_t *entries, long width, const uint8_t *indices, long size, uint32_t *out) {
    for (const uint32_t *end = out + GROUP_WORDS; out < end; out += PANEL, indices += 8 / width * PANEL * size)
        UNROLLED for (long column = 0; column < PANEL; column++) {
            uint32_t word = entries[index_at(indices, size, column)];
            if (width == 4) word |= entries[index_at(indices, size, PANEL + column)] << 4;
            __asm__("" : "+r"(word));  // or the compiler builds vectors of them, which takes longer than the stores
            out[column] = word;
        }
}

INLINE void add_signs(const uint8_t *signs, uint32_t *words) {
    for (long run = 0; run < CODEBOOK_GROUP / 32; run++)
        UNROLLED for (int half = 0; half < 2; half++) {
            Bits bits = (Bits)load(signs + (2 * run + half) * VECTOR);
            UNROLLED for (int j = 0; j < 4; j++) {
                uint32_t *word = words + (4 * run + j) * PANEL + half * LANES;
                store(word, (Floats)((Bits)load(word) | (bits << (3 - j) & 0x88888888)));
            }
        }
}

static void expand_group(const Codebook *book, const uint8_t *stored, uint32_t *restrict out) {
    _Alignas(64) uint16_t joined[GROUP_WORDS];
    if (book->high_bits == 2) join_indices(stored, book, 2, joined);
    if (book->high_bits == 4) join_indices(stored, book, 4, joined);
    if (book->high_bits) fetch_entries(book->entries, 8, (const uint8_t *)joined, 2, out);
    else if (book->width == 8) fetch_entries(book->entries, 8, stored, 1, out);
    else fetch_entries(book->entries, 4, stored, 1, out);
    if (book->has_signs) add_signs(stored + signs_at(book), out);
}

// What comes before the spans of a group, in any encoding.
INLINE void open_group(const Format *format, Encoding encoding, bool offsets, const char *group, Factors *factors,
                       Expanded *buffer) {
    load_factors(format, encoding, offsets, group, factors);
    if (!has_codebook(encoding)) return;
    Codebook book = format->codebook;  // a copy, so that the rest of `format` can stay in registers
    expand_group(&book, (const uint8_t *)group + format->codes_at, buffer->words);
}

// Where the codes of an opened group lie.
INLINE const char *codes_of(const Format *format, Encoding encoding, const char *group, const Expanded *buffer) {
    return has_codebook(encoding) ? (const char *)buffer->words : group + format->codes_at;
}

// Stores one column of a group. An index keeps only the bits that it may have, so none can point outside the codebook.
static void put_indices(const Codebook *book, uint8_t *stored, long column, const int32_t *indices,
                        const uint8_t *signs) {
    long count = indices_in_group(book), high_bits = book->high_bits;
    uint8_t *high = stored + high_bits_at(book) + column;
    uint32_t *sign_words = (uint32_t *)(stored + signs_at(book)) + column;
    for (long i = 0; i < count; i++) stored[i * PANEL + column] = indices[i];
    for (long i = 0; i < count && high_bits; high += PANEL) {
        unsigned fields = 0;
        for (long shift = 0; shift < 8; shift += high_bits, i++)
            fields |= (indices[i] >> 8 & ((1 << high_bits) - 1)) << shift;
        *high = fields;
    }
    for (long run = 0; run < CODEBOOK_GROUP / 32 && book->has_signs; run++) {
        uint32_t quads[8], bits = 0;
        memcpy(quads, signs + 32 * run, sizeof quads);
        UNROLLED for (int q = 0; q < 8; q++) bits |= (quads[q] & 0x01010101) << (q % 2 * 4 + q / 2);
        sign_words[run * PANEL] = bits;
    }
}
