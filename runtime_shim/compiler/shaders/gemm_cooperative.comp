#version 450
// gemm_block.glsl on matrix units: float16 operands and float32 sums. The subgroups stand in two
// columns, and each makes DOWN by ACROSS of the device's M by N matrices.
#pragma use_vulkan_memory_model
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#define SUBGROUPS
#include "gemm_operands.glsl"
#define Staged4 f16vec4
#define TAKES_ROUNDED
const int DEPTH = 32, PADDING = 2;
#include "gemm_staging.glsl"

// Validation layer 1.3.290 misreads these if their ids are below the number of constants given.
layout(constant_id = 100) const int M = 16;
layout(constant_id = 101) const int N = 16;
layout(constant_id = 102) const int K = 16;
layout(constant_id = 18) const int SUBGROUP_COUNT = 4;
const int DOWN = TILE / M / (SUBGROUP_COUNT / 2), ACROSS = BLOCK_COLUMNS / N / 2;

#define Sums coopmat<float, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>
#define ROW_MAJOR gl_CooperativeMatrixLayoutRowMajor
#define OWN_ROW (int(gl_SubgroupID) / 2 * DOWN * M)
#define OWN_COLUMN (int(gl_SubgroupID) % 2 * ACROSS * N)
Sums sums[DOWN * ACROSS];
shared float summed[SUBGROUP_COUNT * M * N];

void multiply_halves() {
    // Unrolled, this takes eight times as long to compile where matrices are small.
    [[dont_unroll]] for (int k = 0; k < DEPTH; k += K) {
        coopmat<float16_t, gl_ScopeSubgroup, K, N, gl_MatrixUseB> right[ACROSS];
        [[unroll]] for (int c = 0; c < ACROSS; c++) {
            coopMatLoad(right[c], staged_b, k * B_PITCH + (OWN_COLUMN + c * N) / 4, B_PITCH, ROW_MAJOR);
        }
        [[unroll]] for (int r = 0; r < DOWN; r++) {
            coopmat<float16_t, gl_ScopeSubgroup, M, K, gl_MatrixUseA> left;
            coopMatLoad(left, staged_a, (OWN_ROW + r * M) * A_PITCH + k / 4, A_PITCH, ROW_MAJOR);
            [[unroll]] for (int c = 0; c < ACROSS; c++) {
                sums[r * ACROSS + c] = coopMatMulAdd(left, right[c], sums[r * ACROSS + c]);
            }
        }
    }
}

// A stride of zero repeats the scales along the other axis of a matrix.
void multiply_codes() {
    coopmat<float16_t, gl_ScopeSubgroup, K, N, gl_MatrixUseB> right[DEPTH / K];
    [[unroll]] for (int c = 0; c < ACROSS; c++) {
        [[unroll]] for (int i = 0; i < DEPTH / K; i++) {
            coopMatLoad(right[i], staged_b, i * K * B_PITCH + (OWN_COLUMN + c * N) / 4, B_PITCH, ROW_MAJOR);
        }
        Sums by_column, by_row;
        coopMatLoad(by_column, column_scales, OWN_COLUMN + c * N, 0, ROW_MAJOR);
        [[unroll]] for (int r = 0; r < DOWN; r++) {
            Sums total = Sums(0.0);
            [[unroll]] for (int i = 0; i < DEPTH / K; i++) {
                coopmat<float16_t, gl_ScopeSubgroup, M, K, gl_MatrixUseA> left;
                coopMatLoad(left, staged_a, (OWN_ROW + r * M) * A_PITCH + i * K / 4, A_PITCH, ROW_MAJOR);
                total = coopMatMulAdd(left, right[i], total);
            }
            coopMatLoad(by_row, row_scales, OWN_ROW + r * M, 0, gl_CooperativeMatrixLayoutColumnMajor);
            sums[r * ACROSS + c] += total * by_row * by_column;
        }
    }
}

void multiply_staged() {
    if (ROUNDED) multiply_codes();
    else multiply_halves();
}

// Which lane holds which sum is the device's secret, so they pass through shared memory.
void store_block() {
    int own = int(gl_SubgroupID) * M * N;
    [[dont_unroll]] for (int s = 0; s < DOWN * ACROSS; s++) {
        coopMatStore(sums[0], summed, own, N, ROW_MAJOR);
        [[unroll]] for (int next = 1; next < DOWN * ACROSS; next++) sums[next - 1] = sums[next];
        barrier();
        int row = OWN_ROW + s / ACROSS * M, column = OWN_COLUMN + s % ACROSS * N;
        for (int i = int(gl_SubgroupInvocationID); i < M * N; i += int(gl_SubgroupSize)) {
            store_in_block(row + i / N, column + i % N, summed[own + i]);
        }
        barrier();
    }
}

void main() {
    Steps steps;
    if (!find_block(steps)) return;
    prepare_staging();
    [[unroll]] for (int s = 0; s < DOWN * ACROSS; s++) sums[s] = Sums(0.0);
    sum_block(steps);
}
