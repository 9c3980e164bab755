// The decoder of weights, for every kernel that reads them in panels.
//
// A weight is a float, an integer code times a scale from `scales`, or with BITS, a block format's
// scale * (code - zero). serialization/vk/blocks.py gives that format's layout. A column of `b` is
// then a row's records, and is bound as PACKED_I4.
//
// The including shader defines
//   the types Columns and Words, with a float or a word for each of WIDTH columns;
//   load_b(at, ahead), where `ahead` is a constant, and load_scales(at);
//   own_bits, which differs from BITS in a sibling with codes of another width.
// Loading and decoding are apart, so that a kernel can do other work while it waits for memory.

// The widths of the planes, and the words that each takes in a record.
#define LOW (BITS > 0 && own_bits == 3 ? 2 : 4)
#define HIGH (BITS > 0 ? own_bits - LOW : 0)
const int RECORD = BITS > 0 ? 2 * GROUP : 1;  // values of k
int plane_words(int width) { return RECORD * width + 31 >> 5; }

// Where the thread's columns begin, in b and in the scales.
struct Place {
    int b, scales;
};

int record_of(Place place, int k) {
    return place.b + int(uint(k) / uint(RECORD)) * ((1 + plane_words(HIGH) + plane_words(LOW)) * PANEL);
}

int in_record(int k) { return int(uint(k) % uint(RECORD)); }

// How far into a plane's part of a panel the word of value k is. Here k is a multiple of eight.
int word_of(int k, int width) { return width == 4 ? k * (PANEL / 8) : (k * width >> 5) * PANEL; }

// The words that hold a value of each column.
struct Packed {
    Words low, high;
};

// Those of value `k + ahead`, where `word` is that of value k outside a block format. In one, k is a
// multiple of eight, and adding `ahead` to its place in the record carries no bit.
Packed load_packed(Place place, int k, int word, int ahead) {
    if (BITS == 0) return Packed(load_b(word, (ahead >> word_shift(b_encoding)) * PANEL), Words(0u));
    int record = record_of(place, k), first = in_record(k);
    Packed packed;
    int low_start = (1 + plane_words(HIGH)) * PANEL;
    packed.low = load_b(record + word_of(first, LOW), low_start + word_of(ahead & -8, LOW));
    packed.high = Words(0u);
    if (HIGH > 0) packed.high = load_b(record + word_of(first, HIGH), PANEL + word_of(ahead & -8, HIGH));
    return packed;
}

// Where in its planes' words a step begins. It is a constant where steps are whole words of each.
int phase_of(int k, int step) { return BITS > 0 ? in_record(k) & 31 & -step : 0; }

// Moves the codes at a phase to the start of their words, so that a step finds them by constants.
Packed from_phase(Packed packed, int phase) {
    if (LOW < 4) packed.low >>= phase * LOW >> 2 & 7;
    if (HIGH > 0 && HIGH < 4) packed.high >>= phase * HIGH >> 2 & 7;
    return packed;
}

// A plane's bits of value k and of the next three of the same parity, as bytes shifted up by `up`.
Words plane_bytes(Words words, int width, int k, int up) {
    int down = (width < 4 ? (k & -8) * width >> 2 & 7 : 0) + (k & 1) * width - up;
    Words moved = words << max(-down, 0) >> max(down, 0);
    return moved & uint((1 << width) - 1 << up) * 0x01010101u;
}

// Codes k, k + 2, k + 4 and k + 6 as bytes, where k % 8 is 0 or 1.
Words code_bytes(Packed packed, int k) {
    Words bytes = plane_bytes(packed.low, LOW, k, 0);
    return HIGH > 0 ? bytes | plane_bytes(packed.high, HIGH, k, LOW) : bytes;
}

// GPUs convert a byte of a word in one instruction.
Columns byte_of(Words bytes, int k) { return Columns(bytes >> (k >> 1 & 3) * 8 & 255u); }

// Value k of the step, before its zero and scale.
Columns value_in(Packed packed, int k) {
    if (BITS > 0) return byte_of(code_bytes(packed, k), k);
    Columns values;
    [[unroll]] for (int c = 0; c < WIDTH; c++) values[c] = float_in(b_encoding, packed.low[c], k);
    return values;
}

// The word with the scale of value k. In a block format, it has the headers of a pair of groups.
Words load_header(Place place, int k) {
    if (GROUP == 0) return Words(0u);
    if (BITS > 0) return load_b(record_of(place, k), 0);
    return load_scales(place.scales + int(uint(k) / uint(GROUP)) * PANEL);
}

struct Scaling {
    Columns scale, zero;  // The zero counts in units of ZERO_STEP.
};
#define ZERO_STEP (float(1 << own_bits) / 64.0)

Scaling scaling_in(Words header, int k) {
    if (GROUP == 0) return Scaling(Columns(1.0), Columns(0.0));
    if (BITS == 0) return Scaling(uintBitsToFloat(header), Columns(0.0));
    int at = int(uint(k) / uint(GROUP) << 4) & 16;
    Words scale = (bitfieldExtract(header, at + 6, 10) << 19) + (127u - 40u << 23);
    return Scaling(uintBitsToFloat(scale), Columns(bitfieldExtract(header, at, 6)));
}

Columns weight_in(Packed packed, int k, Scaling scaling) {
    Columns values = value_in(packed, k);
    if (BITS > 0) values -= scaling.zero * ZERO_STEP;
    return GROUP > 0 ? values * scaling.scale : values;
}
