// The calls whose only result is a handle, which MXNet checks against NULL and never looks into.
#include "devices.h"

static Status give_handle(void **handle) {
    static char anything;
    *handle = &anything;
    return SUCCESS;
}

#define GIVES_HANDLE(name) Status name(void **handle) __attribute__((alias("give_handle")))

GIVES_HANDLE(cuModuleGetFunction);
GIVES_HANDLE(cublasCreate_v2);
GIVES_HANDLE(cudnnCreate);
GIVES_HANDLE(cudnnCreateConvolutionDescriptor);
GIVES_HANDLE(cudnnCreateFilterDescriptor);
GIVES_HANDLE(curandCreateGenerator);
GIVES_HANDLE(cusolverDnCreate);
