"""Pictures, folders of them, and what Pillow makes of them."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import blobflow as bf
from blobflow.runtime.devices import get_device
from support.emulated import EmulatedGpu
from support.nets import host, net
from support.simulated import SimulatedGpu

CONFORMANCE = Path(__file__).parent.parent / "data" / "streams" / "images"
MEAN, STD = np.array([0.485, 0.456, 0.406]) * 255, np.array([0.229, 0.224, 0.225]) * 255


def picture(i, height=None, width=None):
    """Smooth colours with some noise, in a size of its own."""
    rng = np.random.default_rng(i)
    size = width or int(rng.integers(40, 90)), height or int(rng.integers(40, 90))
    smooth = np.asarray(Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8)).resize(size, Image.BICUBIC))
    return (smooth + rng.normal(0, 12, smooth.shape)).clip(0, 255).astype(np.uint8)


def encoded(pixels, format="JPEG", **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format, **options)
    return file.getvalue()


def decoded(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def resized(pixels, height, width, filter=Image.BILINEAR):
    return np.asarray(Image.fromarray(pixels).resize((width, height), filter))


def interpolated(pixels, height, width, area):
    """What OpenCV's INTER_AREA or INTER_LINEAR gives, from their definitions, as a matrix product along each axis."""

    def weights(before, after):
        step, edges = before / after, np.arange(after + 1)[:, None] * before / after
        if area:  # how much of each source pixel a result's pixel covers
            overlaps = np.minimum(edges[1:], np.arange(before) + 1) - np.maximum(edges[:-1], np.arange(before))
            return overlaps.clip(0) / step
        centres = (edges[:-1] + step / 2 - 0.5).clip(0, before - 1)
        return (1 - abs(centres - np.arange(before))).clip(0)

    down, across = weights(pixels.shape[0], height), weights(pixels.shape[1], width)
    return np.rint(np.einsum("ih,jw,hw...->ij...", down, across, pixels, optimize=True))


def folder(path, count, format="JPEG", changed=None):
    """Image i is `{i:03}/image.jpg`, and so has the label i. `changed` gives other bytes for some."""
    for i in range(count):
        (path / f"{i:03}").mkdir(parents=True)
        (path / f"{i:03}" / "image.jpg").write_bytes((changed or {}).get(i, encoded(picture(i), format)))
    return path


def levels(got, want):
    """The largest difference."""
    assert got.shape == want.shape
    return np.abs(got.astype(float) - want).max(initial=0)


def unnormalised(chw):
    return np.rint(np.moveaxis(host(chw), -3, -1) * STD + MEAN)


def run(device, ops, *names, **feeds):
    """Runs operators on fed data. A list of arrays is fed as a ragged batch."""
    with bf.Workspace(device) as ws:
        for name, value in feeds.items():
            ws.feed(name, bf.TensorList.of(value) if isinstance(value, list) and hasattr(value[0], "shape") else value)
        results = list(ws.run(net(*ops), fetch=names).values())
    return results[0] if len(results) == 1 else results


def decoder_levels(device):
    """How far a JPEG may be from libjpeg's: only a real GPU has another decoder."""
    return 0 if device == "cpu" or isinstance(get_device("gpu:0"), SimulatedGpu) else 2


@pytest.fixture(autouse=True)
def cuda_as_plain_cpp(monkeypatch):
    """Makes the simulated GPU run the real CUDA sources. It lists the names of the kernels that are launched."""
    launched = []

    def cuda_kernel(gpu, source, name):
        launched.append(name)
        return EmulatedGpu.cuda_kernel(gpu, source, name)

    if shutil.which("g++"):
        monkeypatch.setattr(SimulatedGpu, "runs_cuda", True)
        monkeypatch.setattr(SimulatedGpu, "cuda_kernel", cuda_kernel)
    return launched
