"""Class labels: indexing rows by them, and a range check that runs on the host so that a GPU need not wait."""

import weakref
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from blobflow.operators.base import Caffe2Operator, elements
from blobflow.operators.common.arrays import check_range
from blobflow.operators.common.summing import add_at
from blobflow.operators.math.linear import matrix_dims
from blobflow.proto.errors import ShapeError
from blobflow.runtime.devices import CPU, Gpu, device_of
from blobflow.runtime.ir.dims import Dim, conflict, show, unify
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import INT32, Operator, Part, Port

LABEL_HINT = "give each row its class as one int32"
_FEW_CLASSES = 64  # a masked sum over this many is as fast as a gather, and fuses with its neighbours


def fit_labels(labels: Spec, rows: Dim, width: Dim, axis: int = 1, hint: str = "") -> Dim:
    """Checks that the labels have `width` numbers for each of `rows`, and returns the number of rows."""
    given = matrix_dims(labels.shape, axis)
    if conflict(given[0], rows) or conflict(given[1], width):
        wanted = (rows,) if width == 1 else (rows, width)
        raise ShapeError(f"the labels have shape {show(labels.shape)}, but X calls for {show(wanted)}", hint)
    return unify(rows, given[0])


class LabelCheck(Operator):
    """Raises DataError for a label that is out of range. It runs on the host, before the CUDA graph that uses them."""

    inputs = (Port("labels", INT32, anywhere=True),)
    host_only = True
    classes: int = arg(doc="How many there are.")

    def infer(self, labels: Spec) -> tuple[()]:
        return ()

    def run(self, labels: Array) -> tuple[()]:
        passed = vars(self).get("_passed")  # values are immutable, so the same array is checked only once
        if passed is None or passed() is not labels:
            device = device_of(labels)
            check_range(device.peek(labels) if isinstance(device, Gpu) else labels, 0, self.classes, "label")
            vars(self)["_passed"] = weakref.ref(labels)
        return ()


class Labelled(Caffe2Operator):
    """The base of operators whose first input has a row of class scores for each label in their second input."""

    checks_labels: ClassVar[bool] = True

    def _labelled(self, rows: Array, labels: Array) -> Any:
        """Selects each row's labelled element: by index on the host, and on a GPU by a mask, safe for bad labels."""
        if self.checks_labels:
            check_range(labels, 0, rows.shape[1], "label")
        if self.site.device is CPU:
            return np.arange(len(rows)), labels.reshape(-1)
        return self.xp.arange(rows.shape[1], dtype=labels.dtype) == labels.reshape(-1, 1)

    def at_labels(self, rows: Array, labels: Array) -> Any:
        """Each row's element at its label."""
        where = self._labelled(rows, labels)
        if self.site.device.is_symbolic and rows.shape[1] > _FEW_CLASSES:
            return rows.reshape(-1).take(self.xp.arange(rows.shape[0]) * rows.shape[1] + labels.reshape(-1), 0)
        return rows[where] if self.site.device is CPU else np.where(where, rows, 0).sum(axis=1)

    def plus_at_labels(self, rows: Array, labels: Array, values: Array) -> Array:
        """Adds a value to each row at its label. It may write to `rows`."""
        where = self._labelled(rows, labels)
        if self.site.device is not CPU:
            return np.where(where, rows + values.reshape(-1, 1), rows)
        rows[where] += values.reshape(-1)
        return rows

    def only_at_labels(self, rows: Array, labels: Array, values: Array) -> Array:
        """Zeros in the shape of `rows`, with a value in each row at its label."""
        if self.site.device.is_symbolic and rows.shape[1] > _FEW_CLASSES:
            check_range(labels, 0, rows.shape[1], "label")
            return add_at(self.xp, values.reshape(-1, 1, 1), labels, rows.shape[1]).reshape(rows.shape)
        return self.plus_at_labels(self.xp.zeros(rows.shape, rows.dtype), labels, values)

    def parts(self, *inputs: Spec) -> Sequence[Part] | None:
        x, labels = inputs[:2]
        if self.site.device is CPU or labels.dtype not in INT32:
            return None
        trusting, count = self.placed(), len(inputs)
        trusting.set_trait("checks_labels", False)
        check = LabelCheck(classes=elements(x) // elements(labels))
        return Part(check, [1]), Part(trusting, range(count), range(count, count + len(self.site.outputs)))
