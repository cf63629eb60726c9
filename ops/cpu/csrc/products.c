// Runs products with a matrix of any format: one for a linear layer, or one for each group that has rows.
#include <stdlib.h>

#include "kernels.h"

// Vectors and tiles are read fastest from whole cache lines.
static char *allocate_rows(long count, long bytes) { return aligned_alloc(64, CEIL_DIV(count * bytes, 64) * 64); }

const char *linear(const void *arguments) {
    Product product = {.op = *(const Linear *)arguments};
    const MatrixKernels *kernels = product.op.kernels;
    if (!product.op.tokens) return NULL;
    kernels->plan(&product);
    if (!(product.prepared = allocate_rows(product.op.tokens, product.row_bytes))) return OUT_OF_MEMORY;
    parallel_for(product.tiles, kernels->prepare, &product);
    parallel_for(product.blocks * product.tasks, kernels->multiply, &product);
    free(product.prepared);
    return NULL;
}

// One phase of several products as a single job, so that small products keep all threads busy.
typedef struct { const Product *products; const long *starts; long count; Task *task; } Phase;

static void run_phase(const void *context, long index) {
    const Phase *phase = context;
    long low = 0, high = phase->count;
    while (high - low > 1) {
        long middle = (low + high) / 2;
        if (phase->starts[middle] <= index) low = middle;
        else high = middle;
    }
    phase->task(phase->products + low, index - phase->starts[low]);
}

static long group_of(const GroupedLinear *op, long pick) {
    return op->chosen ? op->chosen[pick] : pick % op->linear.picks_per_token;
}

// Sorts the picks by group, and makes a product for each group that has any. Returns their count.
static long plan_groups(const GroupedLinear *op, int32_t *picks, long *ends, Product *products) {
    const Matrix *matrix = &op->linear.matrix;
    long total = op->linear.tokens * op->linear.picks_per_token, count = 0;
    for (long g = 0; g <= op->groups; g++) ends[g] = 0;
    for (long pick = 0; pick < total; pick++) ends[group_of(op, pick) + 1]++;
    for (long g = 0; g < op->groups; g++) ends[g + 1] += ends[g];
    for (long pick = 0; pick < total; pick++) picks[ends[group_of(op, pick)]++] = pick;
    for (long g = 0, first = 0; g < op->groups; first = ends[g++]) {
        if (ends[g] == first) continue;
        Linear part = op->linear;
        part.picks = picks + first, part.tokens = ends[g] - first;
        part.matrix.data += g * matrix->panels * matrix->panel_bytes;
        if (part.bias) part.bias += g * (matrix->outputs << matrix->gated);
        products[count] = (Product){.op = part};
        part.kernels->plan(products + count++);
    }
    return count;
}

const char *grouped_linear(const void *arguments) {
    const GroupedLinear *op = arguments;
    long total = op->linear.tokens * op->linear.picks_per_token, most = MIN(total, op->groups);
    if (!total) return NULL;
    if (op->chosen && !all_below(op->chosen, total, op->groups)) return "grouped_linear: an expert does not exist";
    Product *products = malloc(most * sizeof(Product) + (op->groups + 1) * sizeof(long) + total * sizeof(int32_t));
    if (!products) return OUT_OF_MEMORY;
    long *starts = (long *)(products + most);
    long count = plan_groups(op, (int32_t *)(starts + op->groups + 1), starts, products);
    char *prepared = allocate_rows(total, products->row_bytes);
    if (!prepared) return free(products), OUT_OF_MEMORY;
    for (long i = 0, row = 0; i < count; row += products[i++].op.tokens)
        products[i].prepared = prepared + row * products->row_bytes;
    starts[0] = 0;
    for (long i = 0; i < count; i++) starts[i + 1] = starts[i] + products[i].tiles;
    parallel_for(starts[count], run_phase, &(Phase){products, starts, count, op->linear.kernels->prepare});
    for (long i = 0; i < count; i++) starts[i + 1] = starts[i] + products[i].blocks * products[i].tasks;
    parallel_for(starts[count], run_phase, &(Phase){products, starts, count, op->linear.kernels->multiply});
    free(prepared);
    free(products);
    return NULL;
}
