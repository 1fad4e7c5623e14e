"""The benchmarks' records, and the check that they arrive right."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

import blobflow as bf
from blobflow.readers.formats.caffe2.tensor_protos import encode
from blobflow.runtime.ir.values import Array
from blobflow.tools.bench.harness import WrongResult

BATCH = 256
RECORDS = "records/s"
MEAN = np.array([125.3, 123.0, 113.9], np.float32).reshape(3, 1, 1)
STD = np.array([63.0, 62.1, 66.7], np.float32).reshape(3, 1, 1)


@dataclass(frozen=True)
class Images:
    """Synthetic records. Record i has label i, and its pixels are a window that starts i bytes into a seeded buffer."""

    path: Path
    count: int
    shape: tuple[int, ...]

    @classmethod
    def in_lmdb(cls, folder: Path, count: float, shape: tuple[int, ...]) -> "Images":
        images = cls(folder / f"{int(count)}x{math.prod(shape)}.lmdb", max(BATCH, int(count)), shape)
        if not images.path.exists():
            bf.write_db(images.arrays(), images.path)
        return images

    @cached_property
    def _buffer(self) -> Array:
        return np.random.default_rng(0).integers(0, 256, math.prod(self.shape) + self.count, np.uint8)

    def pixels(self, i: int) -> Array:
        return self._buffer[i : i + math.prod(self.shape)].reshape(self.shape)

    def arrays(self) -> dict[str, Array]:
        """Returns all the records as a dict of arrays, without copying the pixels."""
        windows = np.lib.stride_tricks.sliding_window_view(self._buffer, math.prod(self.shape))[: self.count]
        return {"image": windows.reshape(self.count, *self.shape), "label": np.arange(self.count, dtype=np.int32)}

    def records(self) -> Iterator[bytes]:
        return (encode(self.pixels(i), np.array(i, np.int32)) for i in range(self.count))

    def check(self, batches: Iterable[tuple[Any, Any]], exactly_once: bool = True) -> None:
        """Raises WrongResult unless an epoch of (normalised images, labels), on any device, matches these records."""
        seen = []
        for images, labels in batches:
            seen.append(on_host(labels).reshape(-1).copy())
            for row in (0, len(seen[-1]) - 1):
                image = on_host(images[row : row + 1])[0]
                if image.dtype != np.float32 or not np.allclose(
                    image, (self.pixels(seen[-1][row]) - MEAN) / STD, atol=1e-4
                ):
                    raise WrongResult(f"record {seen[-1][row]} has the wrong pixels")
        order = np.concatenate(seen)
        if (np.diff(order) == 1).all() or exactly_once and not np.array_equal(np.sort(order), np.arange(self.count)):
            raise WrongResult("the epoch is not a shuffle of the records")


def on_host(array: Any) -> Array:
    return np.asarray(array.cpu() if hasattr(array, "cpu") else array.get() if hasattr(array, "get") else array)
