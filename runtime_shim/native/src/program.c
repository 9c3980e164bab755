// The functions of vkpte.h: a caller's tensors on one side, and the player on the other.
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "elements.h"
#include "playback.h"

enum { CHUNK_BYTES = 16 << 10 };

struct vkpte_program {
    Error error;
    Player player;
    Pool results;   // The last run's outputs.
    int64_t *slots; // For each method, how many its caches hold.
    bool is_open, needs_reset;
};

// One call of a method. Inputs past `input_count` take their defaults.
typedef struct Call {
    vkpte_program *program;
    Error *error;
    const Method *method;
    const vkpte_tensor *inputs;
    size_t input_count;
    int64_t sizes[MAX_SIZES];
    Playback *playback;
} Call;

vkpte_status vkpte_open(const vkpte_options *options, vkpte_program **program) {
    vkpte_program *p = *program = calloc(1, sizeof *p);
    if (!p) return VKPTE_NO_MEMORY;
    if (player_open(&p->player, options, &p->error))
        p->slots = pool_take(&p->player.pool, p->player.files.index.method_count, sizeof *p->slots,
                             &p->error);
    p->is_open = p->slots;
    return p->is_open ? VKPTE_OK : p->error.status;
}

void vkpte_close(vkpte_program *program) {
    if (!program) return;
    player_close(&program->player);
    pool_free(&program->results);
    free(program);
}

static bool is_open(const vkpte_program *program) { return program && program->is_open; }

const char *vkpte_error(const vkpte_program *program) {
    return program ? program->error.text : "the host is out of memory";
}

const vkpte_method *vkpte_method_at(const vkpte_program *program, size_t index) {
    if (!is_open(program) || index >= program->player.files.index.method_count) return NULL;
    return &program->player.files.index.methods[index].signature;
}

const char *vkpte_device_name(const vkpte_program *program) {
    return is_open(program) ? program->player.device.properties.deviceName : "";
}

const char *vkpte_profile_name(const vkpte_program *program) {
    return is_open(program) ? program->player.target->profile : "";
}

void vkpte_reset(vkpte_program *program) {
    if (!is_open(program)) return;
    for (size_t i = 0; i < program->player.files.index.state_count; i++)
        program->player.states[i].is_set = false;
    program->needs_reset = false;
}

// Checking a call

static bool find_method(Call *call, const char *name) {
    const Index *index = &call->program->player.files.index;
    for (size_t i = 0; name && i < index->method_count; i++)
        if (!strcmp(index->methods[i].signature.name, name)) call->method = &index->methods[i];
    if (call->method) return true;
    set_error(call->error, VKPTE_BAD_INPUT, "the plan has no method '%s'; it has",
              name ? name : "");
    for (size_t i = 0; i < index->method_count; i++)
        append_error(call->error, "%s '%s'", i ? "," : "", index->methods[i].signature.name);
    return false;
}

static void append_shape(Error *error, const int64_t *low, const int64_t *high, size_t rank) {
    append_error(error, "[");
    for (size_t axis = 0; axis < MIN(rank, VKPTE_MAX_RANK); axis++) {
        append_error(error, "%s%" PRId64, axis ? ", " : "", low[axis]);
        if (high[axis] != low[axis]) append_error(error, "..%" PRId64, high[axis]);
    }
    append_error(error, "]");
}

static bool check_input(const Call *call, const vkpte_port *port, const vkpte_tensor *given) {
    bool suits = given->dtype == port->dtype && given->rank == port->rank;
    for (size_t axis = 0; suits && axis < port->rank; axis++)
        suits = given->shape[axis] >= port->min_shape[axis] &&
                given->shape[axis] <= port->max_shape[axis];
    if (suits) return true;
    set_error(call->error, VKPTE_BAD_INPUT, "method '%s': input '%s' must be %s",
              call->method->signature.name, port->name, dtype_name(port->dtype));
    append_shape(call->error, port->min_shape, port->max_shape, port->rank);
    append_error(call->error, ", not %s", dtype_name(given->dtype));
    append_shape(call->error, given->shape, given->shape, given->rank);
    return false;
}

static bool read_sizes(Call *call, bool takes_largest) {
    const vkpte_method *method = &call->method->signature;
    size_t least = method->input_count;
    while (least && method->inputs[least - 1].optional) least--;
    if (!takes_largest && (call->input_count < least || call->input_count > method->input_count)) {
        set_error(call->error, VKPTE_BAD_INPUT, "method '%s' got %zu inputs; it takes",
                  method->name, call->input_count);
        for (size_t i = 0; i < method->input_count; i++)
            append_error(call->error, "%s %s'%s'", i ? "," : "", i < least ? "" : "optional ",
                         method->inputs[i].name);
        append_error(call->error, "%s", method->input_count ? "" : " none");
        return false;
    }
    int64_t *size = call->sizes + 1;
    for (size_t i = 0; i < method->input_count; i++) {
        const vkpte_port *port = &method->inputs[i];
        if (i < call->input_count && !check_input(call, port, &call->inputs[i])) return false;
        for (size_t axis = 0; axis < port->rank; axis++) {
            int64_t like = call->method->defaults[i].like[axis];
            if (takes_largest)
                *size++ = port->max_shape[axis];
            else if (i < call->input_count)
                *size++ = call->inputs[i].shape[axis];
            else
                *size++ = like == NONE ? port->min_shape[axis] : call->sizes[like];
        }
    }
    return true;
}

static size_t element_count(const vkpte_tensor *tensor) {
    return vkpte_nbytes(tensor) / dtype_bytes(tensor->dtype);
}

// How many slots the run's positions need. A negative one counts from the end of the whole cache.
static int64_t slots_written(const Call *call) {
    if ((size_t)call->method->positions >= call->input_count) return INT64_MAX;
    const vkpte_tensor *positions = &call->inputs[call->method->positions];
    int64_t end = 0;
    for (size_t i = 0; i < element_count(positions); i++) {
        int32_t position;
        const uint8_t *element =
            (const uint8_t *)positions->data + i * dtype_bytes(positions->dtype);
        if (!convert(&position, VKPTE_INT32, element, positions->dtype, 1) || position < 0)
            return INT64_MAX;
        end = MAX(end, (int64_t)position + 1);
    }
    return end;
}

// Caches grow with the text, and never shrink.
static void choose_slots(Call *call, int64_t needed) {
    const Method *method = call->method;
    int64_t *held = &call->program->slots[method - call->program->player.files.index.methods];
    for (size_t i = 0; i < method->slot_count && (!*held || *held < needed); i++)
        *held = MAX(*held, method->slots[i]);
    call->sizes[0] = *held;
}

static bool find_playback(Call *call) {
    const Method *method = call->method;
    if (!prepare(&call->program->player, method, call->sizes, &call->playback)) return false;
    if (call->playback) return true;
    set_error(call->error, VKPTE_BAD_INPUT, "method '%s' cannot run on inputs of",
              method->signature.name);
    const int64_t *shape = call->sizes + 1;
    for (size_t i = 0; i < method->signature.input_count;
         shape += method->signature.inputs[i++].rank) {
        append_error(call->error, " ");
        append_shape(call->error, shape, shape, method->signature.inputs[i].rank);
    }
    if (*method->conditions)
        append_error(call->error, "; it was traced only for %s", method->conditions);
    return false;
}

// Running it

static bool damaged(const Call *call) {
    return FAIL(call->error, VKPTE_BAD_FILE,
                "the plan does not match its method; compile it again");
}

static bool write_input(const Call *call, const Tensor *tensor) {
    Player *player = &call->program->player;
    const vkpte_method *method = &call->method->signature;
    const vkpte_tensor *given =
        tensor->port < call->input_count ? &call->inputs[tensor->port] : NULL;
    size_t count = element_count(&tensor->held), size = dtype_bytes(tensor->held.dtype);
    if (tensor->port >= method->input_count || (given && element_count(given) != count))
        return damaged(call);
    Range target = range_of(player, call->playback, tensor);
    if (given && given->dtype == tensor->held.dtype)
        return write_range(&player->device, target, given->data);
    uint8_t chunk[CHUNK_BYTES];
    for (size_t done = 0; done < count; done += sizeof chunk / size) {
        size_t part = MIN(sizeof chunk / size, count - done);
        bool fits =
            !given || convert(chunk, tensor->held.dtype,
                              (const uint8_t *)given->data + done * dtype_bytes(given->dtype),
                              given->dtype, part);
        for (size_t i = 0; !given && i < part; i++)
            fits &= convert(chunk + i * size, tensor->held.dtype,
                            &call->method->defaults[tensor->port].fill, VKPTE_FLOAT64, 1);
        if (!fits)
            return FAIL(
                call->error, VKPTE_BAD_INPUT,
                "method '%s': input '%s' has an integer that does not fit the device's 32 bits",
                method->name, method->inputs[tensor->port].name);
        if (!write_range(&player->device, part_of(target, done * size, part * size), chunk))
            return false;
    }
    return true;
}

static bool read_output(const Call *call, const Tensor *tensor, vkpte_dtype dtype, Pool *pool,
                        vkpte_tensor *output) {
    Player *player = &call->program->player;
    size_t count = element_count(&tensor->held), size = dtype_bytes(tensor->held.dtype);
    uint8_t *data = pool_take(pool, count, dtype_bytes(dtype), call->error), chunk[CHUNK_BYTES];
    if (!data) return false;
    *output = tensor->held, output->dtype = dtype, output->data = data;
    Range source = range_of(player, call->playback, tensor);
    if (dtype == tensor->held.dtype) return read_range(&player->device, source, data);
    for (size_t done = 0; done < count; done += sizeof chunk / size) {
        size_t part = MIN(sizeof chunk / size, count - done);
        if (!read_range(&player->device, part_of(source, done * size, part * size), chunk))
            return false;
        if (!convert(data + done * dtype_bytes(dtype), dtype, chunk, tensor->held.dtype, part))
            return damaged(call);
    }
    return true;
}

static const char *message(const Message *messages, size_t count, int64_t number,
                           const char *otherwise) {
    for (size_t i = 0; i < count; i++)
        if (messages[i].number == number) return messages[i].text;
    return otherwise;
}

// An error's text has fields as Python's `format` takes them: {value}, {number} and {limit}.
static bool kernel_failed(const Call *call, Failure failure) {
    const Index *index = &call->program->player.files.index;
    const Method *method = call->method;
    float number;
    memcpy(&number, &failure.value, sizeof number);
    set_error(call->error, VKPTE_BAD_INPUT, "method '%s', %s: ", method->signature.name,
              message(method->calls, method->call_count, failure.call, "a call"));
    const char *text = message(index->errors, index->error_count, failure.code, "it failed");
    for (; *text; text++) {
        const char *end = *text == '{' ? strchr(text, '}') : NULL;
        if (!end)
            append_error(call->error, "%c", *text);
        else if (text[1] == 'n')
            append_error(call->error, "%.3g", number);
        else
            append_error(call->error, "%d", text[1] == 'v' ? failure.value : failure.limit);
        if (end) text = end;
    }
    return false;
}

static bool run(Call *call, Pool *pool, const vkpte_tensor **outputs) {
    vkpte_program *program = call->program;
    const vkpte_method *method = &call->method->signature;
    for (size_t i = 0; i < call->input_count; i++)
        if (!call->inputs[i].data && vkpte_nbytes(&call->inputs[i]))
            return FAIL(call->error, VKPTE_BAD_INPUT, "method '%s': input '%s' has no data",
                        method->name, method->inputs[i].name);
    if (program->needs_reset)
        return FAIL(call->error, VKPTE_NEEDS_RESET,
                    "an earlier run failed after it had begun to change the model's state; reset "
                    "the program");
    choose_slots(call, call->method->slot_count ? slots_written(call) : 0);
    vkpte_tensor *results = pool_take(pool, method->output_count, sizeof *results, call->error);
    if (!results || !find_playback(call)) return false;
    const Plan *plan = &call->playback->plan;
    if (plan->output_count != method->output_count) return damaged(call);
    for (size_t i = 0; i < plan->input_count; i++)
        if (!write_input(call, &plan->inputs[i])) return false;
    Failure failure;
    program->needs_reset = call->playback->has_state;
    if (!play(&program->player, call->playback, &failure)) return false;
    if (failure.code) return kernel_failed(call, failure);
    for (size_t i = 0; i < plan->output_count; i++)
        if (!read_output(call, &plan->outputs[i], method->outputs[i].dtype, pool, &results[i]))
            return false;
    program->needs_reset = false;
    *outputs = results;
    return true;
}

vkpte_status vkpte_run(vkpte_program *program, const char *method, const vkpte_tensor *inputs,
                       size_t input_count, const vkpte_tensor **outputs) {
    *outputs = NULL;
    if (!is_open(program)) return program ? program->error.status : VKPTE_NO_MEMORY;
    Call call = {
        .program = program, .error = &program->error, .inputs = inputs, .input_count = input_count};
    Pool results = {0};
    bool ok =
        find_method(&call, method) && read_sizes(&call, false) && run(&call, &results, outputs);
    pool_free(&program->results);
    program->results = results;
    return ok ? VKPTE_OK : program->error.status;
}

vkpte_status vkpte_warm_up(vkpte_program *program, const char *method, const vkpte_tensor *inputs,
                           size_t input_count) {
    if (!is_open(program)) return program ? program->error.status : VKPTE_NO_MEMORY;
    Call call = {
        .program = program, .error = &program->error, .inputs = inputs, .input_count = input_count};
    if (!find_method(&call, method) || !read_sizes(&call, !input_count))
        return program->error.status;
    // As for a text's first tokens.
    const Method *found = call.method;
    const int64_t *shape = call.sizes + 1;
    for (int64_t i = 0; i < found->positions; i++) shape += found->signature.inputs[i].rank;
    choose_slots(&call,
                 found->slot_count && found->signature.inputs[found->positions].rank ? *shape : 0);
    return find_playback(&call) ? VKPTE_OK : program->error.status;
}
