"""Runs a transform in a stream and in Python, and compares the results."""

import random

import numpy as np
from PIL import Image

import blobflow as bf
from support.nets import host


def streamed(images, transform, device="cpu", **keywords):
    """Returns each field's samples, and the stream's operators after its Read."""
    data = images if isinstance(images, dict) else {"image": images}
    with bf.stream(data, device, transform=transform, **keywords) as stream:
        batches = list(stream)
        operators = [op.type for op in stream.net.op]
    samples = {name: [sample for batch in batches for sample in _on_host(batch[name])] for name in batches[0]}
    return samples, operators[operators.index("Read") + 1 :]


def _on_host(column):
    return column.holding(host(column.data)) if isinstance(column, bf.TensorList) else host(column)


def natively(images, transform, device="cpu", **keywords):
    samples, operators = streamed(images, transform, device, **keywords)
    assert "Map" not in operators
    return samples["image"]


def in_python(images, transform):
    """What the library itself gives, with its global generators seeded."""
    import torch

    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    results = [transform(Image.fromarray(image)) for image in images]
    return [np.atleast_3d(x) if isinstance(x, Image.Image) else x.numpy() for x in results]


def assert_within(ours, theirs, tolerance):
    assert [(x.shape, x.dtype) for x in ours] == [(x.shape, x.dtype) for x in theirs]
    assert max(abs(a.astype(float) - b).max() for a, b in zip(ours, theirs, strict=True)) <= tolerance
