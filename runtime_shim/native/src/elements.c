#include "elements.h"

#include <string.h>

#include "base.h"

static const struct {
    char name[9];
    uint8_t bytes;
} DTYPES[] = {
    [VKPTE_UINT8] = {"uint8", 1},     [VKPTE_INT8] = {"int8", 1},
    [VKPTE_INT16] = {"int16", 2},     [VKPTE_INT32] = {"int32", 4},
    [VKPTE_INT64] = {"int64", 8},     [VKPTE_FLOAT16] = {"float16", 2},
    [VKPTE_FLOAT32] = {"float32", 4}, [VKPTE_FLOAT64] = {"float64", 8},
    [VKPTE_BOOL] = {"bool", 1},       [VKPTE_BFLOAT16] = {"bfloat16", 2},
};

// One element of any type. A dtype's bytes are its low ones, as every target is little-endian.
typedef union Element {
    int8_t int8;
    int16_t int16;
    uint16_t bits16;
    int32_t int32;
    uint32_t bits32;
    int64_t int64;
    float float32;
    double float64;
} Element;

size_t dtype_bytes(int64_t dtype) {
    return dtype >= 0 && dtype < (int64_t)COUNT(DTYPES) ? DTYPES[dtype].bytes : 0;
}

const char *dtype_name(vkpte_dtype dtype) {
    return dtype_bytes(dtype) ? DTYPES[dtype].name : "no known type";
}

size_t vkpte_nbytes(const vkpte_tensor *tensor) {
    size_t bytes = dtype_bytes(tensor->dtype);
    for (size_t axis = 0; axis < MIN(tensor->rank, VKPTE_MAX_RANK); axis++)
        bytes *= (size_t)tensor->shape[axis];
    return bytes;
}

static float from_half(uint16_t half) {
    Element result = {.bits32 = (uint32_t)(half & 0x7fff) << 13};
    if ((half & 0x7c00) == 0x7c00)
        result.bits32 |= 0x7f800000;
    else if (half & 0x7c00)
        result.bits32 += (127 - 15) << 23;
    else
        result.float32 = (float)(half & 0x3ff) * 0x1p-24F;
    result.bits32 |= (uint32_t)(half & 0x8000) << 16;
    return result.float32;
}

// To the nearest, and to the even one of two.
static uint32_t shift_rounding(uint32_t bits, int by) {
    return (bits + (1U << (by - 1)) - 1 + (bits >> by & 1)) >> by;
}

static uint16_t to_half(Element value) {
    uint32_t sign = value.bits32 >> 16 & 0x8000, size = value.bits32 & 0x7fffffff, half = 0;
    int exponent = (int)(size >> 23) - 127;
    if (size > 0x7f800000)
        half = 0x7e00 | (size >> 13 & 0x3ff);
    else if (exponent > 15)
        half = 0x7c00;
    else if (exponent >= -14)
        half = shift_rounding(size - ((127 - 15) << 23), 13);
    else if (exponent >= -25)
        half = shift_rounding((size & 0x7fffff) | 0x800000, -1 - exponent);
    return (uint16_t)(sign | half);
}

// A double holds every value that a device can.
static double number_of(Element element, vkpte_dtype dtype) {
    switch (dtype) {
    case VKPTE_UINT8: return (uint8_t)element.int8;
    case VKPTE_INT8: return element.int8;
    case VKPTE_INT16: return element.int16;
    case VKPTE_INT32: return element.int32;
    case VKPTE_INT64: return (double)element.int64;
    case VKPTE_FLOAT16: return from_half(element.bits16);
    case VKPTE_FLOAT32: return element.float32;
    case VKPTE_FLOAT64: return element.float64;
    case VKPTE_BOOL: return element.int8 != 0;
    case VKPTE_BFLOAT16: return ((Element){.bits32 = (uint32_t)element.bits16 << 16}).float32;
    }
    return 0;
}

static bool element_of(double number, vkpte_dtype dtype, Element *element) {
    Element single = {.float32 = (float)number};
    switch (dtype) {
    case VKPTE_FLOAT16: element->bits16 = to_half(single); return true;
    case VKPTE_FLOAT32: *element = single; return true;
    case VKPTE_FLOAT64: element->float64 = number; return true;
    case VKPTE_BOOL: element->int8 = (int8_t)(number != 0); return true;
    case VKPTE_BFLOAT16:
        element->bits16 = number != number ? 0x7fc0 : (uint16_t)shift_rounding(single.bits32, 16);
        return true;
    default:
        if (!(number >= INT32_MIN && number <= INT32_MAX)) return false;
        element->int64 = (int64_t)number;
        return true;
    }
}

// Copies of a constant size compile to one instruction.
static void copy_element(void *target, const void *source, size_t size) {
    if (size == 4)
        memcpy(target, source, 4);
    else if (size == 2)
        memcpy(target, source, 2);
    else if (size == 1)
        memcpy(target, source, 1);
    else
        memcpy(target, source, 8);
}

bool convert(void *target, vkpte_dtype to, const void *source, vkpte_dtype from, size_t count) {
    size_t from_bytes = dtype_bytes(from), to_bytes = dtype_bytes(to);
    if (to == from) {
        if (count) memcpy(target, source, count * to_bytes);
        return true;
    }
    for (size_t i = 0; i < count; i++) {
        Element element = {.int64 = 0};
        copy_element(&element, (const uint8_t *)source + i * from_bytes, from_bytes);
        if (!element_of(number_of(element, from), to, &element)) return false;
        copy_element((uint8_t *)target + i * to_bytes, &element, to_bytes);
    }
    return true;
}
