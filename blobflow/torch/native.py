"""Reads the data sets whose exact type is known without calling their Python. A subclass may behave otherwise."""

import contextlib
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from blobflow.proto.errors import DeviceError
from blobflow.readers.formats.images.image_folder import ImageFiles
from blobflow.readers.formats.images.listings import Names
from blobflow.readers.processes.seeding import globals_preserved
from blobflow.runtime.ir.values import Array, Ragged, offsets_of
from blobflow.streaming.stream import Stream, stream
from blobflow.torch.arrow_rows import ArrowRows

_IN_MEMORY = ("CIFAR10", "CIFAR100", "MNIST", "FashionMNIST", "KMNIST")


def _flattened(dataset: Any) -> tuple[list[Any], Array | None]:
    """Returns the data sets below any Subsets and ConcatDatasets, and each record's row in their concatenation.

    The rows are None where they are all of them, in order.
    """
    if type(dataset) is Subset and hasattr(dataset.dataset, "__len__"):
        leaves, rows = _flattened(dataset.dataset)
        chosen = np.asarray(dataset.indices)
        if chosen.ndim != 1 or chosen.dtype.kind not in "iu" or not _in_range(chosen, len(dataset.dataset)):
            return [dataset], None
        return leaves, chosen.astype(np.int64) if rows is None else rows[chosen]
    if type(dataset) is not ConcatDataset:
        return [dataset], None
    leaves, parts = [], []
    for part in dataset.datasets:
        below, rows = _flattened(part)
        parts.append(sum(map(len, leaves)) + (np.arange(len(part)) if rows is None else rows))
        leaves += below
    return leaves, np.concatenate(parts)


def _in_range(ids: Array, count: int) -> bool:
    return bool(len(ids)) and ids.min() >= 0 and ids.max() < count


def gatherer(dataset: Any) -> Callable[[Array], Any] | None:
    """Returns a function that makes the default batch of some records of tensors or Arrow columns in one step.

    That function returns None for records that need the data set's own code, such as those that it would refuse.
    """
    leaves, rows = _flattened(dataset)
    gather: Callable[[Array], Any]
    if len(leaves) == 1 and (arrow := ArrowRows.of(leaves[0])):
        gather = arrow.stacked
    elif all(type(leaf) is TensorDataset for leaf in leaves) and _are_alike([leaf.tensors for leaf in leaves]):
        gather = _TensorRows(leaves)
    else:
        return None
    count = len(dataset)
    return lambda ids: gather(ids if rows is None else rows[ids]) if ids.ndim == 1 and _in_range(ids, count) else None


def _are_alike(parts: list[tuple[Any, ...]]) -> bool:
    if not all(type(x) is torch.Tensor and x.layout == torch.strided for tensors in parts for x in tensors):
        return False
    return len({tuple((x.dtype, x.device, x.shape[1:]) for x in tensors) for tensors in parts}) == 1


class _TensorRows:
    def __init__(self, leaves: list[TensorDataset]) -> None:
        self._parts, self._starts = [leaf.tensors for leaf in leaves], offsets_of(list(map(len, leaves)))

    def __call__(self, ids: Array) -> list[torch.Tensor]:
        if len(self._parts) == 1:
            return _selected(self._parts[0], ids)
        numbers = self._starts.searchsorted(ids, "right") - 1
        pieces = [_selected(self._parts[n], ids[numbers == n] - self._starts[n]) for n in np.unique(numbers)]
        return _selected(tuple(map(torch.cat, zip(*pieces, strict=True))), numbers.argsort(stable=True).argsort())


def _selected(tensors: tuple[torch.Tensor, ...], ids: Array) -> list[torch.Tensor]:
    index = torch.from_numpy(ids)
    return [tensor.index_select(0, index.to(tensor.device)) for tensor in tensors]


class Images:
    """torchvision's data sets of labelled images, all with one transform, read by a stream."""

    def __init__(self, leaves: list[Any], rows: Array | None) -> None:
        self._leaves, self._rows = leaves, rows

    @classmethod
    def of(cls, dataset: Any) -> "Images | None":
        vision = sys.modules.get("torchvision.datasets")
        if vision is None:
            return None
        leaves, rows = _flattened(dataset)
        first = leaves[0]
        if type(first) not in [getattr(vision, name) for name in ("ImageFolder", *_IN_MEMORY)] or not first.transform:
            return None
        for leaf in leaves:
            if type(leaf) is not type(first) or leaf.transform is not first.transform or leaf.target_transform:
                return None
            if type(leaf) is vision.ImageFolder:
                is_pillow = sys.modules["torchvision"].get_image_backend() == "PIL"
                is_pillow &= not getattr(sys.modules.get("PIL.ImageFile"), "LOAD_TRUNCATED_IMAGES", False)
                if not (is_pillow and leaf.loader in (vision.folder.default_loader, vision.folder.pil_loader)):
                    return None
            elif np.asarray(leaf.data).dtype != np.uint8:
                return None
        return cls(leaves, rows)

    def _records(self, rows: Array) -> tuple[Any, Array, Array]:
        """Returns a source for a stream, where these rows are in it, and their labels."""
        if not hasattr(self._leaves[0], "samples"):
            parts = [np.asarray(leaf.data) for leaf in self._leaves]
            labels = np.concatenate([np.asarray(leaf.targets) for leaf in self._leaves])
            return {"image": parts[0] if len(parts) == 1 else np.concatenate(parts)}, rows, labels[rows]
        samples = list(itertools.chain.from_iterable(leaf.samples for leaf in self._leaves))
        distinct, places = np.unique(rows, return_inverse=True)
        paths, targets = zip(*map(samples.__getitem__, distinct.tolist()), strict=True)  # it ignores its `targets`
        files = ImageFiles(Path(), os.fspath(self._leaves[0].root), Names.of(list(map(os.fsencode, paths))))
        return files, places, np.array(targets)[places]

    def open(self, batches: list[Any], device: torch.device | None, **keywords: Any) -> "ImageBatches | None":
        """Opens a stream of these batches of records. Returns None if a stream cannot give exactly those."""
        if not all(np.ndim(batch) == 1 for batch in batches):
            return None
        ids, size = np.concatenate(batches), len(batches[0])
        is_regular = all(len(batch) == size for batch in batches[:-1]) and 0 < len(batches[-1]) <= size
        if not (is_regular and _in_range(ids, len(self._leaves[0] if self._rows is None else self._rows))):
            return None
        source, indices, labels = self._records(ids if self._rows is None else self._rows[ids])
        if labels.ndim != 1 or labels.dtype != np.int64:
            return None
        keywords |= {"transform": self._leaves[0].transform, "indices": indices, "batch_size": size}
        keywords |= {"shard": None, "output": "torch"}
        if not isinstance(source, dict):
            keywords["adjust_orientation"] = False
        opened = _stream_on(device, source, keywords)
        if opened._prepared.structure is object:
            opened.close()
            return None
        if "processes" not in keywords and any(op.type == "Map" for op in opened.net.op):  # its steps need seeds
            opened.close()
            opened = _stream_on(device, source, keywords | {"processes": 0})
        return ImageBatches(opened, torch.from_numpy(labels).split(size))


def _stream_on(device: torch.device | None, source: Any, keywords: dict[str, Any]) -> Stream:
    if device and device.type == "cuda":
        with contextlib.suppress(DeviceError):  # PyTorch has a GPU, but blobflow lacks its extra
            return stream(source, f"gpu:{device.index}", **keywords)
    return stream(source, **keywords)


def sample_image(dataset: Any) -> Any:
    """Returns the first record's image or views, or None unless `unbatched` can make others of the same types."""
    kinds = torch.Tensor, getattr(sys.modules.get("torchvision.tv_tensors"), "Image", None)
    with globals_preserved(), contextlib.suppress(Exception):
        image = dataset[0][0]
        return image if all(type(view) in kinds for view in _pytree.tree_leaves(image)) else None
    return None


class ImageBatches:
    """A stream of images, and the labels of each of its batches."""

    def __init__(self, images: Stream, labels: tuple[torch.Tensor, ...]) -> None:
        self.stream, self._labels = images, labels

    def starting_at(self, first: int) -> Iterator[tuple[Any, torch.Tensor]]:
        state: dict[str, Any] = self.stream.state_dict() | {"ended": False, "left": False}
        for reader in state["readers"].values():
            reader.update(first_epoch=0, epoch=0, batch=first)
        self.stream.load_state_dict(state)
        structure = self.stream._prepared.structure
        for batch, labels in zip(self.stream, self._labels[first:], strict=True):
            views = batch if structure is dict else list(batch.values()) if structure else batch["image"]
            yield views, labels.clone()


def _listed(views: Any) -> list[Any]:
    return list(views.values()) if isinstance(views, dict) else views if isinstance(views, list) else [views]


def is_stacked(views: Any) -> bool:
    """Whether every view is a dense tensor, as `default_collate` would have made it."""
    return not any(isinstance(view, Ragged) for view in _listed(views))


def unbatched(views: Any, labels: torch.Tensor, like: Any) -> list[tuple[Any, int]]:
    """Returns the samples that the data set would have given, whose images have the types of `like`."""
    examples, structure = _pytree.tree_flatten(like)
    kinds = [type(example) if isinstance(example, torch.Tensor) else torch.Tensor for example in examples]
    columns = [
        view if kind is torch.Tensor else [image.as_subclass(kind) for image in view]
        for view, kind in zip(_listed(views), kinds, strict=True)
    ]
    return list(zip(map(structure.unflatten, zip(*columns, strict=True)), labels.tolist(), strict=True))
