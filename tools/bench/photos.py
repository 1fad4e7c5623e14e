"""The image benchmarks' JPEGs, and the check that they arrive right."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from blobflow.runtime.values import Array
from blobflow.tools.bench.datasets import on_host
from blobflow.tools.bench.harness import WrongResult

SIZE = 224
MEAN = np.array([0.485, 0.456, 0.406], np.float32) * 255
STD = np.array([0.229, 0.224, 0.225], np.float32) * 255
TINTS = np.array([(red, 0, blue) for red in (-30, 0, 30) for blue in (-30, 0, 30)])  # of each class


@dataclass(frozen=True)
class Photos:
    """A folder for each class. Like ImageNet's, they are about 500 x 375 and 140 KB, half with subsampled colour."""

    path: Path
    count: int

    @classmethod
    def in_folder(cls, folder: Path, count: float) -> "Photos":
        photos = cls(folder / f"{int(count)}-photos", max(len(TINTS), int(count)))
        if not photos.path.exists():
            whole = scene()
            for label in range(len(TINTS)):
                (photos.path / str(label)).mkdir(parents=True)
            with ThreadPoolExecutor() as pool:
                list(pool.map(lambda i: photos._write(whole, i), range(photos.count)))
        return photos

    def files(self) -> list[tuple[str, int]]:
        return [(str(self._file(i)), i % len(TINTS)) for i in range(self.count)]

    def _file(self, i: int) -> Path:
        return self.path / str(i % len(TINTS)) / f"{i:06}.jpg"

    def _write(self, scene: Array, i: int) -> None:
        import simplejpeg  # type: ignore[import-untyped]

        rng = np.random.default_rng(i)
        height, width = (int(rng.integers(330, 420)), 500)[:: 1 if i % 4 else -1]
        top, left = rng.integers(0, len(scene) - 500, 2)
        pixels = scene[top : top + height, left : left + width] + TINTS[i % len(TINTS)].astype(np.int16)
        sampling = "420" if i % 2 else "444"
        self._file(i).write_bytes(simplejpeg.encode_jpeg(pixels.clip(0, 255).astype(np.uint8), 94, "RGB", sampling))

    def check(self, batches: Iterable[tuple[Any, Any]], channels_last: bool = False) -> None:
        """Takes batches of normalised images and labels, from any device. Any crop has its class's tint."""
        for images, labels in batches:
            for row in (0, len(labels) - 1):
                image, label = on_host(images[row]), int(on_host(labels).reshape(-1)[row])
                image = image if channels_last else image.transpose(1, 2, 0)
                colour = image.mean(axis=(0, 1)) * STD + MEAN
                tinted = np.abs(colour - colour[1] - TINTS[label]).max() < 8
                if image.dtype != np.float32 or image.shape != (SIZE, SIZE, 3) or not tinted:
                    raise WrongResult(f"an image of class {label} has the wrong pixels")


def scene(side: int = 1024) -> Array:
    """Brightness with detail at every scale, as photographs have, and a sensor's noise."""
    rng = np.random.default_rng(0)
    frequency = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side))
    light = np.fft.irfft2(np.fft.rfft2(rng.standard_normal((side, side))) / (frequency + 0.01) ** 1.5)
    pixels: Array = (128 + 32 * light[..., None] / light.std() + rng.normal(0, 7, (side, side, 3))).astype(np.int16)
    return pixels
