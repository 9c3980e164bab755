#include "weights.h"

#include <string.h>

#include "elements.h"

enum { CHUNK_BYTES = 256 << 10 };

// The bytes of a weight's blobs, as if they lay one after another.
typedef struct Source {
    Files *files;
    const Weight *weight;
    Sha256 sha; // Of the blob that is being read from its start to its end.
} Source;

static bool read_source(Source *source, uint64_t offset, uint8_t *buffer, size_t size) {
    Files *files = source->files;
    for (size_t part = 0; size && part < source->weight->blob_count; part++) {
        size_t blob = source->weight->blobs[part];
        uint64_t length = files->index.blobs[blob].size;
        if (offset >= length) {
            offset -= length;
            continue;
        }
        size_t count = MIN(size, length - offset);
        if (!read_blob(files, blob, offset, buffer, count)) return false;
        if (!files->places[blob].is_checked) {
            if (!offset) source->sha = sha256_begin(files->compress);
            sha256_add(&source->sha, buffer, count);
            if (offset + count == length && !finish_blob(files, blob, &source->sha)) return false;
        }
        buffer += count, size -= count, offset = 0;
    }
    return true;
}

// Blobs that will be read whole and in order are checked on the way. This checks the others first.
static bool check_others(Source *source, uint64_t start, uint64_t end, uint8_t *buffer,
                         size_t room) {
    Files *files = source->files;
    uint64_t low = 0;
    for (size_t part = 0; part < source->weight->blob_count; part++) {
        size_t blob = source->weight->blobs[part];
        uint64_t high = low + files->index.blobs[blob].size;
        bool is_cut = low < end && high > start && (low < start || high > end);
        if ((is_cut || source->weight->layout == SCALE_PANELS) && !files->places[blob].is_checked)
            for (uint64_t at = low; at < high; at += room)
                if (!read_source(source, at, buffer, MIN(room, high - at))) return false;
        low = high;
    }
    return true;
}

// The first of the file's columns that a unit holds.
static uint64_t first_column(const Weight *w, uint64_t unit) {
    if (w->layout == PLAIN) return unit;
    uint64_t panels = w->units / w->groups;
    return unit / panels * w->columns + unit % panels * PANEL;
}

// Scales come as [channels][count], and all else as [count][channels][taps * merged].
static bool read_columns(Source *source, uint64_t first, size_t count, uint8_t *buffer) {
    const Weight *w = source->weight;
    size_t size = dtype_bytes(w->source), row = w->channels * w->taps * w->merged * size;
    if (w->layout != SCALE_PANELS || count == w->groups * w->columns)
        return read_source(source, first * row, buffer, count * row);
    for (uint64_t channel = 0; channel < w->channels; channel++) {
        uint64_t offset = (channel * w->groups * w->columns + first) * size;
        if (!read_source(source, offset, buffer + channel * count * size, count * size))
            return false;
    }
    return true;
}

// Puts one column's elements into its word of each of a panel's rows.
static void pack_column(const Weight *w, const uint8_t *column, size_t channel_stride,
                        uint8_t *panel) {
    const size_t size = dtype_bytes(w->held_as), row = (size_t)PANEL * 4;
    if (w->taps * w->merged == 1 && channel_stride == size) {
        size_t words = w->channels * size / 4, rest = w->channels * size % 4;
        for (size_t word = 0; word < words; word++)
            memcpy(panel + word * row, column + word * 4, 4);
        if (rest) memcpy(panel + words * row, column + words * 4, rest);
        return;
    }
    for (size_t tap = 0; tap < w->taps * w->merged; tap++) {
        size_t at = tap / w->merged * w->run_words * 4 + tap % w->merged * w->channels * size;
        for (size_t channel = 0; channel < w->channels; channel++, at += size) {
            const uint8_t *element = column + channel * channel_stride + tap * size;
            if (size == 4)
                memcpy(panel + at / 4 * row, element, 4);
            else
                memcpy(panel + at / 4 * row + at % 4, element, size);
        }
    }
}

static void pack_panels(const Weight *w, uint64_t first, uint64_t last, const uint8_t *columns,
                        uint8_t *packed) {
    size_t size = dtype_bytes(w->held_as), bytes = (last - first) * w->unit_bytes;
    uint64_t start = first_column(w, first), count = first_column(w, last) - start;
    size_t channel_stride = size * (w->layout == PANELS ? w->taps * w->merged : count);
    size_t column_stride = w->layout == PANELS ? w->channels * channel_stride : size;
    memset(packed, 0, bytes);
    for (uint64_t unit = first; unit < last; unit++) {
        uint64_t low = first_column(w, unit), high = first_column(w, unit + 1);
        for (uint64_t column = low; column < high; column++)
            pack_column(w, columns + (column - start) * column_stride, channel_stride,
                        packed + (unit - first) * w->unit_bytes + (column - low) * 4);
    }
    for (size_t i = 0; w->swap_nibbles && i < bytes; i++)
        packed[i] = (uint8_t)(packed[i] << 4 | packed[i] >> 4);
}

static bool load_units(Source *source, Device *device, uint64_t start, Range target,
                       Pool *scratch) {
    const Weight *w = source->weight;
    Error *error = source->files->error;
    uint64_t end = MIN(start + target.size, w->units * w->unit_bytes);
    if (start >= end) return true;
    uint64_t first = start / w->unit_bytes, last = (end + w->unit_bytes - 1) / w->unit_bytes;
    uint64_t step = MIN(MAX(CHUNK_BYTES / w->unit_bytes, 1), last - first);
    uint64_t row = w->channels * w->taps * w->merged, row_bytes = row * dtype_bytes(w->source);
    uint64_t room = MAX(step * (w->layout == PLAIN ? 1 : PANEL) * row_bytes, CHUNK_BYTES / 4);

    uint8_t *raw = pool_take(scratch, room, 1, error), *converted = raw, *packed = NULL;
    if (raw && w->source != w->held_as) converted = pool_take(scratch, step, w->unit_bytes, error);
    if (converted)
        packed = w->layout == PLAIN ? converted : pool_take(scratch, step, w->unit_bytes, error);
    uint64_t low = first_column(w, first) * row_bytes, high = first_column(w, last) * row_bytes;
    if (!packed || !check_others(source, low, high, raw, room)) return false;

    bool fits = true;
    for (uint64_t unit = first; unit < last; unit += step) {
        uint64_t next = MIN(unit + step, last), column = first_column(w, unit);
        size_t count = first_column(w, next) - column;
        if (!read_columns(source, column, count, raw)) return false;
        // Reading goes on after an overflow, since a wrong digest would be the better error.
        if (converted != raw) fits &= convert(converted, w->held_as, raw, w->source, count * row);
        if (w->layout != PLAIN) pack_panels(w, unit, next, converted, packed);
        uint64_t from = MAX(unit * w->unit_bytes, start), to = MIN(next * w->unit_bytes, end);
        Range part = part_of(target, from - start, to - from);
        if (!write_range(device, part, packed + (from - unit * w->unit_bytes))) return false;
    }
    return fits ||
           FAIL(error, VKPTE_BAD_FILE, "the weight %s has an integer that does not fit 32 bits",
                source->files->index.blobs[w->blobs[0]].label);
}

bool load_weight(Files *files, Device *device, const Weight *weight, uint64_t start, Range target) {
    Pool scratch = {0};
    Source source = {.files = files, .weight = weight};
    bool ok = load_units(&source, device, start, target, &scratch);
    pool_free(&scratch);
    return ok;
}
