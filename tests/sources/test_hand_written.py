"""Iterators and loaders as people write them: each is read rightly, or the cause is named."""

import gc
import itertools
import types
import weakref

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon.data import BatchSampler, DataLoader, Sampler, SimpleDataset
from support import (
    Feed,
    Rows,
    batches_of,
    csv,
    csv_uri,
    cut,
    loader_of,
    mlp,
    rows_of,
    table,
    write_records,
)

from mxbridge import BucketSampler, DataIterLoader, DataLoaderIter, merge
from mxbridge.batch import host

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
TWO = [mx.cpu(0), mx.cpu(1)]


class Holder(Feed):
    """Hands on the batches of ``used``."""

    def __init__(self, used, **more):
        super().__init__([], used=used, **more)

    def reset(self):
        self.used.reset()

    def next(self):
        return self.used.next()


def in_memory(rows=10, **options):
    return mx.io.NDArrayIter(*table(rows), 4, **options)


@pytest.mark.parametrize("read_before", [0, 1])
def test_an_iterator_that_is_held_but_never_read_changes_nothing(tmp_path, read_before):
    for spare in in_memory(last_batch_handle="roll_over"), csv(tmp_path, 40, 4):
        list(itertools.islice(spare, read_before))
        for used in in_memory(), csv(tmp_path.parent, 10, 4):
            loader = DataIterLoader(Holder(used, all=[spare]))
            assert [rows_of(loader) for _ in range(3)] == [list(range(10))] * 3


class Forgetful(Holder):
    def next(self):
        batch = self.used.next()
        return mx.io.DataBatch(batch.data, batch.label)


@pytest.mark.parametrize("rows", [5, 10, 12])
@pytest.mark.parametrize("kind", ["NDArrayIter", "ImageIter", "CSVIter", "ImageRecordIter"])
def test_a_class_that_drops_its_iterators_pad_gives_each_row_once(kind, rows, tmp_path):
    makers = {
        "NDArrayIter": lambda: in_memory(rows),
        "ImageIter": lambda: mx.image.ImageIter(4, (3, 4, 4), **write_records(tmp_path, rows)),
        "CSVIter": lambda: csv(tmp_path, rows, 4),
        "ImageRecordIter": lambda: mx.io.ImageRecordIter(
            batch_size=4, data_shape=(3, 4, 4), **write_records(tmp_path, rows)
        ),
    }
    loader = DataIterLoader(Forgetful(makers[kind]()))
    assert [rows_of(loader) for _ in range(3)] == [list(range(rows))] * 3


@pytest.mark.parametrize(
    ("put", "get"),
    [
        (lambda it: {"path": "x.csv", "it": it}, lambda held: held["it"]),
        (lambda it: [(it, 0.5)], lambda held: held[0][0]),
        (lambda it: types.SimpleNamespace(it=it), lambda held: held.it),
        (lambda it: [*(Feed([]) for _ in range(99)), it], lambda held: held[-1]),
    ],
)
def test_an_iterator_is_found_in_any_container_or_helper(put, get, tmp_path):
    class Deep(Holder):
        used = property(lambda self: get(self.held))

        def __init__(self):
            Feed.__init__(self, [], held=put(csv(tmp_path, 10, 4)))

    loader = DataIterLoader(Deep())
    assert [rows_of(loader) for _ in range(3)] == [list(range(10))] * 3


@pytest.mark.parametrize(("rows", "beside"), [(24, 10), (22, 10), (10, 24), (10, 10)])
def test_the_filler_of_an_iterator_that_is_restarted_beside_another_costs_no_row(rows, beside):
    class TwoDomains(Forgetful):
        def next(self):
            batch = super().next()
            if next(self.other, None) is None:
                self.other.reset()
                next(self.other)
            return batch

    loader = DataIterLoader(TwoDomains(in_memory(rows), other=in_memory(beside)))
    assert [rows_of(loader) for _ in range(3)] == [list(range(rows))] * 3


def test_a_subclass_that_only_a_helper_holds_leaves_the_pad_as_it_is():
    class Rolling(mx.io.NDArrayIter):
        __module__ = None  # As in some proxies.

    spare = Rolling(*table(10), 4, last_batch_handle="roll_over")
    rows, settings = [range(4), range(4, 8), [8, 9, 0, 1]], types.SimpleNamespace(train=spare)
    own = Feed(rows, pads=[0, 0, 2], settings=settings)
    assert rows_of(DataIterLoader(own)) == list(range(10))


def test_a_class_that_chains_iterators_and_drops_their_pad_gives_each_row_once():
    class Chain(Feed):
        def __iter__(self):
            for part in self.parts:
                part.reset()
                yield from (mx.io.DataBatch(batch.data, batch.label) for batch in part)

    loader = DataIterLoader(Chain([], parts=[in_memory(10), in_memory(7)]))
    assert [rows_of(loader) for _ in range(2)] == [[*range(10), *range(7)]] * 2


def test_rows_that_move_into_a_batch_of_another_type_keep_their_values():
    batches = [np.arange(4, dtype="int32"), np.array([2**33 + 5])]
    *_, last = DataIterLoader(batches, ctx=[mx.cpu(0), mx.cpu(1)])
    assert [share.asnumpy().tolist() for share in last] == [[3], [2**33 + 5]]


def test_a_class_that_cuts_off_the_next_passs_first_rows_is_refused(tmp_path):
    class Cutting(Holder):
        def next(self):
            batch = self.used.next()
            data, label = (array[: 4 - batch.pad] for array in batch.data + batch.label)
            return mx.io.DataBatch([data], [label])

    assert rows_of(DataIterLoader(Cutting(csv(tmp_path, 10, 4, round_batch=False)))) == [*range(10)]
    with pytest.raises(RuntimeError, match="cuts off rows"):
        list(DataIterLoader(Cutting(csv(tmp_path, 10, 4))))


def test_a_class_that_gives_each_batch_twice_loses_no_row():
    class Twice(Holder):
        def __iter__(self):
            yield from (batch for batch in self.used for _ in range(2))

    assert sorted(rows_of(DataIterLoader(Twice(in_memory())))) == sorted([*range(10)] * 2)


@pytest.mark.parametrize("make", [lambda: Feed(cut(range(10), 4)), lambda: Holder(in_memory())])
@pytest.mark.parametrize("use", [next, list, lambda it: it.reset()])
def test_a_users_class_may_be_used_between_wrapping_and_the_first_pass(make, use):
    source = make()
    loader = DataIterLoader(source)
    use(source)
    assert rows_of(loader) == list(range(10))


@pytest.mark.parametrize("rows", [4, 12])
def test_looking_ahead_and_unrelated_attributes_restart_no_pass(rows):
    class Counting(Feed):
        def reset(self):
            resets.append(super().reset())

    resets = []
    source = Counting(cut(range(rows), 4), note="a")
    loader = DataIterLoader(source, ctx=TWO)
    source.note = "b"
    loader.peek(), loader.peek()
    assert (len(list(loader)), len(resets)) == (rows // 4, 1)


def test_a_users_object_is_left_as_a_loop_of_the_users_own_leaves_it(tmp_path):
    def make():
        sampler = BatchSampler(range(8), 4)
        loader = DataLoader(Rows(8), batch_sampler=sampler)
        return Feed([[0, 1, 2, 3]]), csv(tmp_path, 10, 4), loader, sampler

    def plain(value):
        return (type(value), value) if isinstance(value, (int, type(None))) else type(value)

    ours, theirs = make(), make()
    for adapted, looped in zip(ours[:3], theirs):
        with DataIterLoader(adapted) as loader:
            list(loader), list(looped)
            assert vars(adapted).keys() == vars(looped).keys()
    for adapted, looped in zip(ours, theirs):
        assert list(map(plain, vars(adapted).values())) == list(map(plain, vars(looped).values()))


class Rounds:
    """Is its own iterator, has no reset(), and starts again only after its end."""

    def __init__(self, make):
        self.make, self.batches = make, iter(make())

    def __iter__(self):
        return self

    def __next__(self):
        try:
            return next(self.batches)
        except StopIteration:
            self.batches = iter(self.make())
            raise


@pytest.mark.parametrize("read", [1, 2, 3])
def test_a_whole_pass_follows_a_break_out_of_an_iterator_without_reset(read):
    loader = DataIterLoader(Rounds(lambda: loader_of(10, 4)))
    list(itertools.islice(loader, read))
    assert rows_of(loader) == rows_of(loader) == list(range(10))


@pytest.mark.parametrize("batches", [lambda: loader_of(10, 4), lambda: itertools.repeat(table(1))])
def test_an_iterator_that_cannot_be_brought_to_its_start_is_refused(batches):
    once = iter(batches())
    loader = DataIterLoader(Rounds(lambda: once))
    next(iter(loader))
    with pytest.raises(RuntimeError, match=r"spent.*reset\(\).*num_batches"):
        list(loader)


@pytest.mark.parametrize("adapt", [DataLoaderIter, DataIterLoader])
def test_wrapping_reads_nothing_so_a_seed_may_follow(adapt):
    dataset = Rows(12)
    bare = DataLoader(dataset, 4, shuffle=True)
    it = adapt(adapt(bare))
    assert (len(it), dataset.loaded) == (3, [])
    np.random.seed(5)
    ours = batches_of(it)
    np.random.seed(5)
    assert ours == batches_of(bare)


def test_what_the_first_batch_decides_can_be_assigned_to():
    it = DataLoaderIter(loader_of(8, 4))
    assert not hasattr(it, "default_bucket_key")
    it.provide_label = None
    assert (it.provide_data[0].shape, it.provide_label, it.batch_size) == ((4, 3), None, 4)


def test_set_epoch_after_wrapping_counts_for_the_first_pass():
    class Rotated(Sampler):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter(np.roll(np.arange(8), -self.epoch))

    sampler = Rotated()
    loader = DataIterLoader(DataLoader(Rows(8), 4, sampler=sampler))
    sampler.set_epoch(5)
    assert rows_of(loader) == [5, 6, 7, 0, 1, 2, 3, 4]


def test_a_refilled_buffer_is_copied_even_if_mxnet_holds_its_memory():
    def refilled(buffer):
        for start in 0, 4:
            buffer[...] = np.arange(start, start + 4)
            yield buffer

    for wrap in iter, merge:
        kept = list(DataIterLoader(wrap(refilled(host.empty((4,), np.float32)))))
        assert [batch.asnumpy().tolist() for batch in kept] == cut(range(8), 4)


@pytest.mark.parametrize("options", [{}, {"ctx": TWO}, {"prefetch": 2}])
@pytest.mark.parametrize("kind", [list, tuple, np.array])
def test_a_gluon_loop_gets_strings_and_empty_fields_beside_their_rows(options, kind):
    def batchify(rows):
        return kind([f"{row}.jpg" for row in rows]), np.array(rows), np.ones((len(rows), 0, 5))

    loader = DataIterLoader(DataLoader(list(range(9)), 4, batchify_fn=batchify), **options)
    parts = [part for b in loader for part in (zip(*b) if "ctx" in options else [b])]
    assert [name for names, _, _ in parts for name in names] == [f"{n}.jpg" for n in range(9)]
    for names, ids, boxes in parts:
        assert type(names) is type(kind([]))
        assert list(names) == [f"{row}.jpg" for row in ids.asnumpy()]
        assert (type(boxes), boxes.shape) == (mx.nd.NDArray, (len(names), 0, 5))


def test_a_last_batch_with_as_many_samples_as_fields_is_not_taken_for_unstacked_samples():
    def views(samples):
        return [np.repeat(samples, 2, 0)] * 3

    loader = DataIterLoader(DataLoader(np.ones((11, 4)), 8, batchify_fn=views))
    assert [[len(view) for view in batch] for batch in loader] == [[16] * 3, [6] * 3]


def test_none_is_named_with_its_place():
    labels = SimpleDataset([(np.ones(3), None if row == 5 else 1.0) for row in range(8)])
    with pytest.raises(TypeError, match=r"field 1 holds None.*None in row 1"):
        list(DataIterLoader(DataLoader(labels, 4)))
    dropping = DataLoader(range(8), 4, batchify_fn=lambda r: None if 4 in r else np.array(r))
    with pytest.raises(TypeError, match=r"(?s)a batch is None.*\[4, 5, 6, 7\]"):
        list(DataIterLoader(dropping))


def test_input_without_an_end_is_refused_at_once():
    field = []
    field.append(field)
    with pytest.raises(ValueError, match="nested without end"):
        DataIterLoader([(np.ones(2), field)]).peek()
    with pytest.raises(ValueError, match="more even work_load_list"):
        DataLoaderIter(loader_of(8, 4), ctx=TWO, work_load_list=[1, 1e9]).peek()


def test_a_sparse_index_past_the_width_is_refused(tmp_path):
    (tmp_path / "x.svm").write_text("1 3:9\n0 1:3\n")
    source = mx.io.LibSVMIter(data_libsvm=str(tmp_path / "x.svm"), data_shape=(3,), batch_size=2)
    with pytest.raises(ValueError, match="index past its width of 3"):
        DataIterLoader(source).peek()


@pytest.mark.parametrize("wrap", [lambda it: it, Forgetful])
def test_whole_numbers_that_the_parser_misreads_arrive_whole(wrap, tmp_path):
    ids = np.r_[:200, 100_000:100_200]
    np.savetxt(tmp_path / "x.csv", np.c_[ids, ids / 7], delimiter=",")
    np.savetxt(tmp_path / "y.csv", ids)
    files = {"data_csv": csv_uri(tmp_path / "x.csv"), "label_csv": csv_uri(tmp_path / "y.csv")}
    bare, source = (mx.io.CSVIter(**files, data_shape=(2,), batch_size=50) for _ in range(2))
    parsed = np.concatenate([batch.data[0].asnumpy() for batch in bare])
    assert (parsed[:, 0] != ids).any()
    wrapped = wrap(source)
    wrapped.batch_size, wrapped.provide_data = 50, source.provide_data
    columns = zip(*DataIterLoader(wrapped))
    x, y = (np.concatenate([part.asnumpy() for part in column]) for column in columns)
    assert x[:, 0].tolist() == y.ravel().tolist() == ids.tolist()
    assert x[:, 1].tolist() == parsed[:, 1].tolist()


def test_fit_takes_a_whole_pass_through_a_subclass_with_its_own_iter():
    class Logged(DataLoaderIter):
        def __iter__(self):
            yield from iter(super().__iter__().__next__, None)

    it, steps, module = Logged([(np.ones((4, 5)), np.zeros(4))] * 5), [], mx.mod.Module(mlp())
    module.bind(it.provide_data, it.provide_label)
    module.init_params()
    module.score(it, "acc", num_batch=2)
    module.fit(it, num_epoch=1, batch_end_callback=steps.append, force_rebind=True, force_init=True)
    assert len(steps) == 5


def test_bucketing_module_predicts_without_labels():
    lengths = [3, 3, 9, 9]
    sampler = BucketSampler(lengths, 2, buckets=2)
    it = DataLoaderIter(DataLoader([np.ones(n) for n in lengths], batch_sampler=sampler), "x", None)
    module = mx.mod.BucketingModule(lambda _: (mx.sym.var("x").sum(axis=1), ["x"], None), 9)
    module.bind(it.provide_data, for_training=False)
    module.init_params()
    assert module.predict(it).asnumpy().tolist() == lengths


def test_batches_on_a_token_budget_are_not_filled():
    dataset = [(np.ones(length), 0) for length in [2] * 6 + [6] * 6]
    loader = DataLoader(dataset, batch_sampler=[list(range(6)), *cut(range(6, 12), 2)])
    kept = DataLoaderIter(loader, bucket_keys=[2, 6])
    assert {batch.data[0].size for batch in kept} == {12}


def test_a_batch_size_comes_from_no_attribute_and_from_no_short_first_batch():
    class ByTokens(Sampler):
        batch_size = _batch_size = 1000

        def __iter__(self):
            yield from [[0], [1, 2, 3], [4, 5, 6]]

    lazy = DataLoader(Rows(7), batch_sampler=ByTokens())
    listed = DataLoader(Rows(7), batch_sampler=[[0], [1], [2, 3], [4, 5, 6]])
    for source in lazy, listed, [*iter(lazy)]:
        assert DataLoaderIter(source).batch_size == 3


def test_a_dicts_strings_reach_a_gluon_loop_and_leave_the_state_as_it_was():
    plain = {"x": np.ones((2, 3))}
    loader = DataIterLoader([{**plain, "file": ["a.jpg", "b.jpg"]}], as_dict=True)
    assert loader.peek()["file"] == ["a.jpg", "b.jpg"]
    assert loader.state_dict() == DataIterLoader([plain]).state_dict()


def test_a_shuffling_iterator_inside_prefetching_iter_keeps_stocks_order():
    def make():
        np.random.seed(0)
        return mx.io.PrefetchingIter(in_memory(12, shuffle=True))

    assert rows_of(DataIterLoader(make())) == rows_of(make())


@pytest.mark.parametrize("ending", ["close", "drop"])
@pytest.mark.parametrize("read", [0, 1, 9])
@pytest.mark.parametrize("options", [{}, {"prefetch": 2}, {"ctx": TWO}])
def test_a_closed_or_dropped_adapter_frees_its_source_without_the_collector(
    ending, read, options, tmp_path
):
    makers = [
        lambda: csv(tmp_path, 10, 4),
        in_memory,
        lambda: mx.io.ResizeIter(in_memory(), 5),
        lambda: DataIterLoader(in_memory()),
        lambda: (batch for batch in [table(4)] * 3),
        lambda: loader_of(10, 4),
    ]
    for source in (make() for make in makers):
        gc.disable()
        try:
            alive, it = weakref.ref(source), DataLoaderIter(source, **options)
            del source
            list(itertools.islice(it, read))
            if ending == "close":
                it.close()
            else:
                del it
            assert alive() is None
        finally:
            gc.enable()


@pytest.mark.parametrize("read", [1, 9])
def test_a_closed_adapter_still_gives_its_length_statistics_and_state(read):
    with DataLoaderIter(loader_of(10, 4, shuffle=True)) as it:
        done = batches_of(itertools.islice(it, read))
        state = it.state_dict()
    assert (len(it), it.stats.batches, it.state_dict()) == (3, len(done), state)
