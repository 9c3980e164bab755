// For libFuzzer. An input is the size of an index in two bytes, the index, and then one section.
// The digests that guard these in a file are left out, so that damage reaches the parser.
#include "plan.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size < 2) return 0;
    size_t cut = MIN(2 + little_endian(data, 2), size);
    Bytes section = {data + cut, size - cut};
    Pool pool = {0};
    Error error;
    Index index;
    if (parse_index(&index, (Bytes){data + 2, cut - 2}, &pool, &error)) {
        parse_pipeline(&(Pipeline){0}, section, &index, &pool, &error);
        if (index.target_count && index.method_count && index.targets->plans->count) {
            const Choice *choice = index.targets->plans->items;
            size_t count = index.methods->size_count;
            parse_plan(&(Plan){0}, section, &index, choice->high, count, &pool, &error);
        }
    }
    pool_free(&pool);
    return 0;
}
