#version 450
// torchvision's roi_align. A thread averages bilinear samples over one bin of one box and channel.
//
// A bin's samples may be more than a loop can take, and the images more than a binding holds. So a
// dispatch adds to `result` only a range of the samples that lie on the image, and only for the
// boxes whose image is among `source`'s. The first element of `image` numbers the first of those.
//
// The axes are box, channel, and the bin's row and column. Their strides are those of (result,
// source, boxes, bin), where a bin's number is its row times `columns`, plus its column. No piece of
// the work divides the bins.
#define ARGUMENTS int count; int rows; int columns; int height; int width; int row_stride; \
    int column_stride; int image_stride; int box_stride; int images; int all_images; int ratio; \
    int first_sample; int most_samples; float scale;
#include "common.glsl"
#include "math.glsl"

layout(local_size_x = 64) in;
layout(constant_id = 8) const int RANK = 1;
layout(constant_id = 9) const bool ALIGNED = false;

OUTPUT(0, result)
INPUT(1, source)
INPUT(2, boxes)
INPUT(3, image)
STATUS(4)

// A bin along one axis. Of its `samples`, only `near` from `first` on can lie on the image.
struct Span {
    float start, size;
    int samples, first, near;
};

Span span_of(float low, float high, int bin, int bins, int pixels) {
    precise float start = low * scale - (ALIGNED ? 0.5 : 0.0);
    precise float extent = (high * scale - (ALIGNED ? 0.5 : 0.0)) - start;
    if (is_nan(extent) || is_inf(extent)) return Span(0.0, 0.0, 0, 0, 0);
    float size = divide(ALIGNED ? extent : max(extent, 1.0), float(bins));
    precise float bin_start = start + float(bin) * size;
    if (ratio > 0) return Span(bin_start, size, ratio, 0, ratio);
    float samples = clamp(ceil(size), 0.0, 1e9), gap = max(size / max(samples, 1.0), 0.5);
    // Several samples are from half a pixel to one pixel apart.
    float first = clamp(floor((-1.0 - bin_start) / gap) - 2.0, 0.0, max(samples - 1.0, 0.0));
    float last = clamp(ceil((float(pixels) - bin_start) / gap) + 2.0, first + 1.0, 2e9);
    return Span(bin_start, size, int(samples), int(first), int(min(last, samples) - first));
}

float position(Span span, int step) {
    precise float into = (float(span.first + step) + 0.5) * span.size;
    precise float at = span.start + divide(into, float(span.samples));
    return at;
}

float bilinear(int start, vec2 at) {
    if (any(lessThan(at, vec2(-1.0))) || any(greaterThan(at, vec2(width, height)))) return 0.0;
    ivec2 last = ivec2(width, height) - 1, strides = ivec2(column_stride, row_stride);
    at = clamp(at, vec2(0.0), vec2(last));
    ivec2 low = clamp(ivec2(at), ivec2(0), last);
    ivec2 a = low * strides, b = min(low + 1, last) * strides;
    vec2 ahead = at - vec2(low), behind = 1.0 - ahead;
    return behind.y * behind.x * source_float(start + a.y + a.x)
        + behind.y * ahead.x * source_float(start + a.y + b.x)
        + ahead.y * behind.x * source_float(start + b.y + a.x)
        + ahead.y * ahead.x * source_float(start + b.y + b.x);
}

void main() {
    int i = THREAD_INDEX;
    if (i >= count) return;
    ivec4 at = locate(i, 0, RANK);
    int number = boxes_int(at.z), own = number - image_int(0);
    if (uint(number) >= uint(all_images)) fail(BAD_INDEX, number, all_images);
    if (uint(own) >= uint(images)) return;
    vec4 box;
    [[unroll]] for (int k = 0; k < 4; k++) box[k] = boxes_float(at.z + (k + 1) * box_stride);
    Span x = span_of(box.x, box.z, at.w % columns, columns, width);
    Span y = span_of(box.y, box.w, at.w / columns, rows, height);
    int stop = min(x.near * y.near, first_sample + most_samples);
    if (first_sample >= stop) return;
    float total = 0.0;
    for (int k = first_sample; k < stop; k++) {
        vec2 place = vec2(position(x, k % x.near), position(y, k / x.near));
        total += bilinear(at.y + own * image_stride, place);
    }
    result_store(at.x, result_float(at.x) + divide(total, float(x.samples) * float(y.samples)));
}
