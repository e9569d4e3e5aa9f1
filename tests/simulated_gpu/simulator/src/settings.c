// Reads the settings once, since getenv is unsafe on MXNet's threads while Python sets a variable.
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "devices.h"

static const double MIB = 1 << 20;
static Settings settings;

static double number(const char *name, double fallback, double most) {
    const char *value = getenv(name);
    if (!value) return fallback;

    char *end;
    double parsed = strtod(value, &end);
    if (end == value || *end || !(parsed >= 0 && parsed <= most)) {
        fprintf(stderr, "%s must be a number from 0 to %g, not '%s'.\n", name, most, value);
        _Exit(EXIT_FAILURE);
    }
    return parsed;
}

static const char *text(const char *name) {
    const char *value = getenv(name);
    return value ? strdup(value) : NULL;
}

static void read_settings(void) {
    settings = (Settings){
        .count = number("SIMULATED_GPU_COUNT", 4, MAX_GPUS),
        .capability = number("SIMULATED_GPU_CAPABILITY", 80, 90),
        .memory_bytes = MIB * number("SIMULATED_GPU_MIB", 16384, 1e6),
        .context_bytes = MIB * number("SIMULATED_GPU_CONTEXT_MIB", 0, 1e6),
        .code_bytes = MIB * number("SIMULATED_GPU_CODE_MIB", 400, 1e6),
        .page_bytes = MIB * number("SIMULATED_GPU_PAGE_MIB", 2, 1e6),
        .workspace_rows = number("SIMULATED_GPU_WORKSPACE_ROWS", INFINITY, INFINITY),
        .workspace_ratio = number("SIMULATED_GPU_WORKSPACE_RATIO", 0, 1e6),
        .rnn_ratio = number("SIMULATED_GPU_RNN_RATIO", 0, 1e6),
        .ledger = text("SIMULATED_GPU_LEDGER"),
        .log = text("SIMULATED_GPU_LOG"),
    };
}

const Settings *gpu_settings(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_settings);
    return &settings;
}
