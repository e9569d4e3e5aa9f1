"""The rules of docs/protocol.rst."""

import types

import mxnet as mx
import numpy as np
import pytest
from mxnet.io import DataBatch, DataDesc
from support import Feed, batches_of, csv, cut, ids_of, loader_of, table

from mxbridge import DataIterLoader, DataLoaderIter, merge
from mxbridge.sources.data_batch import descriptors, pad_is_reliable, read_batch

DATA, LABEL = [DataDesc("data", (4, 3))], [DataDesc("softmax_label", (4,))]


class Holder(mx.io.DataIter):
    def __init__(self, **attributes):
        vars(self).update(attributes)


def batch_of(rows, **more):
    x, y = map(mx.nd.array, table(rows))
    return DataBatch([x], [y], **more)


@pytest.mark.parametrize(
    "given",
    [
        DATA,
        (("data", [4, 3]),),
        {"data": (4, 3)},
        zip(["data"], [(4, 3)]),
        [[("data", (1, 3))], [("data", (3, 3))]],
    ],
)
def test_descriptors_may_come_in_any_iterable_and_be_read_twice(given):
    holder = Holder(provide_data=given, provide_label=[None, None])
    assert descriptors(holder, "data") == descriptors(holder, "data") == DATA
    assert descriptors(holder, "label") == descriptors(object(), "label") == []


@pytest.mark.parametrize(
    "given", [lambda: DATA, "data", ["data"], ("data", (4, 3)), [()], [(4, 3)]]
)
def test_descriptors_of_another_form_are_named(given):
    with pytest.raises(TypeError, match=r"provide_data must list.*Holder"):
        descriptors(Holder(provide_data=given), "data")


@pytest.mark.parametrize(
    ("given", "pad", "counts"),
    [(4, None, (4, 0)), (4, np.int64(3), (1, 3)), (3, 1, (3, 0)), (1, 3, (1, 0)), (3, 2, (1, 2))],
)
def test_pad_counts_filler_unless_it_counts_what_a_short_batch_lacks(given, pad, counts):
    batch = batch_of(given, pad=pad)
    read = read_batch(batch, DATA, LABEL)
    assert (read.rows, read.pad) == counts
    assert read.data[0] is batch.data[0]
    assert read_batch(batch, DATA, LABEL, ignore_pad=True).rows == given


def test_an_adapters_pad_holds_whatever_size_is_declared():
    read = read_batch(next(DataLoaderIter(loader_of(2, 3), last_batch="pad")), DATA, LABEL)
    assert (read.rows, read.pad) == (2, 1)


def test_a_pad_that_cannot_be_right_is_refused():
    for pad in -1, 4, 5, 0.5, [1, 1]:
        with pytest.raises(ValueError, match="reports pad="):
            read_batch(batch_of(4, pad=pad), DATA, LABEL)


def test_per_device_parts_are_joined_along_each_fields_own_axis():
    x, y = mx.nd.arange(12).reshape((3, 4)), mx.nd.arange(4)
    data = [DataDesc("data", (3, 4), layout="TN")]
    halves = [([x[:, at : at + 2]], [y[at : at + 2]]) for at in (0, 2)]
    nested = types.SimpleNamespace(data=[h[0] for h in halves], label=[h[1] for h in halves], pad=1)
    listed = [DataBatch(*half, pad) for half, pad in zip(halves, (1, 0))]
    for batch, kept, pad in (nested, [0, 1, 2, 3], 1), (listed, [0, 2, 3], 0):
        read = read_batch(batch, data, LABEL)
        assert read.data[0].asnumpy().tolist() == x.asnumpy()[:, kept].tolist()
        assert (read.label[0].asnumpy().tolist(), read.rows, read.pad) == (kept, 3, pad)
    with pytest.raises(ValueError, match=r"each device.*\(3, 2\).*\(2, 2\)"):
        read_batch(DataBatch([[x[:, :2]], [x[:2, :2]]]), data, None)


def test_pad_is_unreliable_from_cpp_and_roll_over_iterators_at_any_depth(tmp_path):
    rolling = mx.io.NDArrayIter(*table(10), 4, last_batch_handle="roll_over")
    plain = mx.io.NDArrayIter(*table(10), 4)
    for inner, reliable in (csv(tmp_path, 10, 4), False), (rolling, False), (plain, True):
        holders = inner, Holder(all=[Holder(one=inner)]), mx.io.ResizeIter(inner, 2)
        assert [pad_is_reliable(each) for each in holders] == [reliable] * 3
    assert pad_is_reliable(DataLoaderIter(csv(tmp_path, 10, 4)))


@pytest.mark.parametrize("adapt", [DataLoaderIter, DataIterLoader])
def test_both_adapters_keep_the_rows_of_a_short_batch_and_refuse_one_that_is_all_filler(adapt):
    assert batches_of(adapt(Feed(cut(range(7), 4), pads=[0, 1]))) == cut(range(7), 4)
    with pytest.raises(ValueError, match="no real row"):
        list(adapt(Feed(cut(range(8), 4), pads=[0, 4])))


def test_the_declared_size_counts_and_not_the_first_batchs_or_another_attribute():
    for attribute in 0, 2, 16:
        it = DataLoaderIter(Feed([[0, 1], [2, 3, 4, 5]], batch_size=attribute), last_batch="pad")
        assert (it.batch_size, [batch.pad for batch in it]) == (4, [2, 0])


def test_a_time_major_shape_without_a_layout_is_never_stretched_or_cut():
    def feed(pad):
        source = Feed([[0, 1, 2, 3]], pads=[pad], batch_size=3, provide_label=None)
        return DataLoaderIter(source, {"data": "data"}, None)

    assert next(feed(0)).data[0].shape == (4, 3)
    with pytest.raises(ValueError, match=r"batch_size=3.*'TN'"):
        next(feed(1))


def test_an_adapter_joins_one_list_of_arrays_for_each_device():
    class PerDevice(Feed):
        def next(self):
            whole = super().next()
            data, label = ([[a[0][:2]], [a[0][2:]]] for a in (whole.data, whole.label))
            return DataBatch(data, label, whole.pad)

    declared = {"provide_data": [[("x", (2, 3))]] * 2, "provide_label": [[("y", (2,))]] * 2}
    source = PerDevice(cut(range(8), 4), pads=[0, 1], **declared)
    assert batches_of(DataLoaderIter(source, "x", "y")) == cut(range(7), 4)


@pytest.mark.parametrize("wrap", [lambda it: it, DataIterLoader, merge])
@pytest.mark.parametrize(
    "options", [{}, {"last_batch": "keep", "ctx": [mx.cpu(0), mx.cpu(1)]}, {"prefetch": 2}]
)
@pytest.mark.parametrize("rows", [9, 10])
def test_index_follows_its_rows(wrap, options, rows, tmp_path):
    filled = Feed(cut([*range(rows), 0, 0, 0][:12], 4), pads=[0, 0, 12 - rows])
    for source in filled, csv(tmp_path, rows, 4):
        with DataLoaderIter(wrap(source), **options) as it:
            for batch in [*it, *it, it.peek()]:
                assert list(batch.index) == batch.label[0].asnumpy().tolist()


def test_an_index_that_is_not_one_entry_for_each_row_is_passed_on():
    batches = [batch_of(4, index=7), batch_of(4, index=["a", "b"], pad=1)]
    given = list(DataLoaderIter(batches))
    assert [(ids_of(b), b.index) for b in given] == [([0, 1, 2, 3], 7), ([0, 1, 2], ["a", "b"])]


class Listed(mx.io.DataIter):
    def __init__(self, batch, label=LABEL):
        self.batch, self.provide_data, self.provide_label = batch, DATA, label

    def __iter__(self):
        yield self.batch


@pytest.mark.parametrize("pad", [np.array([1]), np.array(1), mx.nd.array([1]), 1.0, True])
def test_pad_may_be_any_single_number(pad):
    assert [len(x) for x, _ in DataIterLoader(Listed(batch_of(4, pad=pad)))] == [3]


@pytest.mark.parametrize("as_rows", [np.ndarray.tolist, lambda x: [[*row] for row in x]])
def test_a_field_may_be_a_list_of_numbers(as_rows):
    x, y = table(4)
    ((data, label),) = DataIterLoader(Listed(DataBatch([as_rows(x)], [y.tolist()], pad=1)))
    assert data.asnumpy().tolist() == x[:3].tolist()
    assert label.asnumpy().tolist() == y[:3].tolist()


def test_a_shape_of_one_axis_may_lack_its_comma():
    assert descriptors(Holder(provide_label=[("softmax_label", 4)]), "label") == LABEL


def test_a_label_outside_a_list_is_named():
    batch = types.SimpleNamespace(data=[mx.nd.ones((4, 3))], label=mx.nd.ones(4))
    with pytest.raises(TypeError, match="label must be a list of arrays"):
        DataIterLoader(Listed(batch)).peek()
