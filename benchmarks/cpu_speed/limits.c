/* What the processor can do at best: one loop that only reads, and one that only multiplies. */
#include <omp.h>
#include <stdint.h>

#if defined(__AVX512F__)
#define BYTES 64
#elif defined(__AVX2__)
#define BYTES 32
#else
#define BYTES 16
#endif
#define UNROLL _Pragma("GCC unroll 16")
#define SUMS 14 /* more than the products that can be under way at once */

typedef float vf __attribute__((vector_size(BYTES)));
typedef int32_t vi __attribute__((vector_size(BYTES)));

volatile float kept; /* so that neither loop is optimised away */

/* Each thread reads its share in several streams at once, and asks for each line `lead` bytes early. */
void read_all(const char *memory, int64_t bytes, int threads, int streams, int lead) {
#pragma omp parallel num_threads(threads)
    {
        const int64_t length = bytes / threads / streams / 64 * 64;
        const char *first = memory + omp_get_thread_num() * streams * length;
        vi seen = {0};
        for (int64_t at = 0; at < length; at += 64)
            for (int stream = 0; stream < streams; stream++) {
                const char *line = first + stream * length + at;
                if (lead) __builtin_prefetch(line + lead, 0, 2);
                seen |= *(const vi *)line;
            }
        kept = seen[0];
    }
}

/* Returns the number of products. */
int64_t multiply(int64_t turns, int threads) {
#pragma omp parallel num_threads(threads)
    {
        vf sums[SUMS], x = (vf){0} + 0.5f + 0 * kept;
        UNROLL for (int i = 0; i < SUMS; i++) sums[i] = x * (float)i;
        for (int64_t turn = 0; turn < turns; turn++) {
            UNROLL for (int i = 0; i < SUMS; i++) {
#if defined(__AVX512BF16__)
                __asm__("vdpbf16ps %1, %1, %0" : "+v"(sums[i]) : "v"(x));
#else
                sums[i] = sums[i] * x + x;
#endif
            }
        }
        UNROLL for (int i = 0; i < SUMS; i++) kept = sums[i][0];
    }
#if defined(__AVX512BF16__)
    return turns * threads * SUMS * BYTES / 2;
#else
    return turns * threads * SUMS * BYTES / 4;
#endif
}
