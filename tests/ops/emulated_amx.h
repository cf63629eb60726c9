// AMX in plain C, after the pseudocode and the faults in Intel's manual. A build that includes this before each file
// offers the "amx" kernels on any processor with AVX-512.
#ifdef __x86_64__
#define _GNU_SOURCE 1
#include <assert.h>
#include <cpuid.h>
#include <immintrin.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>

static __thread struct {
    struct { uint8_t palette, start_row, reserved[14]; uint16_t bytes[16]; uint8_t rows[16]; } shapes;
    union { float sums[16][16]; uint16_t halves[16][32]; } tiles[8];
} amx;

static inline void amx_configure(const void *shapes) {
    memset(&amx, 0, sizeof amx);
    memcpy(&amx.shapes, shapes, 64);
    assert(amx.shapes.palette == 1 && !amx.shapes.start_row);
    for (int i = 0; i < 16; i++) {
        assert(amx.shapes.bytes[i] <= (i < 8 ? 64 : 0) && amx.shapes.rows[i] <= (i < 8 ? 16 : 0));
        assert(!amx.shapes.bytes[i] == !amx.shapes.rows[i]);
    }
}

static inline void amx_move(int tile, char *memory, long stride, int stores) {
    assert(amx.shapes.rows[tile]);
    for (int row = 0; row < amx.shapes.rows[tile]; row++, memory += stride) {
        void *held = amx.tiles[tile].sums[row];
        memcpy(stores ? memory : held, stores ? held : memory, amx.shapes.bytes[tile]);
    }
}

static inline float amx_widen(uint32_t half) { return (union { uint32_t bits; float value; }){half << 16}.value; }

static inline void amx_multiply(int sums, int left, int right) {
    int rows = amx.shapes.rows[sums], pairs = amx.shapes.rows[right], columns = amx.shapes.bytes[sums] / 4;
    assert(rows && rows == amx.shapes.rows[left] && 4 * pairs == amx.shapes.bytes[left]);
    assert(4 * columns == amx.shapes.bytes[right]);
    for (int row = 0; row < rows; row++)
        for (int column = 0; column < columns; column++) {
            float parts[2] = {0, 0};
            for (int i = 0; i < 2 * pairs; i++)
                parts[i % 2] += amx_widen(amx.tiles[left].halves[row][i]) *
                                amx_widen(amx.tiles[right].halves[i / 2][2 * column + i % 2]);
            amx.tiles[sums].sums[row][column] += parts[0] + parts[1];
        }
}

static inline int amx_cpuid(unsigned leaf, unsigned part, unsigned *a, unsigned *b, unsigned *c, unsigned *d) {
    int known = __get_cpuid_count(leaf, part, a, b, c, d);
    if (leaf == 7 && part == 0) *d |= bit_AMX_BF16 | bit_AMX_TILE;
    return known;
}

#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbf16ps
#define _tile_loadconfig amx_configure
#define _tile_loadd(tile, memory, stride) amx_move(tile, (char *)(memory), stride, 0)
#define _tile_stored(tile, memory, stride) amx_move(tile, (char *)(memory), stride, 1)
#define _tile_dpbf16ps amx_multiply
#define _tile_release() memset(&amx, 0, sizeof amx)
#define __get_cpuid_count amx_cpuid
#define syscall(number, ...) (number == SYS_arch_prctl ? 0 : syscall(number, __VA_ARGS__))
#endif
