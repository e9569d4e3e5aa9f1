// The simulated GPUs, which every stand-in for an NVIDIA library shares.
#pragma once

#include <stddef.h>

enum { MAX_GPUS = 8 };

// The values of cudaError_t. Success is 0 in NVIDIA's other libraries too.
typedef enum {
    SUCCESS = 0,
    OUT_OF_MEMORY = 2,
    INITIALIZATION_ERROR = 3,
    INVALID_DEVICE = 101,
} Status;

// The SIMULATED_GPU_* variables, read once a process. ../../README.rst describes them.
typedef struct {
    int count;
    int capability;
    size_t memory_bytes;
    size_t context_bytes;
    size_t code_bytes;
    size_t page_bytes;
    double workspace_rows;
    double workspace_ratio;
    double rnn_ratio;
    const char *ledger;
    const char *log;
} Settings;

const Settings *gpu_settings(void);

// What this process has asked of the driver. driver.py reads the same fields.
typedef struct {
    _Atomic size_t mallocs;
    _Atomic size_t frees;
    _Atomic size_t bytes_to_device;
    _Atomic size_t bytes_to_host;
    _Atomic size_t bytes_between_devices;
} Counts;

extern Counts gpu_counts;

// The GPU that the calling thread has selected.
extern _Thread_local int gpu_current;

// INITIALIZATION_ERROR in a child that was forked after its parent had opened a GPU.
Status gpu_usable(void);

// Opens the current GPU, which costs this process a context the first time.
Status gpu_open(void);
int gpu_is_open(int gpu);

// Loads cuDNN's kernels onto the current GPU, the first time that this process runs one there.
Status gpu_load_code(void);

Status gpu_take(int gpu, size_t bytes);
void gpu_give_back(int gpu, size_t bytes);

size_t gpu_free(int gpu);

// Bytes on one GPU besides cuDNN's code, of all the run's processes or of this one alone.
size_t gpu_used(int gpu);
size_t gpu_peak(int gpu);
size_t gpu_own_used(int gpu);
size_t gpu_own_peak(int gpu);
void gpu_reset_peaks(void);
