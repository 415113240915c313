/* Runs the core's calls in another process, for emulated.py. Each message holds one call and all the memory that it uses. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "core.h"

#define WORDS 32
int run(const void *calls, i64 count, i64 threads);

int main(void) {
    struct {
        char op[32];
        i64 threads, words[WORDS];
        i64 buffer_of[WORDS]; /* for a pointer, whose word is then an offset; otherwise -1 */
        i64 sizes[WORDS];
    } call;
    while (fread(&call, sizeof call, 1, stdin)) {
        char *buffers[WORDS];
        for (int i = 0; i < WORDS; i++) {
            buffers[i] = aligned_alloc(64, call.sizes[i] / 64 * 64 + 64);
            if (fread(buffers[i], 1, call.sizes[i], stdin) != (size_t)call.sizes[i]) return 1;
        }
        for (int i = 0; i < WORDS; i++)
            if (call.buffer_of[i] >= 0) call.words[i] += (i64)buffers[call.buffer_of[i]];
        call.words[0] = (i64)dlsym(RTLD_DEFAULT, call.op);
        if (run(call.words, 1, call.threads)) return 1;
        for (int i = 0; i < WORDS; i++) {
            fwrite(buffers[i], 1, call.sizes[i], stdout);
            free(buffers[i]);
        }
        fflush(stdout);
    }
}
