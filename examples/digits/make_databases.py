"""Writes train.lmdb and test.lmdb in the working folder: scikit-learn's handwritten digits, 8 x 8 pixels each."""

import lmdb
import numpy as np
from sklearn.datasets import load_digits

import blobflow as bf

digits = load_digits()
order = np.random.default_rng(0).permutation(len(digits.images))
for path, rows in (("train.lmdb", order[360:]), ("test.lmdb", order[:360])):
    with lmdb.open(path, map_size=1 << 24) as env, env.begin(write=True) as transaction:
        for key, row in enumerate(rows):
            pixels = digits.images[row].astype(np.uint8)  # from 0 to 16
            record = bf.TensorProtos()
            record.protos.add(data_type=bf.TensorProto.BYTE, dims=[1, 8, 8], byte_data=pixels.tobytes())
            record.protos.add(data_type=bf.TensorProto.INT32, int32_data=[digits.target[row]])
            transaction.put(b"%08d" % key, record.SerializeToString())
    print(f"{path}: {len(rows)} digits")
