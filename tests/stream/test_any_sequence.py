"""Any sequence of calls, with Ctrl-C anywhere in it, against a plain model of a pass."""

import contextlib
import json
import sys

import mxnet as mx
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from mxnet.gluon.data import DataLoader
from support import Feed, Rows, cut, ids_of, loader_of, table

from mxbridge import DataIterLoader, DataLoaderIter, EpochSampler

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")

SOURCES = {
    "list": lambda rows, size: list(loader_of(rows, size)),
    "loader": loader_of,
    "NDArrayIter": lambda rows, size: mx.io.NDArrayIter(*table(rows), size),
    "own class": lambda rows, size: Feed(cut(range(rows), size), size),
    "shuffled": lambda rows, size: DataLoader(
        Rows(rows), batch_sampler=EpochSampler(rows, size, shuffle=True)
    ),
}


@contextlib.contextmanager
def ctrl_c_after(calls):
    """Raise KeyboardInterrupt where Python would: as a function starts, or a C function ends."""
    left = calls

    def count(frame, event, _):
        nonlocal left
        if event in ("call", "c_return") and "mxbridge" in frame.f_globals.get("__name__", ""):
            left -= 1
            if not left:
                raise KeyboardInterrupt

    sys.setprofile(count)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield
    finally:
        sys.setprofile(None)


class Passes(RuleBasedStateMachine):
    """The model is the orders that this pass may have, and the number of batches delivered."""

    it = None

    @initialize(
        kind=st.sampled_from(list(SOURCES)),
        size=st.integers(1, 4),
        more=st.integers(0, 9),
        prefetch=st.sampled_from([0, 1, 3]),
        inner=st.sampled_from([None, 0, 2]),
    )
    def make(self, kind, size, more, prefetch, inner):
        rows = size + more

        def new():
            source = SOURCES[kind](rows, size)
            source = source if inner is None else DataIterLoader(source, prefetch=inner)
            return DataLoaderIter(source, prefetch=prefetch, last_batch="keep")

        sampler = EpochSampler(rows, size, shuffle=True)
        self.orders = [list(sampler) for _ in range(120)] if kind == "shuffled" else []
        self.orders = self.orders or [cut(range(rows), size)]
        self.new, self.it, self.saved = new, new(), []
        self.start_pass()

    def start_pass(self):
        self.possible, self.done, self.owes_end = self.orders, 0, False

    @property
    def over(self):
        return self.done == len(self.orders[0])

    def see(self, batch):
        self.possible = [order for order in self.possible if order[self.done] == ids_of(batch)]
        assert self.possible

    @rule(count=st.integers(1, 4))
    def read(self, count):
        for _ in range(count):
            batch = next(self.it, None)
            assert (batch is None) == (self.over or self.owes_end)
            if batch is not None:
                self.see(batch)
                self.done += 1

    @rule()
    def peek(self):
        if self.over:
            self.start_pass()
            self.owes_end = True
        self.see(self.it.peek())

    @rule()
    def reset(self):
        self.it.reset()
        self.owes_end = False
        if self.done:
            self.start_pass()

    @rule()
    def loop(self):
        if self.over:
            self.start_pass()
        self.owes_end = False
        for batch in self.it:
            self.see(batch)
            self.done += 1
        assert self.over

    @rule()
    def save(self):
        state = json.dumps(self.it.state_dict())
        self.saved.append((state, *((self.orders, 0) if self.over else (self.possible, self.done))))
        assert json.loads(state)["step"] == self.saved[-1][2]

    @precondition(lambda self: self.saved)
    @rule(which=st.integers(0, 9), elsewhere=st.booleans())
    def load(self, which, elsewhere):
        if elsewhere:
            self.it.close()
            self.it = self.new()
        state, self.possible, self.done = self.saved[which % len(self.saved)]
        self.it.load_state_dict(json.loads(state))
        self.owes_end = False

    @rule(calls=st.integers(1, 400), first=st.sampled_from(["reset", "peek", "state_dict"]))
    def interrupt(self, calls, first):
        with ctrl_c_after(calls):
            getattr(self.it, first)()
            list(self.it)
        self.it.reset()
        self.start_pass()

    def teardown(self):
        if self.it is not None:
            self.it.close()


TestPasses = pytest.mark.slow(Passes.TestCase)
TestPasses.settings = settings(max_examples=60, stateful_step_count=20)


@pytest.mark.slow
@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("kind", [*SOURCES, "workers"])
def test_a_whole_pass_follows_ctrl_c_at_each_point_of_a_loop(kind, prefetch):
    source = DataLoader(Rows(5), 2, num_workers=1) if kind == "workers" else SOURCES[kind](5, 2)
    with DataIterLoader(source, prefetch=prefetch) as loader:
        for calls in range(1, 300, 5 if kind == "workers" else 1):
            with ctrl_c_after(calls):
                list(loader)
            assert sorted(row for batch in loader for row in ids_of(batch)) == list(range(5))
