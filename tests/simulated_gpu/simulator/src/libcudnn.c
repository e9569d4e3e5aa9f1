// cuDNN's answers about sizes. Only the size of an RNN's weights is real; the settings invent the
// workspaces, so that a test can make them matter.
#include <stdlib.h>

#include "devices.h"

enum { CUDNN_STATUS_ALLOC_FAILED = 2 };

size_t cudnnGetVersion(void) {
    return 8500;
}

const char *cudnnGetErrorString(int status) {
    return status == CUDNN_STATUS_ALLOC_FAILED ? "CUDNN_STATUS_ALLOC_FAILED" : "unknown error";
}

// The kernels that cuDNN loads at their first use. OUT_OF_MEMORY is CUDNN_STATUS_ALLOC_FAILED too.
#define LOADS_CODE(name) Status name(void) { return gpu_load_code(); }

LOADS_CODE(cudnnConvolutionForward)
LOADS_CODE(cudnnConvolutionBackwardData)
LOADS_CODE(cudnnRNNForwardInference)
LOADS_CODE(cudnnRNNForwardInferenceEx)
LOADS_CODE(cudnnRNNForwardTraining)
LOADS_CODE(cudnnRNNForwardTrainingEx)

// Tensors

typedef struct {
    size_t rows;
    size_t elements;
} Tensor;

Status cudnnCreateTensorDescriptor(Tensor **tensor) {
    *tensor = calloc(1, sizeof **tensor);
    return SUCCESS;
}

Status cudnnDestroyTensorDescriptor(Tensor *tensor) {
    free(tensor);
    return SUCCESS;
}

Status cudnnSetTensorNdDescriptor(Tensor *tensor, int type, int axes, const int *shape,
                                  const int *strides) {
    *tensor = (Tensor){.rows = shape[0], .elements = 1};
    for (int axis = 0; axis < axes; axis++) tensor->elements *= shape[axis];
    return SUCCESS;
}

// Dropout

Status cudnnDropoutGetStatesSize(void *cudnn, size_t *bytes) {
    *bytes = 1 << 20;
    return SUCCESS;
}

Status cudnnDropoutGetReserveSpaceSize(const Tensor *input, size_t *bytes) {
    *bytes = input->elements / 8;  // The mask has one bit an element.
    return SUCCESS;
}

// Convolutions. Each direction has two algorithms, and the one with a workspace is the faster on a
// large batch.

enum { WITHOUT_WORKSPACE, WITH_WORKSPACE, ALGORITHMS };

// cudnnConvolutionFwdAlgoPerf_t, which the two backward directions repeat.
typedef struct {
    int algorithm;
    int status;
    float milliseconds;
    size_t workspace_bytes;
    int determinism;
    int math_type;
    int reserved[3];
} Candidate;

static size_t workspace_bytes(const Tensor *input, int algorithm) {
    if (algorithm != WITH_WORKSPACE) return 0;
    return gpu_settings()->workspace_ratio * sizeof(float) * input->elements;
}

// Lists the algorithms, fastest first. One whose workspace doesn't fit now is marked as failed.
static Status rank(const Tensor *input, int *count, Candidate *ranking) {
    size_t bytes = workspace_bytes(input, WITH_WORKSPACE);
    int fits = bytes <= gpu_free(gpu_current);
    int wins = input->rows >= gpu_settings()->workspace_rows;

    ranking[wins ? 1 : 0] = (Candidate){.algorithm = WITHOUT_WORKSPACE};
    ranking[wins ? 0 : 1] = (Candidate){
        .algorithm = WITH_WORKSPACE,
        .status = fits ? SUCCESS : CUDNN_STATUS_ALLOC_FAILED,
        .workspace_bytes = bytes,
    };
    *count = ALGORITHMS;
    return SUCCESS;
}

// The directions differ only in which of a call's operands has the shape of the layer's input.
#define OPERANDS void *cudnn, void *first, void *second, void *convolution, void *result
#define CONVOLUTION(Direction, input)                                                            \
    Status cudnnGetConvolution##Direction##AlgorithmMaxCount(void *cudnn, int *count) {          \
        *count = ALGORITHMS;                                                                     \
        return SUCCESS;                                                                          \
    }                                                                                            \
    Status cudnnFindConvolution##Direction##Algorithm(OPERANDS, int most, int *count,            \
                                                      Candidate *ranking) {                      \
        return rank(input, count, ranking);                                                      \
    }                                                                                            \
    Status cudnnGetConvolution##Direction##Algorithm_v7(OPERANDS, int most, int *count,          \
                                                        Candidate *ranking) {                    \
        return rank(input, count, ranking);                                                      \
    }                                                                                            \
    Status cudnnGetConvolution##Direction##WorkspaceSize(OPERANDS, int algorithm, size_t *size) { \
        *size = workspace_bytes(input, algorithm);                                               \
        return SUCCESS;                                                                          \
    }

CONVOLUTION(Forward, first)
CONVOLUTION(BackwardFilter, first)
CONVOLUTION(BackwardData, result)

// Recurrent layers

typedef struct {
    size_t hidden;
    size_t layers;
    size_t directions;
    size_t gates;
} Rnn;

// Indexed by cudnnRNNMode_t: ReLU, tanh, LSTM and GRU.
static const size_t GATES[] = {1, 1, 4, 3};
// Indexed by cudnnDataType_t: float32, float64 and float16.
static const size_t ITEM_BYTES[] = {4, 8, 2};

Status cudnnCreateRNNDescriptor(Rnn **rnn) {
    *rnn = calloc(1, sizeof **rnn);
    return SUCCESS;
}

Status cudnnDestroyRNNDescriptor(Rnn *rnn) {
    free(rnn);
    return SUCCESS;
}

Status cudnnSetRNNDescriptor_v6(void *cudnn, Rnn *rnn, int hidden, int layers, void *dropout,
                                int input_mode, int bidirectional, int mode, int algorithm,
                                int type) {
    *rnn = (Rnn){
        .hidden = hidden,
        .layers = layers,
        .directions = bidirectional ? 2 : 1,
        .gates = GATES[mode],
    };
    return SUCCESS;
}

static size_t gates_in_a_layer(const Rnn *rnn) {
    return rnn->directions * rnn->gates * rnn->hidden;
}

// MXNet checks this against its own count. A gate weighs its input and the state, with two biases.
Status cudnnGetRNNParamsSize(void *cudnn, const Rnn *rnn, const Tensor *step, size_t *bytes,
                             int type) {
    size_t weights = 0;
    size_t inputs = step->elements / step->rows;
    for (size_t layer = 0; layer < rnn->layers; layer++) {
        weights += gates_in_a_layer(rnn) * (inputs + rnn->hidden + 2);
        inputs = rnn->directions * rnn->hidden;
    }
    *bytes = ITEM_BYTES[type] * weights;
    return SUCCESS;
}

// Training keeps one float for each gate, row and step.
static size_t reserved_floats(const Rnn *rnn, int length, Tensor *const *steps) {
    return length * steps[0]->rows * rnn->layers * gates_in_a_layer(rnn);
}

Status cudnnGetRNNTrainingReserveSize(void *cudnn, const Rnn *rnn, int length,
                                      Tensor *const *steps, size_t *bytes) {
    *bytes = sizeof(float) * reserved_floats(rnn, length, steps);
    return SUCCESS;
}

Status cudnnGetRNNWorkspaceSize(void *cudnn, const Rnn *rnn, int length, Tensor *const *steps,
                                size_t *bytes) {
    size_t floats = gpu_settings()->rnn_ratio * reserved_floats(rnn, length, steps);
    *bytes = sizeof(float) * (floats + 1);  // Never empty, since MXNet allocates it.
    return SUCCESS;
}
