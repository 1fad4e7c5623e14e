"""The columns that are written for each record."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from blobflow.proto import NetDef
from blobflow.proto.errors import DataError, NetError, counted
from blobflow.proto.tensors import string_array
from blobflow.runtime.ir.values import Array, Checked, Ragged, Value
from blobflow.tools.run.score.class_names import read_class_names
from blobflow.tools.run.score.options import ScoringOptions
from blobflow.tools.run.score.ranking import Labels, best, looked_up
from blobflow.workspace.pipeline import unused_name

_TOP_K = 5
_SAME_VALUES = ("Alias", "Copy", "Flatten", "Reshape", "Scale", "Squeeze", "ExpandDims", "CopyGPUToCPU")


def softmax_blobs(net: NetDef) -> set[str]:
    found: set[str] = set()
    for op in net.op:
        holds = op.type in ("Softmax", "SoftmaxWithLoss") or (op.type in _SAME_VALUES and op.input[0] in found)
        found.difference_update(op.output)
        found.update(op.output[:holds])
    return found


class Columns:
    """Builds the output columns.

    The first batch of outputs decides which ones are ranked as class scores. In a CSV each rank has its own columns, to
    suit a spreadsheet.
    """

    def __init__(
        self,
        outputs: Mapping[str, Value],
        softmax: Collection[str],
        options: ScoringOptions,
        folders: Sequence[str],
        suffix: str,
    ) -> None:
        scores = {name: count for name, value in outputs.items() if (count := _classes(value))}
        likely = {name: count for name, count in scores.items() if name in softmax}
        usual = _TOP_K if options.classes or (likely and suffix != ".npz") else 0
        self._k = usual if options.top_k is None else options.top_k
        self._ranked = (likely or scores) if self._k else {}
        if not self._ranked and (self._k or options.classes):
            shapes = ", ".join(f'"{name}" is {_described(value)}' for name, value in outputs.items())
            raise NetError(
                f"--top-k and --classes need an output with a score for each class, but {shapes}"
                if self._k
                else "--classes names the best classes, and --top-k 0 writes none",
                "leave them out to write the outputs as they are",
            )
        # With several classification heads, it is unknown which one the label and the names belong to.
        self._main = next(iter(self._ranked)) if len(self._ranked) == 1 else None
        if options.classes and not self._main:
            raise NetError(f"--classes could be for any of {', '.join(self._ranked)}", "pick one with --fetch")
        count = self._ranked[self._main] if self._main else 0
        names = read_class_names(options.classes, count) if options.classes else []
        self._labels = Labels(folders if self._main else (), names, count)
        self._names, self._folders = string_array(list(self._labels.names)), string_array(list(folders))
        self._suffix, self._counted, self._unsound, self._begun = suffix, False, 0, False

    def of(
        self, sources: list[str], label: Checked, kept: Mapping[str, Checked], outputs: Mapping[str, Checked]
    ) -> dict[str, Checked]:
        columns: dict[str, Checked] = {"source": string_array(sources)}
        numbers = None
        if label is not None:
            single = not isinstance(label, Ragged) and label.size == len(label)
            columns["label"] = label = label.reshape(-1) if single else label
            if single and label.dtype.kind in "iu":
                columns["label"] = numbers = self._labels.numbers(label)
                if len(self._folders):
                    columns["label_name"] = looked_up(self._folders, label, "")
                elif len(self._names):
                    columns["label_name"] = looked_up(self._names, numbers, "")
        parts = [kept]
        for name, value in outputs.items():
            parts.append(self._ranks(name, value, numbers) if name in self._ranked else {name: value})
        # Stored once, not in each row, since NumPy pads every string.
        if self._suffix == ".npz" and len(self._names) and not self._begun:
            parts.append({"class_names": self._names})
        self._begun = True
        for name, value in (item for part in parts for item in part.items()):
            columns[unused_name(name, columns)] = value  # an output may be named "label"
        return columns

    def _ranks(self, name: str, value: Checked, labels: Array | None) -> dict[str, Checked]:
        if _classes(value) != self._ranked[name]:
            raise DataError(f'"{name}" had {self._ranked[name]} scores for each record, and is now {_described(value)}')
        matrix = (value.data if isinstance(value, Ragged) else value).reshape(len(value), -1)
        classes = best(matrix, min(self._k, matrix.shape[1]))
        scores = np.take_along_axis(matrix, classes, 1)
        sound = ~np.isnan(scores[:, 0])
        self._unsound += len(sound) - int(sound.sum())
        if name == self._main and labels is not None:
            self._labels.count(labels, classes, sound)
            self._counted = True
        named = len(self._names) and self._suffix != ".npz"
        parts = {"class": classes, "name": self._names[classes] if named else None, "score": scores}
        given = {kind: part for kind, part in parts.items() if part is not None}
        prefix = "" if self._main else f"{name}."
        if self._suffix == ".csv":
            ranks = range(classes.shape[1])
            return {f"{prefix}{kind}_{i + 1}": part[:, i] for i in ranks for kind, part in given.items()}
        return {prefix + ("classes" if kind == "class" else f"{kind}s"): part for kind, part in given.items()}

    def summary(self) -> list[str]:
        lines = [f"warning: the scores of {counted(self._unsound, 'record')} hold NaN"] if self._unsound else []
        return lines + ([self._labels.summary(self._k)] if self._counted else [])


def _classes(value: Checked) -> int:
    """Returns the number of classes of an output shaped like (N, C) or (N, C, 1, 1), or 0 for any other."""
    shapes = set(map(tuple, value.shapes.tolist())) if isinstance(value, Ragged) else {value.shape[1:]}  # type: ignore[attr-defined]
    shape = shapes.pop()
    one_list = not shapes and sum(size != 1 for size in shape) == 1 and value.dtype.kind == "f"
    return math.prod(shape) if one_list else 0


def _described(value: Checked) -> str:
    return f"{value.dtype} and ragged" if isinstance(value, Ragged) else f"{value.dtype} {value.shape[1:]} for a record"
