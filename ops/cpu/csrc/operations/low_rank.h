// Adapters: each token's row of y gains up(down(x)), with the two thin matrices of the token's own slot.
// Both lie in strips of 16 outputs, so that a rank of 16 has no padding to read or to multiply.
enum { LOW_RANK_ROWS = 8, STRIP_AHEAD = 64 * LOW_RANK_STRIP };

typedef struct { int32_t slot, count, tokens[LOW_RANK_ROWS]; } SlotTile;
typedef struct { const LowRank *op; const SlotTile *tiles; } SlotTiles;

INLINE void strip_product(const float *const *x, int rows, long inputs, const float *strip, Floats *sums) {
    UNROLLED for (int r = 0; r < rows; r++) sums[r] = splat(0);
    for (long i = 0; i < inputs; i++, strip += LOW_RANK_STRIP) {
        __builtin_prefetch(strip + STRIP_AHEAD);
        Floats weights = load(strip);
        UNROLLED for (int r = 0; r < rows; r++) sums[r] = mul_add(splat(x[r][i]), weights, sums[r]);
    }
}

INLINE void add_to_rows(const LowRank *op, const SlotTile *tile, int rows, float (*low)[MAX_RANK]) {
    const float *down = op->down + tile->slot * op->down_stride, *up = op->up + tile->slot * op->up_stride;
    const float *x[LOW_RANK_ROWS];
    long rank = op->ranks[tile->slot];
    Floats sums[LOW_RANK_ROWS];
    UNROLLED for (int r = 0; r < rows; r++) x[r] = op->x + tile->tokens[r] * op->stride;
    for (long j = 0; j < rank; j += LANES) {
        long lane = j % LOW_RANK_STRIP;
        strip_product(x, rows, op->inputs, down + (j - lane) * op->inputs + lane, sums);
        UNROLLED for (int r = 0; r < rows; r++) store(low[r] + j, sums[r]);
    }
    UNROLLED for (int r = 0; r < rows; r++) x[r] = low[r];
    for (long j = 0, left = op->outputs; left > 0; j += LANES, left -= LANES) {
        long lane = j % LOW_RANK_STRIP;
        strip_product(x, rows, rank, up + (j - lane) * op->capacity + lane, sums);
        UNROLLED for (int r = 0; r < rows; r++) {
            float *y = op->y + tile->tokens[r] * op->y_stride + j;
            store_up_to(y, left, load_up_to(y, left, 0) + sums[r]);
        }
    }
}

static void add_to_tile(const void *context, long index) {
    const SlotTiles *job = context;
    const SlotTile *tile = job->tiles + index;
    float low[LOW_RANK_ROWS][MAX_RANK];
    WITH_ROWS(tile->count, LOW_RANK_ROWS, add_to_rows(job->op, tile, R, low))
}

static const char *add_low_rank(const void *arguments) {
    const LowRank *op = arguments;
    if (!all_below(op->chosen, op->tokens, op->slots)) return "add_low_rank: a slot does not exist";
    if (!all_below(op->ranks, op->slots, op->capacity + 1)) return "add_low_rank: a rank is above the room for it";
    SlotTile *tiles = malloc((op->tokens / LOW_RANK_ROWS + op->slots) * sizeof(SlotTile));
    if (!tiles) return OUT_OF_MEMORY;
    long count = 0;
    for (long slot = 0; slot < op->slots; slot++) {
        SlotTile *tile = NULL;
        for (long token = 0; op->ranks[slot] && token < op->tokens; token++) {
            if (op->chosen[token] != slot) continue;
            if (!tile || tile->count == LOW_RANK_ROWS) *(tile = tiles + count++) = (SlotTile){.slot = slot};
            tile->tokens[tile->count++] = token;
        }
    }
    parallel_for(count, add_to_tile, &(SlotTiles){op, tiles});
    free(tiles);
    return NULL;
}
