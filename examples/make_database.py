"""Writes train.lmdb in the given folder: random images in the layout that cifar.pbtxt declares."""

import sys
from pathlib import Path

import lmdb
import numpy as np

import blobflow as bf

rng = np.random.default_rng(0)
with lmdb.open(str(Path(sys.argv[1], "train.lmdb")), map_size=1 << 30) as env, env.begin(write=True) as transaction:
    for i in range(10_000):
        record = bf.TensorProtos()
        record.protos.add(data_type=bf.TensorProto.BYTE, dims=[3, 32, 32], byte_data=rng.bytes(3 * 32 * 32))
        record.protos.add(data_type=bf.TensorProto.INT32, int32_data=[i % 10])
        transaction.put(b"%08d" % i, record.SerializeToString())
