// The CUDA runtime: devices, memory and copies. Launching a kernel does nothing.
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "devices.h"

// Devices

enum {
    PROCESSORS = 80,
    THREADS_PER_BLOCK = 1024,
    THREADS_PER_PROCESSOR = 2048,
    SHARED_BYTES_PER_BLOCK = 48 << 10,
};

// The values of cudaDeviceAttr.
enum {
    ATTRIBUTE_THREADS_PER_BLOCK = 1,
    ATTRIBUTE_GRID_WIDTH = 5,
    ATTRIBUTE_SHARED_BYTES_PER_BLOCK = 8,
    ATTRIBUTE_PROCESSORS = 16,
    ATTRIBUTE_THREADS_PER_PROCESSOR = 39,
    ATTRIBUTE_CAPABILITY_MAJOR = 75,
    ATTRIBUTE_CAPABILITY_MINOR = 76,
};

// CUDA 11's cudaDeviceProp, with names for the fields that MXNet reads.
typedef struct {
    char identity[288];
    size_t memory_bytes;
    size_t shared_bytes_per_block;
    int registers_per_block;
    int warp_size;
    size_t widest_pitch;
    int threads_per_block;
    char other_limits[36];
    int major;
    int minor;
    char textures[20];
    int processors;
    char rest[320];
} Properties;

Status cudaGetDeviceCount(int *count) {
    *count = gpu_settings()->count;
    return SUCCESS;
}

Status cudaSetDevice(int gpu) {
    if (gpu < 0 || gpu >= gpu_settings()->count) return INVALID_DEVICE;
    gpu_current = gpu;
    return gpu_usable();
}

Status cudaGetDevice(int *gpu) {
    *gpu = gpu_current;
    return gpu_usable();
}

Status cudaDriverGetVersion(int *version) {
    *version = 12020;
    return SUCCESS;
}

Status cudaDeviceCanAccessPeer(int *can, int gpu, int peer) {
    *can = gpu != peer;
    return SUCCESS;
}

static int attribute_value(int attribute) {
    switch (attribute) {
        case ATTRIBUTE_THREADS_PER_BLOCK: return THREADS_PER_BLOCK;
        case ATTRIBUTE_GRID_WIDTH: return 1 << 30;
        case ATTRIBUTE_SHARED_BYTES_PER_BLOCK: return SHARED_BYTES_PER_BLOCK;
        case ATTRIBUTE_PROCESSORS: return PROCESSORS;
        case ATTRIBUTE_THREADS_PER_PROCESSOR: return THREADS_PER_PROCESSOR;
        case ATTRIBUTE_CAPABILITY_MAJOR: return gpu_settings()->capability / 10;
        case ATTRIBUTE_CAPABILITY_MINOR: return gpu_settings()->capability % 10;
        default: return 1;
    }
}

Status cudaDeviceGetAttribute(int *value, int attribute, int gpu) {
    *value = attribute_value(attribute);
    return SUCCESS;
}

Status cudaGetDeviceProperties(Properties *properties, int gpu) {
    *properties = (Properties){
        .memory_bytes = gpu_settings()->memory_bytes,
        .shared_bytes_per_block = SHARED_BYTES_PER_BLOCK,
        .warp_size = 32,
        .threads_per_block = THREADS_PER_BLOCK,
        .major = attribute_value(ATTRIBUTE_CAPABILITY_MAJOR),
        .minor = attribute_value(ATTRIBUTE_CAPABILITY_MINOR),
        .processors = PROCESSORS,
    };
    return SUCCESS;
}

const char *cudaGetErrorString(Status status) {
    switch (status) {
        case SUCCESS: return "no error";
        case OUT_OF_MEMORY: return "out of memory";
        case INITIALIZATION_ERROR: return "initialization error";
        case INVALID_DEVICE: return "invalid device ordinal";
        default: return "unknown error";
    }
}

const char *cudaGetErrorName(Status status) {
    return cudaGetErrorString(status);
}

// Memory

// Device memory is address space that the host may not touch, so it takes none of the host's memory
// and a stray access crashes. One readable page before it holds this header.
typedef struct {
    size_t bytes;
    int gpu;
} Header;

enum { PAGE = 4096 };

Status cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    Status status = gpu_open();
    *total_bytes = gpu_settings()->memory_bytes;
    *free_bytes = gpu_free(gpu_current);
    if (gpu_settings()->page_bytes) *free_bytes -= *free_bytes % gpu_settings()->page_bytes;
    return status;
}

Status cudaMalloc(void **memory, size_t bytes) {
    gpu_counts.mallocs++;
    Status status = gpu_open();
    if (status == SUCCESS) status = gpu_take(gpu_current, bytes);
    if (status != SUCCESS) return status;

    Header *header = mmap(NULL, PAGE + bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (header == MAP_FAILED || mprotect(header, PAGE, PROT_READ | PROT_WRITE)) abort();
    *header = (Header){.bytes = bytes, .gpu = gpu_current};
    *memory = (char *)header + PAGE;
    return SUCCESS;
}

Status cudaMallocPitch(void **memory, size_t *pitch, size_t width, size_t height) {
    *pitch = width;
    return cudaMalloc(memory, width * height);
}

Status cudaFree(void *memory) {
    Status status = gpu_usable();
    if (status != SUCCESS || !memory) return status;

    Header *header = (Header *)((char *)memory - PAGE);
    gpu_counts.frees++;
    gpu_give_back(header->gpu, header->bytes);
    munmap(header, PAGE + header->bytes);
    return SUCCESS;
}

Status cudaHostAlloc(void **memory, size_t bytes, unsigned flags) {
    Status status = gpu_open();
    if (status != SUCCESS) return status;
    return posix_memalign(memory, PAGE, bytes) ? OUT_OF_MEMORY : SUCCESS;
}

Status cudaFreeHost(void *memory) {
    Status status = gpu_usable();
    if (status == SUCCESS) free(memory);
    return status;
}

// Copies. They are counted, and the host receives zeros.

// The values of cudaMemcpyKind.
enum { HOST_TO_DEVICE = 1, DEVICE_TO_HOST = 2 };

Status cudaMemcpy2DAsync(char *to, size_t to_pitch, const void *from, size_t from_pitch,
                         size_t width, size_t height, int kind, void *stream) {
    if (kind == HOST_TO_DEVICE) gpu_counts.bytes_to_device += width * height;
    if (kind == DEVICE_TO_HOST) {
        gpu_counts.bytes_to_host += width * height;
        for (size_t row = 0; row < height; row++) memset(to + row * to_pitch, 0, width);
    }
    return gpu_usable();
}

Status cudaMemcpyAsync(void *to, const void *from, size_t bytes, int kind, void *stream) {
    return cudaMemcpy2DAsync(to, bytes, from, bytes, bytes, 1, kind, stream);
}

Status cudaMemcpy(void *to, const void *from, size_t bytes, int kind) {
    return cudaMemcpyAsync(to, from, bytes, kind, NULL);
}

Status cudaMemcpyPeerAsync(void *to, int to_gpu, const void *from, int from_gpu, size_t bytes,
                           void *stream) {
    gpu_counts.bytes_between_devices += bytes;
    return gpu_usable();
}

// Kernels. MXNet sizes its launches from these answers.

// cudaFuncAttributes.
typedef struct {
    size_t memory_needs[3];
    int threads_per_block;
    int registers;
    int ptx_version;
    int binary_version;
    int preferences[3];
} KernelAttributes;

static void *handle;  // Its address serves where a caller needs a handle that isn't NULL.

Status cudaStreamCreate(void **stream) {
    *stream = &handle;
    return gpu_open();
}

Status cudaFuncGetAttributes(KernelAttributes *attributes, const void *kernel) {
    *attributes = (KernelAttributes){
        .threads_per_block = THREADS_PER_BLOCK,
        .ptx_version = 80,
        .binary_version = 80,
    };
    return SUCCESS;
}

Status cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int *blocks, const void *kernel, int block_size, size_t shared_bytes, unsigned flags) {
    *blocks = THREADS_PER_PROCESSOR / THREADS_PER_BLOCK;
    return SUCCESS;
}

void **__cudaRegisterFatBinary(void *binary) {
    return &handle;
}
