"""``sliced``: runs a Gluon block in stages, under a loop that stays as it is."""

from __future__ import annotations

import collections
import dataclasses
import gc
import operator
import weakref
from typing import Any, Callable, Hashable, Iterator, Mapping, Sequence, TypeVar

import mxnet as mx
import numpy as np
from mxnet import autograd
from mxnet.gluon import Block, HybridBlock, Parameter, SymbolBlock
from mxnet.gluon.block import _regroup
from mxnet.io import DataDesc
from mxnet.ndarray import NDArray

from ..batch.placing import for_gluon
from ..memory.ledger import Account
from ..memory.planner import LOG, Options, Planner
from ..memory.updates import Updates
from ..slicing import gpu
from ..slicing.binding import Replica
from ..slicing.graph import batch_axis, count_rows
from ..slicing.layout import Form, Slice
from ..slicing.network import Network, is_synchronized, to_json
from ..slicing.rows import Held
from ..slicing.rules import Rows
from ..slicing.step import Step
from ..slicing.tracing import trace_of
from . import gluon_hooks

AnyBlock = TypeVar("AnyBlock", bound=Block)
# Whole shares leave this part of the limit to the later calls of the same step.
_RESERVE = 0.1
# An output, its gradient, and as much again twice for what a loss makes of it.
_OUTPUT_COPIES = 4


def sliced(
    block: AnyBlock,
    *,
    micro_batch: int | None = None,
    memory_limit: float | str | None = None,
    recompute: bool | str = "auto",
    batch_norm: str = "share",
) -> AnyBlock:
    """Make a block run within a limit, in place. The loop around it gets the same numbers.

    The block still takes and returns a device's whole share, so the loss can be any Python. A share
    that fits runs as plain Gluon. The keywords are as for :class:`Module`.

    :return: The block itself.
    """
    if not isinstance(block, Block):
        raise TypeError(f"sliced takes a Gluon Block, not a {type(block).__name__}.")
    options = Options([mx.cpu()], (), micro_batch, memory_limit, "batch", recompute, batch_norm)
    if micro_batch is None and memory_limit is None and recompute is not True:
        raise ValueError("sliced needs a memory_limit, such as 'auto', or a micro_batch.")
    gluon_hooks.SLICERS[block] = BlockSlicer(options)
    return block


def map_arrays(function: Callable[[Any], Any], nest: Any) -> Any:
    """The same nest of tuples, lists and dicts, with the function's result for each array."""
    if hasattr(type(nest), "shape") or isinstance(nest, mx.sym.Symbol):
        return function(nest)
    if isinstance(nest, dict):
        return {key: map_arrays(function, value) for key, value in nest.items()}
    if isinstance(nest, (tuple, list)):
        return getattr(nest, "_make", type(nest))([map_arrays(function, each) for each in nest])
    return nest


def arrays_in(nest: Any) -> list[Any]:
    found: list[Any] = []
    map_arrays(found.append, nest)
    return found


class Untraceable(Exception):
    """The code can't be turned into a graph, for the reason given."""


@dataclasses.dataclass
class Traced:
    """Gluon code as a symbol. ``rebuild`` gives the code's result from the symbol's outputs."""

    symbol: mx.sym.Symbol
    input_names: list[str]
    rebuild: Callable[[list[NDArray]], Any]

    @classmethod
    def of(cls, function: Callable[..., Any], args: Any) -> Traced:
        names: list[str] = []

        def variable(_: NDArray) -> mx.sym.Symbol:
            names.append(f"input{len(names)}")
            made = mx.sym.var(names[-1])
            return made.as_np_ndarray() if mx.util.is_np_array() else made

        def rebuild(outputs: list[NDArray]) -> Any:
            queue = iter(outputs)
            return map_arrays(
                lambda s: next(queue) if len(s) == 1 else [next(queue) for _ in s], result
            )

        try:
            # A new name manager gives the same code the same names every time.
            with mx.name.NameManager(), gluon_hooks.scope(False):
                result = map_arrays(
                    mx.sym.Symbol.as_nd_ndarray, function(map_arrays(variable, args))
                )
            return cls(mx.sym.Group(arrays_in(result)), names, rebuild)
        except Exception as error:
            raise Untraceable(f"{type(error).__name__}: {str(error).strip()[:100]}") from error


class GluonModel:
    """Plans and runs traced code on its parameters' own arrays, and binds again if they change."""

    def __init__(self, options: Options, account: Account, optimizer: Any = None) -> None:
        self._options, self._account, self._optimizer = options, account, optimizer
        self._planners: dict[Hashable, tuple[Planner, list[Replica], list[Any]]] = {}
        self._steps = 0

    def prepare(
        self,
        traced: Traced,
        params: Mapping[str, Parameter],
        arrays: Sequence[NDArray],
        axes: Sequence[int] | None,
        requests: Callable[[Parameter], str],
        learning_inputs: Sequence[str] = (),
    ) -> Form:
        """The form of a call on these arrays. Without ``axes``, the best ones are found."""
        names = traced.symbol.list_inputs()
        if strangers := set(names) - set(params) - set(traced.input_names):
            raise Untraceable(f"it uses {sorted(strangers)}, which are not among its parameters")
        self.params = [params[name] for name in dict.fromkeys(names) if name in params]
        if any(param._stype != "default" for param in self.params):
            raise Untraceable("it has a sparse parameter")
        asked = {p.name: requests(p) for p in self.params if p.grad_req != "null"}
        asked.update((name, "write") for name in learning_inputs if name in names)
        key = to_json(traced.symbol), repr(asked)
        if key not in self._planners or not self._has_same_arrays(self._planners[key]):
            if len(self._planners) > 8:
                del self._planners[next(iter(self._planners))]
            replicas: list[Replica] = []
            network = Network(traced.symbol)
            self._planners[key] = (
                Planner(network, self._options, self._account, asked, replicas),
                replicas,
                [],
            )
        self.planner, self._replicas, self._arrays = self._planners[key]
        self._given = {n: a for n, a in zip(traced.input_names, arrays) if n in names}
        if axes is not None:
            return self._form([axis for n, axis in zip(traced.input_names, axes) if n in names])
        shapes = [array.shape for array in self._given.values()]
        return min(map(self._form, _row_axes(shapes)), key=_whole_bytes)

    def inputs(self, form: Form) -> dict[str, Held]:
        rows = {name: Rows(axis) if axis >= 0 else None for name, axis in form.graph.axes.items()}
        every_row = Slice(0, 0, form.rows)
        return {n: Held(rows[n], [(every_row, a.as_nd_ndarray())]) for n, a in self._given.items()}

    def bind(self, form: Form) -> None:
        """Give the planner the parameters' arrays, which deferred ones get only now."""
        if self._replicas:
            return
        for param in self.params:
            if param._data is None and param._deferred_init:
                param.shape = form.graph.weights[param.name]
                with mx.util.np_array(mx.util.is_np_shape()):
                    param._finish_deferred_init()
        for ctx in self._options.devices:
            weights = {p.name: p.data(ctx).as_nd_ndarray() for p in self.params}
            trained = [p for p in self.params if p.grad_req != "null"]
            gradients = {p.name: p.grad(ctx).as_nd_ndarray() for p in trained}
            self._replicas.append(Replica(ctx, weights, gradients))
        self._arrays += _arrays_of(self.params)
        self._account.is_allocated = True

    def step(self, form: Form) -> Step:
        self.bind(form)
        self._steps += 1
        return self.planner.step(form, self.inputs(form), self._steps)

    def _form(self, axes: Sequence[int]) -> Form:
        descs = [
            DataDesc(name, array.shape, array.dtype, "T" * axis + "N" if axis >= 0 else "C")
            for (name, array), axis in zip(self._given.items(), axes)
        ]
        self._plan_updates()
        graph = self.planner.graph(descs, {param.name: param.dtype for param in self.params})
        learns = autograd.is_recording() and self.planner.learns
        return Form(graph, count_rows(descs), autograd.is_training(), learns)

    def _has_same_arrays(self, known: tuple[Planner, list[Replica], list[Any]]) -> bool:
        return all(map(operator.is_, known[2], _arrays_of(self.params)))

    def _plan_updates(self) -> None:
        """Leave room for the Trainer's optimizer, or else Adam's, and for a "device" kvstore."""
        trained = [param for param in self.params if param.grad_req != "null"]
        if not trained or not self._account.memory_limit:
            return
        trainer = trained[0]._trainer
        trainer = trainer() if isinstance(trainer, weakref.ref) else trainer
        optimizer = self._optimizer or getattr(trainer, "_optimizer", None)
        known = self._account.updates.optimizer
        if known is None or (optimizer is not None and isinstance(known, _Unknown)):
            devices = trained[0].list_ctx()
            kvstore = "device" if len(devices) > 1 else ""
            self._account.updates = Updates(optimizer or _Unknown(), kvstore, devices=devices)


class _Unknown(mx.optimizer.Adam):
    """Stands for the optimizer of a Trainer that has yet to be made."""


def _arrays_of(params: Sequence[Parameter]) -> list[Any]:
    """cast(), reset_ctx() and a change of grad_req all replace these."""
    return [arrays for param in params for arrays in (param._data, param._grad)]


def _row_axes(shapes: Sequence[tuple[int, ...]]) -> Iterator[list[int]]:
    """Rows may lie along the first input's axis 0 or 1. Any choice is exact, but one saves most."""
    for axis, rows in enumerate(shapes[0][:2] if len(shapes[0]) < 4 else shapes[0][:1]):
        yield [
            next((a for a in (axis, 0, 1) if shape[a : a + 1] == (rows,)), -1) for shape in shapes
        ]


def _whole_bytes(form: Form) -> tuple[int, bool]:
    trace, graph = trace_of(form.graph), form.graph
    whole = sum(graph.bytes_of(entry) for entry in trace.values if entry[0] in trace.whole)
    return whole, batch_axis(graph.descs[0]) > 0


class BlockSlicer:
    """Slices one block, or else the outermost HybridBlocks with parameters that are called in it.

    :param spreads: Share the rows out over the options' devices, instead of running where they are.
    """

    def __init__(self, options: Options, spreads: bool = False) -> None:
        gluon_hooks.install()
        gluon_hooks.LISTENERS[self] = BlockSlicer._note
        self._options, self._spreads = options, spreads
        self._accounts: dict[mx.Context, Account] = {}
        self._blocks: weakref.WeakKeyDictionary[Block, _BlockState] = weakref.WeakKeyDictionary()
        self._recordings = 0

    def call(self, block: Block, args: Sequence[Any]) -> Any:
        state = self._blocks.get(block) or self._meet(block)
        arrays = arrays_in(args) if state.is_candidate else []
        if not arrays or not all(isinstance(array, NDArray) and array.shape for array in arrays):
            with gluon_hooks.scope(self):
                return gluon_hooks.stock_call(block, *args)
        ctx, recording = arrays[0].context, autograd.is_recording()
        account = self._accounts.get(ctx) or self._open(ctx)
        if state.recording != self._recordings:  # Its earlier calls had no backward pass.
            state.recording = self._recordings
            for each in self._accounts.values():
                each.recorded.pop(state, None)
        key = ctx, recording, autograd.is_training(), *(array.shape for array in arrays)
        try:
            if not self._runs_plain(block, args, state, key):
                return self._run_staged(block, args, state, ctx)
        except Untraceable as reason:
            state.is_candidate = False
            LOG.info(
                "%s can't be traced (%s), so the HybridBlocks inside it are sliced",
                type(block).__name__,
                reason,
            )
            return self.call(block, args)
        if recording and account.ledgers:
            account.recorded[state] = account.recorded.get(state, 0) + state.plain[key][0]
        with gluon_hooks.scope(False):
            return gluon_hooks.stock_call(block, *args)

    def _meet(self, block: Block) -> _BlockState:
        is_own = block in gluon_hooks.SLICERS
        is_candidate = is_own or (
            isinstance(block, HybridBlock) and bool(block.collect_params().keys())
        )
        state = self._blocks[block] = _BlockState(is_candidate)
        return state

    def _open(self, ctx: mx.Context) -> Account:
        devices = self._options.devices if self._spreads else [ctx]
        account = self._accounts[ctx] = Account(devices, self._options.memory_limit)
        account.reserve = _RESERVE
        return account

    def _note(self, was_backward: bool) -> None:
        self._recordings += not was_backward
        for account in self._accounts.values() if was_backward else ():
            account.recorded.clear()

    def _runs_plain(self, block: Block, args: Any, state: _BlockState, key: Any) -> bool:
        """Whether the share fits as it is. What it needs for that is found once for each shape."""
        account = self._accounts[key[0]]
        if key not in state.plain:
            if len(state.plain) > 4096:
                state.plain.clear()
            state.plain[key] = self._plain_need(block, args, state, key[0]), None
        need, seen = state.plain[key]
        now = Account.version, sum(account.recorded.values()), sum(account.held.values())
        if not account.ledgers or (seen == now and account.is_sole):
            return need < float("inf")
        if need > account.room(0, whole=True):
            return False
        if need + account.held[key[0]] > account.room(0):
            account.clear()
        account.clear_others(need)
        state.plain[key] = need, now
        return True

    def _plain_need(self, block: Block, args: Any, state: _BlockState, ctx: mx.Context) -> float:
        model, form, _ = self._prepare(block, args, state, ctx)
        account, planner = self._accounts[ctx], model.planner
        if len(account.devices) > 1 or planner.first_way(form) != (False, None):
            return float("inf")
        if account.ledgers and not planner.is_ample(form):
            model.bind(form)
        with mx.util.np_array(False), autograd.pause():
            need = (
                planner.search(form, model.inputs(form)).dynamic_bytes() if account.ledgers else 0
            )
        if need <= (account.room(0, whole=True) if account.ledgers else 0):
            planner.announce_plain(form)
        return need + _output_bytes(form)

    def _prepare(
        self, block: Block, args: Any, state: _BlockState, ctx: mx.Context
    ) -> tuple[GluonModel, Form, Traced]:
        account, arrays = self._accounts[ctx], arrays_in(args)
        if ctx not in state.models:
            options = dataclasses.replace(
                self._options,
                devices=account.devices,
                loads=self._options.loads if self._spreads else (),
            )
            state.models[ctx] = GluonModel(options, account)
        model, traced = state.models[ctx], _trace(block, args)
        recorded = zip(traced.input_names, arrays if autograd.is_recording() else ())
        learning = [name for name, array in recorded if gluon_hooks.leads_to_gradient(array)]
        params = dict(block.collect_params().items())
        is_new = not account.ledgers
        form = model.prepare(traced, params, arrays, None, lambda param: "add", learning)
        state.learning = {
            n: a
            for n, a in zip(traced.input_names, arrays)
            if n in learning and n in form.graph.axes
        }
        if is_new and account.ledgers:
            # The next batch arrives before this one goes.
            account.declare([], 0, _held_by_loop(ctx, params) + _bytes_in(arrays, ctx))
        return model, form, traced

    def _run_staged(self, block: Block, args: Any, state: _BlockState, ctx: mx.Context) -> Any:
        for hook in block._forward_pre_hooks.values():
            hook(block, args)
        model, form, traced = self._prepare(block, args, state, ctx)
        if form.is_train and any(map(is_synchronized, form.graph.nodes)) and not self._spreads:
            raise ValueError(
                "SyncBatchNorm needs all devices' rows at once, but Gluon calls a block for one "
                "device at a time. Use MicroBatcher, or give the block room for its whole share."
            )
        account, learning = self._accounts[ctx], state.learning
        state.learning = {}
        account.recorded[state] = account.recorded.get(state, 0) + (size := _output_bytes(form))
        with mx.util.np_array(False), autograd.pause():
            step = model.step(form)
            outputs = [step.whole_output(n).copyto(ctx) for n in range(len(traced.symbol))]
        outputs = for_gluon(outputs)
        if autograd.is_recording():
            own = [p for p in model.params if p.grad_req != "null"]
            trained = [(p.data(each), p.grad_req) for p in own for each in account.devices]
            outputs = gluon_hooks.RecordedCall(step, learning, trained).record(outputs)
        else:
            account.recorded[state] -= size
        result = traced.rebuild(outputs)
        for hook in block._forward_hooks.values():
            hook(block, args, result)
        return result


@dataclasses.dataclass(eq=False)
class _BlockState:
    #: It may run in stages. Otherwise the blocks inside it may.
    is_candidate: bool
    models: dict[mx.Context, GluonModel] = dataclasses.field(default_factory=dict)
    #: For each form of call, its bytes as plain Gluon, and the accounts' state when those fitted.
    plain: dict[Hashable, tuple[float, Any]] = dataclasses.field(default_factory=dict)
    learning: dict[str, NDArray] = dataclasses.field(default_factory=dict)
    recording: int = 0


def _trace(block: Block, args: Any) -> Traced:
    """A hybridized block gives the graph that it has, as it would run that."""
    if isinstance(block, SymbolBlock) or (isinstance(block, HybridBlock) and block._active):
        with gluon_hooks.scope(False):
            inputs, symbol = block._get_graph(*args)
        names = [each.name for each in inputs]
        return Traced(symbol.as_nd_ndarray(), names, lambda out: _regroup(out, block._out_format))
    blocks: list[Block] = []
    block.apply(blocks.append)
    if any(each._forward_hooks or each._forward_pre_hooks for each in blocks[:-1]):
        raise Untraceable("its blocks have hooks")
    before = [dict(vars(each)) for each in blocks]
    try:
        traced = Traced.of(lambda symbols: block.forward(*symbols), args)
        for each, old in zip(blocks, before):
            for name, value in vars(each).items():
                if name[0] != "_" and value is not old.get(name) and arrays_in(value):
                    raise Untraceable(f"it keeps an array in {name}")
    except Untraceable:
        for each, old in zip(blocks, before):
            vars(each).update(old)
        raise
    return traced


def _output_bytes(form: Form) -> int:
    graph = form.graph
    return (
        _OUTPUT_COPIES * sum(map(graph.bytes_of, graph.network.outputs)) * form.rows // graph.rows
    )


def _bytes_in(arrays: Sequence[NDArray], ctx: mx.Context) -> int:
    own = [array for array in arrays if array.context == ctx and array.stype == "default"]
    return sum(gpu.taken(array.size * np.dtype(array.dtype).itemsize, ctx) for array in own)


def _held_by_loop(ctx: mx.Context, params: Mapping[str, Parameter]) -> int:
    """The program's other arrays on a device. On ``cpu(0)`` those count as the host's."""
    if ctx == mx.cpu(0):
        return 0
    counted = collections.Counter(
        id(a) for own in _arrays_of(list(params.values())) for a in own or ()
    )
    found = [each for each in gc.get_objects() if issubclass(type(each), NDArray)]
    return _bytes_in([array for array in found if id(array) not in counted], ctx)
