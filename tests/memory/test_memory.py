"""A memory limit holds, and a plan tells what training will take."""

import os

import pytest
from device_support import S, assert_close, classifier, devices, mx, on_each_kind, run_job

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
    # A GPU must also have room for the trial's own CUDA context.
    spare = {"cpu": 160, "gpu": 1024}[kind]
    stock = run_job("capped", "stock", kind, spare, check=False)
    assert stock.returncode and "training" in stock.stdout
    # MXNet either reports a failed allocation or crashes on it.
    assert any(sign in stock.stderr for sign in ("allocate", "out of memory", "Segmentation"))
    ours, uncapped = run_job("capped", "ours", kind, spare), run_job("capped", "stock", kind, 0)
    for name, weights in uncapped.items():
        assert_close(ours[name], weights)


def test_weights_that_cannot_fit_are_refused_before_they_are_allocated():
    huge = S.SoftmaxOutput(S.FullyConnected(S.var("data"), num_hidden=2**15), name="softmax")
    module = mxbridge.Module(huge, memory_limit="1GiB")
    with pytest.raises(MemoryError, match=r"(?s)even 1 row.*parameters +4\.0 GiB.*1\.0 GiB"):
        module.bind([("data", (8, 2**15))], [("softmax_label", (8,))])
    assert not module.binded


@pytest.mark.slow
def test_a_row_that_cannot_fit_is_refused_with_the_breakdown():
    wide = S.tile(S.var("data").expand_dims(1), reps=(1, 2**26, 1))
    module = mxbridge.Module(classifier(S.mean(wide, axis=1)), memory_limit="1MiB")
    with pytest.raises(MemoryError, match=r"activations +\d\.\d GiB"):
        module.bind([("data", (8, 4))], [("softmax_label", (8,))])


@pytest.mark.slow
def test_the_largest_batch_fits_and_one_more_row_does_not():
    options = {"ctx": devices("cpu", 4)[1:], "work_load_list": [1, 2, 1], "memory_limit": "64KiB"}
    plan = mxbridge.plan_memory(classifier(), {"data": (8, 4)}, **options)
    assert [need.rows for need in plan.devices] == [2, 4, 2]
    assert {(need.parameters, need.gradients) for need in plan.devices} == {(51 * 4, 51 * 4)}
    for rows, fits in [(plan.largest_batch, True), (plan.largest_batch + 1, False)]:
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
    ],
)
def test_a_limit_is_bytes_or_a_size(limit, shown):
    with pytest.raises(MemoryError, match=f"Does not fit in {shown}"):
        mxbridge.Module(classifier(), memory_limit=limit).bind([("data", (1, 2**20))])


@pytest.mark.parametrize("limit", [0, -1, "6G", "lots", float("nan"), True, "auto"])
def test_other_limits_are_refused(limit):
    with pytest.raises(ValueError, match="such as '6GiB'"):
        mxbridge.Module(classifier(), memory_limit=limit)


@pytest.mark.skipif(not mx.context.num_gpus(), reason="no GPU")
def test_auto_is_what_the_gpu_has_free():
    free = mx.context.gpu_memory_info()[0]
    plan = mxbridge.plan_memory(classifier(), {"data": (8, 4)}, ctx=mx.gpu(), memory_limit="auto")
    assert 0.8 * free < plan.limit < free
