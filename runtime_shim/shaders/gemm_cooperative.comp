#version 450
// gemm_block.glsl on matrix units: float16 operands and float32 sums, in squares of SIDE.
#pragma use_vulkan_memory_model
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#include "gemm_operands.glsl"
#define Staged float16_t
#include "gemm_block.glsl"

// Validation layer 1.3.290 misreads this constant if its id is below the number of constants given.
layout(constant_id = 100) const int SIDE = 16;
layout(constant_id = 18) const int SQUARES = 4;  // of the block, to each subgroup

#define Square(type, use) coopmat<type, gl_ScopeSubgroup, SIDE, SIDE, use>
#define ROW_MAJOR gl_CooperativeMatrixLayoutRowMajor
Square(float, gl_MatrixUseAccumulator) sums[SQUARES];
shared float summed[BLOCK_ROWS * BLOCK_COLUMNS];

// The row and column where one of this subgroup's squares begins.
ivec2 corner(int square) {
    int index = int(gl_SubgroupID) * SQUARES + square, across = BLOCK_COLUMNS / SIDE;
    return ivec2(index / across, index % across) * SIDE;
}

void multiply_staged() {
    [[unroll]] for (int k = 0; k < DEPTH; k += SIDE) {
        [[unroll]] for (int s = 0; s < SQUARES; s++) {
            Square(float16_t, gl_MatrixUseA) left;
            Square(float16_t, gl_MatrixUseB) right;
            ivec2 at = corner(s);
            coopMatLoad(left, staged_a, at.x * DEPTH + k, DEPTH, ROW_MAJOR);
            coopMatLoad(right, staged_b, k * BLOCK_COLUMNS + at.y, BLOCK_COLUMNS, ROW_MAJOR);
            sums[s] = coopMatMulAdd(left, right, sums[s]);
        }
    }
}

void store_block() {
    [[unroll]] for (int s = 0; s < SQUARES; s++) {
        ivec2 at = corner(s);
        coopMatStore(sums[s], summed, at.x * BLOCK_COLUMNS + at.y, BLOCK_COLUMNS, ROW_MAJOR);
    }
    barrier();
    int column = int(gl_LocalInvocationID.x);
    for (int row = 0; row < BLOCK_ROWS; row++) {
        store_sum(row, column, summed[row * BLOCK_COLUMNS + column]);
    }
}

void main() {
    [[unroll]] for (int s = 0; s < SQUARES; s++) sums[s] = Square(float, gl_MatrixUseAccumulator)(0.0);
    sum_block();
}
