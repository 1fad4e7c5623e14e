"""Ten million records, in one file and in a thousand: memory, open files, and the time to the first batch."""

import contextlib
import gzip
import json
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from blobflow.readers.formats.caffe2.tensor_protos import encode
from blobflow.readers.formats.databases.lmdb_store import new_lmdb
from blobflow.readers.formats.databases.minidb import write_minidb
from blobflow.tools.bench.harness import Figure, Settings, WrongResult, at_most, require_proc
from blobflow.tools.bench.loading.sources import sentences, write_tfrecord

_SHARDS = 1000
_PIXELS = np.arange(16, dtype=np.uint8)

# A script for a new process with a low limit on open files. It reads one batch or a whole epoch.
_READER = """
import json, os, resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
import blobflow

def resident():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("RssAnon"))

stream = blobflow.stream(sys.argv[1], batch_size=4096, shuffle=int(sys.argv[2]))
records = files = memory = 0
for number, batch in enumerate(stream):
    records += len(next(iter(batch.values())))
    if number % 16 == 0:
        files, memory = max(files, len(os.listdir("/proc/self/fd"))), max(memory, resident())
    if sys.argv[3] == "first":
        break
print(json.dumps([records, files, memory]))
"""


def scale(settings: Settings) -> Iterator[Figure]:
    require_proc()
    each = max(100, int(10_000 * settings.scale))
    count, folder = each * _SHARDS, settings.folder / "scale"
    folder.mkdir(exist_ok=True)
    record = encode(_PIXELS)
    write_minidb(folder / "one.minidb", ((b"%08d" % i, record) for i in range(each)))
    write_tfrecord(folder / "one.tfrecord", [{"label": next(sentences(1))["label"]}] * each)
    (folder / "one.tfrecord.gz").write_bytes(gzip.compress((folder / "one.tfrecord").read_bytes()))
    np.save(folder / "one.npy", np.tile(_PIXELS, (each, 1)))
    one_lmdb, big_lmdb = (_lmdb(folder / name, record, n) for name, n in (("one.lmdb", each), ("all.lmdb", count)))
    yield from _measured("one LMDB", big_lmdb, count, one_lmdb, each)
    shutil.rmtree(big_lmdb.parent)
    for what, one in [
        ("LMDBs", one_lmdb),
        ("minidbs", folder / "one.minidb"),
        ("TFRecords", folder / "one.tfrecord"),
        ("gzip TFRecords, in order", folder / "one.tfrecord.gz"),
        (".npy files", folder / "one.npy"),
    ]:
        with _copies(one, folder / "shards") as shards:
            yield from _measured(f"{_SHARDS:,} {what}", shards, count, one, each)


def _lmdb(path: Path, record: bytes, count: int) -> Path:
    with new_lmdb(path, ordered=True) as add:
        add((b"%08d" % i, record) for i in range(count))
    return path / "data.mdb"


@contextlib.contextmanager
def _copies(file: Path, folder: Path) -> Iterator[Path]:
    folder.mkdir()
    for i in range(_SHARDS):
        shutil.copyfile(file, folder / f"{i:04}-{file.name}")
    yield folder / "*"
    shutil.rmtree(folder)


def _measured(what: str, source: Path, count: int, small: Path, small_count: int) -> Iterator[Figure]:
    """Yields one source's figures. `small` is a file of the same format, which gives the baseline memory."""
    shuffle = "in order" not in what
    _read(small, shuffle, "first")  # compiles
    base = _read(small, shuffle, "all")[1][2]
    yield Figure("scale", f"{count:,} records in {what}: first use", _read(source, shuffle, "first")[0], "s")
    _, (records, files, memory) = _read(source, shuffle, "all")
    if records != count:
        raise WrongResult(f"{what}: {records} records of {count}")
    first = statistics.median(_read(source, shuffle, "first")[0] for _ in range(3))
    yield at_most("scale", "  first batch once indexed, Python's start included", first, "s", 2)
    yield at_most("scale", "  open files", files, "", 32)
    yield at_most("scale", "  memory, mapped files aside", memory / 1e6, "MB", 400)
    yield at_most("scale", "  for each further record", (memory - base) / (count - small_count), "bytes", 24)


def _read(source: Path, shuffle: bool, how_far: str) -> tuple[float, list[int]]:
    start = time.perf_counter()
    command = [sys.executable, "-c", _READER, str(source), str(int(shuffle)), how_far]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    return time.perf_counter() - start, json.loads(output)
