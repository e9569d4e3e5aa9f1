"""Runs a batch through the replicas of a symbol, a slice at a time, as if it ran in one piece."""

from __future__ import annotations

import warnings
from typing import Sequence

import mxnet as mx

from .adding import zero
from .graph import MIXED
from .pieces import Piece
from .replica import Replica
from .step import Step

BATCH_NORM_WARNING = (
    "BatchNorm takes its statistics from each slice, not from the whole batch, so training differs "
    "from an unsliced run. Keep the slices large, or set use_global_stats=True."
)


class Crew:
    """The replicas of one model.

    ``fresh`` names the gradients that each step replaces; the others add up across steps.
    ``accumulates`` says that the executors add to all of them.
    """

    def __init__(self, replicas: list[Replica], fresh: Sequence[str], accumulates: bool) -> None:
        self.replicas = replicas
        self._fresh = fresh
        self._accumulates = accumulates
        self.warned: set[str] = set()

    def forward(self, step: Step, is_train: bool) -> None:
        for turn in step.rounds:
            self._forward(step, turn, is_train)

    def backward(self, step: Step, out_grads: Sequence[mx.nd.NDArray] = ()) -> None:
        """Leave the whole batch's gradient spread over the devices, for the kvstore to add up."""
        self.check(step)
        # With one round, the activations of an earlier forward pass are still there.
        again = len(step.rounds) > 1 or not step.outputs
        busy = {piece.device for piece in step.rounds[0]}
        for device, replica in enumerate(self.replicas):
            if self._accumulates or device not in busy:
                for name in self._fresh:
                    zero(replica.gradients[name])

        # An operator can't weight what it adds, so the sum is kept in units of the next weight.
        units = dict.fromkeys(busy, 1.0)
        for turn in step.rounds:
            if again:
                self._forward(step, turn, True)
            for piece in turn:
                weight = step.weight(piece)
                self._scale(piece.device, units[piece.device] / weight)
                units[piece.device] = weight
                self._backward(step, piece, out_grads)
        for device, unit in units.items():
            self._scale(device, unit)

    def check(self, step: Step) -> None:
        """Refuse, or warn of, whatever keeps the slices from adding up to the batch."""
        graph, sliced = step.graph, len(step.rounds) > 1
        if sliced and not self._accumulates:
            raise ValueError(
                f"The symbol takes only {graph.rows} rows per device, but the batch has "
                f"{step.rows}. Train it in slices with micro_batch={graph.rows}."
            )
        if graph.loss == MIXED and (sliced or len(step.rounds[0]) > 1):
            problem = (
                f"The loss {list(graph.losses)} is neither a sum nor a mean over rows (it uses "
                "normalization='valid', mixes sums with means, or relates rows to each other)"
            )
            cure = "Give every loss normalization='null', or all 'batch'; BlockGrad other outputs"
            if sliced:
                raise ValueError(
                    f"{problem}, so slices can't add up to the batch's gradient. "
                    f"{cure}, or drop micro_batch and memory_limit."
                )
            self._warn(f"{problem}, so each device computes its own, as in stock Module. {cure}.")
        if sliced and any(
            "BatchNorm" in node["op"]
            and node.get("attrs", {}).get("use_global_stats") not in ("True", "true", "1")
            for node in graph.nodes
        ):
            self._warn(BATCH_NORM_WARNING)
        if graph.fixed and step.rows % graph.rows:
            self._warn(
                f"The symbol takes only {graph.rows} rows at a time, so a short batch is filled "
                "with repeated rows, which count in the gradient. Write -1 or 0 for the batch "
                "size in its shapes, or discard the last batch."
            )

    def _warn(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            warnings.warn(message, stacklevel=4)

    def _scale(self, device: int, factor: float) -> None:
        if factor != 1:
            for gradient in self.replicas[device].gradients.values():
                gradient *= factor

    def _forward(self, step: Step, turn: list[Piece], is_train: bool) -> None:
        # Changing an executor waits for the engine, so all change before any device starts.
        executors = [self.replicas[piece.device].executor(step.descs(piece)) for piece in turn]
        for piece, executor in zip(turn, executors):
            step.load(piece, executor.arg_dict)
            outputs = executor.forward(is_train=is_train)
            # The next round overwrites them.
            keep = len(step.rounds) > 1
            step.outputs[piece] = [out.copyto(mx.cpu()) if keep else out for out in outputs]

    def _backward(self, step: Step, piece: Piece, out_grads: Sequence[mx.nd.NDArray]) -> None:
        replica = self.replicas[piece.device]
        executor = replica.executor(step.descs(piece))
        replica.backward(
            executor, [step.head(piece, i, whole) for i, whole in enumerate(out_grads)]
        )
        step.input_grads[piece] = {
            name: executor.grad_dict[name].copyto(mx.cpu()) * step.weight(piece)
            for name in step.inputs
            if executor.grad_dict[name] is not None
        }
