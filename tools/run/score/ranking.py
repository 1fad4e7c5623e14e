"""Top-k classes and accuracy."""

import re
from collections.abc import Sequence

import numpy as np

from blobflow.proto.errors import counted
from blobflow.runtime.ir.values import Array

_SORTED_WHOLE = 32  # up to this many classes, a full sort is used in place of a partition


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
