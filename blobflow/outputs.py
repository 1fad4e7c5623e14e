"""A batch's values in the form that the user's program takes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from blobflow.proto.errors import NetError
from blobflow.proto.tensors import STRING, string_array
from blobflow.runtime.values import Ragged, Value

_LABELS = ("label", "labels", "target", "targets")


def decoded(value: Value) -> Value:
    """UTF-8 strings as `str`. Anything else stays as it is."""
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, Ragged):
        return value.holding(decoded(value.data))
    if not (isinstance(value, np.ndarray) and value.dtype == STRING):
        return value
    texts = [string.decode("utf-8", "surrogateescape") for string in value.reshape(-1).tolist()]
    return string_array(texts).reshape(value.shape)


def converter(output: object, batched: bool) -> Callable[[str, Value], Any] | None:
    """What `output=` does to each value of a batch, given with its name."""
    if output is None or output == "numpy":
        return None
    if output != "torch":
        raise NetError(f'output= must be "torch" or "numpy", not {output!r}')
    try:
        import torch
    except ImportError as error:
        raise NetError(f'output="torch" needs PyTorch, which does not load: {error}', "pip install torch") from None

    def tensor(array: Any) -> Any:
        # On a GPU it is `__dlpack__` that tells the batch which stream reads it.
        return (
            torch.from_numpy(np.require(array, None, ["C", "W"]))
            if type(array) is np.ndarray
            else torch.from_dlpack(array)
        )

    def convert(name: str, value: Value) -> Any:
        if isinstance(value, bytes) or value.dtype == STRING:
            return value
        # PyTorch's losses take int64 labels only.
        is_label = value.dtype.kind in "iu" and (name in _LABELS or _one_each(value, batched))
        data = tensor(value.data if isinstance(value, Ragged) else value)
        data = data.long() if is_label else data
        return value.holding(data) if isinstance(value, Ragged) else data

    return convert


def _one_each(value: Value, batched: bool) -> bool:
    return not isinstance(value, Ragged) and value.shape[batched:] in ((), (1,))
