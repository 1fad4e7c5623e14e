"""Writes train.lmdb and test.lmdb in the working folder: scikit-learn's handwritten digits, 8 x 8 pixels each."""

import numpy as np
from sklearn.datasets import load_digits

import blobflow as bf

digits = load_digits()
images, labels = digits.images[:, None].astype(np.uint8), digits.target.astype(np.int32)  # pixels are from 0 to 16
order = np.random.default_rng(0).permutation(len(images))
for path, rows in (("train.lmdb", order[360:]), ("test.lmdb", order[:360])):
    count = bf.write_db({"image": images[rows], "label": labels[rows]}, path)
    print(f"{path}: {count} digits")
