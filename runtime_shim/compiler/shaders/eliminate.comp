#version 450
// One step of an elimination on dense matrices of `rows` by `width`. A thread makes one element.
//
// Without CHOLESKY it is Gauss and Jordan's with row pivoting, which turns [A B] into [I A^-1 B].
// With it, the lower triangle becomes the Cholesky factor, and the upper one is not read.
// As in LAPACK, a matrix's `info` gets the number of the first step whose pivot fails, from 1.
#define ARGUMENTS int count; int rows; int width; int column;
#include "common.glsl"
#include "math.glsl"

layout(local_size_x = 64) in;
layout(constant_id = 8) const bool CHOLESKY = false;

OUTPUT(0, result)
OUTPUT(1, info)
INPUT(2, source)
STATUS(3)

int start;

float element(int i, int j) { return source_float(start + i * width + j); }

int pivot_row() {
    int best = column;
    for (int i = column + 1; i < rows; i++) {
        if (abs(element(i, column)) > abs(element(best, column))) best = i;
    }
    return best;
}

float after_gauss(int i, int j, int chosen, float pivot) {
    if (i == column) return divide(element(chosen, j), pivot);
    int from = i == chosen ? column : i;  // The two rows change places.
    // The product is rounded, so that a row which is a multiple of another becomes exactly zero.
    precise float taken = divide(element(from, column), pivot) * element(chosen, j);
    precise float left = element(from, j) - taken;
    return left;
}

float after_cholesky(int i, int j, float pivot) {
    if (j > i) return 0.0;
    if (j < column) return element(i, j);
    if (j == column) return divide(element(i, j), sqrt_of(pivot));
    precise float taken = divide(element(i, column), pivot) * element(j, column);
    precise float left = element(i, j) - taken;
    return left;
}

void main() {
    int at = THREAD_INDEX;
    if (at >= count) return;
    int matrix = at / (rows * width), i = at / width % rows, j = at % width;
    start = matrix * rows * width;
    int chosen = CHOLESKY ? column : pivot_row();
    float pivot = element(chosen, column);
    bool fails = CHOLESKY ? is_nan(pivot) || pivot <= 0.0 : !is_nan(pivot) && pivot == 0.0;
    if (at == start && fails && info_int(matrix) == 0) info_store(matrix, column + 1);
    result_store(at, CHOLESKY ? after_cholesky(i, j, pivot) : after_gauss(i, j, chosen, pivot));
}
