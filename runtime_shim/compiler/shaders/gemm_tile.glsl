// The sums of a register tile: TILE rows by WIDTH columns of one panel.
//
// The including shader includes blocks.glsl, and says how `a` is read: the type Cursor, and loads at
// constant distances from a cursor.

Columns sums[TILE];
ivec2 row_at[TILE];  // in the result, and in a

Columns input_at(Cursor cursor, int k, bool is_whole) {
    return DEPTHWISE ? a_columns(cursor, k * pitch) : Columns(a_value(cursor, k, is_whole));
}

// A step of a block format. Each word is loaded and taken apart once, so that the driver's compiler
// has little to unroll. One row applies the zero to the sum of `a`, and gives the codes in each byte
// of a word a sum of their own, so that they need no shift.
void accumulate_codes(ivec3 at, Place place, Cursor inputs[TILE], Scaling scaling) {
    Columns by_byte[4] = {Columns(0.0), Columns(0.0), Columns(0.0), Columns(0.0)};
    Columns zero = scaling.zero * ZERO_STEP;
    vec4 sums_of_a = vec4(0.0);
    [[unroll]] for (int first = 0; first < STEP; first += 8) {
        Packed packed = from_phase(load_packed(place, at.x, at.z, first), phase_of(at.x, STEP));
        Words bytes[2] = {code_bytes(packed, first), code_bytes(packed, first + 1)};
        [[unroll]] for (int k = 0; k < 8; k++) {
            if (TILE == 1) {
                int byte = k >> 1;
                float x = a_value(inputs[0], first + k, true);
                by_byte[byte] = fma(Columns(x), Columns(bytes[k & 1] & 255u << byte * 8), by_byte[byte]);
                sums_of_a[byte] += x;
                continue;
            }
            Columns weights = (byte_of(bytes[k & 1], k) - zero) * scaling.scale;
            [[unroll]] for (int r = 0; r < TILE; r++) {
                sums[r] = fma(Columns(a_value(inputs[r], first + k, true)), weights, sums[r]);
            }
        }
    }
    if (TILE > 1) return;
    Columns total = by_byte[3];
    [[unroll]] for (int byte = 2; byte >= 0; byte--) total = total * (1.0 / 256.0) + by_byte[byte];
    float sum_of_a = sums_of_a.x + sums_of_a.y + (sums_of_a.z + sums_of_a.w);
    sums[0] = fma(total - zero * sum_of_a, scaling.scale, sums[0]);
}

// Add `length` products from value `k` of a tap. `at` is (k, offset in a, word of b).
void accumulate(ivec3 at, Place place, int length, int k_in_word) {
    Cursor inputs[TILE];
    [[unroll]] for (int r = 0; r < TILE; r++) inputs[r] = a_cursor(row_at[r].y + at.y);
    Scaling scaling = scaling_in(load_header(place, at.x), at.x);
    if (BITS > 0) {
        accumulate_codes(at, place, inputs, scaling);
        return;
    }
#ifdef HALF_PRODUCTS
    if (ALIGNED && !TAIL && TAP_RANK == 0 && a_encoding == F16 && length == 8) {
        uvec4 weights[4];
        [[unroll]] for (int i = 0; i < 4; i++) weights[i] = load_b(at.z, i * PANEL);
        [[unroll]] for (int r = 0; r < TILE; r++) sums[r] += half_products(inputs[r], weights);
        return;
    }
#endif
    Columns partial = Columns(0.0);
    [[unroll]] for (int k = 0; k < length; k++) {
        Packed packed = load_packed(place, at.x, at.z, k);
        if (TILE == 1) {  // One row scales its sum; more share the scaling of each weight.
            partial = fma(input_at(inputs[0], k, length == STEP), value_in(packed, k + k_in_word), partial);
            continue;
        }
        Columns weights = weight_in(packed, k + k_in_word, scaling);
        [[unroll]] for (int r = 0; r < TILE; r++) {
            sums[r] = fma(input_at(inputs[r], k, length == STEP), weights, sums[r]);
        }
    }
    if (TILE == 1) sums[0] = fma(partial, scaling.scale, sums[0]);
}

// The thread's loads begin at column `in_panel` of the panel.
void sum_tile(ivec4 batch, Steps steps, int tile, int panel, int in_panel) {
    [[unroll]] for (int r = 0; r < TILE; r++) {
        row_at[r] = row_start(batch, tile * TILE + r);
        sums[r] = Columns(0.0);
    }
    Place place = Place(panel_start(batch, panel) + in_panel, first_scale_of(panel * PANEL + in_panel));
    ivec3 start = ivec3(0, DEPTHWISE ? panel * PANEL : 0, place.b);
    int i = steps.first, end = steps.last;
    // Every loop tests at the bottom; lanes.glsl says why.
    if (i < end) {
        do {
            accumulate(start + locate(i, TAP_AXES, TAP_RANK + 1).xyz, place, STEP, 0);
        } while (++i < end);
    }
    if (!TAIL || steps.tails == 0 || tail_start == run) return;
    int tap = 0;
    do {
        ivec3 at = start + locate(tap, TAP_AXES, TAP_RANK).xyz;
        int k = tail_start;
        do {
            ivec3 on = ivec3(k, k * pitch, (k >> word_shift(b_encoding)) * PANEL);
            accumulate(at + on, place, 1, k);
        } while (++k < run);
    } while (++tap < steps.tails);
}
