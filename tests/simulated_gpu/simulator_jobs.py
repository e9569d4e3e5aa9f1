"""What test_simulator.py runs on simulated GPUs, with stock MXNet alone."""

import ctypes
import multiprocessing
import os
import subprocess
import sys

import mxnet as mx
from simulator import driver

MIB = 2**20


def allocate(size, gpu=0):
    array = mx.nd.zeros(size, mx.gpu(gpu), dtype="uint8")
    mx.nd.waitall()
    return array


def error_of(function, *args):
    try:
        function(*args)
    except mx.MXNetError as error:
        return str(error)
    return None


def bytes_taken_for(sizes):
    kept, taken = [], []
    for size in sizes:
        before = driver.used()[0]
        kept.append(allocate(size))
        taken.append((driver.used()[0] - before) * MIB)
    return taken


def drop_and_allocate_again():
    readings = {}

    def read(moment):
        mx.nd.waitall()
        readings[moment] = [driver.used()[0], driver.peaks()[0], *driver.counts()[:2]]

    for moment, mib in ("first", 10), ("same size", 10), ("other size", 20):
        allocate(mib * MIB)
        read(moment)
    mx.gpu(0).empty_cache()
    read("emptied")
    driver.reset_peaks()
    read("reset")
    return readings


def allocate_too_much_and_then_less():
    error = error_of(allocate, 200 * MIB)
    allocate(50 * MIB)
    return error, driver.peaks()[0]


def open_gpu(gpu):
    before = driver.opened()
    free, total = mx.context.gpu_memory_info(gpu)
    return {
        "opened": [before, driver.opened()],
        "used": driver.used(),
        "free and total": [free / MIB, total / MIB],
        "count": mx.context.num_gpus(),
    }


def copy_around():
    before = driver.counts()
    on_gpu = mx.nd.ones(1000).as_in_context(mx.gpu(0))
    on_gpu[:100].as_in_context(mx.gpu(1))
    values = on_gpu[:10].asnumpy().tolist()
    mx.nd.waitall()
    return driver.counts().since(before)._asdict(), values


def read_device_memory():
    array, address = allocate(MIB), ctypes.c_void_p()
    mx.base.check_call(mx.base._LIB.MXNDArrayGetData(array.handle, ctypes.byref(address)))
    ctypes.string_at(address, 1)


def error_in_a_forked_child(start_cuda_first):
    if start_cuda_first:
        mx.context.gpu_memory_info(0)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(error_of, (mx.context.gpu_memory_info, 0))


def hold_until_killed(mib):
    _kept = allocate(mib * MIB)
    print("holding", flush=True)
    sys.stdin.read()


def allocate_beside_another_process():
    _kept = allocate(20 * MIB)
    command = [sys.executable, "-c", f"import mxbridge, {__name__} as j; j.hold_until_killed(100)"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        readings = {
            "together": driver.used()[0],
            "alone": driver.used(this_process=True)[0],
            "error": error_of(allocate, 120 * MIB),
        }
        other.kill()
        os.waitid(os.P_PID, other.pid, os.WEXITED | os.WNOWAIT)  # Dead, but not yet reaped.
        readings["after its death"] = driver.used()[0]
    readings["peaks"] = driver.peaks()[0], driver.peaks(this_process=True)[0]
    return readings


def mib_taken_by_a_step(symbol, **shapes):
    """Returns what running takes from the driver, beyond what binding took."""
    executor = mx.sym.MakeLoss(symbol).simple_bind(mx.gpu(0), **shapes)
    mx.nd.waitall()
    before = driver.used()[0]
    executor.forward(is_train=True)
    executor.backward()
    mx.nd.waitall()
    return driver.used()[0] - before


def convolve(rows):
    net = mx.sym.Convolution(mx.sym.var("data"), num_filter=4, kernel=(1, 1), no_bias=True)
    return mib_taken_by_a_step(net, data=(rows, 4, 256, 256))


def recur(mode):
    net = mx.sym.RNN(
        mx.sym.var("data"), mode=mode, state_size=256, num_layers=2, bidirectional=True
    )
    return mib_taken_by_a_step(net, data=(32, 64, 10))


def train_a_resnet(kvstore):
    net = mx.gluon.model_zoo.vision.resnet18_v1(classes=10)(mx.sym.var("data"))
    net = mx.sym.SoftmaxOutput(mx.sym.Dropout(net), name="softmax")
    module = mx.mod.Module(net, context=[mx.gpu(0), mx.gpu(1)])
    batches = mx.io.NDArrayIter(mx.nd.zeros((8, 3, 32, 32)), mx.nd.zeros(8), batch_size=4)
    module.fit(batches, num_epoch=1, kvstore=kvstore, initializer=mx.init.Zero())
    weights, _ = module.get_params()
    return sum(4 * array.size for array in weights.values()) / MIB, driver.peaks()


def echo(*args, **kwargs):
    print("This is not the result.")
    return args, kwargs, os.environ["GREETING"], mx.context.num_gpus()


def free_mib_at_each_moment():
    def free():
        mx.nd.waitall()
        return mx.context.gpu_memory_info(0)[0] / MIB

    found = [free()]
    one = mx.nd.zeros((1, 1, 1, 1), mx.gpu())
    found.append(free())
    mx.nd.Convolution(one, one, kernel=(1, 1), num_filter=1, no_bias=True, cudnn_tune="off")
    return [*found, free()]
