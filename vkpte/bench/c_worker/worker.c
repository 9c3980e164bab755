// The C player in a process without Python, for c_player.py, which describes the messages.
//
// usage: worker MODEL PLAN PIPELINE_CACHE DEVICE [PTD...]
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "vkpte.h"

enum { WAIT, OPEN, WARM_UP, RUN, RESET };
enum { FIRST_DATA_ARGUMENT = 5 };

static FILE *replies;

static void *allocate(size_t count, size_t size) {
    void *memory = calloc(count + 1, size);
    if (!memory) fputs("the host is out of memory\n", stderr), exit(1);
    return memory;
}

static void receive(void *buffer, size_t size) {
    if (fread(buffer, 1, size, stdin) != size) fputs("a request was cut short\n", stderr), exit(1);
}

static int64_t receive_word(void) {
    int64_t word;
    receive(&word, sizeof word);
    return word;
}

static void *receive_bytes(void) {
    size_t size = (size_t)receive_word();
    void *bytes = allocate(size, 1);
    receive(bytes, size);
    return bytes;
}

static void receive_tensor(vkpte_tensor *tensor) {
    tensor->dtype = (vkpte_dtype)receive_word();
    tensor->rank = (size_t)receive_word();
    if (tensor->rank > VKPTE_MAX_RANK) fputs("an input has too many axes\n", stderr), exit(1);
    receive(tensor->shape, tensor->rank * sizeof *tensor->shape);
    tensor->data = receive_bytes();
}

static void send_word(int64_t word) { fwrite(&word, sizeof word, 1, replies); }

static void send_bytes(const void *bytes, size_t size) {
    send_word((int64_t)size);
    if (size) fwrite(bytes, 1, size, replies);
}

static void send_tensor(const vkpte_tensor *tensor) {
    send_word(tensor->dtype), send_word((int64_t)tensor->rank);
    fwrite(tensor->shape, sizeof *tensor->shape, tensor->rank, replies);
    send_bytes(tensor->data, vkpte_nbytes(tensor));
}

static int64_t nanoseconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static size_t output_count(const vkpte_program *program, const char *name) {
    size_t index = 0;
    while (strcmp(vkpte_method_at(program, index)->name, name) != 0) index++;
    return vkpte_method_at(program, index)->output_count;
}

static vkpte_status serve(int64_t action, const vkpte_options *options, vkpte_program **program) {
    char *method = receive_bytes();
    size_t count = (size_t)receive_word();
    vkpte_tensor *inputs = allocate(count, sizeof *inputs);
    for (size_t i = 0; i < count; i++) receive_tensor(&inputs[i]);

    const vkpte_tensor *outputs = NULL;
    vkpte_status status = VKPTE_OK;
    int64_t started = nanoseconds(CLOCK_MONOTONIC), busy = nanoseconds(CLOCK_PROCESS_CPUTIME_ID);
    switch (action) {
    case OPEN: status = vkpte_open(options, program); break;
    case WARM_UP: status = vkpte_warm_up(*program, method, inputs, count); break;
    case RUN: status = vkpte_run(*program, method, inputs, count, &outputs); break;
    case RESET: vkpte_reset(*program); break;
    }
    int64_t total = nanoseconds(CLOCK_PROCESS_CPUTIME_ID), ended = nanoseconds(CLOCK_MONOTONIC);

    if (!status) {
        const char *profile = vkpte_profile_name(*program);
        size_t results = outputs ? output_count(*program, method) : 0;
        send_word(ended - started), send_word(total - busy), send_word(total);
        send_bytes(profile, strlen(profile));
        send_word((int64_t)results);
        for (size_t i = 0; i < results; i++) send_tensor(&outputs[i]);
        fflush(replies);
    }
    for (size_t i = 0; i < count; i++) free((void *)inputs[i].data);
    free(inputs), free(method);
    return status;
}

int main(int count, char **arguments) {
    if (count < FIRST_DATA_ARGUMENT) return fputs("run this by `vkpte bench`\n", stderr), 1;
    replies = fdopen(dup(STDOUT_FILENO), "wb");
    // A driver may print.
    if (!replies || dup2(STDERR_FILENO, STDOUT_FILENO) < 0) return perror("the replies' pipe"), 1;

    size_t data_count = (size_t)count - FIRST_DATA_ARGUMENT;
    vkpte_file *data = allocate(data_count, sizeof *data);
    for (size_t i = 0; i < data_count; i++) data[i].path = arguments[FIRST_DATA_ARGUMENT + i];
    const vkpte_options options = {.model.path = arguments[1],
                                   .plan.path = arguments[2],
                                   .pipeline_cache = arguments[3],
                                   .device = arguments[4],
                                   .data = data,
                                   .data_count = data_count};
    vkpte_program *program = NULL;
    vkpte_status status = VKPTE_OK;
    for (int64_t action; !status && fread(&action, sizeof action, 1, stdin);)
        status = serve(action, &options, &program);
    if (status) fprintf(stderr, "%s\n", vkpte_error(program));
    vkpte_close(program), free(data);
    return status != VKPTE_OK;
}
