"""Writes FOLDER/train.lmdb, unless it is there: random images in the layout that cifar.pbtxt declares.

    python examples/make_database.py FOLDER [RECORDS]

The default is the size of CIFAR-10, 50,000 records, which take 200 MB.
"""

import sys
from pathlib import Path

import numpy as np

import blobflow as bf

path = Path(sys.argv[1], "train.lmdb")
count = int(sys.argv[2]) if len(sys.argv) > 2 else 50_000
if not path.exists():
    images = np.random.default_rng(0).integers(0, 256, (count, 3, 32, 32), np.uint8)
    bf.write_db({"image": images, "label": np.arange(count, dtype=np.int32) % 10}, path)
    print(f"wrote {count:,} records to {path}")
