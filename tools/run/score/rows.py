"""The columns that are written for each record, with its best classes, and the accuracy that follows from them."""

import math
import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from blobflow.proto import NetDef
from blobflow.proto.errors import DataError, NetError, counted
from blobflow.proto.tensors import string_array
from blobflow.runtime.ir.values import Array, Checked, Ragged, Value
from blobflow.tools.run.score.class_names import read_class_names
from blobflow.tools.run.score.options import ScoringOptions
from blobflow.workspace.pipeline import unused_name

_TOP_K = 5
_SAME_VALUES = ("Alias", "Copy", "Flatten", "Reshape", "Scale", "Squeeze", "ExpandDims", "CopyGPUToCPU")
_SORTED_WHOLE = 32  # up to this many classes, a full sort is used in place of a partition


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


def best(scores: Array, k: int) -> Array:
    """Returns the indices of each row's k highest scores. Ties go to the lower index, and NaN ranks first."""
    count = scores.shape[1]
    if k == 1:
        first: Array = scores.argmax(axis=1)[:, None]
        return first
    if count <= max(_SORTED_WHOLE, 2 * k):
        return _falling(scores)[:, :k]
    columns = np.sort(scores.argpartition(count - k, axis=1)[:, -k:], axis=1)
    columns = np.take_along_axis(columns, _falling(np.take_along_axis(scores, columns, 1)), 1)
    tied = (scores < np.take_along_axis(scores, columns[:, -1:], 1)).sum(axis=1) != count - k
    # Argpartition breaks ties arbitrarily, so tied rows are sorted in full.
    columns[tied] = _falling(scores[tied])[:, :k]
    return columns


def _falling(scores: Array) -> Array:
    order: Array = scores.shape[1] - 1 - scores[:, ::-1].argsort(axis=1, kind="stable")[:, ::-1]
    return order


def looked_up(table: Array, numbers: Array, otherwise: object) -> Array:
    known = (numbers >= 0) & (numbers < len(table))
    return np.where(known, table[np.where(known, numbers, 0)], np.array(otherwise, table.dtype))


class Labels:
    """Maps a data set's labels to a model's `count` classes, and counts the accuracy. Either side may have names."""

    def __init__(self, folders: Sequence[str], names: Sequence[str], count: int) -> None:
        self._count, self._records, self._first, self._among = count, 0, 0, 0
        self.names, self._numbers, self._basis, self._doubt = names, None, "", ""
        if not folders:
            return
        by_name = _by_name(folders, names)
        numbers = [int(folder) for folder in folders if re.fullmatch("[0-9]{1,9}", folder)]
        numbered = len(set(numbers)) == len(folders) and max(numbers) < count
        if None not in by_name:
            self._numbers, self._basis = np.array(by_name), "folders matched to classes by name"
        elif any(number is not None and number != i for i, number in enumerate(by_name)) or (
            names and len(folders) != count and not numbered
        ):
            self._doubt = f'the folder "{folders[by_name.index(None)]}" is not one name in --classes'
        elif numbered and (len(folders) != count or names or numbers == sorted(numbers)):
            self._numbers, self._basis = np.array(numbers), "a folder's name taken as its class number"
        elif numbered:
            self._doubt = "the folders' numbers and their order by name differ; --classes says which the model has"
        elif len(folders) == count:
            self.names, self._basis = names or folders, "folders taken as the classes, in the order of their names"
        else:
            sizes = f"the data has {counted(len(folders), 'folder')} and the model {count:,} classes"
            self._doubt = f"{sizes}; --classes matches them by name"

    def numbers(self, labels: Array) -> Array:
        """Converts labels to the model's class numbers, if the mapping is known. An unmapped label becomes -1."""
        if self._numbers is None:
            return labels
        return looked_up(self._numbers, labels, -1).astype(np.promote_types(labels.dtype, np.int32))

    def count(self, numbers: Array, classes: Array, sound: Array) -> None:
        """Adds a batch to the top-1 and top-k counts. `sound` marks the rows whose scores have no NaN."""
        if outside := numbers[(numbers < 0) | (numbers >= self._count)][:1].tolist():
            self._doubt = self._doubt or f"a label is {outside[0]}, and the model's classes are 0 to {self._count - 1}"
        hits = (classes == numbers[:, None]) & sound[:, None]
        self._records += len(hits)
        self._first, self._among = self._first + int(hits[:, 0].sum()), self._among + int(hits.sum())

    def summary(self, k: int) -> str:
        if self._doubt:
            return f"no accuracy: {self._doubt}"
        line = f"accuracy: top-1 {self._first / self._records:.2%}"
        line += f", top-{k} {self._among / self._records:.2%}" if 1 < k < self._count else ""
        return f"{line} of {counted(self._records, 'record')}" + (f" ({self._basis})" if self._basis else "")


def _by_name(folders: Sequence[str], names: Sequence[str]) -> list[int | None]:
    """Returns each folder's class, matched by whole name, WordNet id or synonym, or None if no single one fits."""

    def key(text: str) -> str:
        return " ".join(text.casefold().replace("_", " ").split())

    exact: dict[str, set[int]] = {}
    loose: dict[str, set[int]] = {}
    for number, name in enumerate(names):
        exact.setdefault(name, set()).add(number)
        for part in [name, *re.sub(r"^(n[0-9]{8})\s", r"\1,", name).split(",")]:
            loose.setdefault(key(part), set()).add(number)
    found = [exact.get(folder) or loose.get(key(folder), set()) for folder in folders]
    return [min(numbers) if len(numbers) == 1 else None for numbers in found]
