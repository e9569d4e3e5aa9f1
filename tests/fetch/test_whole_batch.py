"""The whole-batch path gives the loader's own bits, or isn't taken."""

import os

import mxnet as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mxnet.gluon.data import ArrayDataset, DataLoader, Dataset, RandomSampler, SimpleDataset, vision
from mxnet.gluon.data.vision import transforms as T
from same_bits import bits, check_same
from support import batches_of, cut, run, table, write_records

from mxbridge import DataIterLoader, DataLoaderIter


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


def mapped(array, folder):
    np.save(folder / "array.npy", array)
    return np.load(folder / "array.npy", mmap_mode="r+")


HOLDERS = {
    "plain": lambda array, _: array,
    "strided": lambda array, _: array.repeat(2, 0)[::2],
    "reversed": lambda array, _: array[::-1],
    "fortran": lambda array, _: np.asfortranarray(array),
    "read-only": lambda array, _: read_only(array),
    "mapped": mapped,
    "NDArray": lambda array, _: mx.nd.array(array, dtype=array.dtype),
}
VIEWS = {
    "shard": lambda dataset: dataset.shard(2, 0),
    "take": lambda dataset: dataset.take(len(dataset) - len(dataset) // 3),
    "sample": lambda dataset: dataset.sample(RandomSampler(len(dataset))),
}


@settings(max_examples=150)
@given(
    rows=st.integers(1, 24),
    size=st.integers(1, 9),
    shape=st.sampled_from([(), (1,), (3, 2), (2100,)]),
    dtype=st.sampled_from(["float32", "float64", "float16", "uint8", "int64"]),
    holder=st.sampled_from(list(HOLDERS)),
    kind=st.sampled_from(["simple", "lone", "pair", "listed labels"]),
    views=st.lists(st.sampled_from(list(VIEWS)), max_size=2),
    order=st.sampled_from(["sequential", "shuffled", "listed"]),
    data=st.data(),
)
def test_arrays_give_the_loaders_bits(
    tmp_path_factory, rows, size, shape, dtype, holder, kind, views, order, data
):
    values = (np.random.RandomState(rows).rand(rows, *shape) * 200).astype(dtype)
    x = HOLDERS[holder](values, tmp_path_factory.mktemp("data"))
    labels = {"lone": [], "pair": [np.arange(rows)], "listed labels": [list(range(rows))]}
    dataset = SimpleDataset(x) if kind == "simple" else ArrayDataset(x, *labels[kind])
    for view in views:
        dataset = VIEWS[view](dataset)
    options = {"shuffle": order == "shuffled"}
    if order == "listed":
        indices = st.integers(-len(dataset), len(dataset) - 1)
        options = {"sampler": data.draw(st.lists(indices, min_size=1, max_size=20))}

    def change():
        (values if holder == "read-only" else x)[rows // 2 : rows // 2 + 1] = 7

    check_same(DataLoader(dataset, size, **options), between=change)


@pytest.mark.parametrize("holder", ["plain", "NDArray"])
@pytest.mark.parametrize("index", [6, -7, 2**40, 2**70, 1.5])
@pytest.mark.parametrize(
    "view", [lambda dataset: dataset.take(6), lambda dataset: dataset.shard(2, 0), None]
)
def test_a_bad_index_fails_as_it_does_in_the_loader(holder, index, view):
    dataset = ArrayDataset(HOLDERS[holder](table(12 if view else 6)[0], None))
    loader = DataLoader(view(dataset) if view else dataset, batch_sampler=[[0, 1], [2, index]])
    with pytest.raises(Exception) as theirs:
        bits(loader)
    with pytest.raises(theirs.type):
        bits(DataIterLoader(loader))


def pictures(channels=3, dtype="uint8", rows=7):
    x = np.random.RandomState(0).randint(0, 256, (rows, 10, 12, channels))
    array = mx.np.array if mx.util.is_np_array() else mx.nd.array
    return ArrayDataset(array(x, dtype=dtype), np.arange(rows))


# Widths stay even: MXNet's flip leaves the middle column of an odd width uninitialised.
BEFORE = {
    "cast": lambda: T.Cast("float32"),
    "resize": lambda: T.Resize((10, 8)),
    "cubic resize": lambda: T.Resize(14, interpolation=2),
    "crop": lambda: T.CropResize(1, 0, 6, 7, (8, 9), 1),
    "centre": lambda: T.CenterCrop((8, 7)),
    "centre beyond the edge": lambda: T.CenterCrop(14),
    "flip": T.RandomFlipLeftRight,
    "brightness": lambda: T.RandomBrightness(0.4),
    "random crop": lambda: T.RandomResizedCrop(8),
}
AFTER = {
    "normalise": lambda: T.Normalize(0.3, 0.7),
    "half": lambda: T.Cast("float16"),
    "double": lambda: T.Cast("float64"),
}


@settings(max_examples=80)
@given(
    channels=st.sampled_from([1, 3]),
    dtype=st.sampled_from(["uint8", "float32"]),
    before=st.lists(st.sampled_from(list(BEFORE)), max_size=3),
    after=st.sampled_from(
        [None, [], ["normalise"], ["normalise", "half"], ["double", "normalise"]]
    ),
    composed=st.booleans(),
)
def test_transforms_give_the_loaders_bits(channels, dtype, before, after, composed):
    steps = [BEFORE[name]() for name in before]
    steps += [] if after is None else [T.ToTensor(), *(AFTER[name]() for name in after)]
    dataset = pictures(channels, dtype)
    for step in [T.Compose(steps)] if composed else steps:
        dataset = dataset.transform_first(step)
    check_same(DataLoader(dataset, 3, shuffle=True))


def normalised(dataset, *first):
    return dataset.transform_first(
        T.Compose([*first, T.ToTensor(), T.Normalize((0.1, 0.2, 0.3), (0.4, 0.5, 0.6))])
    )


def test_stats_say_which_transforms_ran_per_batch():
    reason = check_same(DataLoader(normalised(pictures(), T.RandomFlipLeftRight()), 4))
    assert "RandomFlipLeftRight per sample; ToTensor, Normalize per batch" in reason


def test_np_mode_gives_the_loaders_bits(np_mode):
    check_same(DataLoader(normalised(pictures(), T.Resize(7, keep_ratio=True)), 4, shuffle=True))
    check_same(DataLoader(SimpleDataset(mx.np.arange(7)), 4))


def test_decoded_images_are_transformed_per_batch(tmp_path):
    dataset = vision.ImageRecordDataset(write_records(tmp_path, 7)["path_imgrec"])
    assert "Resize per sample" in check_same(DataLoader(normalised(dataset, T.Resize(6)), 3))


@pytest.mark.parametrize(
    ("kind", "shape"), [(vision.MNIST, (28, 28, 1)), (vision.CIFAR10, (32, 32, 3))]
)
def test_stock_dataset_classes(kind, shape, tmp_path):
    class Offline(kind):
        def _get_data(self):
            self._data = mx.nd.array(np.random.randint(0, 256, (9, *shape)), dtype="uint8")
            self._label = np.arange(9, dtype="int32")

    check_same(DataLoader(Offline(str(tmp_path)).transform_first(T.ToTensor()), 4, shuffle=True))
    check_same(DataLoader(Offline(str(tmp_path), transform=lambda x, y: (x, -y)), 4), "ordinary")


class Negated(ArrayDataset):
    def __getitem__(self, index):
        return tuple(-field for field in super().__getitem__(index))


class Inverted(T.ToTensor):
    def hybrid_forward(self, F, x):
        return -super().hybrid_forward(F, x)


def hooked():
    transform = T.ToTensor()
    transform.register_forward_hook(lambda *_: None)
    return transform


@pytest.mark.parametrize(
    ("dataset", "options", "reason"),
    [
        (lambda: Negated(*table(7)), {}, "Negated has a __getitem__ of its own"),
        (
            lambda: ArrayDataset(*table(7)),
            {"batchify_fn": lambda s: mx.nd.array([y for _, y in s])},
            "batchify_fn",
        ),
        (lambda: pictures().transform_first(lambda x: x * 2), {}, "<lambda> is not one of Gluon's"),
        (lambda: pictures().transform_first(Inverted()), {}, "Inverted is not"),
        (lambda: pictures().transform_first(hooked()), {}, "hooks"),
        (lambda: SimpleDataset(np.ma.array(table(7)[0])), {}, "MaskedArray"),
        (lambda: SimpleDataset([[1, 2], [3, 4]]), {}, "lists"),
    ],
)
def test_anything_unproven_takes_the_ordinary_path(dataset, options, reason):
    assert reason in check_same(DataLoader(dataset(), 3, shuffle=True, **options), "ordinary")


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1}, {"batchify_fn": lambda rows: tuple(np.array(rows).T)}]
)
@pytest.mark.parametrize("index", [[3, 0, 5, 1, 4, 2], [10, 11, 12, 13, 14, 15], list("fedcba")])
def test_a_series_is_read_by_position(index, options):
    pandas = pytest.importorskip("pandas")
    series = pandas.Series(np.arange(6.0), index)
    base = ArrayDataset(np.arange(6.0), series)
    dataset = base.take(5).transform(lambda x, y: (x, y))
    with DataIterLoader(DataLoader(dataset, 3, **options)) as loader:
        assert batches_of(loader) == cut(range(5), 3)
    assert base._data[1] is series
    (alone,) = DataIterLoader(DataLoader(series, 6))
    assert alone.asnumpy().tolist() == list(range(6))


@pytest.mark.slow
def test_an_mkldnn_array_can_be_read_while_a_custom_operator_holds_up_its_reader(tmp_path):
    done = run(
        tmp_path,
        """
        import faulthandler, time
        import mxnet as mx

        class Slow(mx.operator.CustomOp):
            def forward(self, is_train, req, in_data, out_data, aux):
                time.sleep(0.3)
                self.assign(out_data[0], req[0], 1)

        @mx.operator.register("slow")
        class SlowProp(mx.operator.CustomOpProp):
            def create_operator(self, ctx, shapes, dtypes):
                return Slow()

        split_batch, ones = mxbridge.split_batch, mx.nd.ones
        faulthandler.dump_traceback_later(20, exit=True)
        options = {"kernel": (3, 3), "num_filter": 16, "no_bias": True}
        maps = mx.nd.Convolution(ones((4, 16, 8, 8)), ones((16, 16, 3, 3)), **options)
        maps.wait_to_read()
        total = mx.nd.Custom(ones(maps.shape), op_type="slow") + maps
        print([part.max().asscalar() == 144 for part in split_batch(maps, [mx.cpu(0), mx.cpu(1)])])
        """,
    )
    assert done.stdout.count("True") == 2, done.stderr


class Offering(Dataset):
    def __init__(self):
        self.x, self.y = table(10)
        self.buffer = mx.nd.zeros((2, 3))

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return self.x[index], self.y[index]

    def __getbatch__(self, indices):
        assert indices.dtype == np.int64 and indices.min() >= 0
        self.buffer[:] = self.x[indices]
        return self.buffer, self.y[indices]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_can_offer_whole_batches(workers):
    loader = DataLoader(Offering().shard(2, 1), 2, sampler=[-1, 0, 1, 1], num_workers=workers)
    with DataLoaderIter(loader) as it:
        assert batches_of(it) == [[9, 5], [6, 6]]
        assert "Offering.__getbatch__" in it.stats.reason


def test_an_offer_is_void_in_a_subclass_that_changes_the_samples():
    class Shifted(Offering):
        def __getitem__(self, index):
            return super().__getitem__(index - 1)

    check_same(DataLoader(Shifted(), 2), "ordinary")


def test_an_offer_with_the_wrong_rows_is_an_error():
    class Deduplicating(Offering):
        def __getbatch__(self, indices):
            return self.x[np.unique(indices)], self.y[indices]

    with pytest.raises(ValueError, match="one row for each of the 2 indices"):
        DataLoaderIter(DataLoader(Deduplicating(), batch_sampler=[[1, 1]])).peek()


def test_samples_that_gluon_cannot_stack_are_stacked():
    x, y = table(5)
    rows = [
        {"y": np.uint16(y[row]), "data": x[row].astype("int16"), "file": f"{row}.png"}
        for row in range(5)
    ]
    assert batches_of(DataLoaderIter(DataLoader(SimpleDataset(rows), 2), label_name="y")) == cut(
        range(5), 2
    )


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_kept_batches_survive_a_fork_and_the_exit(tmp_path):
    done = run(
        tmp_path,
        """
        import os, warnings, numpy as np
        warnings.filterwarnings("ignore", "This process .* is multi-threaded")
        from mxnet.gluon.data import ArrayDataset, DataLoader
        x = np.random.rand(64, 4096).astype("float32")
        kept = list(mxbridge.DataIterLoader(DataLoader(ArrayDataset(x), 8), prefetch=2))
        queued = [batch * 2 for batch in kept]
        same = lambda: np.array_equal(np.concatenate([batch.asnumpy() for batch in kept]), x)
        if not os.fork():
            os._exit(int(not same()))
        print(os.wait()[1], same())
        queued = [batch * 2 for batch in kept]
        """,
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "0 True\n", "")
