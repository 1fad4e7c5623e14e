"""Small databases, and nets that read them."""

import numpy as np

import blobflow as bf
from blobflow.readers.formats.caffe2.tensor_protos import encode
from blobflow.readers.formats.databases.lmdb_store import write_lmdb
from blobflow.readers.formats.databases.minidb import write_minidb
from support.nets import host, net, op


def pixels(i, shape=(3, 4, 4)):
    """Record i's image, which tells it from every other."""
    return np.random.default_rng(i).integers(0, 256, shape, np.uint8)


def record(i, shape=(3, 4, 4)):
    return encode(pixels(i, shape), np.array(i, np.int32))


def write(path, records):
    """An LMDB if the name ends in .lmdb, else a minidb. `records` is a list of bytes, or a count."""
    records = map(record, range(records)) if isinstance(records, int) else records
    (write_lmdb if path.suffix == ".lmdb" else write_minidb)(path, ((b"%08d" % i, r) for i, r in enumerate(records)))
    return path


def reading(path, *more, fields="x label", outputs=None, var="", **arguments):
    """CreateDB, CreateReader with these arguments, Read, and more operators."""
    return net(
        op("CreateDB", "", "db", db=path),
        op("CreateReader", "db", "reader", **arguments),
        op("Read", "reader", fields),
        *more,
        outputs=fields if outputs is None else outputs,
        var=var,
    )


def declare(*fields, name="reader", kind="READER"):
    return f'var {{ name: "{name}" kind: {kind} {" ".join(f"field {{ {field} }}" for field in fields)} }}'


def labels(batches):
    return [label for batch in batches for label in host(batch["label"]).tolist()]


def drain(ws, step, *names):
    """Runs a net to the end of its data, and gives the fetched blobs of each run."""
    runs = []
    try:
        while True:
            ws.run(step)
            runs.append({name: ws.fetch(name) for name in names})
    except bf.EndOfData:
        return runs
