// Reads tensors from DLPack capsules, and checks their types, shapes and strides.
#include <Python.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

// The start of DLPack's DLManagedTensor.
typedef struct {
    char *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} DLTensor;

// Bits 0 to TYPE_COUNT of a rule are the types that it allows.
enum {
    F32 = 1 << FLOAT32, I8 = 1 << INT8, BYTES = 1 << UINT8, I32 = 1 << INT32, I64 = 1 << INT64,
    ANY_FLOAT = F32 | 1 << BFLOAT16 | 1 << FLOAT16,
    FLOAT8 = 1 << E4M3 | 1 << E5M2,
    OPTIONAL = 1 << 16,    // may be None
    ROW_STRIDE = 1 << 17,  // the first dimension may have any stride
    ANY_STRIDES = 1 << 18,
    HEAD_STRIDE = 1 << 19,  // and so may the second
};

typedef struct { void *data; Type type; long stride, head_stride, last_stride; } Tensor;

// The tensors of one call. A letter names a dimension, which must have one size wherever it appears.
// Only dimensions with a capital letter may be empty.
typedef struct {
    const char *operation;
    long size[128];
    bool seen[128], failed;
} Shapes;

static void require(Shapes *shapes, bool holds, const char *subject, const char *complaint) {
    if (holds || shapes->failed) return;
    PyErr_Format(PyExc_ValueError, "%s: %s %s", shapes->operation, subject, complaint);
    shapes->failed = true;
}

static Type type_of(const DLTensor *tensor) {
    static const uint8_t codes[TYPE_COUNT] = {
        [FLOAT32] = 2, [BFLOAT16] = 4, [FLOAT16] = 2, [UINT8] = 1, [E4M3] = 10, [E5M2] = 12,  // else 0
    };
    Type type = 0;
    while (type < TYPE_COUNT && (tensor->code != codes[type] || tensor->bits != 8 * type_size(type))) type++;
    return type;
}

static Tensor tensor(Shapes *shapes, PyObject *capsule, const char *name, int rule, const char *dimensions) {
    Tensor result = {0};
    if (capsule == Py_None && rule & OPTIONAL) return result;
    require(shapes, PyCapsule_IsValid(capsule, "dltensor"), name, "must be a tensor");
    if (shapes->failed) return result;
    const DLTensor *given = PyCapsule_GetPointer(capsule, "dltensor");
    result.type = type_of(given);
    require(shapes, given->device_type == 1, name, "must be on the CPU");
    require(shapes, rule >> result.type & 1, name, "has the wrong dtype");
    require(shapes, given->ndim == (int)strlen(dimensions), name, "has the wrong number of dimensions");
    if (shapes->failed) return result;
    long dense = 1;
    bool contiguous = true;
    for (int i = given->ndim - 1; i >= 0; i--) {
        int letter = dimensions[i];
        long size = given->shape[i];
        require(shapes, size < INT32_MAX / 2 && (size || letter < 'a'), name, "is empty or too large");
        require(shapes, !shapes->seen[letter] || shapes->size[letter] == size, name, "has the wrong shape");
        shapes->seen[letter] = true;
        shapes->size[letter] = size;
        result.stride = given->strides && size > 1 ? given->strides[i] : dense;
        if (i == given->ndim - 1) result.last_stride = result.stride;
        if (i == 1) result.head_stride = result.stride;
        contiguous &= result.stride == dense || rule & (ANY_STRIDES | (i == 0) * ROW_STRIDE | (i == 1) * HEAD_STRIDE);
        dense *= size;
    }
    require(shapes, contiguous || !dense, name, "must be contiguous");
    result.data = given->data + given->byte_offset;
    return result;
}
