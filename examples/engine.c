/* Two threads share silu(x @ gate.T) * (x @ up.T) on IQ3_S weights.
 *
 *   lanewise export --format IQ3_S --target portable -o kernels
 *   cc -pthread -I kernels examples/engine.c kernels/lanewise_iq3_s_portable.o -o engine
 *   ./engine ROWS COLS TOKENS < input > output
 *
 * The input is the gate's blocks, the up's, then x as floats. The output is floats.
 * For a faster target, such as avx2, change the name here and in the two lines below.
 */
#include "lanewise_iq3_s_portable.h"
#define KERNEL(name) lanewise_iq3_s_portable_##name

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif

enum { THREADS = 2, BLOCK = 256, BLOCK_BYTES = 110 };

static int64_t rows, cols, tokens;
static void *gate, *up, *activations;
static float *out;

static void fail(const char *message) {
    fprintf(stderr, "engine: %s\n", message);
    exit(1);
}

static void *allocate(int64_t size) {
    if (size < 0) fail("that shape is not valid");
    void *memory = malloc(size + 1); /* any address will do, but a multiple of 64 is fastest */
    if (!memory) fail("out of memory");
    return memory;
}

static void *read_input(int64_t size) {
    void *data = allocate(size);
    if (fread(data, 1, size, stdin) != (size_t)size) fail("the input is too short");
    return data;
}

static void *read_matrix(void) {
    void *packed = allocate(KERNEL(packed_size)(rows, cols)), *blocks = read_input(rows * (cols / BLOCK) * BLOCK_BYTES);
    KERNEL(pack)(packed, blocks, rows, cols, 0, rows);
    free(blocks);
    return packed;
}

static void *multiply_band(void *argument) {
    int64_t band = (intptr_t)argument;
    KERNEL(gate_up)(out, gate, up, activations, rows, cols, tokens, rows * band / THREADS, rows * (band + 1) / THREADS);
    return NULL;
}

int main(int count, char **arguments) {
    if (count != 4) fail("usage: engine ROWS COLS TOKENS < input > output");
#ifdef _WIN32
    _setmode(_fileno(stdin), _O_BINARY);
    _setmode(_fileno(stdout), _O_BINARY);
#endif
    rows = atoll(arguments[1]), cols = atoll(arguments[2]), tokens = atoll(arguments[3]);
    gate = read_matrix();
    up = read_matrix();
    activations = allocate(KERNEL(activations_size)(cols, tokens));
    KERNEL(quantize)(activations, read_input(tokens * cols * sizeof(float)), cols, tokens, 0, tokens);

    out = allocate(tokens * rows * sizeof(float));
    pthread_t threads[THREADS];
    for (intptr_t band = 0; band < THREADS; band++)
        if (pthread_create(&threads[band], NULL, multiply_band, (void *)band)) fail("cannot start a thread");
    for (int band = 0; band < THREADS; band++) pthread_join(threads[band], NULL);
    fwrite(out, sizeof(float), tokens * rows, stdout);
}
