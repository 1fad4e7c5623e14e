"""Writes train.lmdb in the given folder, unless it is there: random images in the layout that cifar.pbtxt declares."""

import sys
from pathlib import Path

import numpy as np

import blobflow as bf

images = np.random.default_rng(0).integers(0, 256, (10_000, 3, 32, 32), np.uint8)
labels = np.arange(10_000, dtype=np.int32) % 10
if not (path := Path(sys.argv[1], "train.lmdb")).exists():
    bf.write_db({"image": images, "label": labels}, path)
