"""The best classes of each record, and how often the label is among them."""

import re
from collections.abc import Sequence

import numpy as np

from blobflow.proto.errors import counted
from blobflow.runtime.ir.values import Array

_SORTED_WHOLE = 32  # classes


def best(scores: Array, k: int) -> Array:
    """The k best columns of each row. Ties go to the lower, and NaN comes first, so that it shows."""
    count = scores.shape[1]
    if k == 1:
        first: Array = scores.argmax(axis=1)[:, None]
        return first
    if count <= max(_SORTED_WHOLE, 2 * k):
        return _falling(scores)[:, :k]
    columns = np.sort(scores.argpartition(count - k, axis=1)[:, -k:], axis=1)
    columns = np.take_along_axis(columns, _falling(np.take_along_axis(scores, columns, 1)), 1)
    tied = (scores < np.take_along_axis(scores, columns[:, -1:], 1)).sum(axis=1) != count - k
    columns[tied] = _falling(scores[tied])[:, :k]  # a partition picks any of equals
    return columns


def _falling(scores: Array) -> Array:
    order: Array = scores.shape[1] - 1 - scores[:, ::-1].argsort(axis=1, kind="stable")[:, ::-1]
    return order


def looked_up(table: Array, numbers: Array, otherwise: object) -> Array:
    known = (numbers >= 0) & (numbers < len(table))
    return np.where(known, table[np.where(known, numbers, 0)], np.array(otherwise, table.dtype))


class Labels:
    """Relates a data set's labels to a model's `count` classes. Either may have names."""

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
        """As the model numbers its classes, where that is known. A label that has no name is then -1."""
        if self._numbers is None:
            return labels
        return looked_up(self._numbers, labels, -1).astype(np.promote_types(labels.dtype, np.int32))

    def count(self, numbers: Array, classes: Array, sound: Array) -> None:
        """`sound` marks the rows whose scores are numbers."""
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
    """A folder may have a class's whole name, its WordNet id, or one of its synonyms."""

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
