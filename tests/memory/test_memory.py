"""A memory limit holds, and a plan tells what training will take."""

import os
import re

import numpy as np
import pytest
from device_support import (
    S,
    assert_close,
    assert_same_weights,
    batches,
    classifier,
    devices,
    first_weights,
    fit,
    layout_of,
    mx,
    on_each_kind,
    reference,
    run_job,
    scores,
    slice_sizes,
    table,
)
from support import run

import mxbridge

two_cores = pytest.mark.skipif(os.cpu_count() < 2, reason="the profiler would mislabel cpu(1)")


@pytest.mark.slow
@two_cores
@on_each_kind
def test_the_profilers_peak_is_between_half_the_limit_and_the_limit(kind):
    used = run_job("limited", kind)
    assert len(used) == 7
    assert all(0.5 <= part <= 1 for part in used.values()), used


@pytest.mark.slow
@two_cores
@on_each_kind
def test_a_plan_covers_the_optimizer_and_the_kvstore(kind):
    used = run_job("planned", kind)
    assert all(0.5 <= used[kvstore] <= 1 for kvstore in ("local", "device")), used


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="needs Linux")
@on_each_kind
def test_it_trains_where_stock_module_fails_to_allocate(kind):
    spare = {"cpu": 160, "gpu": 1024}[kind]
    stock = run_job("capped", "stock", kind, spare, check=False)
    assert stock.returncode and "training" in stock.stdout
    # MXNet either reports a failed allocation or crashes on it.
    assert any(sign in stock.stderr for sign in ("allocate", "out of memory", "Segmentation"))
    ours, uncapped = run_job("capped", "ours", kind, spare), run_job("capped", "stock", kind, 0)
    for name, weights in uncapped.items():
        assert_close(ours[name], weights)


CAPPED_HOST = """
import resource, mxbridge, mxnet as mx, psutil
net = mx.sym.var("data")
for _ in range(3):
    net = mx.sym.Convolution(net, num_filter=32, kernel=(3, 3), pad=(1, 1))
    net = mx.sym.relu(mx.sym.BatchNorm(net))
net = mx.sym.FullyConnected(mx.sym.Pooling(net, global_pool=True), num_hidden=4)
batch = mx.nd.ones((512, 3, 32, 32)).asnumpy(), mx.nd.ones(512).asnumpy()
cap = psutil.Process().memory_info().vms + (640 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
net = mx.sym.SoftmaxOutput(net, name="softmax")
module = mxbridge.Module(net, memory_limit="auto")
module.fit([batch], num_epoch=1)
print(module.get_outputs()[0].asnumpy().sum().round())
"""


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="needs Linux")
def test_auto_counts_the_temporary_space_of_trials_on_a_capped_host(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")
    done = run(tmp_path, CAPPED_HOST)
    assert done.stdout == "512.0\n", done.stderr


def first_step(symbol, *shape, **options):
    module = mxbridge.Module(symbol, context=mx.cpu(1), **options)
    module.fit([table(shape[0], shape[1:])], num_epoch=1, optimizer="adam")
    return module


def test_weights_that_cannot_fit_are_refused_before_they_are_allocated():
    huge = S.SoftmaxOutput(S.FullyConnected(S.var("data"), num_hidden=2**15), name="softmax")
    module = mxbridge.Module(huge, memory_limit="1GiB")
    with pytest.raises(MemoryError, match=r"1\.0 GiB is too small.*alone take 8\.0 GiB"):
        module.bind([("data", (8, 2**15))], [("softmax_label", (8,))])
    assert not module.binded


@pytest.mark.slow
@pytest.mark.parametrize("normalized", [False, True])
def test_a_refusal_names_the_least_limit_that_works(normalized):
    wide = S.tile(S.var("data").expand_dims(1), reps=(1, 2**16, 1))
    wide = S.FullyConnected(wide, num_hidden=8, flatten=False)
    symbol = classifier(S.mean(S.BatchNorm(wide, axis=2) if normalized else wide, axis=1))
    with pytest.raises(MemoryError, match=r"activations +\d+\.\d MiB") as refusal:
        first_step(symbol, 8, 4, memory_limit="1MiB")
    least = int(re.search(r"least that works is (\d+)KiB", str(refusal.value))[1])
    assert slice_sizes(first_step(symbol, 8, 4, memory_limit=f"{least}KiB")) == {1}
    with pytest.raises(MemoryError):
        first_step(symbol, 8, 4, memory_limit=f"{least * 0.9}KiB")


@pytest.mark.slow
def test_the_largest_batch_fits_and_a_tenth_more_does_not():
    options = {"ctx": devices("cpu", 4)[1:], "work_load_list": [1, 2, 1], "memory_limit": "64KiB"}
    plan = mxbridge.plan_memory(classifier(), {"data": (8, 4)}, **options)
    assert [need.rows for need in plan.devices] == [2, 4, 2]
    assert {(need.parameters, need.gradients) for need in plan.devices} == {(51 * 4, 51 * 4)}
    for rows, fits in [(plan.largest_batch, True), (plan.largest_batch * 11 // 10, False)]:
        assert mxbridge.plan_memory(classifier(), {"data": (rows, 4)}, **options).fits == fits
    assert mxbridge.plan_memory(classifier(), {"data": (10**6, 4)}, micro_batch=8, **options).fits
    for words in ["cpu(3)", "optimizer state", "activations", "scratch", "Fits in 64.0 KiB"]:
        assert words in str(plan)


@pytest.mark.parametrize(
    ("limit", "shown"),
    [
        (1024, "1.0 KiB"),
        (2e3, "2.0 KiB"),
        ("1.5 kib", "1.5 KiB"),
        ("3MB", "2.9 MiB"),
        ("9B", "9 B"),
        ("6G", "6.0 GiB"),
        ("512Mi", "512.0 MiB"),
    ],
)
def test_a_limit_is_bytes_or_a_size(limit, shown):
    huge = S.FullyConnected(S.var("data"), num_hidden=2**16)
    with pytest.raises(MemoryError, match=f"limit of {shown} is too small"):
        mxbridge.Module(huge, memory_limit=limit).bind([("data", (1, 2**14))])


@pytest.mark.parametrize("limit", [0, -1, "101%", "lots", float("nan"), True])
def test_other_limits_are_refused(limit):
    with pytest.raises(ValueError, match="such as '6GiB'"):
        mxbridge.Module(classifier(), memory_limit=limit)


@pytest.mark.skipif(not mx.context.num_gpus(), reason="no GPU")
def test_auto_is_what_the_gpu_has_free():
    free = mx.context.gpu_memory_info()[0]
    plan = mxbridge.plan_memory(classifier(), {"data": (8, 4)}, ctx=mx.gpu(), memory_limit="auto")
    assert 0.8 * free < plan.limit < free


@pytest.mark.slow
@two_cores
def test_the_limit_holds_with_a_count_with_the_scripts_own_classes_and_after_validation():
    used = run_job("situations")
    assert len(used) == 3
    assert all(0.5 <= part <= 1 for part in used.values()), used


@pytest.mark.slow
@two_cores
def test_recomputing_lowers_the_peak_however_the_activations_are_written():
    assert max(run_job("recomputing")) < 0.5


def test_an_operator_that_needs_all_rows_and_cannot_fit_is_named():
    likeness = S.dot(codes := scores(), codes, transpose_b=True, name="likeness")
    with pytest.raises(MemoryError, match="dot 'likeness' needs all rows at once"):
        first_step(S.SoftmaxOutput(likeness, name="softmax"), 2048, 4, memory_limit="4MiB")


def test_a_plan_counts_a_whole_stage():
    likeness = S.dot(codes := scores(), codes, transpose_b=True)
    symbol, options = (
        S.SoftmaxOutput(likeness, name="softmax"),
        {"ctx": mx.cpu(1), "micro_batch": 8},
    )
    [need] = mxbridge.plan_memory(symbol, {"data": (512, 4)}, **options).devices
    assert need.rows == 8
    assert need.total > 2 * 512 * 512 * 4


@pytest.mark.parametrize(
    ("limit", "recomputes", "rows"),
    [("8MiB", False, 256), ("1.4MiB", True, 256), ("0.6MiB", False, None)],
)
def test_auto_recomputes_only_where_that_saves_slicing(limit, recomputes, rows):
    net = S.var("data")
    for layer in range(25):
        net = S.tanh(S.BatchNorm(S.FullyConnected(net, num_hidden=32), name=f"bn{layer}"))
    symbol, (x, y) = classifier(net), table(256)
    expected, start = reference(symbol, x, y, 256, epochs=1)
    module = fit(symbol, [(x, y)], start, 1, context=mx.cpu(1), memory_limit=limit)
    assert layout_of(module).recomputes == recomputes
    assert (slice_sizes(module) == {256}) == bool(rows)
    mx.nd.waitall()
    assert_close(*(each.get_params()[1]["bn24_moving_var"] for each in (module, expected)))


def test_trials_leave_weights_statistics_gradients_and_draws_as_they_were():
    symbol, results = classifier(S.Dropout(S.BatchNorm(S.var("data").mean(axis=1)))), []
    for limit in None, "10MiB":
        mx.random.seed(0)
        np.random.seed(0)
        module = mxbridge.Module(symbol, context=mx.cpu(1), memory_limit=limit)
        module.bind([("data", (8, 2, 4))], [("softmax_label", (8,))], grad_req="add")
        module.init_params()
        module.init_optimizer(optimizer="adadelta")
        for width in 2, 3:
            module.forward_backward(next(batches(*table(8, (width, 4)), 8)))
            module.update()
        arrays = [a.asnumpy().tolist() for part in module.get_params() for a in part.values()]
        results.append([arrays, np.random.rand(), mx.nd.random.uniform().asscalar()])
    assert results[0] == results[1]


def test_an_optimizer_with_arrays_of_its_own_for_each_weight_is_tried_on_a_real_one():
    x, y = table(8)
    masks = {name: array > 0 for name, array in first_weights(scores(), data=x.shape).items()}

    class Pruning(mx.optimizer.Optimizer):
        def update(self, index, weight, grad, state):
            weight -= 0.1 * grad * masks[self.idx2name[index]].as_in_context(grad.context)

    start = first_weights(scores(), data=x.shape)
    modules = [
        fit(classifier(), [(x, y)], start, 2, {"optimizer": Pruning(rescale_grad=1 / 8)}, **options)
        for options in ({}, {"memory_limit": "1MiB"})
    ]
    assert_same_weights(*modules)


BESIDE_A_THREAD = """
import threading, time, mxbridge, mxnet as mx

def load():
    end = time.monotonic() + 0.4
    while time.monotonic() < end:
        (mx.nd.ones(8) * 2).asnumpy()

net = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=3), name="softmax")
threads = [threading.Thread(target=load, daemon=True) for _ in range(3)]
for thread in threads:
    thread.start()
assert mxbridge.plan_memory(net, {"data": (2, 4)}).devices[0].total
for thread in threads:
    thread.join(5)
    assert not thread.is_alive()
"""


@pytest.mark.slow
def test_trials_lose_none_of_the_work_that_the_programs_threads_queue(tmp_path):
    done = run(tmp_path, BESIDE_A_THREAD)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_outputs_of_many_sizes_leave_no_memory_behind_on_the_host():
    assert run_job("added_by_buckets") < 60  # Three of the widest outputs, which may overlap.


def test_a_net_with_another_activation_is_not_planned_by_an_earlier_ones_trials():
    def total(kind):
        net = S.var("data")
        for _ in range(8):
            net = S.Activation(S.FullyConnected(net, num_hidden=61), kind)
        plan = mxbridge.plan_memory(S.SoftmaxOutput(net), {"data": (2048, 8)}, ctx=mx.cpu(1))
        return plan.devices[0].total

    assert total("relu") * 1.3 < total("softsign")  # Softsign keeps its input as well.
