"""For an operator whose kernel calls the `run` of other operators."""

from typing import Any

import numpy as np

from blobflow.runtime.devices import CPU, Device, move
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.symbolic import has_symbols
from blobflow.runtime.native.tracing import Tensor, Trace
from blobflow.runtime.op.base import Port


def as_taken(port: Port, value: Any, spec: Spec | None, device: Device) -> Any:
    """Returns an input where the port takes it. While tracing, a host port gets the elements that the spec knows."""
    if not isinstance(device, Trace):
        return value if port.anywhere else move(value, CPU if port.host else device)
    if not (port.host and port.by_value):
        return device.tensor(value)
    if spec is None or spec.value is None or not isinstance(value, Tensor):
        return value
    return np.array(spec.value, object if has_symbols(spec.value) else spec.dtype).reshape(value.shape)
