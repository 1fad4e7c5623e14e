"""Converts a batch's values to the types that the user asked for: `str` for text, and PyTorch tensors."""

from collections.abc import Callable, Collection
from itertools import repeat
from typing import Any

import numpy as np

from blobflow.proto.errors import NetError
from blobflow.proto.tensors import STRING
from blobflow.runtime.ir.values import Checked, Ragged, TensorList

_LABELS = ("label", "labels", "target", "targets")


def decoded(value: Checked) -> Checked:
    """Decodes UTF-8 byte strings to `str`, and returns any other value unchanged."""
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, Ragged):
        return value.holding(decoded(value.data))
    if not (isinstance(value, np.ndarray) and value.dtype == STRING):
        return value
    texts = map(bytes.decode, value.reshape(-1).tolist(), repeat("utf-8"), repeat("surrogateescape"))
    return np.fromiter(texts, STRING, value.size).reshape(value.shape)


def converter(
    output: object, batched: bool, bfloat16: Collection[str] = (), padded: Collection[str] = ()
) -> Callable[[str, list[Checked]], list[Any]] | None:
    """Returns the function that applies `output=`, or None if no conversion is needed.

    The function takes a field's name, and its values in several batches that were cut from one column. The fields in
    `bfloat16` are converted to that. Those in `padded` are sequences, even in a batch where they have one element.
    """
    if output is None or output == "numpy":
        if bfloat16:
            raise NetError('dtype="bfloat16" needs output="torch"', "NumPy and CuPy have no such type")
        return None
    if output != "torch":
        raise NetError(f'output= must be "torch" or "numpy", not {output!r}')
    try:
        import torch
    except ImportError as error:
        raise NetError(f'output="torch" needs PyTorch, which does not load: {error}', "pip install torch") from None

    def tensors(arrays: list[Any]) -> list[Any]:
        if type(arrays[0]) is not np.ndarray:  # on a GPU, `__dlpack__` tells the batch which CUDA stream reads it
            return list(map(torch.from_dlpack, arrays))
        return list(map(torch.from_numpy, arrays))

    def convert(name: str, values: list[Checked]) -> list[Any]:
        first = values[0]
        if isinstance(first, bytes) or first.dtype == STRING:
            return values
        data = tensors([value.data for value in values] if isinstance(first, Ragged) else values)
        if name in bfloat16:
            data = [tensor.bfloat16() for tensor in data]
        # PyTorch's losses take int64 labels only. An unbatched reader's values may each have their own shape.
        if first.dtype.kind in "iu" and (
            name in _LABELS
            or (batched and name not in padded and _one_each(first, batched))
            or _is_tokens(name, first, batched)
        ):
            data = [tensor.long() for tensor in data]
        elif first.dtype.kind in "iu" and not batched:
            data = [x.long() if _one_each(value, batched) else x for x, value in zip(data, values, strict=True)]
        return [v.holding(x) for x, v in zip(data, values, strict=True)] if isinstance(first, Ragged) else data

    return convert


def _is_tokens(name: str, value: Checked, batched: bool) -> bool:
    """Whether unsigned integers, which `Embedding` refuses, are tokens: by their name, or as a sequence of uint16."""
    if value.dtype.kind != "u":
        return False
    if isinstance(value, Ragged):
        rank = value.shapes.shape[1] if isinstance(value, TensorList) else value.data.ndim
    else:
        rank = value.ndim - batched
    return name.endswith(("tokens", "_ids")) or name == "ids" or (value.dtype == np.uint16 and rank == 1)


def _one_each(value: Checked, batched: bool) -> bool:
    return not isinstance(value, Ragged) and value.shape[batched:] in ((), (1,))
