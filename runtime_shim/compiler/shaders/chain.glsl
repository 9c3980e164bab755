// A chain of elementwise functions, spelled in specialisation constants; see launch.py.
//
// Registers 0 to 6 hold the inputs, and register 7 + n the result of link n. FORMn has four bits
// each for the registers of the link's three operands and for its result's encoding, and then one
// that says whether it works on integers. All of that is known when the pipeline is made, so what is
// left after pruning is straight-line code.

layout(constant_id = 32) const int LINKS = 0;
layout(constant_id = 33) const int OP0 = 0;
layout(constant_id = 34) const int FORM0 = 0;
layout(constant_id = 35) const int OP1 = 0;
layout(constant_id = 36) const int FORM1 = 0;
layout(constant_id = 37) const int OP2 = 0;
layout(constant_id = 38) const int FORM2 = 0;
layout(constant_id = 39) const int OP3 = 0;
layout(constant_id = 40) const int FORM3 = 0;
layout(constant_id = 41) const int OP4 = 0;
layout(constant_id = 42) const int FORM4 = 0;
layout(constant_id = 43) const int OP5 = 0;
layout(constant_id = 44) const int FORM5 = 0;
layout(constant_id = 45) const int OP6 = 0;
layout(constant_id = 46) const int FORM6 = 0;
layout(constant_id = 47) const int OP7 = 0;
layout(constant_id = 48) const int FORM7 = 0;

const int FIRST_LINK = 7;
const int NUMBER = 15;  // Not a register: the operand is a number in the parameters.

// Each value is kept in both types. The driver drops the one that no link reads.
float floats[NUMBER + 1];
int ints[NUMBER + 1];

void run_link(int n, int op, int form) {
    ivec4 numbers = links[n];
    ivec3 from = ivec3(form & 15, form >> 4 & 15, form >> 8 & 15);
    int encoding = form >> 12 & 15;
    uint word;
#ifndef FLOATS_ONLY
    current_call = numbers.w;
    if ((form >> 16) != 0) {
        ivec3 x = ivec3(from.x == NUMBER ? numbers.x : ints[from.x],
                        from.y == NUMBER ? numbers.y : ints[from.y],
                        from.z == NUMBER ? numbers.z : ints[from.z]);
        int y = of_ints(op, encoding, x.x, x.y, x.z);
        word = holds_floats(encoding) ? floatBitsToUint(float(y)) : int_word(encoding, y);
    } else
#endif
    {
        vec3 x = vec3(from.x == NUMBER ? intBitsToFloat(numbers.x) : floats[from.x],
                      from.y == NUMBER ? intBitsToFloat(numbers.y) : floats[from.y],
                      from.z == NUMBER ? intBitsToFloat(numbers.z) : floats[from.z]);
        float y = of_floats(op, x.x, x.y, x.z);
#ifndef FLOATS_ONLY
        if (encoding == I64) {
            // PyTorch leaves this cast undefined, and models such as T5 make it and discard it.
            if (is_nan(y) || is_inf(y)) y = 0.0;
            if (y < -2147483648.0 || y >= 2147483648.0) fail(OVERFLOW, 0, 0);
        }
#endif
        word = holds_floats(encoding) ? floatBitsToUint(y) : float_word(encoding, y);
    }
    if (encoding == F16) word = floatBitsToUint(float_in(F16, half_bits(uintBitsToFloat(word)), 0));
    // A call's number is never negative. The driver cannot know that this changes nothing, so it
    // cannot merge or reorder two links, which would round differently from PyTorch.
    if (LINKS > n + 1) word ^= uint(numbers.w >> 31);
    floats[FIRST_LINK + n] = holds_floats(encoding) ? uintBitsToFloat(word) : float(int(word));
    ints[FIRST_LINK + n] = holds_floats(encoding) ? int(uintBitsToFloat(word)) : int(word);
}

#define LINK(n) if (LINKS > n) run_link(n, OP##n, FORM##n);

void run_chain() {
    LINK(0)
#if CHAIN_LINKS >= 4
    LINK(1) LINK(2) LINK(3)
#endif
#if CHAIN_LINKS >= 8
    LINK(4) LINK(5) LINK(6) LINK(7)
#endif
}
