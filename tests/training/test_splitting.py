"""Batches spread over several devices: CPU contexts everywhere, and GPUs where there are some."""

import time

import mxnet as mx
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from mxnet.executor_manager import _split_input_slice
from support import batches_of, ids_of, loader_of, table

from mxbridge import DataIterLoader, DataLoaderIter, split_batch
from mxbridge.batch.placing import _copy_in_engine

needs_gpus = pytest.mark.skipif(mx.context.num_gpus() < 2, reason="needs two GPUs")
kinds = pytest.mark.parametrize("kind", [mx.cpu, pytest.param(mx.gpu, marks=needs_gpus)])


def cpus(count):
    return [mx.cpu(number + 1) for number in range(count)]


@given(
    st.integers(1, 30),
    st.integers(1, 8),
    st.integers(-3, 2),
    st.sampled_from(["uint8", "int64", "float64"]),
)
def test_split_batch_is_even_and_keeps_everything(rows, devices, axis, dtype):
    x = np.moveaxis(np.arange(rows * 6).reshape(rows, 2, 3), 0, axis).astype(dtype)
    y = mx.nd.arange(rows, dtype="int32")
    xs, ys = split_batch((x, y), cpus(devices), batch_axis=axis)
    expected = np.array_split(x, min(rows, devices), axis)
    assert [(a.context, a.dtype) for a in xs] == [(ctx, x.dtype) for ctx in cpus(len(expected))]
    assert [a.asnumpy().tolist() for a in xs] == [a.tolist() for a in expected]
    assert [len(a) for a in ys] == [a.shape[axis] for a in expected]


@kinds
def test_split_batch_follows_the_work_load_and_the_batchs_form(kind):
    x, y = table(12)
    batch = {"x": mx.nd.array(x).tostype("csr"), "rest": [y.astype("int16")]}
    sent = split_batch(batch, [kind(1), kind(0)], work_load_list=[1, 3])
    assert [(a.context, a.stype, a.shape) for a in sent["x"]] == [
        (kind(1), "csr", (3, 3)),
        (kind(0), "csr", (9, 3)),
    ]
    assert [ids_of(pair) for pair in zip(sent["x"], sent["rest"][0])] == [
        [0, 1, 2],
        list(range(3, 12)),
    ]
    assert [len(a) for a in split_batch(x[:2], cpus(2), work_load_list=[1, 99])] == [1, 1]


@kinds
@pytest.mark.parametrize("axis", [0, 1])
def test_slices_are_copies_that_autograd_does_not_trace(kind, axis):
    x = mx.nd.ones((4, 4))
    x.attach_grad()
    with mx.autograd.record():
        slices = split_batch(x, [kind(0), kind(1)], batch_axis=axis)
        total = x.sum() + slices[0].sum().as_in_context(x.context)
    total.backward()
    x[:] = 7
    assert [part.asnumpy().sum() for part in [*slices, x.grad]] == [8, 8, 16]


@given(st.integers(1, 9), st.integers(1, 4), st.integers(0, 1), st.sampled_from(["f4", "u1", "i8"]))
def test_the_copies_for_gpus_hold_the_same_rows_as_those_for_the_host(rows, devices, axis, dtype):
    x = np.arange(rows * rows).reshape(rows, rows).astype(dtype)
    expected = np.array_split(x, min(rows, devices), axis)
    shares = [part.shape[axis] for part in expected]
    slices = _copy_in_engine(mx.nd.array(x, dtype=x.dtype), axis, shares, cpus(devices))
    assert [a.asnumpy().tolist() for a in slices] == [a.tolist() for a in expected]


def test_split_batch_gives_np_arrays_in_np_mode(np_mode):
    assert {type(a) for a in split_batch(mx.np.ones((4, 2)), cpus(2))} == {mx.np.ndarray}


@pytest.mark.parametrize(
    ("batch", "axis", "message"),
    [
        ((np.ones(3), np.ones(4)), 0, "same number of rows"),
        (np.ones((2, 2)), 2, "batch_axis=2"),
        ({"a": {"x": np.ones(3)}, "b": {"x": np.ones(4)}}, 0, "same number of rows"),
        ((np.ones(3), None), 0, "found a NoneType"),
        (np.ones(0), 0, "no rows"),
        (np.array(["a", "b"]), 0, "strings"),
    ],
)
def test_split_batch_refuses_what_it_cannot_cut(batch, axis, message):
    with pytest.raises((TypeError, ValueError), match=message):
        split_batch(batch, cpus(2), batch_axis=axis)


@settings(max_examples=50)
@given(st.integers(1, 8), st.integers(0, 20), st.integers(1, 70), st.booleans())
def test_the_loader_reaches_every_device_within_its_usual_share(devices, extra, rows, weighted):
    size, loads = devices + extra, list(range(1, devices + 1)) if weighted else None
    usual = [len(a) for a in split_batch(np.ones(size), cpus(devices), work_load_list=loads)]
    loader = DataIterLoader(loader_of(rows, size), ctx=cpus(devices), work_load_list=loads)
    batches = list(loader)
    assert [row for x, y in batches for pair in zip(x, y) for row in ids_of(pair)] == list(
        range(rows)
    )
    assert len(batches) == len(loader) == -(-rows // size)
    tail = rows % size or size
    possible = tail >= devices or (rows > size and size + tail >= 2 * devices)
    for x, _ in batches:
        assert all(0 < len(a) <= limit for a, limit in zip(x, usual))
        assert [a.context for a in x] == cpus(devices if possible else len(x))


def module_slices(rows, devices):
    try:
        return [part.stop - part.start for part in _split_input_slice(rows, [1] * devices)]
    except ValueError:
        return None


@settings(max_examples=30)
@given(st.integers(1, 8), st.integers(1, 5), st.integers(0, 39))
@example(8, 2, 12)
@example(8, 2, 3)
@example(4, 2, 6)
def test_stock_module_sees_each_row_once(devices, share, tail):
    size = devices * share
    rows = 2 * size + tail % size
    it = DataLoaderIter(loader_of(rows, size), last_batch="keep", ctx=cpus(devices))
    symbol = mx.sym.var("data").mean(axis=1) + mx.sym.var("softmax_label")
    module = mx.mod.Module(symbol, context=cpus(devices))
    module.bind(it.provide_data, it.provide_label, for_training=False)
    module.init_params()
    assert module.predict(it).asnumpy().tolist() == [2 * row for row in range(rows)]
    assert {array.context for batch in it for array in batch.data} == {mx.cpu()}


@pytest.mark.parametrize("devices", range(2, 9))
def test_every_tail_fits_stock_modules_rounding(devices):
    for share in 1, 2, 3, 4, 9:
        size = devices * share
        for tail in range(1, size):
            x, y = table(size + tail)
            source = [(x[:size], y[:size]), (x[size:], y[size:])]
            batches = list(DataLoaderIter(source, last_batch="keep", ctx=cpus(devices)))
            slices = [module_slices(len(batch.data[0]), devices) for batch in batches]
            assert all(slices)
            assert [batch.pad for batch in batches] == [0, size - tail if share == 1 else 0]
            assert sum(batches_of(batches), []) == list(range(size + tail))  # noqa: RUF017
            cuts = [
                (module_slices(cut, devices), module_slices(size + tail - cut, devices))
                for cut in range(1, size + 1)
            ]
            if any(a and b and max(a + b) <= share for a, b in cuts):
                assert max(slices[0] + slices[1]) <= share


def test_a_batch_size_that_module_cannot_split_is_refused_at_once():
    with pytest.raises(ValueError, match=r"6 rows over 4 devices.*batch size of 7"):
        DataLoaderIter(loader_of(20, 6), ctx=cpus(4)).peek()


@kinds
def test_one_context_gives_one_array(kind):
    x, y = DataIterLoader(loader_of(4, 4), ctx=kind(1)).peek()
    assert (x.context, y.context, ids_of((x, y))) == (kind(1), kind(1), [0, 1, 2, 3])


@kinds
def test_a_loop_that_never_waits_is_held_two_batches_ahead(kind):
    finished, leads = [], []

    class Step(mx.operator.CustomOp):
        def forward(self, is_train, req, in_data, out_data, aux):
            time.sleep(0.02)
            finished.append(1)

    @mx.operator.register("slow_step")
    class Prop(mx.operator.CustomOpProp):
        def create_operator(self, ctx, shapes, dtypes):
            return Step()

    for taken, (xs, _) in enumerate(DataIterLoader(loader_of(24, 2), ctx=[kind(0), kind(1)]), 1):
        leads.append(taken - len(finished))
        mx.nd.Custom(xs[1], op_type="slow_step")
    mx.nd.waitall()
    assert max(leads) <= 2
