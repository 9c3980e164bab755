// vkpte-run: the C player from a command line.
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "npy.h"

static const char USAGE[] =
    "usage: vkpte-run MODEL.pte MODEL.plan -i X.npy ... -o Y.npy ... [options]\n"
    "  --method NAME    Default: forward, or with --generate, decode.\n"
    "  --generate N     The input is a prompt's ids [1, n], and the output N greedy tokens.\n"
    "  --data FILE.ptd  Repeatable. Those beside the model need not be named.\n"
    "  --device NAME    An index, or part of a name. Default: $VKPTE_DEVICE, or the best.\n"
    "  --profile NAME   Default: the device's own, or else baseline.\n"
    "  --cache FILE     Keeps the driver's compiled shaders.\n"
    "  --seed N         For the model's random numbers. Default: a new one each time.\n"
    "  --force WHAT     staging or noncoherent, for tests.\n"
    "  --list           Shows the device, the profile and the methods, and runs nothing.\n";

enum { MAX_FILES = 256, PROMPT_CHUNK = 128, MAX_TOKENS = 1 << 24 };

typedef struct Job {
    vkpte_options options;
    vkpte_file data[MAX_FILES];
    const char *method, *input_paths[MAX_FILES], *output_paths[MAX_FILES];
    size_t input_count, output_count;
    long token_count;
    uint64_t seed;
    bool lists;
    vkpte_program *program;
    vkpte_tensor inputs[MAX_FILES];
} Job;

__attribute__((format(printf, 1, 2))) static void complain(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("error: ", stderr), vfprintf(stderr, format, arguments), fputs("\n", stderr);
    va_end(arguments);
}
#define FAIL(...) (complain(__VA_ARGS__), false)

static bool is(const char *text, const char *other) { return !strcmp(text, other); }

static bool parse_option(Job *job, const char *name, const char *value) {
    vkpte_options *options = &job->options;
    if (job->input_count == MAX_FILES || job->output_count == MAX_FILES ||
        options->data_count == MAX_FILES)
        return FAIL("there are more than %d files of one kind", MAX_FILES - 1);
    if (is(name, "-i"))
        job->input_paths[job->input_count++] = value;
    else if (is(name, "-o"))
        job->output_paths[job->output_count++] = value;
    else if (is(name, "--data"))
        job->data[options->data_count++].path = value;
    else if (is(name, "--method"))
        job->method = value;
    else if (is(name, "--device"))
        options->device = value;
    else if (is(name, "--profile"))
        options->profile = value;
    else if (is(name, "--cache"))
        options->pipeline_cache = value;
    else if (is(name, "--force") && is(value, "staging"))
        options->force_staging = true;
    else if (is(name, "--force") && is(value, "noncoherent"))
        options->force_noncoherent = true;
    else if (is(name, "--seed")) {
        char *end;
        errno = 0, job->seed = strtoull(value, &end, 10), options->seed = &job->seed;
        if (*end || errno || *value < '0' || *value > '9')
            return FAIL("--seed takes a number from 0 to 2**64 - 1, not '%s'", value);
    } else if (is(name, "--generate")) {
        char *end;
        job->token_count = strtol(value, &end, 10);
        if (*end || job->token_count < 1 || job->token_count > MAX_TOKENS)
            return FAIL("--generate takes a number of tokens, not '%s'", value);
    } else
        return FAIL("'%s %s' is no option; --help lists them", name, value);
    return true;
}

// -i and -o also take the plain words that follow their first file.
static bool parse_arguments(Job *job, char **arguments) {
    vkpte_options *options = &job->options;
    options->data = job->data, options->device = getenv("VKPTE_DEVICE");
    for (const char *last = ""; *arguments; arguments++) {
        const char *word = *arguments;
        if (is(word, "--list"))
            job->lists = true;
        else if (*word == '-') {
            if (!*++arguments) return FAIL("%s needs a value; --help lists the options", word);
            if (!parse_option(job, last = word, *arguments)) return false;
        } else if (!options->model.path)
            options->model.path = word;
        else if (!options->plan.path)
            options->plan.path = word;
        else if (!is(last, "-i") && !is(last, "-o"))
            return FAIL("'%s' is one argument too many", word);
        else if (!parse_option(job, last, word))
            return false;
    }
    for (size_t i = 0; i < job->output_count; i++) {
        const char *suffix = strrchr(job->output_paths[i], '.');
        if (!suffix || strcasecmp(suffix, ".npy") != 0)
            return FAIL("the output %s is not named .npy", job->output_paths[i]);
    }
    return options->plan.path || FAIL("give a model and its plan; --help says how");
}

static void list_ports(const char *kind, const vkpte_port *ports, size_t count) {
    for (const vkpte_port *port = ports; port < ports + count; port++) {
        printf("  %s%s %s: [", port->optional ? "optional " : "", kind, port->name);
        for (size_t axis = 0; axis < port->rank; axis++) {
            printf("%s%lld", axis ? ", " : "", (long long)port->min_shape[axis]);
            if (port->max_shape[axis] > port->min_shape[axis])
                printf("..%lld", (long long)port->max_shape[axis]);
        }
        puts("]");
    }
}

static void list(const vkpte_program *program) {
    printf("%s, with the profile %s\n", vkpte_device_name(program), vkpte_profile_name(program));
    for (size_t i = 0; vkpte_method_at(program, i); i++) {
        const vkpte_method *method = vkpte_method_at(program, i);
        puts(method->name);
        list_ports("input", method->inputs, method->input_count);
        list_ports("output", method->outputs, method->output_count);
    }
}

static const vkpte_method *method_named(const Job *job, const char *name) {
    for (size_t i = 0; vkpte_method_at(job->program, i); i++)
        if (is(vkpte_method_at(job->program, i)->name, name))
            return vkpte_method_at(job->program, i);
    return NULL;
}

static bool run(Job *job, const vkpte_tensor *inputs, size_t count, const vkpte_tensor **outputs) {
    return !vkpte_run(job->program, job->method, inputs, count, outputs) ||
           FAIL("%s", vkpte_error(job->program));
}

static bool save(const Job *job, const vkpte_tensor *outputs) {
    for (size_t i = 0; i < job->output_count; i++) {
        const char *problem = write_npy(job->output_paths[i], &outputs[i]);
        if (problem) return FAIL("%s: %s", job->output_paths[i], problem);
    }
    return true;
}

// Appends tokens to the cache, and gives the likeliest one to follow them.
static bool feed(Job *job, const int64_t *ids, int64_t count, int64_t position, int64_t *next) {
    int64_t positions[PROMPT_CHUNK];
    for (int64_t i = 0; i < count; i++) positions[i] = position + i;
    const vkpte_tensor inputs[] = {{VKPTE_INT64, 2, {1, count}, ids},
                                   {VKPTE_INT64, 1, {count}, positions}};
    const vkpte_tensor *outputs;
    if (!run(job, inputs, 2, &outputs)) return false;
    const float *logits = outputs->data;
    *next = 0;
    for (size_t id = 0; id < vkpte_nbytes(outputs) / sizeof *logits; id++) {
        if (logits[id] != logits[id]) return FAIL("the model gave NaN as a logit");
        if (logits[id] > logits[*next]) *next = (int64_t)id;
    }
    return true;
}

static bool generate(Job *job, const vkpte_method *method) {
    const vkpte_tensor *prompt = job->inputs;
    if (!method || method->input_count != 2 || method->inputs[0].rank != 2 ||
        method->inputs[1].rank != 1 || method->output_count != 1 ||
        method->outputs[0].dtype != VKPTE_FLOAT32 || method_named(job, "encode"))
        return FAIL("--generate needs a decoder whose method maps ids and positions to logits, "
                    "as `vkpte export` makes of most language models");
    if (job->input_count != 1 || job->output_count != 1 || prompt->dtype != VKPTE_INT64 ||
        prompt->rank != 2 || prompt->shape[0] != 1 || !prompt->shape[1])
        return FAIL("--generate takes one input, a prompt's ids as int64 [1, n], and one output");
    int64_t *tokens = calloc(job->token_count, sizeof *tokens);
    if (!tokens) return FAIL("the host is out of memory");
    int64_t length = prompt->shape[1], most = method->inputs[0].max_shape[1];
    int64_t chunk = most > 0 && most < PROMPT_CHUNK ? most : PROMPT_CHUNK;
    bool ok = true;
    for (int64_t at = 0; ok && at < length; at += chunk) {
        int64_t count = length - at < chunk ? length - at : chunk;
        ok = feed(job, (const int64_t *)prompt->data + at, count, at, tokens);
    }
    for (long i = 1; ok && i < job->token_count; i++)
        ok = feed(job, &tokens[i - 1], 1, length + i - 1, &tokens[i]);
    ok = ok && save(job, &(vkpte_tensor){VKPTE_INT64, 1, {job->token_count}, tokens});
    free(tokens);
    return ok;
}

static bool work(Job *job) {
    for (size_t i = 0; i < job->input_count; i++) {
        const char *problem = read_npy(job->input_paths[i], &job->inputs[i]);
        if (problem) return FAIL("%s: %s", job->input_paths[i], problem);
    }
    if (vkpte_open(&job->options, &job->program)) return FAIL("%s", vkpte_error(job->program));
    if (job->lists) return list(job->program), true;
    if (!job->method)
        job->method = job->token_count && method_named(job, "decode") ? "decode" : "forward";
    const vkpte_method *method = method_named(job, job->method);
    if (job->token_count) return generate(job, method);
    if (method && (!job->output_count || job->output_count > method->output_count))
        return FAIL("method '%s' has %zu outputs; give -o a file for the first, or for more",
                    method->name, method->output_count);
    const vkpte_tensor *outputs;
    return run(job, job->inputs, job->input_count, &outputs) && save(job, outputs);
}

int main(int count, char **arguments) {
    if (count == 2 && (is(arguments[1], "--help") || is(arguments[1], "-h")))
        return fputs(USAGE, stdout) < 0;
    Job job = {0};
    bool ok = count && parse_arguments(&job, arguments + 1) && work(&job);
    vkpte_close(job.program);
    for (size_t i = 0; i < job.input_count; i++) free((void *)job.inputs[i].data);
    return !ok;
}
