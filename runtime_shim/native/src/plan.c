#include "plan.h"

#include <string.h>

#include "elements.h"

#define MAX_BYTES ((int64_t)1 << 48)
enum { MAX_WORDS = 1024, MAX_GROUPS = 65535, MAX_ROUNDS = 1 << 24 };

typedef struct Number {
    bool is_float;
    int64_t integer;
    double real; // Also set for an integer.
} Number;

// Reads MessagePack. After the first failure every read gives its least value and every list is
// empty, so a parser checks `failed` only before it follows an index.
typedef struct Reader {
    Bytes left;
    bool failed;
    Pool *pool;
    Error *error;
    const Index *index;
    Number *values;
    size_t value_count;
} Reader;

static bool require(Reader *r, bool holds) {
    if (!holds && !r->failed) {
        set_error(r->error, VKPTE_BAD_FILE, "the plan is damaged; compile it again");
        r->failed = true;
    }
    return !r->failed;
}

static const uint8_t *skip(Reader *r, uint64_t size) {
    if (!require(r, size <= r->left.size)) return NULL;
    r->left = (Bytes){r->left.data + size, r->left.size - size};
    return r->left.data - size;
}

static uint64_t big_endian(Reader *r, size_t size) {
    const uint8_t *bytes = skip(r, size);
    uint64_t number = 0;
    for (size_t i = 0; bytes && i < size; i++) number = number << 8 | bytes[i];
    return number;
}

static Number of_integer(int64_t integer) { return (Number){false, integer, (double)integer}; }
static Number of_float(double real) { return (Number){true, 0, real}; }

static Number number(Reader *r) {
    uint64_t tag = big_endian(r, 1);
    if (tag < 0x80 || tag >= 0xe0) return of_integer((int8_t)tag);
    if (tag == 0xc2 || tag == 0xc3) return of_integer(tag == 0xc3);
    if (tag == 0xcb) {
        uint64_t bits = big_endian(r, 8);
        double real;
        memcpy(&real, &bits, sizeof real);
        return of_float(real);
    }
    if (!require(r, tag >= 0xcc && tag <= 0xd3)) return of_integer(0);
    size_t size = (size_t)1 << tag % 4;
    uint64_t bits = big_endian(r, size), sign = tag >= 0xd0 ? (uint64_t)1 << (8 * size - 1) : 0;
    return of_integer((int64_t)((bits ^ sign) - sign));
}

static int64_t within(Reader *r, Number found, int64_t least, int64_t most) {
    bool suits = !found.is_float && found.integer >= least && found.integer <= most;
    return require(r, suits) ? found.integer : least;
}

static int64_t integer(Reader *r, int64_t least, int64_t most) {
    return within(r, number(r), least, most);
}

static size_t index_below(Reader *r, size_t count) {
    return (size_t)integer(r, 0, (int64_t)count - 1);
}

static size_t length(Reader *r) {
    uint64_t tag = big_endian(r, 1), count = tag % 16;
    if (tag == 0xdc || tag == 0xdd)
        count = big_endian(r, tag == 0xdc ? 2 : 4);
    else
        require(r, tag >> 4 == 9);
    return require(r, count <= r->left.size) ? count : 0;
}

static void record(Reader *r, size_t fields) { require(r, length(r) == fields); }

static void *take(Reader *r, size_t count, size_t size) {
    void *memory = r->failed ? NULL : pool_take(r->pool, count, size, r->error);
    r->failed = !memory;
    return memory;
}

// Reads a list's length, takes memory for its items, and loops over them.
#define EACH(r, item, items, count)                                                                \
    (count) = length(r), (items) = take(r, count, sizeof *(items));                                \
    for (size_t item = 0; (item) < (count) && !(r)->failed; (item)++)

static const char *text(Reader *r) {
    uint64_t tag = big_endian(r, 1), size = tag % 32;
    if (tag >= 0xd9 && tag <= 0xdb)
        size = big_endian(r, (size_t)1 << (tag - 0xd9));
    else
        require(r, tag >> 5 == 5);
    const uint8_t *bytes = skip(r, size);
    char *copy = take(r, size + 1, 1);
    return copy && bytes ? memcpy(copy, bytes, size) : "";
}

static void digest(Reader *r, uint8_t *target) {
    require(r, big_endian(r, 2) == (0xc400 | DIGEST_BYTES));
    const uint8_t *bytes = skip(r, DIGEST_BYTES);
    if (bytes) memcpy(target, bytes, DIGEST_BYTES);
}

static vkpte_dtype dtype(Reader *r) {
    int64_t found = integer(r, 0, 255);
    return require(r, dtype_bytes(found)) ? (vkpte_dtype)found : VKPTE_UINT8;
}

static uint64_t times(Reader *r, uint64_t x, uint64_t y) {
    return require(r, !y || x <= MAX_BYTES / y) ? x * y : 1;
}

static int64_t *integers(Reader *r, size_t count) {
    record(r, count);
    int64_t *items = take(r, count, sizeof *items);
    for (size_t i = 0; items && i < count; i++) items[i] = integer(r, 0, INT32_MAX);
    return items;
}

// The index

static void parse_weight(Reader *r, Weight *w) {
    uint64_t stored = 0;
    record(r, 12);
    EACH(r, i, w->blobs, w->blob_count) {
        w->blobs[i] = index_below(r, r->index->blob_count);
        if (!r->failed) stored = times(r, stored + r->index->blobs[w->blobs[i]].size, 1);
    }
    w->layout = (Layout)integer(r, PLAIN, SCALE_PANELS);
    w->source = dtype(r);
    w->held_as = dtype(r);
    w->groups = integer(r, 1, INT32_MAX);
    w->columns = integer(r, 0, MAX_BYTES);
    w->channels = integer(r, 1, INT32_MAX);
    w->taps = integer(r, 1, INT32_MAX);
    w->merged = integer(r, 1, INT32_MAX);
    w->swap_nibbles = integer(r, 0, 1);
    w->start = integer(r, 0, MAX_BYTES);
    w->size = integer(r, 0, MAX_BYTES);

    uint64_t run = times(r, w->merged, w->channels), row = times(r, run, w->taps);
    w->units = w->columns, w->unit_bytes = dtype_bytes(w->held_as);
    if (w->layout != PLAIN) {
        w->run_words = (times(r, run, w->unit_bytes) + 3) / 4;
        w->units = times(r, w->groups, (w->columns + PANEL - 1) / PANEL);
        w->unit_bytes = times(r, times(r, w->run_words, w->taps), (uint64_t)PANEL * 4);
    }
    uint64_t elements = times(r, times(r, w->groups, w->columns), row);
    require(r, w->blob_count && dtype_bytes(w->held_as) <= 4);
    require(r, times(r, elements, dtype_bytes(w->source)) <= stored);
    require(r, w->layout == PANELS || row == w->channels);
    require(r, w->layout != PLAIN || elements == w->columns);
    require(r, w->start + w->size <= round_up(times(r, w->units, w->unit_bytes), ALIGNMENT));
}

static void parse_messages(Reader *r, Message **messages, size_t *count) {
    EACH(r, i, *messages, *count) {
        record(r, 2);
        (*messages)[i].number = integer(r, 0, INT32_MAX);
        (*messages)[i].text = text(r);
    }
}

// An omitted input may take any of the `earlier` sizes.
static void parse_port(Reader *r, vkpte_port *port, Default *omitted, size_t earlier) {
    record(r, 6);
    port->name = text(r);
    port->dtype = dtype(r);
    port->rank = (size_t)within(r, of_integer((int64_t)length(r)), 0, VKPTE_MAX_RANK);
    for (size_t i = 0; i < port->rank; i++) port->min_shape[i] = integer(r, 0, INT32_MAX);
    record(r, port->rank);
    for (size_t i = 0; i < port->rank; i++)
        port->max_shape[i] = integer(r, port->min_shape[i], INT32_MAX);
    port->optional = !r->failed && r->left.size && r->left.data[0] != 0xc0;
    if (port->optional)
        omitted->fill = number(r).real;
    else
        skip(r, 1);
    record(r, port->optional ? port->rank : 0);
    for (size_t i = 0; port->optional && i < port->rank; i++)
        omitted->like[i] = integer(r, NONE, (int64_t)earlier - 1);
}

static void parse_method(Reader *r, Method *method) {
    vkpte_method *signature = &method->signature;
    vkpte_port *inputs, *outputs;
    record(r, 7);
    signature->name = text(r);
    method->size_count = 1;
    signature->input_count = length(r);
    inputs = take(r, signature->input_count, sizeof *inputs);
    method->defaults = take(r, signature->input_count, sizeof *method->defaults);
    for (size_t i = 0; i < signature->input_count && !r->failed; i++) {
        parse_port(r, &inputs[i], &method->defaults[i], method->size_count);
        method->size_count += inputs[i].rank;
    }
    EACH(r, i, outputs, signature->output_count) parse_port(r, &outputs[i], &(Default){0}, 0);
    signature->inputs = inputs, signature->outputs = outputs;
    method->positions = integer(r, NONE, (int64_t)signature->input_count - 1);
    EACH(r, i, method->slots, method->slot_count) method->slots[i] = integer(r, 1, INT32_MAX);
    require(r,
            method->size_count <= MAX_SIZES && (method->positions == NONE) == !method->slot_count);
    method->conditions = text(r);
    parse_messages(r, &method->calls, &method->call_count);
}

static void parse_target(Reader *r, Target *target) {
    const Index *index = r->index;
    size_t method_count;
    record(r, 9);
    target->profile = text(r);
    target->needs = (uint32_t)integer(r, 0, INT32_MAX);
    target->subgroup_size = (uint32_t)integer(r, 1, 128);
    record(r, 3);
    for (size_t i = 0; i < 3; i++) target->matrix_shape[i] = (uint32_t)integer(r, 0, 256);
    target->bindings = (uint32_t)integer(r, 1, MAX_BINDINGS);
    target->binding_bytes = (uint32_t)integer(r, 1, INT32_MAX);
    target->trial = integer(r, NONE, (int64_t)index->section_count - 1);
    digest(r, target->trial_digest);
    EACH(r, m, target->plans, method_count) {
        if (!require(r, m < index->method_count)) return;
        EACH(r, i, target->plans[m].items, target->plans[m].count) {
            Choice *choice = &target->plans[m].items[i];
            record(r, 3);
            choice->section = index_below(r, index->section_count);
            choice->low = integers(r, index->methods[m].size_count);
            choice->high = integers(r, index->methods[m].size_count);
        }
    }
    require(r, method_count == index->method_count);
}

bool parse_index(Index *index, Bytes bytes, Pool *pool, Error *error) {
    Reader *r = &(Reader){.left = bytes, .pool = pool, .error = error, .index = index};
    record(r, 8);
    EACH(r, i, index->sections, index->section_count) {
        record(r, 3);
        index->sections[i].offset = integer(r, 0, MAX_BYTES);
        index->sections[i].size = integer(r, 1, INT32_MAX);
        digest(r, index->sections[i].digest);
    }
    EACH(r, i, index->data_files, index->data_file_count) {
        index->data_files[i] = text(r);
        require(r, !strchr(index->data_files[i], '/'));
    }
    EACH(r, i, index->blobs, index->blob_count) {
        Blob *blob = &index->blobs[i];
        record(r, 5);
        blob->key = text(r);
        blob->offset = integer(r, 0, MAX_BYTES);
        blob->size = integer(r, 0, MAX_BYTES);
        digest(r, blob->digest);
        blob->label = text(r);
    }
    EACH(r, i, index->weights, index->weight_count) parse_weight(r, &index->weights[i]);
    EACH(r, i, index->states, index->state_count) {
        State *state = &index->states[i];
        record(r, 2);
        state->initial = index_below(r, index->weight_count);
        state->heads = integer(r, 1, INT32_MAX);
        if (!r->failed) require(r, index->weights[state->initial].size % state->heads == 0);
    }
    parse_messages(r, &index->errors, &index->error_count);
    EACH(r, i, index->methods, index->method_count) parse_method(r, &index->methods[i]);
    EACH(r, i, index->targets, index->target_count) parse_target(r, &index->targets[i]);
    if (!r->failed) return true;
    *index = (Index){0};
    return false;
}

bool parse_pipeline(Pipeline *pipeline, Bytes bytes, const Index *index, Pool *pool, Error *error) {
    Reader *r = &(Reader){.left = bytes, .pool = pool, .error = error};
    record(r, 5);
    pipeline->shader = text(r);
    pipeline->code = index_below(r, index->section_count);
    pipeline->constant_count = length(r);
    pipeline->constant_ids = take(r, pipeline->constant_count, sizeof(uint32_t));
    pipeline->constant_values = take(r, pipeline->constant_count, sizeof(uint32_t));
    for (size_t i = 0; i < pipeline->constant_count && !r->failed; i++) {
        record(r, 2);
        pipeline->constant_ids[i] = (uint32_t)integer(r, 0, INT32_MAX);
        pipeline->constant_values[i] = (uint32_t)integer(r, INT32_MIN, INT32_MAX);
    }
    pipeline->bindings = (uint32_t)integer(r, 1, MAX_BINDINGS);
    pipeline->uses_subgroups = integer(r, 0, 1);
    return !r->failed;
}

// Expressions, with the meaning that they have in Python

// In the order of FUNCTIONS in serialization/plan/expressions.py.
// clang-format off
typedef enum Function {
    EQ, NE, LT, LE, ADD, SUB, MUL, FLOORDIV, MOD, LSHIFT, MINIMUM, MAXIMUM,
    BIT_LENGTH, ISQRT, TRUEDIV, TRUNC, CEIL, FLOAT32, FLOAT32_BITS
} Function;
// clang-format on

static bool of_integers(Function function, int64_t x, int64_t y, int64_t *result) {
    *result = 0;
    switch (function) {
    case EQ: return x == y;
    case NE: return x != y;
    case LT: return x < y;
    case LE: return x <= y;
    case ADD: return !__builtin_add_overflow(x, y, result);
    case SUB: return !__builtin_sub_overflow(x, y, result);
    case MUL: return !__builtin_mul_overflow(x, y, result);
    case FLOORDIV:
    case MOD: {
        if (!y || x == INT64_MIN) return false;
        bool is_past = x % y && (x < 0) != (y < 0); // C rounds towards zero, and Python down.
        *result = function == MOD ? x % y + (is_past ? y : 0) : x / y - is_past;
        return true;
    }
    case LSHIFT: return y >= 0 && y < 63 && !__builtin_mul_overflow(x, (int64_t)1 << y, result);
    case MINIMUM: *result = MIN(x, y); return true;
    case MAXIMUM: *result = MAX(x, y); return true;
    case BIT_LENGTH:
        for (; x; x /= 2) ++*result;
        return true;
    case ISQRT:
        for (int64_t bit = 1 << 30; bit; bit /= 2)
            *result += (*result + bit) * (*result + bit) <= x ? bit : 0;
        return x >= 0 && x < (int64_t)1 << 62;
    default: *result = x; return true;
    }
}

// False if a guard fails, or if there is no result.
static bool evaluate(Function function, Number x, Number y, Number *result) {
    bool gives_float = function == TRUEDIV || function >= FLOAT32;
    if (!x.is_float && !y.is_float && !gives_float) {
        int64_t whole;
        bool holds = of_integers(function, x.integer, y.integer, &whole);
        *result = of_integer(whole);
        return holds;
    }
    float single = (float)x.real;
    int32_t bits;
    memcpy(&bits, &single, sizeof bits);
    switch (function) {
    case EQ: return x.real == y.real;
    case NE: return x.real != y.real;
    case LT: return x.real < y.real;
    case LE: return x.real <= y.real;
    case ADD: *result = of_float(x.real + y.real); return true;
    case SUB: *result = of_float(x.real - y.real); return true;
    case MUL: *result = of_float(x.real * y.real); return true;
    case MINIMUM: *result = y.real < x.real ? y : x; return true;
    case MAXIMUM: *result = y.real > x.real ? y : x; return true;
    case TRUEDIV: *result = of_float(y.real != 0 ? x.real / y.real : 0); return y.real != 0;
    case TRUNC:
    case CEIL: {
        if (!(x.real > -0x1p62 && x.real < 0x1p62)) return false;
        int64_t whole = (int64_t)x.real;
        *result = of_integer(whole + (function == CEIL && (double)whole < x.real));
        return true;
    }
    case FLOAT32: *result = of_float(single); return true;
    case FLOAT32_BITS: *result = of_integer(bits); return true;
    default: return false; // The compiler writes no other function of a float.
    }
}

static Number any_value(Reader *r) {
    size_t index = index_below(r, r->value_count);
    return r->failed ? of_integer(0) : r->values[index];
}

static int64_t value(Reader *r, int64_t least, int64_t most) {
    return within(r, any_value(r), least, most);
}

// False if the sizes fail a guard.
static bool parse_values(Reader *r, const int64_t *sizes, size_t size_count) {
    // The list of expressions follows the constants, so a second reader looks ahead to count it.
    size_t constant_count = length(r);
    Reader ahead = *r;
    for (size_t i = 0; i < constant_count && !ahead.failed; i++) number(&ahead);
    size_t expression_count = length(&ahead);
    r->failed = ahead.failed;
    r->values = take(r, size_count + constant_count + expression_count, sizeof *r->values);
    if (!r->values) return false;
    for (size_t i = 0; i < size_count; i++) r->values[r->value_count++] = of_integer(sizes[i]);
    for (size_t i = 0; i < constant_count; i++) r->values[r->value_count++] = number(r);
    for (length(r); expression_count--; r->value_count++) {
        record(r, 3);
        Function function = (Function)integer(r, EQ, FLOAT32_BITS);
        Number x = any_value(r);
        Number y = any_value(r);
        if (r->failed || !evaluate(function, x, y, &r->values[r->value_count])) return false;
    }
    return true;
}

// A plan

static void parse_buffer(Reader *r, Buffer *buffer) {
    const Index *index = r->index;
    record(r, 7);
    buffer->kind = (BufferKind)integer(r, ACTIVATION, STATE);
    const size_t counts[] = {1, index->weight_count, index->state_count};
    buffer->which = index_below(r, counts[buffer->kind]);
    buffer->bits = integer(r, 4, 32);
    buffer->size = value(r, 0, MAX_BYTES);
    buffer->first = integer(r, -1, INT32_MAX);
    buffer->last = integer(r, buffer->first, INT32_MAX);
    uint64_t slots = integer(r, 1, INT32_MAX);
    if (r->failed) return;
    if (buffer->kind == WEIGHT) require(r, buffer->size == index->weights[buffer->which].size);
    if (buffer->kind == STATE) {
        const State *state = &index->states[buffer->which];
        uint64_t whole = index->weights[state->initial].size;
        if (require(r, buffer->size <= slots && whole / state->heads % slots == 0))
            buffer->size *= whole / slots;
    }
}

static void parse_tensor(Reader *r, const Plan *plan, Tensor *tensor) {
    vkpte_tensor *held = &tensor->held;
    record(r, 5);
    tensor->port = index_below(r, INT32_MAX);
    tensor->buffer = index_below(r, plan->buffer_count);
    held->dtype = dtype(r);
    uint64_t bytes = dtype_bytes(held->dtype);
    tensor->start = times(r, value(r, 0, MAX_BYTES), bytes);
    held->rank = (size_t)within(r, of_integer((int64_t)length(r)), 0, VKPTE_MAX_RANK);
    for (size_t axis = 0; axis < held->rank; axis++) {
        held->shape[axis] = value(r, 0, INT32_MAX);
        bytes = times(r, bytes, held->shape[axis]);
    }
    if (r->failed) return;
    const Buffer *buffer = &plan->buffers[tensor->buffer];
    require(r, buffer->kind == ACTIVATION && (!bytes || tensor->start + bytes <= buffer->size));
}

static void parse_operand(Reader *r, const Plan *plan, Operand *operand) {
    record(r, 6);
    operand->slot = (uint8_t)index_below(r, MAX_WORDS / OPERAND_WORDS - 1);
    operand->binding = (uint8_t)integer(r, 1, MAX_BINDINGS);
    operand->buffer = (uint32_t)index_below(r, plan->buffer_count);
    operand->start = value(r, 0, MAX_BYTES);
    operand->size = (uint32_t)value(r, 1, INT32_MAX);
    operand->written = integer(r, 0, 1);
    if (r->failed) return;
    uint64_t room = round_up(plan->buffers[operand->buffer].size, ALIGNMENT);
    require(r, operand->start % ALIGNMENT == 0 && operand->start + operand->size <= room);
}

static void parse_dispatch(Reader *r, const Plan *plan, size_t position) {
    Dispatch *d = &plan->dispatches[position];
    record(r, 8);
    d->pipeline = index_below(r, r->index->section_count);
    record(r, 3);
    for (size_t axis = 0; axis < 3; axis++) d->groups[axis] = (uint32_t)value(r, 0, MAX_GROUPS);
    d->work = value(r, 0, INT64_MAX);
    d->status_binding = (uint32_t)integer(r, 0, MAX_BINDINGS);
    size_t least_words = OPERAND_WORDS;
    EACH(r, i, d->operands, d->operand_count) {
        parse_operand(r, plan, &d->operands[i]);
        least_words = MAX(least_words, ((size_t)d->operands[i].slot + 2) * OPERAND_WORDS);
    }
    require(r, d->operand_count <= MAX_OPERANDS);
    d->word_count = integer(r, (int64_t)least_words, MAX_WORDS);
    int64_t like = integer(r, NONE, (int64_t)position - 1);
    d->words = take(r, d->word_count, sizeof *d->words);
    if (!d->words) return;
    if (like != NONE && require(r, plan->dispatches[like].word_count == d->word_count))
        memcpy(d->words, plan->dispatches[like].words, d->word_count * sizeof *d->words);
    for (size_t changes = length(r); changes && !r->failed; changes--) {
        record(r, 2);
        size_t at = index_below(r, d->word_count);
        d->words[at] = (uint32_t)value(r, INT32_MIN, INT32_MAX);
    }
}

bool parse_plan(Plan *plan, Bytes bytes, const Index *index, const int64_t *sizes,
                size_t size_count, Pool *pool, Error *error) {
    Reader *r = &(Reader){.left = bytes, .pool = pool, .error = error, .index = index};
    record(r, 7);
    *plan = (Plan){.serves = parse_values(r, sizes, size_count)};
    if (!plan->serves) return !r->failed;
    EACH(r, i, plan->buffers, plan->buffer_count) parse_buffer(r, &plan->buffers[i]);
    EACH(r, i, plan->inputs, plan->input_count) parse_tensor(r, plan, &plan->inputs[i]);
    EACH(r, i, plan->outputs, plan->output_count) parse_tensor(r, plan, &plan->outputs[i]);
    EACH(r, i, plan->dispatches, plan->dispatch_count) parse_dispatch(r, plan, i);
    EACH(r, i, plan->loops, plan->loop_count) {
        Loop *loop = &plan->loops[i];
        record(r, 3);
        loop->start = integer(r, i ? (int64_t)loop[-1].stop : 0, (int64_t)plan->dispatch_count);
        loop->stop = integer(r, (int64_t)loop->start + 1, (int64_t)plan->dispatch_count);
        loop->count = value(r, 0, MAX_ROUNDS);
    }
    return !r->failed;
}
