"""``sliced``: runs a Gluon block in stages, under a loop that stays as it is.

Two calls are hooked: a block's, and ``backward``. A staged block's outputs enter the autograd graph
as those of a function of a one-number *token*, whose backward pass only notes their gradients. The
stages run afterwards, in the loop's thread. Inside the callback they would race with the loop, and
wait for what the engine has queued behind the callback.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import itertools
import math
import operator
import sys
import threading
import weakref
from typing import Any, Hashable, Sequence, TypeVar

import mxnet as mx
import numpy as np
from mxnet import autograd
from mxnet.gluon import Block, HybridBlock, nn, rnn
from mxnet.ndarray import NDArray

from ..batch import host
from ..batch.arrays import DENSE
from ..batch.placing import for_gluon
from ..memory.planner import LOG, Options
from ..memory.search import Search, Way
from ..slicing.gradients import Gradients
from ..sources.inspection import shadowed
from . import plain
from .loop_account import LoopAccount, Need
from .traced import (
    TRACING,
    GluonModel,
    Traced,
    Untraceable,
    arrays_in,
    guard_symbols,
    has_graph,
    visit,
)

AnyBlock = TypeVar("AnyBlock", bound=Block)
_stock_call, _stock_record = Block.__call__, autograd.record
_stock_backward, _stock_grad = autograd.backward, autograd.grad
_SLICERS: weakref.WeakKeyDictionary[Block, BlockSlicer] = weakref.WeakKeyDictionary()
_ACCOUNTS: weakref.WeakValueDictionary[Hashable, LoopAccount] = weakref.WeakValueDictionary()
_CALLS: weakref.WeakSet[StagedCall] = weakref.WeakSet()
_ORDER, _LOCK = itertools.count(), threading.RLock()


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
    _SLICERS[block] = BlockSlicer(options)
    return block


def slice_all(options: Options) -> None:
    """Slice each outermost HybridBlock with parameters that the program calls."""
    _Scope.slicer = BlockSlicer(options)


class _BlockModel(GluonModel):
    """One block on one device."""

    account: LoopAccount

    def __init__(self, options: Options) -> None:
        fresh = LoopAccount(options.devices, options.memory_limit)
        super().__init__(options, _ACCOUNTS.setdefault((*fresh.devices, fresh.memory_limit), fresh))
        self._needs: dict[tuple[Hashable, tuple[int, ...]], Need | None] = {}
        self._modes: set[bool] = set()
        #: It has an operator whose backward pass can't run twice.
        self.is_stateful = False

    def need(self, block: Block, args: Sequence[Any], arrays: Sequence[NDArray]) -> Need | None:
        """None for a call that is known to be untraceable."""
        if not (autograd.is_recording() or _RECORDINGS):
            self.account.end_step()
        mode = autograd.is_recording(), autograd.is_training(), getattr(block, "_active", False)
        kind = mode, *((array.ndim, array.dtype) for array in arrays)
        sizes = tuple(size for array in arrays for size in array.shape)
        if (kind, sizes) not in self._needs:
            for (other, larger), need in self._needs.items():  # A smaller call fits too.
                is_plain = need is None or need.plain < math.inf
                if is_plain and other == kind and all(map(operator.le, sizes, larger)):
                    return need
            with _LOCK:
                try:
                    traced = Traced.of_block(block, args, undo=True)
                    self._needs[kind, sizes] = self._measure(block, traced)
                except Untraceable:
                    self._needs[kind, sizes] = None
                    raise
        return self._needs[kind, sizes]

    def _measure(self, block: Block, traced: Traced) -> Need:
        account, records = self.account, autograd.is_recording()
        planner, form, inputs = self.prepare(traced, "add", _learning(traced), initialize=False)
        graph = form.graph
        outputs = sum(map(graph.bytes_of, graph.network.outputs)) * form.rows // graph.rows
        self.is_stateful |= any("BatchNorm" in op or op == "RNN" for op in graph.network.operators)
        if account.ledgers and records not in self._modes:
            self._modes.add(records)
            account.count_arrays(traced)
        made = [entry for entry in graph.network.entries if graph.nodes[entry[0]].op != "null"]
        inner = sum(map(graph.bytes_of, made)) * form.rows // graph.rows - outputs
        # An operator and its activation, at most.
        is_layer = len(made) <= 2 and inner <= outputs
        if is_layer and block not in _SLICERS and len(account.devices) == 1:
            return Need(outputs, inner, planner.layout(form, Way(False, None)).workspace, True)
        if len(account.devices) > 1 or planner.first_way(form) != (False, None):
            return Need(outputs, math.inf)
        if not account.ledgers:
            return Need(outputs, 0)
        with mx.util.np_array(False), autograd.pause():
            search = Search(planner, form, inputs)
            if not (account.is_busy or search.is_ample()):
                account.clear()
            workspace = planner.layout(form, planner.first_way(form)).workspace
            return Need(outputs, search.dynamic_bytes(records, has_graph(block)), workspace)


class BlockSlicer:
    """Slices one block, or else the outermost HybridBlocks with parameters that are called in it.

    :param spreads: Share the rows out over the options' devices, instead of running where they are.
    """

    def __init__(self, options: Options, spreads: bool = False) -> None:
        _install()
        self._options, self._spreads = options, spreads
        self._tell = functools.lru_cache(None)(LOG.info)
        #: Each block's model for each device, or None for a block that isn't sliced itself.
        self._models: weakref.WeakKeyDictionary[Block, dict[mx.Context, _BlockModel] | None]
        self._models = weakref.WeakKeyDictionary()

    def call(self, block: Block, args: Sequence[Any]) -> Any:
        (model, arrays), workspace = self._model(block, args), 0
        is_plain, fault = isinstance(block, rnn.RecurrentCell) or has_graph(block), ""
        try:
            if model and (need := model.need(block, args, arrays)):
                with _LOCK:
                    if model.is_stateful and _chained(arrays):
                        need = Need(need.outputs, math.inf)
                    if not model.account.admits(arrays, need):
                        return self._run_staged(block, args, model)
                is_plain, workspace = True, need.workspace
                self._tell("a share fits as it is, and runs as plain Gluon")
        except Untraceable as reason:
            then = "it runs whole" if is_plain else "the HybridBlocks inside it are sliced"
            fault = f"{type(block).__name__} can't be traced ({reason})"
            self._tell(f"{fault}, so {then}")
        try:
            with shadowed(SCOPE, slicer=False if is_plain else self, workspace=workspace):
                return _plain_call(block, args)
        except MemoryError as error:
            if fault:
                note = "so the arrays between its blocks stay whole, and later ones will need more"
                error.args = (
                    f"{error} {fault}, {note}. Write it so that hybridize() would take it.",
                )
            raise

    def _model(self, block: Block, args: Sequence[Any]) -> tuple[_BlockModel | None, list[NDArray]]:
        if block not in self._models:
            is_net = (
                isinstance(block, (HybridBlock, nn.Sequential)) and block.collect_params().keys()
            )
            # One time step has little to save, and a cell keeps arrays between its calls.
            is_sliced = (is_net or block in _SLICERS) and not isinstance(block, rnn.RecurrentCell)
            self._models[block] = {} if is_sliced else None
        models = self._models[block]
        arrays = [] if models is None else arrays_in(args)
        if models is None or not arrays or not all(type(a) in DENSE and a.shape for a in arrays):
            return None, []
        if (ctx := arrays[0].context) not in models:
            own: Any = {} if self._spreads else {"devices": [ctx], "loads": ()}
            models[ctx] = _BlockModel(dataclasses.replace(self._options, **own))
            # One line in the log serves all devices.
            models[ctx].account.announced = next(iter(models.values())).account.announced
        return models[ctx], arrays

    def _run_staged(self, block: Block, args: Sequence[Any], model: _BlockModel) -> Any:
        for hook in block._forward_pre_hooks.values():
            hook(block, args)
        traced = Traced.of_block(block, args, undo=False)
        call = StagedCall(self, model, traced)
        if call.is_synchronized and not self._spreads:
            raise ValueError(
                "SyncBatchNorm needs all devices' rows at once, but Gluon calls a block for one "
                "device at a time. Use MicroBatcher, or give the block room for its whole share."
            )
        result = traced.rebuild(call.run())
        for hook in block._forward_hooks.values():
            hook(block, args, result)
        return result


class StagedCall(autograd.Function):
    """One call of a block in stages. It lives as long as the autograd graph refers to it."""

    def __init__(self, slicer: BlockSlicer, model: GluonModel, traced: Traced) -> None:
        super().__init__()
        #: Those that need a gradient. A call with any is *chained*: the pass waits for its stages.
        self.inputs = _learning(traced)
        prepared = model.prepare(traced, "add", self.inputs)
        self._step, form = prepared.step(), prepared.form
        self.slicer, self.order, self._is_np = slicer, next(_ORDER), mx.is_np_shape()
        self.is_synchronized = form.is_train and any(n.is_synchronized for n in form.graph.nodes)
        #: The trained parameters' own arrays, each with its ``grad_req``.
        pairs = itertools.product(traced.params, model.options.devices)
        self.trained = [(param.data(ctx), param.grad_req) for param, ctx in pairs if param._grad]
        with autograd.pause():
            [self.token] = for_gluon([mx.nd.zeros(1, next(iter(traced.inputs.values())).context)])
            if form.learns:
                self.token.attach_grad()
                self.names = _variables_behind([self.token])
                _CALLS.add(self)

    def run(self) -> list[NDArray]:
        if self not in _CALLS:
            with autograd.pause():
                return list(self.forward(self.token))
        # MXNet's callbacks are in a cycle, which would keep the call's arrays until a collection.
        outputs = autograd.Function.__call__(weakref.proxy(self), self.token)
        next(reversed(self._registry.ref_holder.values())).call = self
        return list(outputs)

    def forward(self, token: NDArray) -> tuple[NDArray, ...]:
        count = len(self._step.layout.program.graph.network.outputs)
        with mx.util.np_array(False):
            outputs = [self._step.span_outputs(n)[0].copyto(token.context) for n in range(count)]
            if self._step.pending and not self._step.layout.keeps:
                self._step.copy_inputs()
        return tuple(for_gluon(outputs))

    def backward(self, *gradients: NDArray) -> NDArray:
        with mx.np_shape(self._is_np):  # This is another thread, and a shape may be empty.
            self._heads = [each.copyto(mx.cpu()) for each in gradients]
        for head in self._heads:  # MXNet reuses the gradients' memory once this returns.
            head.wait_to_read()
        return mx.nd.zeros(1, self.token.context)

    def run_stages(self, retain: bool) -> list[tuple[NDArray, NDArray]]:
        """Add to the parameters' gradients. Return each of ``inputs`` with its gradient."""
        step = self._step
        with _LOCK, autograd.pause(), mx.util.np_array(False):
            step.backward({n: [(step.layout.spans[0], h)] for n, h in enumerate(self._heads)})
            step.pending = retain
            self._check_unused_outputs()
            found = [(a, step.whole_input_gradient(name)) for name, a in self.inputs.items()]
            return [(array, own.copyto(array.context)) for array, own in found if own is not None]

    def _check_unused_outputs(self) -> None:
        """Autograd leaves their operators out, where a graph may multiply zero by infinity."""
        if len(self._heads) == 1:
            return
        heads, graph = list(map(host.view, self._heads)), self._step.layout.program.graph
        if all(head.any() for head in heads) or np.dtype("float16") in graph.types.values():
            return
        sums = [array.grad.as_nd_ndarray().sum() for array, _ in self.trained]
        is_nan = any(np.isnan(each.asscalar()) for each in sums)
        if is_nan and all(np.isfinite(head).all() for head in heads):
            raise ValueError(
                "A gradient is NaN, and the loss doesn't use one of the block's outputs. If "
                "that output takes a root or a logarithm of 0, detach() it in the block."
            )


class _Scope(threading.local):
    #: The slicer for the blocks that are called now, or False to run them as plain Gluon. The
    #: class's own is the launcher's.
    slicer: BlockSlicer | bool | None = None
    #: The most bytes for cuDNN in a convolution that runs as plain Gluon, or 0 for MXNet's choice.
    workspace = 0


SCOPE = _Scope()
#: The program's ``record`` blocks that are open.
_RECORDINGS: weakref.WeakSet[object] = weakref.WeakSet()


@functools.lru_cache(maxsize=None)
def _install() -> None:
    def backward(array: NDArray, out_grad: Any = None, *args: Any, **kwargs: Any) -> None:
        _backward(array, out_grad, *args, **kwargs)

    guard_symbols()
    plain.bound_operators(lambda: SCOPE.workspace)
    Block.__call__ = functools.update_wrapper(_call, _stock_call)
    NDArray.backward = functools.update_wrapper(backward, NDArray.backward)
    pairs: Any = (_stock_backward, _backward), (_stock_grad, _grad), (_stock_record, _record)
    ours = {id(theirs): functools.update_wrapper(own, theirs) for theirs, own in pairs}
    for module in list(sys.modules.values()):  # A script may have imported them by name.
        names = vars(module) if inspect.ismodule(module) and vars(module) is not globals() else {}
        names.update({name: ours[id(each)] for name, each in names.items() if id(each) in ours})


def _call(block: Block, *args: Any) -> Any:
    if TRACING.blocks is not None:
        visit(block)
    elif SCOPE.slicer is not False:
        slicer: Any = _SLICERS.get(block) or SCOPE.slicer or _chained(args)
        if slicer:
            return slicer.call(block, args)
    return _plain_call(block, args)


def _plain_call(block: Block, args: Sequence[Any]) -> Any:
    if SCOPE.workspace and has_graph(block) and (arrays := arrays_in(args)):
        with _LOCK, arrays[0].context:
            plain.bound_graph(block, args, SCOPE.workspace)
    return _stock_call(block, *args)


def _record(train_mode: bool = True) -> Any:
    for account in () if _RECORDINGS else list(_ACCOUNTS.values()):
        account.end_step()  # Calls that were recorded earlier have had no backward pass.
    _RECORDINGS.add(recording := _stock_record(train_mode))
    return recording


def _backward(
    heads: Any, head_grads: Any = None, retain_graph: bool = False, train_mode: bool = True
) -> None:
    """Each chained call's inputs become further heads. One last pass then serves plain Gluon."""
    heads, reached = arrays_in(heads), []
    grads = [head_grads] if isinstance(head_grads, NDArray) else head_grads or [None] * len(heads)
    behind, written = _variables_behind(heads if _CALLS else []), {}
    for call in (call for call in _calls() if call.names <= behind):
        reached.append(call)
        fresh = {id(a): a for a, how in call.trained if how == "write" and id(a) not in written}
        with autograd.pause():
            Gradients(array.grad.as_nd_ndarray() for array in fresh.values()).zero()
        written.update(fresh)
        if call.inputs:
            _stock_grad(heads, [call.token], grads, True, False, train_mode)[0].wait_to_read()
            for array, gradient in call.run_stages(retain_graph):
                heads, grads = [*heads, array], [*grads, gradient]
                behind |= _variables_behind([array])

    # The last pass overwrites the gradient of a parameter that plain Gluon has used too.
    shared = [array.grad for array in written.values() if _variables_behind([array]) <= behind]
    with autograd.pause():
        earlier = [gradient.copyto(mx.cpu()) for gradient in shared]
        _stock_backward(heads, grads, retain_graph, train_mode)
        for gradient, term in zip(shared, earlier):
            (gradient + term.as_in_context(gradient.context)).copyto(gradient)
    for call in reached:
        call.token.grad.wait_to_read()
        if not call.inputs:
            call.run_stages(retain_graph)
        for array, _ in call.trained:
            array._fresh_grad = True  # Trainer refuses a gradient that no pass has touched.
    with _LOCK:
        _CALLS.difference_update(() if retain_graph else reached)
        for account in list(_ACCOUNTS.values()):
            account.end_step(was_backward=True)


def _grad(heads: Any, *args: Any, **kwargs: Any) -> Any:
    if any(call.names <= _variables_behind(arrays_in(heads)) for call in _calls()):
        raise ValueError(
            "autograd.grad can't see through a block that runs in stages. Use attach_grad() and "
            "backward(), or give this block room for its whole share."
        )
    return _stock_grad(heads, *args, **kwargs)


def _chained(args: Sequence[Any]) -> BlockSlicer | None:
    """The slicer of a chained call that these arrays come from.

    Plain Gluon after such a call runs backward twice. That would move BatchNorm's statistics twice,
    and spoil cuDNN's RNN, so blocks with those are staged too.
    """
    calls = [call for call in _calls() if call.inputs] if autograd.is_recording() else []
    behind = _variables_behind(arrays_in(args) if calls else [])
    return next((call.slicer for call in calls if call.names <= behind), None)


def _calls() -> list[StagedCall]:
    """Those that await a backward pass, the latest first. Other threads may be adding some."""
    with _LOCK:
        return sorted(_CALLS, key=lambda call: -call.order)


def _learning(traced: Traced) -> dict[str, NDArray]:
    """The inputs that have a gradient, or were recorded from something that has one."""
    inputs = traced.inputs if autograd.is_recording() else {}
    return {name: array for name, array in inputs.items() if _variables_behind([array])}


def _variables_behind(arrays: Sequence[NDArray]) -> set[str]:
    """MXNet names the arrays that have gradients var0, var1 and so on."""
    names: set[str] = set()
    for array in arrays:
        with contextlib.suppress(mx.MXNetError, AssertionError):  # It is no recorded array.
            names.update(autograd.get_symbol(array).list_inputs())
    return {name for name in names if name.startswith("var")}
