"""The image benchmarks' JPEGs, and the check that they arrive right."""

import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from blobflow.runtime.ir.values import Array
from blobflow.tools.bench.datasets import on_host
from blobflow.tools.bench.harness import WrongResult

SIZE = 224
MEAN = np.array([0.485, 0.456, 0.406], np.float32) * 255
STD = np.array([0.229, 0.224, 0.225], np.float32) * 255
TINTS = np.array([(red, 0, blue) for red in (-30, 0, 30) for blue in (-30, 0, 30)])  # the RGB offset of each class
_LONG_SIDES, _SHORT_SIDES = (440, 561), (330, 421)


@dataclass(frozen=True)
class Photos:
    """A folder for each class. Like ImageNet's, they are about 500 x 375 and 140 KB, half with subsampled colour.

    No two have the same pixels or the same size in bytes, and both sides vary. A decoder that is given the same files
    again and again never reallocates, and seems much faster than it is.
    """

    path: Path
    count: int

    @classmethod
    def in_folder(cls, folder: Path, count: float) -> "Photos":
        photos = cls(folder / f"{int(count)}-photos", max(len(TINTS), int(count)))
        if not photos.path.exists():  # it appears only once it is whole, since a step may be stopped at any time
            unfinished = cls(Path(tempfile.mkdtemp(dir=folder)), photos.count)
            unfinished._write()
            unfinished.path.rename(photos.path)
        return photos

    def files(self) -> list[tuple[str, int]]:
        return [(str(self._file(i)), i % len(TINTS)) for i in range(self.count)]

    def _file(self, i: int) -> Path:
        return self.path / str(i % len(TINTS)) / f"{i:06}.jpg"

    def _write(self) -> None:
        whole, sizes = scene(), set[int]()
        scenes = [(whole + tint.astype(np.int16)).clip(0, 255).astype(np.uint8) for tint in TINTS]
        for label in range(len(TINTS)):
            (self.path / str(label)).mkdir()
        with ThreadPoolExecutor() as pool:
            for i, data in enumerate(pool.map(partial(_jpeg, scenes), range(self.count))):
                padding = 0
                while len(data) + padding in sizes:
                    padding += 1
                sizes.add(len(data) + padding)
                self._file(i).write_bytes(_with_comment(data, padding))

    def check(self, batches: Iterable[tuple[Any, Any]], channels_last: bool = False) -> None:
        """Raises WrongResult unless batches of (normalised images, labels), on any device, match these photos."""
        for images, labels in batches:
            for row in (0, len(labels) - 1):
                image, label = on_host(images[row : row + 1])[0], int(on_host(labels).reshape(-1)[row])
                image = image if channels_last else image.transpose(1, 2, 0)
                if image.dtype != np.float32 or image.shape != (SIZE, SIZE, 3):
                    raise WrongResult(f"an image is {image.dtype} of shape {image.shape}")
                check_tint(image * STD + MEAN, label)


def check_tint(image: Array, label: int) -> None:
    """Checks that a crop (HWC, 0 to 255) has its class's tint and is not one flat colour, as any true crop does."""
    colour = image.mean(axis=(0, 1))
    if not (np.abs(colour - colour[1] - TINTS[label]).max() < 8 and image[..., 1].std() > 1):
        raise WrongResult(f"an image of class {label} has the wrong pixels")


def _jpeg(scenes: Sequence[Array], i: int) -> bytes:
    """Encodes photo `i` as a window on the scene of its class. A quarter of the photos are in portrait format."""
    import simplejpeg  # type: ignore[import-untyped]

    rng, whole = np.random.default_rng(i), scenes[i % len(scenes)]
    height, width = (rng.integers(*_SHORT_SIDES), rng.integers(*_LONG_SIDES))[:: 1 if i % 4 else -1]
    top, left = rng.integers(0, len(whole) - _LONG_SIDES[1], 2)
    pixels = np.ascontiguousarray(whole[top : top + height, left : left + width])
    return bytes(simplejpeg.encode_jpeg(pixels, 94, "RGB", "420" if i % 2 else "444"))


def _with_comment(jpeg: bytes, length: int) -> bytes:
    """Inserts a comment segment of that many spaces after the JFIF segment, which must stay the first."""
    end = 4 + int.from_bytes(jpeg[4:6], "big")
    return b"".join([jpeg[:end], b"\xff\xfe", (2 + length).to_bytes(2, "big"), b" " * length, jpeg[end:]])


def scene(side: int = 1024) -> Array:
    """Returns a brightness image with detail at every scale and sensor noise, as photographs have."""
    rng = np.random.default_rng(0)
    frequency = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side))
    light = np.fft.irfft2(np.fft.rfft2(rng.standard_normal((side, side))) / (frequency + 0.01) ** 1.5)
    pixels: Array = (128 + 32 * light[..., None] / light.std() + rng.normal(0, 7, (side, side, 3))).astype(np.int16)
    return pixels
