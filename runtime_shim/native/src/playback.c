#include "playback.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "weights.h"

enum {
    DEFAULT_SUBMIT_MS = 400,
    MAX_DISPATCHES = 2048, // In one command buffer.
    MAX_PENDING = 32,      // Past so many ranges, a barrier costs less than comparing them all.
    WEIGHT_BLOCK_BYTES = 64 << 20,
};

typedef struct Recording {
    struct Recording *next;
    VkCommandBuffer commands;
} Recording;

typedef struct WeightBlock {
    struct WeightBlock *next;
    Block block;
} WeightBlock;

typedef struct Binding {
    Range range;
    bool written;
} Binding;

static void drop(Player *p, Playback *playback) {
    Device *d = &p->device;
    if (!playback) return;
    for (Recording *each = playback->recordings; each; each = each->next)
        if (each->commands)
            d->vk.FreeCommandBuffers(d->handle, d->command_pool, 1, &each->commands);
    if (playback->descriptors) d->vk.DestroyDescriptorPool(d->handle, playback->descriptors, NULL);
    block_destroy(d, &playback->parameters);
    pool_free(&playback->pool);
    free(playback);
}

static void drop_playbacks(Player *p) {
    for (size_t i = 0; i < MAX_PLAYBACKS; i++) drop(p, p->playbacks[i]), p->playbacks[i] = NULL;
}

// Memory

static uint64_t room_for(const Buffer *buffer) { return round_up(MAX(buffer->size, 1), ALIGNMENT); }

static int largest_first(const void *x, const void *y) {
    const Buffer *one = *(const Buffer *const *)x, *other = *(const Buffer *const *)y;
    if (one->size != other->size) return one->size > other->size ? -1 : 1;
    return (one > other) - (one < other);
}

// Two activations share memory only if no dispatch lies in both lifetimes. `order` is first by
// size. Its start, which has been placed, is then kept in the order of the offsets.
static uint64_t lay_out(const Plan *plan, const Buffer **order, uint64_t *places) {
    size_t count = 0;
    uint64_t total = 0;
    for (size_t i = 0; i < plan->buffer_count; i++)
        if (plan->buffers[i].kind == ACTIVATION) order[count++] = &plan->buffers[i];
    qsort(order, count, sizeof(Buffer *), largest_first);
    for (size_t placed = 0; placed < count; placed++) {
        const Buffer *buffer = order[placed];
        uint64_t offset = 0, size = room_for(buffer);
        for (size_t i = 0; i < placed && places[order[i] - plan->buffers] < offset + size; i++)
            if (order[i]->first <= buffer->last && buffer->first <= order[i]->last)
                offset = MAX(offset, places[order[i] - plan->buffers] + room_for(order[i]));
        size_t at = placed;
        for (; at && places[order[at - 1] - plan->buffers] > offset; at--)
            order[at] = order[at - 1];
        order[at] = buffer, places[buffer - plan->buffers] = offset;
        total = MAX(total, offset + size);
    }
    return total;
}

// The arena grows to fit the largest plan so far. Plans run one at a time, so they share it.
static bool reserve_arena(Player *p, Playback *playback, Pool *scratch) {
    const Plan *plan = &playback->plan;
    const Buffer **order = pool_take(scratch, plan->buffer_count, sizeof(Buffer *), p->error);
    playback->places = pool_take(&playback->pool, plan->buffer_count, sizeof(uint64_t), p->error);
    if (!order || !playback->places) return false;
    uint64_t size = lay_out(plan, order, playback->places);
    if (size <= p->arena.size) return true;
    drop_playbacks(p);
    block_destroy(&p->device, &p->arena);
    return block_create(&p->device, &p->arena, size, false);
}

// Gives each head its initial values, but for its first `kept` bytes.
static bool fill_state(Player *p, const State *state, Range memory, uint64_t kept) {
    const Weight *initial = &p->files.index.weights[state->initial];
    uint64_t heads = memory.size == initial->size && !kept ? 1 : state->heads;
    uint64_t held = memory.size / heads, whole_head = initial->size / heads;
    for (uint64_t head = 0; head < heads; head++) {
        Range rest = part_of(memory, head * held + kept, held - kept);
        if (!load_weight(&p->files, &p->device, initial, head * whole_head + kept, rest))
            return false;
    }
    return true;
}

// See RANDOM_STATE in operator_names.py.
static bool is_random_state(const Player *p, const Buffer *buffer) {
    static const char name[] = "vkpte.random";
    const Index *index = &p->files.index;
    const Weight *initial = &index->weights[index->states[buffer->which].initial];
    return buffer->size == sizeof name - 1 && initial->blob_count == 1 &&
           sha256_matches(p->files.compress, name, sizeof name - 1,
                          index->blobs[initial->blobs[0]].digest);
}

// Without a seed from the caller, the clock and the player's address make one.
static bool write_seed(Player *p, Range memory) {
    struct timespec now = {0};
    clock_gettime(CLOCK_REALTIME, &now);
    uint64_t moment = (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
    uint64_t seed = p->has_seed ? p->seed : moment ^ (uint64_t)(uintptr_t)p << 20;
    return write_range(&p->device, memory, (uint32_t[]){(uint32_t)seed, (uint32_t)(seed >> 32), 0});
}

// A cache that grows keeps its contents.
static bool reserve_state(Player *p, const Buffer *buffer) {
    const State *state = &p->files.index.states[buffer->which];
    HeldState *held = &p->states[buffer->which];
    if (held->block.size && held->size == buffer->size) return true;
    drop_playbacks(p);
    Block grown;
    if (!block_create(&p->device, &grown, buffer->size, false)) return false;
    uint64_t kept = MIN(held->size, buffer->size) / state->heads;
    Range old_head = {&held->block, 0, kept}, new_head = {&grown, 0, buffer->size / state->heads};
    if (held->is_set && !(fill_state(p, state, (Range){&grown, 0, buffer->size}, kept) &&
                          spread_range(&p->device, old_head, new_head, state->heads))) {
        block_destroy(&p->device, &grown);
        return false;
    }
    block_destroy(&p->device, &held->block);
    held->block = grown, held->size = buffer->size;
    return true;
}

static bool lacks_room(const Player *p, const Buffer *buffer) {
    return buffer->kind == WEIGHT && !p->weights[buffer->which].range.block;
}

// Takes a block of just the right size for the weights from `first` on, or for as many as fit one.
static bool reserve_weights(Player *p, const Plan *plan, size_t first) {
    uint64_t size = 0;
    size_t end = first;
    for (; end < plan->buffer_count; end++) {
        uint64_t more = lacks_room(p, &plan->buffers[end]) ? room_for(&plan->buffers[end]) : 0;
        if (size && size + more > WEIGHT_BLOCK_BYTES) break;
        size += more;
    }
    WeightBlock *added = pool_take(&p->pool, 1, sizeof *added, p->error);
    if (!added || !block_create(&p->device, &added->block, size, false)) return false;
    added->next = p->weight_blocks, p->weight_blocks = added;
    for (uint64_t offset = 0; first < end; first++) {
        const Buffer *buffer = &plan->buffers[first];
        if (!lacks_room(p, buffer)) continue;
        p->weights[buffer->which].range = (Range){&added->block, offset, buffer->size};
        offset += room_for(buffer);
    }
    return true;
}

static bool load_buffers(Player *p, Playback *playback) {
    const Plan *plan = &playback->plan;
    for (size_t i = 0; i < plan->buffer_count; i++) {
        const Buffer *buffer = &plan->buffers[i];
        playback->has_state |= buffer->kind == STATE && !is_random_state(p, buffer);
        if (buffer->kind == STATE && !reserve_state(p, buffer)) return false;
        if (lacks_room(p, buffer) && !reserve_weights(p, plan, i)) return false;
        if (buffer->kind != WEIGHT || p->weights[buffer->which].is_loaded) continue;
        const Weight *weight = &p->files.index.weights[buffer->which];
        HeldWeight *held = &p->weights[buffer->which];
        held->is_loaded = load_weight(&p->files, &p->device, weight, weight->start, held->range);
        if (!held->is_loaded) return false;
    }
    return true;
}

static bool set_states(Player *p, const Plan *plan) {
    for (size_t i = 0; i < plan->buffer_count; i++) {
        const Buffer *buffer = &plan->buffers[i];
        if (buffer->kind != STATE || p->states[buffer->which].is_set) continue;
        HeldState *held = &p->states[buffer->which];
        Range memory = {&held->block, 0, held->size};
        held->is_set = is_random_state(p, buffer)
                           ? write_seed(p, memory)
                           : fill_state(p, &p->files.index.states[buffer->which], memory, 0);
        if (!held->is_set) return false;
    }
    return true;
}

static Range locate(const Player *p, const Playback *playback, size_t index, uint64_t start,
                    uint64_t size) {
    const Buffer *buffer = &playback->plan.buffers[index];
    if (buffer->kind == WEIGHT) return part_of(p->weights[buffer->which].range, start, size);
    if (buffer->kind == STATE) return (Range){&p->states[buffer->which].block, start, size};
    return (Range){&p->arena, playback->places[index] + start, size};
}

Range range_of(const Player *p, const Playback *playback, const Tensor *tensor) {
    return locate(p, playback, tensor->buffer, tensor->start, vkpte_nbytes(&tensor->held));
}

// Descriptors and parameters

// Operands may share a binding, which then covers them all. An unused binding has no block.
static bool bindings_of(Player *p, const Playback *playback, const Dispatch *dispatch,
                        Binding bindings[MAX_BINDINGS + 1]) {
    uint32_t limit = p->device.properties.limits.maxStorageBufferRange;
    memset(bindings, 0, (MAX_BINDINGS + 1) * sizeof *bindings);
    for (const Operand *o = dispatch->operands; o < dispatch->operands + dispatch->operand_count;
         o++) {
        Binding *binding = &bindings[o->binding];
        Range own = locate(p, playback, o->buffer, o->start, o->size);
        Range other = binding->range.block ? binding->range : own;
        uint64_t start = MIN(own.offset, other.offset);
        uint64_t end = MAX(own.offset + own.size, other.offset + other.size);
        if (own.block != other.block || end - start > limit)
            return FAIL(p->error, VKPTE_BAD_INPUT,
                        "this device has so few bindings that activations must lie within %u bytes "
                        "of each other; use a smaller batch or shorter inputs",
                        limit);
        *binding = (Binding){{own.block, start, end - start}, binding->written || o->written};
    }
    if (dispatch->status_binding)
        bindings[dispatch->status_binding] = (Binding){{&p->status, 0, sizeof(Failure)}, true};
    return true;
}

static uint64_t parameter_bytes(const Dispatch *dispatch) {
    return round_up(dispatch->word_count * sizeof(uint32_t), ALIGNMENT);
}

// An operand's words start with the index of its first element within its binding, and then the
// binding's address. Only the player knows those.
static void complete_words(const Player *p, const Playback *playback, const Dispatch *dispatch,
                           const Binding *bindings, uint32_t *words) {
    memcpy(words, dispatch->words, dispatch->word_count * sizeof *words);
    for (const Operand *o = dispatch->operands; o < dispatch->operands + dispatch->operand_count;
         o++) {
        Range own = locate(p, playback, o->buffer, o->start, o->size);
        uint64_t start = bindings[o->binding].range.offset, address = own.block->address + start;
        uint32_t *at = words + ((size_t)o->slot + 1) * OPERAND_WORDS;
        at[0] += (uint32_t)((own.offset - start) * 8 / playback->plan.buffers[o->buffer].bits);
        at[1] = (uint32_t)address, at[2] = (uint32_t)(address >> 32);
    }
}

// Every binding needs a buffer, so those that go unused get the dispatch's own parameters.
static bool write_set(Player *p, const Playback *playback, const Dispatch *dispatch,
                      const Binding *bindings, Range parameters, VkDescriptorSet *set) {
    Device *d = &p->device;
    uint32_t count = p->pipelines.compiled[dispatch->pipeline].bindings;
    VkDescriptorSetAllocateInfo info = {.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO,
                                        .descriptorPool = playback->descriptors,
                                        .descriptorSetCount = 1,
                                        .pSetLayouts = &p->pipelines.set_layouts[count]};
    if (!check(d, d->vk.AllocateDescriptorSets(d->handle, &info, set), "binding buffers"))
        return false;
    VkDescriptorBufferInfo ranges[MAX_BINDINGS + 1];
    VkWriteDescriptorSet writes[MAX_BINDINGS + 1];
    for (uint32_t i = 0; i <= count; i++) {
        Range range = bindings[i].range.block ? bindings[i].range : parameters;
        ranges[i] = (VkDescriptorBufferInfo){range.block->buffer, range.offset, range.size};
        writes[i] = (VkWriteDescriptorSet){.sType = VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
                                           .dstSet = *set,
                                           .dstBinding = i,
                                           .descriptorCount = 1,
                                           .descriptorType = i ? VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
                                                               : VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER,
                                           .pBufferInfo = &ranges[i]};
    }
    d->vk.UpdateDescriptorSets(d->handle, count + 1, writes, 0, NULL);
    return true;
}

// Gives each dispatch a descriptor set, which a loop's rounds share.
static bool bind(Player *p, Playback *playback, VkDescriptorSet *sets, Pool *scratch) {
    Device *d = &p->device;
    const Plan *plan = &playback->plan;
    VkDescriptorPoolSize sizes[] = {
        {VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER, (uint32_t)plan->dispatch_count},
        {VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 0}};
    uint64_t total = 0;
    for (size_t i = 0; i < plan->dispatch_count; i++) {
        total += parameter_bytes(&plan->dispatches[i]);
        sizes[1].descriptorCount += p->pipelines.compiled[plan->dispatches[i].pipeline].bindings;
    }
    VkDescriptorPoolCreateInfo info = {.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO,
                                       .maxSets = sizes[0].descriptorCount,
                                       .poolSizeCount = COUNT(sizes),
                                       .pPoolSizes = sizes};
    VkDescriptorPool descriptors;
    if (!check(d, d->vk.CreateDescriptorPool(d->handle, &info, NULL, &descriptors),
               "binding buffers"))
        return false;
    playback->descriptors = descriptors;
    uint32_t *words = pool_take(scratch, total, 1, p->error);
    if (!words || !block_create(d, &playback->parameters, total, false)) return false;
    Range own = {&playback->parameters, 0, 0};
    for (size_t i = 0; i < plan->dispatch_count; i++) {
        const Dispatch *dispatch = &plan->dispatches[i];
        Binding bindings[MAX_BINDINGS + 1];
        own = part_of(own, own.size, parameter_bytes(dispatch));
        if (!bindings_of(p, playback, dispatch, bindings) ||
            !write_set(p, playback, dispatch, bindings, own, &sets[i]))
            return false;
        complete_words(p, playback, dispatch, bindings, words + own.offset / sizeof *words);
    }
    return write_range(d, whole(&playback->parameters), words);
}

// Recording

typedef struct Recorder {
    Player *player;
    Playback *playback;
    const VkDescriptorSet *sets;
    Recording *last;
    size_t dispatches, pending_count;
    double seconds;
    Binding pending[MAX_PENDING + MAX_BINDINGS]; // What was touched since the last barrier.
} Recorder;

// A driver resets the device when one submit runs for too long. This is the cautious estimate of
// runtime_shim/player/watchdog.py, in which any but a discrete device may be a phone.
static double seconds_for(const Device *device, const Dispatch *dispatch) {
    bool is_card = device->properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
    double work = (double)dispatch->work, bytes = 0;
    for (size_t i = 0; i < dispatch->operand_count; i++)
        bytes += MIN(dispatch->operands[i].size, 4 * work);
    return is_card ? 20e-6 + work / 50e9 + bytes / 10e9 : 50e-6 + work / 10e9 + bytes / 4e9;
}

static bool conflict(const Binding *x, const Binding *y) {
    return (x->written || y->written) && x->range.block == y->range.block &&
           x->range.offset < y->range.offset + y->range.size &&
           y->range.offset < x->range.offset + x->range.size;
}

static bool start_recording(Recorder *r) {
    Device *d = &r->player->device;
    if (r->last && !end_commands(d, r->last->commands)) return false;
    Recording *added = pool_take(&r->playback->pool, 1, sizeof *added, d->error);
    if (!added) return false;
    *(r->last ? &r->last->next : &r->playback->recordings) = added;
    r->last = added, r->dispatches = r->pending_count = 0, r->seconds = 0;
    return begin_commands(d, &added->commands);
}

static bool record_dispatch(Recorder *r, size_t position) {
    Player *p = r->player;
    Device *d = &p->device;
    const Dispatch *dispatch = &r->playback->plan.dispatches[position];
    double seconds = seconds_for(d, dispatch);
    bool is_full = r->dispatches == MAX_DISPATCHES || r->seconds + seconds > p->max_submit_seconds;
    Binding bindings[MAX_BINDINGS + 1];
    if (((!r->last || is_full) && !start_recording(r)) ||
        !bindings_of(p, r->playback, dispatch, bindings))
        return false;
    r->dispatches++, r->seconds += seconds;

    bool must_wait = r->pending_count > MAX_PENDING;
    for (size_t b = 1; b <= MAX_BINDINGS; b++)
        for (size_t i = 0; bindings[b].range.block && i < r->pending_count; i++)
            must_wait |= conflict(&bindings[b], &r->pending[i]);
    VkCommandBuffer commands = r->last->commands;
    if (must_wait) add_barrier(d, commands), r->pending_count = 0;
    for (size_t b = 1; b <= MAX_BINDINGS; b++)
        if (bindings[b].range.block) r->pending[r->pending_count++] = bindings[b];

    const Compiled *pipeline = &p->pipelines.compiled[dispatch->pipeline];
    d->vk.CmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline->handle);
    d->vk.CmdBindDescriptorSets(commands, VK_PIPELINE_BIND_POINT_COMPUTE,
                                p->pipelines.layouts[pipeline->bindings], 0, 1, &r->sets[position],
                                0, NULL);
    d->vk.CmdDispatch(commands, dispatch->groups[0], dispatch->groups[1], dispatch->groups[2]);
    return true;
}

static bool record_rounds(Recorder *r, size_t start, size_t stop, size_t rounds) {
    while (rounds--)
        for (size_t position = start; position < stop; position++)
            if (!record_dispatch(r, position)) return false;
    return true;
}

static bool record(Player *p, Playback *playback, Pool *scratch) {
    const Plan *plan = &playback->plan;
    if (!plan->dispatch_count) return true;
    VkDescriptorSet *sets =
        pool_take(scratch, plan->dispatch_count, sizeof(VkDescriptorSet), p->error);
    if (!sets || !bind(p, playback, sets, scratch)) return false;
    Recorder r = {.player = p, .playback = playback, .sets = sets};
    size_t start = 0;
    for (const Loop *loop = plan->loops; loop < plan->loops + plan->loop_count;
         start = loop++->stop)
        if (!record_rounds(&r, start, loop->start, 1) ||
            !record_rounds(&r, loop->start, loop->stop, loop->count))
            return false;
    return record_rounds(&r, start, plan->dispatch_count, 1) &&
           (!r.last || end_commands(&p->device, r.last->commands));
}

// Playbacks

// The playback is left empty if the plan does not serve these sizes.
static bool fill_playback(Player *p, Playback *playback, size_t section, const int64_t *sizes,
                          size_t size_count, Pool *scratch) {
    Plan *plan = &playback->plan;
    Bytes bytes;
    playback->sizes = pool_take(&playback->pool, size_count, sizeof *sizes, p->error);
    if (!playback->sizes || !read_section(&p->files, section, scratch, &bytes) ||
        !parse_plan(plan, bytes, &p->files.index, sizes, size_count, &playback->pool, p->error))
        return false;
    if (!plan->serves) return true;
    memcpy(playback->sizes, sizes, size_count * sizeof *sizes);
    // The compiler's own memory is free again before the weights arrive.
    for (size_t i = 0; i < plan->dispatch_count; i++)
        if (!compile_pipeline(&p->pipelines, plan->dispatches[i].pipeline,
                              p->target->subgroup_size))
            return false;
    pipelines_save(&p->pipelines);
    return reserve_arena(p, playback, scratch) && load_buffers(p, playback) &&
           record(p, playback, scratch);
}

static bool load_playback(Player *p, size_t section, const int64_t *sizes, size_t size_count,
                          Playback **result) {
    Pool scratch = {0};
    Playback *playback = calloc(1, sizeof *playback);
    bool ok = playback ? fill_playback(p, playback, section, sizes, size_count, &scratch)
                       : FAIL(p->error, VKPTE_NO_MEMORY, "the host is out of memory");
    pool_free(&scratch);
    *result = ok && playback->plan.serves ? playback : NULL;
    if (!*result) drop(p, playback);
    return ok;
}

static bool is_within(const Choice *choice, const int64_t *sizes, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (sizes[i] < choice->low[i] || sizes[i] > choice->high[i]) return false;
    return true;
}

static bool is_for(const Playback *playback, const Method *method, const int64_t *sizes) {
    return playback && playback->method == method &&
           !memcmp(playback->sizes, sizes, method->size_count * sizeof *sizes);
}

bool prepare(Player *p, const Method *method, const int64_t *sizes, Playback **playback) {
    const Choices *choices = &p->target->plans[method - p->files.index.methods];
    size_t at = 0;
    while (at < MAX_PLAYBACKS - 1 && !is_for(p->playbacks[at], method, sizes)) at++;
    *playback = p->playbacks[at];
    if (!is_for(*playback, method, sizes)) {
        drop(p, *playback);
        *playback = p->playbacks[at] = NULL;
    }
    for (const Choice *each = choices->items; !*playback && each < choices->items + choices->count;
         each++)
        if (is_within(each, sizes, method->size_count) &&
            !load_playback(p, each->section, sizes, method->size_count, playback))
            return false;
    if (!*playback) return true;
    memmove(p->playbacks + 1, p->playbacks, at * sizeof(Playback *));
    p->playbacks[0] = *playback, (*playback)->method = method;
    return set_states(p, &(*playback)->plan);
}

bool play(Player *p, const Playback *playback, Failure *failure) {
    Device *d = &p->device;
    Range status = {&p->status, 0, sizeof *failure};
    bool ok = write_range(d, status, &(Failure){0});
    for (const Recording *each = playback->recordings; ok && each; each = each->next)
        ok = submit(d, each->commands);
    return wait_idle(d) && ok && read_range(d, status, failure);
}

// Some drivers report one size of subgroup and run another, and kernels then go wrong in silence.
static bool try_subgroups(Player *p, bool *passes) {
    Playback *playback;
    Failure failure;
    uint8_t results[2048];
    if (!load_playback(p, (size_t)p->target->trial, &(int64_t){0}, 0, &playback)) return false;
    Range found = {0};
    if (playback && playback->plan.output_count)
        found = range_of(p, playback, playback->plan.outputs);
    found.size = MIN(found.size, sizeof results);
    bool ok = !playback || (play(p, playback, &failure) && read_range(&p->device, found, results));
    *passes = ok && sha256_matches(p->files.compress, results, found.size, p->target->trial_digest);
    drop(p, playback);
    return ok;
}

static bool choose_target(Player *p, const char *profile) {
    const Index *index = &p->files.index;
    for (size_t i = 0; i < index->target_count; i++) {
        bool suits = !strcmp(index->targets[i].profile, profile) &&
                     device_suits(&p->device, &index->targets[i]);
        p->target = &index->targets[i];
        if (suits && p->target->trial != NONE && !try_subgroups(p, &suits)) return false;
        if (suits) return true;
    }
    p->target = NULL;
    return true;
}

bool player_open(Player *p, const vkpte_options *options, Error *error) {
    const Index *index = &p->files.index;
    p->error = error;
    p->has_seed = options->seed, p->seed = options->seed ? *options->seed : 0;
    p->max_submit_seconds =
        (options->max_submit_ms ? options->max_submit_ms : DEFAULT_SUBMIT_MS) / 1e3;
    if (!files_open(&p->files, options, error)) return false;
    p->weights = pool_take(&p->pool, index->weight_count, sizeof *p->weights, error);
    p->states = pool_take(&p->pool, index->state_count, sizeof *p->states, error);
    if (!p->weights || !p->states || !device_open(&p->device, options, index, error) ||
        !pipelines_open(&p->pipelines, &p->device, &p->files, options->pipeline_cache) ||
        !block_create(&p->device, &p->status, sizeof(Failure), true) ||
        !choose_target(p, p->device.profile) ||
        (!p->target && !options->profile && !choose_target(p, "baseline")))
        return false;
    return p->target ||
           FAIL(error, VKPTE_NO_DEVICE, "%s has no plans of the profile '%s' that %s can run",
                p->files.plan.name, options->profile ? options->profile : "baseline",
                p->device.properties.deviceName);
}

void player_close(Player *p) {
    Device *d = &p->device;
    if (d->queue) d->vk.QueueWaitIdle(d->queue);
    drop_playbacks(p);
    for (WeightBlock *each = p->weight_blocks; each; each = each->next)
        block_destroy(d, &each->block);
    for (size_t i = 0; p->states && i < p->files.index.state_count; i++)
        block_destroy(d, &p->states[i].block);
    block_destroy(d, &p->arena);
    block_destroy(d, &p->status);
    block_destroy(d, &d->staging);
    pipelines_close(&p->pipelines);
    device_close(d);
    files_close(&p->files);
    pool_free(&p->pool);
}
