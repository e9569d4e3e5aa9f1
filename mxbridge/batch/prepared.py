"""An operator call on fixed arrays, made ready once. Python spends longer on many arrays than C."""

from __future__ import annotations

import ctypes
from typing import Any, Sequence

from mxnet.base import _LIB, NDArrayHandle, c_handle_array, c_str, c_str_array, check_call
from mxnet.ndarray import NDArray


class PreparedCall:
    """``outputs`` must be all that the operator has."""

    def __init__(
        self, op: str, inputs: Sequence[NDArray], outputs: Sequence[NDArray], **attributes: Any
    ) -> None:
        self._arrays = [*inputs, *outputs]  # The handles are valid while these live.
        operator = ctypes.c_void_p()
        check_call(_LIB.NNGetOpHandle(c_str(op), ctypes.byref(operator)))
        self._results = c_handle_array(outputs)
        self._arguments = (
            operator,
            len(inputs),
            c_handle_array(inputs),
            ctypes.pointer(ctypes.c_int(len(outputs))),
            ctypes.pointer(ctypes.cast(self._results, ctypes.POINTER(NDArrayHandle))),
            len(attributes),
            c_str_array(list(attributes)),
            c_str_array(list(map(str, attributes.values()))),
        )

    def __call__(self) -> None:
        check_call(_LIB.MXImperativeInvoke(*self._arguments))
