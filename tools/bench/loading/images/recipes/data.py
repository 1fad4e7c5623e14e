"""The records that every contender of a recipe reads, and the check of what it makes of them."""

import tarfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from blobflow.runtime.ir.values import Array
from blobflow.tools.bench.datasets import on_host
from blobflow.tools.bench.harness import WrongResult
from blobflow.tools.bench.loading.sources import add_sample
from blobflow.tools.bench.photos import MEAN, STD, TINTS, Photos, scene

CIFAR_SIDE, MASK_CLASSES = 32, 21
_LARGE = (3000, 4000)
_CHECKED = 64  # records. Fewer, as in a rehearsal, say too little about random colours


class LargePhotos(Photos):
    """Photos of 12 megapixels and about 5 MB, as a phone takes them."""

    def _write(self) -> None:
        import simplejpeg  # type: ignore[import-untyped]

        whole = np.tile(scene(), (4, 5, 1))
        for i, (path, label) in enumerate(self.files()):
            top = left = 7 * i % 1000
            pixels = _tinted(whole[top : top + _LARGE[0], left : left + _LARGE[1]], label)
            Path(path).parent.mkdir(exist_ok=True)
            Path(path).write_bytes(simplejpeg.encode_jpeg(pixels, 90, "RGB", "420"))


def _tinted(pixels: Array, label: int) -> Array:
    tinted: Array = (pixels + TINTS[label].astype(np.int16)).clip(0, 255).astype(np.uint8)
    return tinted


@dataclass(frozen=True)
class Records:
    """Photos, with a mask for each if `has_masks`. Without photos, `count` small images that lie in memory."""

    count: int
    photos: Photos | None = None
    has_masks: bool = False

    @property
    def labels(self) -> Array:
        return np.arange(self.count) % len(TINTS)

    @property
    def paths(self) -> list[str]:
        return [path for path, _ in self.photos.files()] if self.photos else []

    @property
    def mask_paths(self) -> list[str]:
        return [f"{self._mask_folder}/{i}.png" for i in range(self.count)] if self.has_masks else []

    @property
    def _mask_folder(self) -> Path:
        assert self.photos
        return self.photos.path.with_name(f"{self.count}-masks")

    def write_masks(self) -> None:
        """Writes gray PNGs of a few dozen regions each."""
        self._mask_folder.mkdir(exist_ok=True)
        for i, (photo, path) in enumerate(zip(self.paths, self.mask_paths, strict=True)):
            regions = np.random.default_rng(i).integers(0, MASK_CLASSES, (6, 6), np.uint8)
            with Image.open(photo) as image:
                Image.fromarray(regions).resize(image.size, Image.Resampling.NEAREST).save(path)

    def small_images(self) -> Array:
        whole, side = scene(), CIFAR_SIDE
        scenes = [_tinted(whole, label) for label in range(len(TINTS))]
        corners = np.random.default_rng(0).integers(0, len(whole) - side, (self.count, 2))
        return np.stack([scenes[i % len(scenes)][y : y + side, x : x + side] for i, (y, x) in enumerate(corners)])

    def for_stream(self) -> Any:
        if not self.photos:
            return {"image": self.small_images(), "label": self.labels}
        if not self.has_masks:
            return self.photos.path
        with tarfile.open(archive := self._mask_folder.with_suffix(".tar"), "w") as tar:
            for i, paths in enumerate(zip(self.paths, self.mask_paths, strict=True)):
                image, mask = (Path(path).read_bytes() for path in paths)
                add_sample(tar, f"{i:06}", {"jpg": image, "png": mask, "cls": b"%d" % (i % len(TINTS))})
        return archive


def check(batches: Iterable[tuple[Sequence[Any], Any]], sides: Sequence[int], has_masks: bool) -> None:
    """Raises WrongResult unless batches of (views and then masks, labels) are what a recipe should give.

    Each view must have its size and dtype, and must still show its class's tint through the colour changes.
    """
    reds, labels = list[Array](), list[Array]()
    for outputs, batch_labels in batches:
        arrays = [on_host(output) for output in outputs]
        for view, side in zip(arrays, sides, strict=False):
            if view.dtype != np.float32 or view.shape[1:] != (3, side, side) or not view.std() > 0:
                raise WrongResult(f"a view is {view.dtype} of shape {view.shape}")
        if len(arrays) != len(sides) + has_masks:
            raise WrongResult(f"a batch has {len(arrays)} arrays")
        if has_masks and not (arrays[-1].size == arrays[0][:, 0].size and 0 < arrays[-1].max() < MASK_CLASSES):
            raise WrongResult("the masks do not fit the images")
        colours = arrays[0].mean(axis=(2, 3)) * STD + MEAN
        reds.append(colours[:, 0] - colours[:, 1])
        labels.append(on_host(batch_labels).reshape(-1))
        if sum(map(len, labels)) >= _CHECKED:
            if not np.corrcoef(np.concatenate(reds), TINTS[np.concatenate(labels), 0])[0, 1] > 0.3:
                raise WrongResult("the images do not have the tints of their labels")
            return
