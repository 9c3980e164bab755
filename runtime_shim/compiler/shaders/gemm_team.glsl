// The matrix product for a few rows, whose time is that of reading the weights.
//
// A workgroup makes TILE rows by one panel, as a team of quads that share the sums. A quad's threads
// read the panel's 16 columns as 64 neighbouring bytes, and a pair of quads takes turns at the
// words of a step, so that eight threads read a whole cache line. For one row by a block format, a
// quad takes the whole step, so that it decodes each header once.
#include "gemm_operands.glsl"
#include "gemm_loads.glsl"

layout(constant_id = 22) const int THREADS = 64;
layout(local_size_x_id = 22) in;
const int TEAM = THREADS / 4;
layout(constant_id = 19) const int JOINED = 1;  // How many of a team's quads are in one subgroup.
layout(constant_id = 20) const int PAIR = 1;    // 1 where a step cannot be halved.
layout(constant_id = 21) const int PER_WORD = 1;
// Then `column` names the matrix of b for each of the batch, and a last axis has the matrices' count
// and their strides in b and in the scales. One that is out of range is left to another dispatch.
layout(constant_id = 23) const bool ROUTED = false;
int first_scale = 0;
Place place;
const int OWN_STEP = STEP / PAIR;  // A quad's values of k in a step.
const int QUARTER = (OWN_STEP + 3) / 4;

shared vec4 team_sums[TILE * THREADS];
vec4 sums[TILE];
int row_at[TILE];  // in a
int in_quad;
// The thread's first step, as (k, offset in a, word of b). Each `at` below is counted from it, so
// that most of an address is worked out once.
ivec3 own;
int own_rows[TILE];  // Where that step's values of a begin.

// How far a quad's value v is from its first.
int k_of(int v) { return (v & -PER_WORD) * PAIR + (v & PER_WORD - 1); }

// The second quad of a pair is eight codes ahead of the first.
Packed own_packed(ivec3 at, int v) {
    int k = own.x + at.x;
    return from_phase(load_packed(place, k, own.z + at.z, k_of(v)), phase_of(k, PAIR == 1 ? STEP : 8));
}

// Value v of the `count` that the thread reads in each step, from `first`.
float own_a(int first, int at, int v, int count) {
    bool in_fours = ALIGNED && count % 4 == 0 && (PAIR == 1 || PER_WORD >= 4);
    return in_fours ? unpack_a(load_a(first, at + (k_of(v) & ~3)))[v & 3] : a_float(first + at + k_of(v));
}

#ifdef SUBGROUPS
// A quad needs the same values of a, so each of its threads loads a quarter of them.
const bool SHARES_A = OWN_STEP % 4 == 0;
float quarter[TILE * QUARTER];

void load_quarters(int at) {
    [[unroll]] for (int r = 0; r < TILE; r++) {
        [[unroll]] for (int v = 0; v < QUARTER; v++) {
            quarter[r * QUARTER + v] = own_a(own_rows[r], at, v, QUARTER);
        }
    }
}

float from_quad(float x, int thread) {
    if (thread < 2) return thread == 0 ? subgroupQuadBroadcast(x, 0) : subgroupQuadBroadcast(x, 1);
    return thread == 2 ? subgroupQuadBroadcast(x, 2) : subgroupQuadBroadcast(x, 3);
}
#else
const bool SHARES_A = false;
#endif

float a_value(int r, int at, int v, float factor) {
#ifdef SUBGROUPS
    if (SHARES_A) return from_quad(quarter[r * QUARTER + v % QUARTER] * factor, v / QUARTER);
#endif
    return own_a(own_rows[r], at, v, OWN_STEP) * factor;
}

float sum_of_a(int r, int at) {
#ifdef SUBGROUPS
    if (SHARES_A) {
        float sum = quarter[r * QUARTER];
        [[unroll]] for (int v = 1; v < QUARTER; v++) sum += quarter[r * QUARTER + v];
        sum += subgroupQuadSwapHorizontal(sum);
        return sum + subgroupQuadSwapVertical(sum);
    }
#endif
    float sum = 0.0;
    [[unroll]] for (int v = 0; v < OWN_STEP; v++) sum += a_value(r, at, v, 1.0);
    return sum;
}

// One row by unsigned codes, with the zero applied to the sum of `a`. Four-bit codes at odd k stay in
// the top of their bytes. They are then 16 times too large, and `a` makes up for it.
vec4 code_products(ivec3 at, Scaling scaling) {
    vec4 zero = BITS > 0 ? scaling.zero * -ZERO_STEP : vec4(-8.0), total = vec4(0.0);
    float sum = 0.0;  // Added up along the way, so that no value of `a` stays in a register.
    if (SHARES_A) total = zero * sum_of_a(0, at.y);
    [[unroll]] for (int v = 0; v < OWN_STEP; v++) {
        Packed packed = own_packed(at, v);
        bool raised = HIGH == 0 && (v & 1) != 0;
        uvec4 bytes = raised ? plane_bytes(packed.low, 4, v, 4) : code_bytes(packed, k_of(v));
        total = fma(vec4(a_value(0, at.y, v, raised ? 0.0625 : 1.0)), byte_of(bytes, v), total);
        if (!SHARES_A) sum += a_value(0, at.y, v, 1.0);
    }
    return SHARES_A ? total : fma(zero, vec4(sum), total);
}

Scaling scaling_at(int k) { return scaling_in(load_header(place, k), k); }

void add_step(ivec3 at) {
#ifdef SUBGROUPS
    if (SHARES_A) load_quarters(at.y);
#endif
    Scaling scaling = scaling_at(own.x + at.x);
    if (TILE == 1 && b_encoding == PACKED_I4) {
        sums[0] = fma(code_products(at, scaling), scaling.scale, sums[0]);
        return;
    }
    vec4 partial[TILE];
    [[unroll]] for (int r = 0; r < TILE; r++) {
        partial[r] = GROUP > 0 ? vec4(0.0) : sums[r];
        if (BITS > 0) partial[r] = scaling.zero * (sum_of_a(r, at.y) * -ZERO_STEP);
    }
    [[unroll]] for (int v = 0; v < OWN_STEP; v++) {
        vec4 weights = value_in(own_packed(at, v), k_of(v));
        [[unroll]] for (int r = 0; r < TILE; r++) {
            partial[r] = fma(vec4(a_value(r, at.y, v, 1.0)), weights, partial[r]);
        }
    }
    [[unroll]] for (int r = 0; r < TILE; r++) {
        sums[r] = GROUP > 0 ? fma(partial[r], scaling.scale, sums[r]) : partial[r];
    }
}

void add_steps(ivec4 batch, Steps steps, int panel, int member) {
    place.b = panel_start(batch, panel) + in_quad * 4;
    place.scales = first_scale + first_scale_of(panel * PANEL + in_quad * 4);
    ivec3 start = ivec3(0, 0, place.b);
    // The pairs of a subgroup read one stretch of memory from end to end, side by side.
    const int SIDE_BY_SIDE = JOINED > PAIR ? JOINED : PAIR, STRETCHES = TEAM / SIDE_BY_SIDE;
    int share = (steps.last - steps.first + STRETCHES - 1) / STRETCHES;
    int first = steps.first + member / SIDE_BY_SIDE * share, last = min(first + share, steps.last);
    own = start + member % PAIR * ivec3(PER_WORD, PER_WORD, PANEL);
    int i = first + member % SIDE_BY_SIDE / PAIR, apart = SIDE_BY_SIDE / PAIR;
    ivec3 step = ivec3(STEP, STEP, STEP / PER_WORD * PANEL);
    int first_shared = SHARES_A ? k_of(in_quad * QUARTER) : 0;
    int end = (last - i) * STEP;
    if (TAP_RANK == 0) own += i * step;  // Then additions can take the place of multiplications.
    [[unroll]] for (int r = 0; r < TILE; r++) own_rows[r] = row_at[r] + own.y + first_shared;
    if (TAP_RANK > 0) {
        for (; i < last; i += apart) add_step(locate(i, TAP_AXES, TAP_RANK + 1).xyz);
    } else if (end > 0) {
        ivec3 at = ivec3(0);
        do {
            add_step(at);
            at += apart * step;
        } while (at.x < end);
    }
    if (!TAIL) return;
    int left = run - tail_start;
    for (int i = member; i < steps.tails * left; i += TEAM) {
        int k = tail_start + i % left;
        ivec3 at = start + locate(i / left, TAP_AXES, TAP_RANK).xyz;
        Packed packed = load_packed(place, k, at.z + (k >> word_shift(b_encoding)) * PANEL, 0);
        vec4 weights = weight_in(packed, k, scaling_at(k));
        [[unroll]] for (int r = 0; r < TILE; r++) sums[r] += a_float(row_at[r] + at.y + k) * weights;
    }
}

void main() {
    int me = LOCAL_INDEX, unit = group_index();
    if (unit >= units) return;
    int panel = choose_sibling(unit % panels);
    int first_row = unit / panels % tiles * TILE, batch_index = unit / panels / tiles;
    ivec4 batch = locate(batch_index, 0, BATCH_RANK);
    if (ROUTED) {
        Axis matrices = axes[TAP_AXES + TAP_RANK + 1];
        int route = column_int(batch_index * column_stride);
        if (route < 0 || route >= matrices.extent.x) return;
        batch.z = route * matrices.strides.x;
        first_scale = route * matrices.strides.y;
    }
    in_quad = me & 3;
    [[unroll]] for (int r = 0; r < TILE; r++) {
        row_at[r] = row_start(batch, first_row + r).y;
        sums[r] = vec4(0.0);
    }
    FOR_SIBLING(add_steps(batch, steps_of(batch_index), panel, me >> 2));
    [[unroll]] for (int r = 0; r < TILE; r++) {
#ifdef SUBGROUPS
        [[unroll]] for (uint apart = 4; apart < 4 * JOINED; apart *= 2) {
            sums[r] += subgroupShuffleXor(sums[r], apart);
        }
#endif
        team_sums[r * THREADS + me] = sums[r];
    }
    barrier();
    // Each thread now finishes whole results, so that neighbours store neighbours.
    for (int i = me; i < min(TILE, rows - first_row) * PANEL; i += THREADS) {
        int r = i >> 4, column = i & 15;
        float sum = 0.0;
        [[unroll]] for (int quad = 0; quad < TEAM; quad += JOINED) {
            sum += team_sums[r * THREADS + quad * 4 + (column >> 2)][column & 3];
        }
        store_sum(batch, row_start(batch, first_row + r).x, panel * PANEL + column, sum);
    }
}
