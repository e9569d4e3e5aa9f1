"""The two places where Gluon is made to call mxbridge: a block's call, and a backward pass.

A sliced block's outputs enter the autograd graph as those of a function of a one-number *token*.
Its backward pass only notes their gradients. The stages run afterwards, in the loop's own thread:
inside the callback they would race with the loop, and wait for what the engine has queued since.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import threading
import weakref
from typing import Any, Callable, Iterator, Mapping, Protocol, Sequence

import mxnet as mx
from mxnet import autograd
from mxnet.gluon import Block, Parameter
from mxnet.ndarray import NDArray

from ..slicing.gradients import Gradients
from ..slicing.step import Snapshot, Step

stock_call, _stock_backward, _stock_grad = Block.__call__, autograd.backward, autograd.grad
_stock_record = autograd.record


class Slicer(Protocol):
    def call(self, block: Block, args: Sequence[Any]) -> Any:
        """What the block's own call would give."""


class _Scope(threading.local):
    #: Who slices the blocks that are called now. False inside a block that runs as plain Gluon.
    slicer: Slicer | bool | None = None


#: The blocks that ``sliced`` was given, and the launcher's slicer for all others.
SLICERS: weakref.WeakKeyDictionary[Block, Slicer] = weakref.WeakKeyDictionary()
DEFAULT: list[Slicer] = []
#: Each is called after a backward pass, and with False when a new recording begins.
LISTENERS: weakref.WeakKeyDictionary[Any, Callable[[Any, bool], None]] = weakref.WeakKeyDictionary()
_SCOPE, _ORDER = _Scope(), itertools.count()
_CALLS: weakref.WeakSet[RecordedCall] = weakref.WeakSet()


@functools.lru_cache(maxsize=None)
def install() -> None:
    def backward(array: NDArray, out_grad: Any = None, *args: Any, **kwargs: Any) -> None:
        _backward(array, out_grad, *args, **kwargs)

    Block.__call__ = functools.update_wrapper(_call, stock_call)
    NDArray.backward = functools.update_wrapper(backward, NDArray.backward)
    autograd.backward = functools.update_wrapper(_backward, _stock_backward)
    autograd.grad = functools.update_wrapper(_grad, _stock_grad)
    autograd.record = functools.update_wrapper(_record, _stock_record)


@contextlib.contextmanager
def scope(slicer: Slicer | bool) -> Iterator[None]:
    outer, _SCOPE.slicer = _SCOPE.slicer, slicer
    try:
        yield
    finally:
        _SCOPE.slicer = outer


def _call(block: Block, *args: Any) -> Any:
    slicer: Any = _SCOPE.slicer
    if slicer is not False:
        slicer = SLICERS.get(block) or slicer or (DEFAULT and DEFAULT[0])
    return slicer.call(block, args) if slicer else stock_call(block, *args)


def leads_to_gradient(array: NDArray) -> bool:
    """Whether an array was recorded from something that has a gradient, or has one itself."""
    return any(name.startswith("var") for name in _variables_behind([array]))


class RecordedCall(autograd.Function):
    """One call of a block in stages. It lives as long as the autograd graph refers to it.

    :param inputs: Those that need a gradient, by their names in the step.
    :param trained: The parameters' own arrays, each with its ``grad_req``.
    """

    def __init__(
        self, step: Step, inputs: Mapping[str, NDArray], trained: Sequence[tuple[NDArray, str]]
    ) -> None:
        super().__init__()
        self._step, self.inputs, self.trained, self.order = step, inputs, trained, next(_ORDER)
        self._outputs: Sequence[NDArray] = ()
        self._heads: Sequence[NDArray] = ()

    def record(self, outputs: Sequence[NDArray]) -> list[NDArray]:
        with autograd.pause():
            token = mx.nd.zeros(1, mx.cpu())
            self.token = token.as_np_ndarray() if mx.util.is_np_array() else token
            self.token.attach_grad()
        [self.name], self._outputs = _variables_behind([self.token]), outputs
        _CALLS.add(self)
        return list(self(self.token))

    def forward(self, token: NDArray) -> tuple[NDArray, ...]:
        outputs, self._outputs = self._outputs, ()
        return tuple(outputs)

    def backward(self, *gradients: NDArray) -> NDArray:
        self._heads = [each.copyto(mx.cpu()).as_nd_ndarray() for each in gradients]
        return self.token * 0

    def run_backward(self, begun: set[int]) -> list[tuple[NDArray, NDArray]]:
        """Add to the parameters' gradients, and give each input with its gradient.

        :param begun: The ids of the parameters' arrays whose gradients are this pass's already.
        """
        step, heads, self._heads = self._step, self._heads, ()
        with autograd.pause(), mx.util.np_array(False):
            stale = [a for a, request in self.trained if request == "write" and id(a) not in begun]
            Gradients(array.grad.as_nd_ndarray() for array in stale).zero()
            begun.update(id(array) for array, _ in self.trained)
            [span] = step.layout.spans
            step.backward({index: [(span, head)] for index, head in enumerate(heads)})
            found = [
                (array, step.whole_input_gradient(name)) for name, array in self.inputs.items()
            ]
            return [(array, own.copyto(array.context)) for array, own in found if own is not None]


def _backward(
    heads: Any, head_grads: Any = None, retain_graph: bool = False, train_mode: bool = True
) -> None:
    if _CALLS:
        _backward_through_calls(_as_list(heads), head_grads, retain_graph, train_mode)
    else:
        _stock_backward(heads, head_grads, retain_graph, train_mode)
    for listener, tell in LISTENERS.items():
        tell(listener, True)


def _backward_through_calls(
    heads: list[NDArray], head_grads: Any, retain_graph: bool, train_mode: bool
) -> None:
    """A call's inputs become further heads. One last pass then serves all that is plain Gluon."""
    grads = [None] * len(heads) if head_grads is None else _as_list(head_grads)
    calls, behind = sorted(_CALLS, key=lambda call: -call.order), _variables_behind(heads)
    reached = []
    begun: set[Any] = set()
    for call in calls:
        if call.name in behind:
            reached.append(call)
        if call.name in behind and call.inputs:
            unmoved = Snapshot(_statistics_on_cpus())
            [done] = _stock_grad(heads, [call.token], grads, True, False, train_mode)
            done.wait_to_read()
            unmoved.restore()
            for array, gradient in call.run_backward(begun):
                heads, grads = [*heads, array], [*grads, gradient]
                behind |= _variables_behind([array])

    trained = {id(array): (array, request) for call in reached for array, request in call.trained}
    # The last pass overwrites the gradient of a parameter that plain Gluon has used too.
    shared = [
        a for a, asks in trained.values() if asks == "write" and _variables_behind([a]) <= behind
    ]
    with autograd.pause():
        earlier = [(a.grad, a.grad.copyto(mx.cpu())) for a in shared if id(a) in begun]
    _stock_backward(heads, grads, retain_graph, train_mode)
    with autograd.pause():
        for gradient, term in earlier:
            (gradient + term.as_in_context(gradient.context)).copyto(gradient)
    begun.update(map(id, shared))
    for call in reached:
        call.token.grad.wait_to_read()
        if not call.inputs:
            call.run_backward(begun)
    for array, _ in trained.values():
        array._fresh_grad = True  # Trainer refuses a gradient that no backward pass has touched.
    if not retain_graph:
        _CALLS.difference_update(reached)


def _grad(heads: Any, *args: Any, **kwargs: Any) -> Any:
    if _CALLS and _variables_behind(_as_list(heads)) & {call.name for call in _CALLS}:
        raise ValueError(
            "autograd.grad can't see through a block that runs in stages. Use attach_grad() and "
            "backward(), or give this block room for its whole share."
        )
    return _stock_grad(heads, *args, **kwargs)


def _record(train_mode: bool = True) -> Any:
    for listener, tell in LISTENERS.items():
        tell(listener, False)
    return _stock_record(train_mode)


def _variables_behind(arrays: Sequence[NDArray]) -> set[str]:
    """MXNet numbers the arrays that have gradients as var0, var1 and so on."""
    names: set[str] = set()
    for array in arrays:
        with contextlib.suppress(mx.MXNetError):  # It wasn't recorded.
            names.update(autograd.get_symbol(array).list_inputs())
    return names


def _statistics_on_cpus() -> list[NDArray]:
    """Plain BatchNorms move these in each backward pass, and a chain takes several."""
    arrays = [array for param in _all_statistics() for array in param._data or ()]
    return [array.as_nd_ndarray() for array in arrays if array.context.device_type == "cpu"]


@functools.lru_cache(maxsize=1)
def _statistics_after(calls: int) -> weakref.WeakSet[Parameter]:
    params = (each for each in gc.get_objects() if issubclass(type(each), Parameter))
    return weakref.WeakSet(p for p in params if p.name.endswith(("_mean", "_var")))


def _all_statistics() -> weakref.WeakSet[Parameter]:
    return _statistics_after(len(SLICERS))


def _as_list(arrays: Any) -> list[NDArray]:
    return [arrays] if isinstance(arrays, NDArray) else list(arrays)
