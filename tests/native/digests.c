// Prints the SHA256 of each start of a pattern: by the processor's instructions, and without them.
#include <stdio.h>

#include "sha256.h"

int main(void) {
    const Compress ways[] = {sha256_fastest(), sha256_portable};
    if (ways[0] == ways[1]) return fputs("the SHA instructions were not chosen\n", stderr), 1;
    uint8_t pattern[256], digest[DIGEST_BYTES];
    for (size_t i = 0; i < sizeof pattern; i++) pattern[i] = (uint8_t)i;
    for (size_t way = 0; way < 2; way++)
        for (size_t size = 0; size <= sizeof pattern; size++) {
            Sha256 sha = sha256_begin(ways[way]);
            sha256_add(&sha, pattern, size);
            sha256_end(&sha, digest);
            for (size_t i = 0; i < DIGEST_BYTES; i++) printf("%02x", digest[i]);
            puts("");
        }
}
