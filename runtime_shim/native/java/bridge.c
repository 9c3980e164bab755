// The native methods of vkpte/Program.java, which checks every argument and holds the lock.
//
// Text crosses as UTF-8 bytes: JNI's strings take only modified UTF-8, and a path or a driver's
// name may be anything. Text from Java ends in a zero.
#include <jni.h>
#include <stdlib.h>
#include <string.h>

#include "vkpte.h"

#define NATIVE(type, name) JNIEXPORT type JNICALL Java_vkpte_Program_native##name
#define STATIC JNIEnv *env, __attribute__((unused)) jclass type

// Program.java has the same numbers.
enum { TEXT_ERROR, TEXT_DEVICE, TEXT_PROFILE };
enum { RANGE_WORDS = 3, LAYOUT_WORDS = 2 + VKPTE_MAX_RANK };

// Java holds a pointer as a long. NOLINTNEXTLINE(performance-no-int-to-ptr)
static void *pointer(jlong address) { return (void *)(uintptr_t)address; }

static void store_pointer(JNIEnv *env, jlongArray cell, const void *value) {
    jlong address = (jlong)(uintptr_t)value;
    (*env)->SetLongArrayRegion(env, cell, 0, 1, &address);
}

static jbyteArray to_bytes(JNIEnv *env, const char *text) {
    jsize size = (jsize)strlen(text);
    jbyteArray bytes = (*env)->NewByteArray(env, size);
    if (bytes) (*env)->SetByteArrayRegion(env, bytes, 0, size, (const jbyte *)text);
    return bytes;
}

static jlongArray to_longs(JNIEnv *env, const jlong *words, size_t count) {
    jlongArray longs = (*env)->NewLongArray(env, (jsize)count);
    if (longs) (*env)->SetLongArrayRegion(env, longs, 0, (jsize)count, words);
    return longs;
}

// The caller frees it. It is NULL if the host is out of memory.
static char *from_bytes(JNIEnv *env, jbyteArray bytes) {
    jsize size = (*env)->GetArrayLength(env, bytes);
    char *text = malloc(size);
    if (text) (*env)->GetByteArrayRegion(env, bytes, 0, size, (jbyte *)text);
    return text;
}

// Takes the next of several texts that lie end to end. An empty one stands for NULL.
static const char *next_text(const char **cursor) {
    const char *text = *cursor;
    *cursor += strlen(text) + 1;
    return *text ? text : NULL;
}

// `texts` has the pipeline cache, the device, the profile and each file's path. `ranges` has each
// file's descriptor, offset and size. The files are the model, the plan and the .ptd files.
NATIVE(jint, Open)
(STATIC, jbyteArray texts, jlongArray ranges, jboolean has_seed, jlong seed, jlongArray handle) {
    jsize count = (*env)->GetArrayLength(env, ranges) / RANGE_WORDS;
    char *text = from_bytes(env, texts);
    vkpte_file *files = calloc(count, sizeof *files);
    vkpte_status status = VKPTE_NO_MEMORY;
    if (text && files) {
        const char *cursor = text;
        vkpte_options options = {.data = files + 2, .data_count = count - 2};
        options.pipeline_cache = next_text(&cursor);
        options.device = next_text(&cursor);
        options.profile = next_text(&cursor);
        options.seed = has_seed ? &(uint64_t){(uint64_t)seed} : NULL;
        for (jsize i = 0; i < count; i++) {
            jlong range[RANGE_WORDS];
            (*env)->GetLongArrayRegion(env, ranges, i * RANGE_WORDS, RANGE_WORDS, range);
            files[i] = (vkpte_file){.path = next_text(&cursor),
                                    .descriptor = (int)range[0],
                                    .offset = range[1],
                                    .size = range[2]};
        }
        options.model = files[0], options.plan = files[1];
        vkpte_program *program;
        status = vkpte_open(&options, &program);
        store_pointer(env, handle, program);
    }
    free(text), free(files);
    return status;
}

NATIVE(void, Close)(STATIC, jlong program) { (void)env, vkpte_close(pointer(program)); }

NATIVE(void, Reset)(STATIC, jlong program) { (void)env, vkpte_reset(pointer(program)); }

NATIVE(jbyteArray, Text)(STATIC, jlong program, jint which) {
    if (which == TEXT_DEVICE) return to_bytes(env, vkpte_device_name(pointer(program)));
    if (which == TEXT_PROFILE) return to_bytes(env, vkpte_profile_name(pointer(program)));
    return to_bytes(env, vkpte_error(pointer(program)));
}

// Null past the last.
NATIVE(jbyteArray, MethodName)(STATIC, jlong program, jint index) {
    const vkpte_method *method = vkpte_method_at(pointer(program), index);
    return method ? to_bytes(env, method->name) : NULL;
}

static const vkpte_port *port_at(jlong program, jint method_index, bool is_output, size_t index) {
    const vkpte_method *method = vkpte_method_at(pointer(program), method_index);
    if (is_output) return index < method->output_count ? &method->outputs[index] : NULL;
    return index < method->input_count ? &method->inputs[index] : NULL;
}

// Null past the last.
NATIVE(jbyteArray, PortName)(STATIC, jlong program, jint method, jboolean is_output, jint index) {
    const vkpte_port *port = port_at(program, method, is_output, index);
    return port ? to_bytes(env, port->name) : NULL;
}

// The dtype, whether it is optional, the smallest shape and the largest.
NATIVE(jlongArray, Port)(STATIC, jlong program, jint method, jboolean is_output, jint index) {
    const vkpte_port *port = port_at(program, method, is_output, index);
    jlong words[2 + 2 * VKPTE_MAX_RANK] = {port->dtype, port->optional};
    memcpy(words + 2, port->min_shape, port->rank * sizeof *words);
    memcpy(words + 2 + port->rank, port->max_shape, port->rank * sizeof *words);
    return to_longs(env, words, 2 + 2 * port->rank);
}

// `layouts` has each input's dtype, rank and shape. Without `outputs`, it only warms up. It gives
// -1 if the host is out of memory before the program is called.
NATIVE(jint, Run)
(STATIC, jlong program, jbyteArray name, jlongArray layouts, jobjectArray buffers,
 jlongArray outputs) {
    jsize count = (*env)->GetArrayLength(env, buffers);
    char *method = from_bytes(env, name);
    vkpte_tensor *inputs = calloc((size_t)count + 1, sizeof *inputs);
    jint status = -1;
    if (method && inputs) {
        for (jsize i = 0; i < count; i++) {
            jlong layout[LAYOUT_WORDS];
            (*env)->GetLongArrayRegion(env, layouts, i * LAYOUT_WORDS, LAYOUT_WORDS, layout);
            inputs[i].dtype = (vkpte_dtype)layout[0], inputs[i].rank = (size_t)layout[1];
            memcpy(inputs[i].shape, layout + 2, sizeof inputs[i].shape);
            // The array keeps the buffer alive until this call returns.
            jobject buffer = (*env)->GetObjectArrayElement(env, buffers, i);
            inputs[i].data = (*env)->GetDirectBufferAddress(env, buffer);
            (*env)->DeleteLocalRef(env, buffer);
        }
        const vkpte_tensor *results = NULL;
        status = (jint)(outputs ? vkpte_run(pointer(program), method, inputs, count, &results)
                                : vkpte_warm_up(pointer(program), method, inputs, count));
        if (outputs) store_pointer(env, outputs, results);
    }
    free(method), free(inputs);
    return status;
}

// The dtype and the shape.
NATIVE(jlongArray, Output)(STATIC, jlong outputs, jint index) {
    const vkpte_tensor *output = (const vkpte_tensor *)pointer(outputs) + index;
    jlong words[1 + VKPTE_MAX_RANK] = {output->dtype};
    memcpy(words + 1, output->shape, output->rank * sizeof *words);
    return to_longs(env, words, 1 + output->rank);
}

NATIVE(void, CopyOutput)(STATIC, jlong outputs, jint index, jobject buffer) {
    const vkpte_tensor *output = (const vkpte_tensor *)pointer(outputs) + index;
    size_t size = vkpte_nbytes(output);
    if (size) memcpy((*env)->GetDirectBufferAddress(env, buffer), output->data, size);
}
