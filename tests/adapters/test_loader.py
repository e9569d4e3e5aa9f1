"""DataIterLoader, over MXNet's own iterators."""

import collections
import itertools
import types
import warnings

import mxnet as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mxnet import gluon
from support import Feed, batches_of, classes, csv, cut, loader_of, rows_of, table, write_records

from mxbridge import DataIterLoader, DataLoaderIter

pytestmark = pytest.mark.filterwarnings("ignore:setDaemon")


def libsvm(folder, rows, size):
    (folder / "x.svm").write_text("".join(f"{row} 0:{row} 2:1\n" for row in range(rows)))
    return mx.io.LibSVMIter(data_libsvm=str(folder / "x.svm"), data_shape=(3,), batch_size=size)


def records(folder, rows, size, kind=mx.io.ImageRecordIter, **options):
    paths = write_records(folder, rows)
    return kind(**paths, data_shape=(3, 4, 4), batch_size=size, verbose=False, **options)


def images(folder, rows, size, **options):
    return mx.image.ImageIter(size, (3, 4, 4), **write_records(folder, rows), **options)


def boxes(folder, rows, size, **options):
    paths = write_records(folder, rows, lambda row: [2, 5, row, 0.1, 0.1, 0.9, 0.9])
    return mx.image.ImageDetIter(size, (3, 4, 4), **paths, **options)


def in_memory(folder, rows, size, **options):
    return mx.io.NDArrayIter(*table(rows), size, **options)


class Relayed(mx.io.DataIter):
    """The kind of wrapper that users write around an iterator."""

    def __init__(self, inner):
        super().__init__(inner.batch_size)
        self.inner, self.provide_data, self.provide_label = (
            inner,
            inner.provide_data,
            inner.provide_label,
        )

    def reset(self):
        self.inner.reset()

    def next(self):
        batch = self.inner.next()
        return mx.io.DataBatch(batch.data, batch.label, pad=batch.pad)


class SelfResetting(Relayed):
    def next(self):
        try:
            return self.inner.next()
        except StopIteration:
            self.reset()
            raise


class Listed(Relayed):
    inner = property(lambda self: self.all[0], lambda self, it: vars(self).update(all=[it]))


class Generating:
    """A plain class with a generator and a batch class of its own, as in old examples."""

    def __init__(self, inner, resets=("reset",)):
        self.inner, self.resets = inner, resets
        self.provide_data, self.provide_label = inner.provide_data, inner.provide_label

    def reset(self):
        if "reset" in self.resets:
            self.inner.reset()

    def __iter__(self):
        if "iter" in self.resets:
            self.inner.reset()
        for batch in self.inner:
            yield types.SimpleNamespace(data=batch.data, label=batch.label, pad=batch.pad)


ITERATORS = {
    "own(own(CSVIter))": lambda *args: Relayed(Relayed(csv(*args))),
    "own([ImageRecordIter])": lambda *args: Listed(records(*args)),
    "Prefetching inside own(CSVIter)": lambda *args: Relayed(mx.io.PrefetchingIter(csv(*args))),
    "generator(NDArrayIter)": lambda *args: Generating(in_memory(*args)),
    "generator(CSVIter)": lambda *args: Generating(csv(*args)),
    "generator that resets too(CSVIter)": lambda *args: Generating(csv(*args), ["reset", "iter"]),
    "generator that alone resets(CSVIter)": lambda *args: Generating(csv(*args), ["iter"]),
    "self-resetting(CSVIter)": lambda *args: SelfResetting(csv(*args)),
    "NDArrayIter": in_memory,
    "NDArrayIter shuffled": lambda *args: in_memory(*args, shuffle=True),
    "CSVIter": csv,
    "CSVIter unrounded": lambda *args: csv(*args, round_batch=False),
    "CSVIter with one buffer": lambda *args: csv(*args, prefetch_buffer=1),
    "ImageRecordIter with one buffer": lambda *args: records(*args, prefetch_buffer=1),
    "LibSVMIter": libsvm,
    "ImageRecordIter": records,
    "ImageRecordIter shuffled": lambda *args: records(*args, shuffle=True),
    "ImageIter": images,
    "ImageIter shuffled": lambda *args: images(*args, shuffle=True),
    "ImageDetIter": boxes,
    "PrefetchingIter(CSVIter)": lambda *args: mx.io.PrefetchingIter(csv(*args)),
    "PrefetchingIter(ImageRecordIter)": lambda *args: mx.io.PrefetchingIter(records(*args)),
    "own(CSVIter unrounded)": lambda *args: Relayed(csv(*args, round_batch=False)),
    "own(ImageRecordIter)": lambda *args: Relayed(records(*args)),
    "own(NDArrayIter)": lambda *args: Relayed(in_memory(*args)),
}


def check_pass(loader, rows, size, shuffled):
    batches = batches_of(loader)
    found = [row for batch in batches for row in batch]
    assert (sorted(found) if shuffled else found) == list(range(rows))
    assert list(map(len, batches)) == list(map(len, cut(range(rows), size)))


@pytest.mark.parametrize("name", ITERATORS)
@pytest.mark.parametrize(("rows", "size"), [(10, 4), (12, 4), (5, 4), (4, 5), (101, 3)])
def test_the_sixth_pass_is_as_exact_as_the_first(name, rows, size, tmp_path):
    if rows < size and name.startswith("Prefetching"):
        rows += size  # MXNet itself fails on the resets that find the place in so short a file.
    with DataIterLoader(ITERATORS[name](tmp_path, rows, size)) as loader:
        for _ in range(2 if rows > 50 and "Image" in name and "Record" not in name else 6):
            check_pass(loader, rows, size, "shuffled" in name)


@settings(max_examples=150)
@given(
    name=st.sampled_from(
        [
            name
            for name in ITERATORS
            if "Prefetching" not in name and "ImageIter" not in name and "Det" not in name
        ]
    ),
    size=st.integers(1, 7),
    more=st.one_of(st.integers(0, 12), st.integers(0, 200)),
    events=st.lists(
        st.tuples(st.sampled_from(["break", "read", "reset", "pass"]), st.integers(1, 70)),
        max_size=5,
    ),
)
def test_a_pass_is_whole_whatever_came_before(tmp_path_factory, name, size, more, events):
    rows = size + more
    iterator = ITERATORS[name](tmp_path_factory.mktemp("data"), rows, size)
    loader = None
    for event, count in [*events, ("pass", 0), ("pass", 0)]:
        if event in ("break", "pass"):
            loader = loader or DataIterLoader(iterator)
        if event == "break":
            list(itertools.islice(loader, count))
        elif event == "pass":
            check_pass(loader, rows, size, "shuffled" in name)
        # Looping over these two would reset CSVIter in mid-pass, which breaks it for any reader.
        elif not name.startswith("generator that"):
            if event == "reset":
                list(iterator)
                if "self-" not in name:
                    iterator.reset()
            else:
                list(itertools.islice(iterator, count))


@given(st.integers(1, 40), st.integers(1, 12), st.sampled_from(["keep", "discard"]))
def test_each_row_comes_once(rows, size, last_batch):
    expected = cut(range(rows - rows % size if last_batch == "discard" else rows), size)
    if expected and (rows >= size or mx.__version__ >= "1.7"):
        loader = DataIterLoader(in_memory(None, rows, size), last_batch=last_batch)
        assert [batches_of(loader), batches_of(loader), len(loader)] == [
            expected,
            expected,
            len(expected),
        ]


@pytest.mark.parametrize("make", [in_memory, csv, records])
def test_the_iterator_may_be_used_elsewhere_after_wrapping(make, tmp_path):
    iterator = make(tmp_path, 10, 4)
    first, second = DataIterLoader(iterator), DataIterLoader(iterator)
    next(iterator)
    assert [rows_of(loader) for loader in (first, second, first)] == [list(range(10))] * 3
    with pytest.raises(RuntimeError, match="iterator of its own"):
        list(zip(first, second))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("rows", [3, 10, 12, 201])
@pytest.mark.parametrize("wrap", [lambda it: it, Relayed])
def test_the_rows_that_image_record_iter_never_wrote_are_left_out(wrap, rows, shuffle, tmp_path):
    loader = DataIterLoader(wrap(records(tmp_path, rows, 4, round_batch=False, shuffle=shuffle)))
    for _ in range(3):
        check_pass(loader, rows, 4, shuffle)


def test_num_samples_trims_what_only_a_count_reveals():
    loader = DataIterLoader(Feed([[0, 1, 2, 3], [4, 5, 0, 0]]), num_samples=6)
    assert (len(loader), rows_of(loader)) == (2, list(range(6)))


@pytest.mark.parametrize(("count", "message"), [(13, "only 10 rows"), (8, "a whole batch beyond")])
def test_a_wrong_num_samples_is_an_error(count, message):
    with pytest.raises(ValueError, match=message):
        list(DataIterLoader(in_memory(None, 10, 4), num_samples=count))


@pytest.mark.parametrize(
    "wrap", [lambda it: it, Relayed, lambda it: Listed(Relayed(it)), mx.io.PrefetchingIter]
)
@pytest.mark.parametrize("make", [in_memory, images])
def test_roll_over_trims_nothing(make, wrap, tmp_path):
    loader = DataIterLoader(wrap(make(tmp_path, 10, 4, last_batch_handle="roll_over")))
    assert [row for _ in range(4) for row in rows_of(loader)] == list(range(10)) * 4


def test_a_shuffled_iterator_keeps_its_own_order():
    np.random.seed(0)
    iterator, expected = in_memory(None, 10, 4, shuffle=True), []
    for _ in range(3):
        expected.append(batches_of(iterator))
        iterator.reset()
    np.random.seed(0)
    loader = DataIterLoader(in_memory(None, 10, 4, shuffle=True))
    assert [batches_of(loader) for _ in range(3)] == expected


@pytest.mark.parametrize("make", [in_memory, csv, records])
def test_resize_iter_restarts_its_iterator_without_losing_rows(make, tmp_path):
    loader = DataIterLoader(mx.io.ResizeIter(make(tmp_path, 10, 4), 4, reset_internal=False))
    assert [row for _ in range(3) for row in rows_of(loader)] == list(range(10)) * 4
    assert len(loader) == 4


def test_prefetching_iter_keeps_its_names_and_passes_errors_on():
    parts = [mx.io.NDArrayIter(table(6)[0], batch_size=4) for _ in range(2)]
    both = mx.io.PrefetchingIter(parts, rename_data=[{"data": "a"}, {"data": "b"}])
    loader = DataIterLoader(both, as_dict=True)
    assert [{name: len(x) for name, x in batch.items()} for batch in loader] == [
        {"a": 4, "b": 4},
        {"a": 2, "b": 2},
    ]
    parts[1].next = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        list(loader)


def test_mnist_iter_gives_all_its_full_batches(tmp_path):
    pixels = np.arange(10, dtype="uint8").repeat(4)
    (tmp_path / "x").write_bytes(np.array([2051, 10, 2, 2], ">i4").tobytes() + pixels.tobytes())
    (tmp_path / "y").write_bytes(np.array([2049, 10], ">i4").tobytes() + bytes(range(10)))
    files = {"image": str(tmp_path / "x"), "label": str(tmp_path / "y")}
    loader = DataIterLoader(mx.io.MNISTIter(**files, batch_size=4, shuffle=False, silent=True))
    for _ in range(3):
        kept = list(loader)
        assert [y.asnumpy().tolist() for _, y in kept] == cut(range(8), 4)
        assert [(x.asnumpy()[:, 0, 0, 0] * 256).tolist() for x, _ in kept] == cut(range(8), 4)


@pytest.mark.parametrize("layout", ["NT", "TN"])
def test_bucket_sentence_iter_gives_all_its_batches(layout):
    sentences = [[row + 1] * (2 if row < 4 else 5) for row in range(10)]
    loader = DataIterLoader(mx.rnn.BucketSentenceIter(sentences, 2, [3, 6], layout=layout))
    for _ in range(3):
        batches = [x.asnumpy() if layout == "NT" else x.asnumpy().T for x, _ in loader]
        assert sorted(row[row > 0].tolist() for x in batches for row in x) == sentences
    assert len(loader) == 5


def test_a_users_iterator_may_pad_any_batch_and_reuse_its_buffers():
    class Own:
        provide_data, provide_label = (("x", (3, 3)),), (("y", (3,)),)
        x, y = mx.nd.zeros((3, 3)), mx.nd.zeros(3)

        def reset(self):
            self.left = [([0, 1, 9], 1), ([2, 3, 4], None), ([5, 9, 9], 2)]

        def next(self):
            if not self.left:
                raise StopIteration
            rows, pad = self.left.pop(0)
            self.x[:], self.y[:] = (array[rows] for array in table(10))
            return mx.io.DataBatch([self.x], [self.y], pad=pad)

    loader = DataIterLoader(Own())
    assert batches_of(loader) == batches_of(loader) == [[0, 1], [2, 3, 4], [5]]


def test_a_subclass_is_read_through_its_own_iter_and_keeps_its_names():
    class Scaled(mx.io.NDArrayIter):
        def __iter__(self):
            while self.iter_next():
                yield mx.io.DataBatch([self.getdata()[0] * 10], [], pad=self.getpad())

    loader = DataIterLoader(Scaled({"x": np.arange(3)}, batch_size=2), as_dict=True)
    for _ in range(2):
        assert [batch["x"].asnumpy().tolist() for batch in loader] == [[0, 10], [20]]


def test_an_iterator_that_starts_again_in_iter_is_not_spent():
    class Restarting:
        def __iter__(self):
            self.batches = iter(loader_of(10, 4))
            return self

        def __next__(self):
            return next(self.batches)

    loader = DataIterLoader(Restarting())
    next(iter(loader))
    assert rows_of(loader) == rows_of(loader) == list(range(10))


def test_a_class_that_chains_cpp_iterators_is_told_the_cure(tmp_path):
    class Chained:
        def __init__(self, wrap):
            self.parts = [wrap(csv(tmp_path, 10, 4)) for _ in range(2)]
            self.provide_data = self.parts[0].provide_data

        def reset(self):
            for part in self.parts:
                part.reset()

        def __iter__(self):
            return itertools.chain(*self.parts)

    with pytest.raises(RuntimeError, match="each MXNet iterator in a DataLoaderIter"):
        list(DataIterLoader(Chained(lambda it: it)))
    loader = DataIterLoader(Chained(lambda it: DataLoaderIter(it, "data", "softmax_label")))
    assert [rows_of(loader) for _ in range(3)] == [list(range(10)) * 2] * 3


def test_lists_of_per_device_batches_are_joined():
    x, y = map(mx.nd.array, table(8))
    descs = {"provide_data": [("x", (2, 3))], "provide_label": [("y", (2,))]}
    parts = [
        mx.io.DataBatch([x[at : at + 2]], [y[at : at + 2]], at // 4 % 2, **descs)
        for at in range(0, 8, 2)
    ]
    assert batches_of(DataIterLoader([parts[:2], parts[2:]])) == [[0, 1, 2, 3], [4, 6]]
    padded = DataLoaderIter([parts[:2], parts[2:]], "x", "y", last_batch="pad")
    assert [batch.pad for batch in padded] == [0, 2]


def test_fields_come_flat_bare_or_by_name():
    x, y = table(4)
    iterator = mx.io.NDArrayIter({"b": x, "a": x + 1}, {"0": y}, 4)
    assert [array.asnumpy().max() for array in next(iter(DataIterLoader(iterator)))] == [4, 3, 3]
    assert list(DataIterLoader(iterator, as_dict=True).peek()) == ["a", "b", "0"]
    assert DataIterLoader(mx.io.NDArrayIter(x, batch_size=4)).peek().shape == (4, 3)


def test_estimator_trains_from_it():
    from mxnet.gluon.contrib.estimator import Estimator

    x, y = classes(90)
    net = gluon.nn.Dense(3)
    net.initialize()
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1})
    loader = DataIterLoader(mx.io.NDArrayIter(x, y, 16))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        estimator = Estimator(net, gluon.loss.SoftmaxCELoss(), trainer=trainer, context=mx.cpu())
        estimator.fit(loader, loader, epochs=8)
    assert loader.stats.rows == 90 * 16
    assert (net(mx.nd.array(x)).asnumpy().argmax(1) == y).mean() > 0.6


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("make", [in_memory, csv, records, images])
def test_np_mode_gives_np_arrays(make, prefetch, tmp_path, np_mode):
    batches = list(DataIterLoader(make(tmp_path, 10, 4), prefetch=prefetch))
    assert {type(array) for batch in batches for array in batch} == {mx.np.ndarray}
    assert rows_of(batches) == list(range(10))


def test_csr_stays_csr_in_np_mode(tmp_path, np_mode):
    batches = list(DataIterLoader(libsvm(tmp_path, 10, 4)))
    assert [x.stype for x, _ in batches] == ["csr"] * 3
    assert rows_of(batches) == list(range(10))


@settings(max_examples=30)
@given(st.integers(4, 30), st.integers(1, 4))
def test_either_adapter_wraps_the_other(rows, size):
    loader = DataIterLoader(DataLoaderIter(loader_of(rows, size)))
    assert batches_of(loader) == batches_of(loader) == batches_of(loader_of(rows, size))
    again = DataLoaderIter(DataIterLoader(in_memory(None, rows, size)), last_batch="pad")
    assert len(loader) == len(again) == len(cut(range(rows), size))
    for _ in range(2):
        ours, original = list(again), list(in_memory(None, rows, size))
        assert batches_of(ours) == batches_of(original)
        assert [batch.pad for batch in ours] == [batch.pad for batch in original]


def test_a_round_trip_keeps_the_layout():
    x = np.arange(30, dtype="float32").reshape(5, 6)
    inner = DataLoaderIter([x[:, :4], x[:, 4:]], label_name=None, layout="TN")
    assert [batch.shape for batch in DataIterLoader(inner)] == [(5, 4), (5, 2)]
    outer = DataLoaderIter(DataIterLoader(inner), label_name=None, last_batch="pad")
    assert [batch.pad for batch in outer] == [0, 2]


def test_nested_loops_over_one_loader_are_refused():
    loader = DataIterLoader(in_memory(None, 10, 4))
    with pytest.raises(RuntimeError, match="middle of a pass"):
        list(zip(loader, loader))
    assert rows_of(loader) == list(range(10))


@pytest.mark.parametrize("make", [in_memory, csv, images])
def test_another_reader_in_mid_pass_is_an_error(make, tmp_path):
    iterator = make(tmp_path, 20, 2)
    loader = DataIterLoader(iterator)
    for other in iterator, DataLoaderIter(loader):
        with pytest.raises(RuntimeError, match="middle of a pass"):
            for _ in loader:
                list(other)
    assert rows_of(loader) == list(range(20))


def test_a_class_that_hides_a_cpp_iterator_is_told_what_it_lacks(tmp_path):
    class Plain:
        def __init__(self):
            self.inner = csv(tmp_path, 10, 4)

        def __iter__(self):
            return iter(self.inner)

    with pytest.raises(TypeError, match="Give the class provide_data"):
        DataIterLoader(Plain()).peek()


def test_nested_fields_have_the_names_of_the_release():
    x, pair = np.ones(2), collections.namedtuple("Pair", "left right")
    batch = {"a": pair(x, x), "b": {"c": x, "d": (np.ones((2, 2)), x)}}
    (found,) = DataIterLoader([batch], as_dict=True)
    assert list(found) == ["left", "right", "b.c", "b.d.0", "b.d.1"]
