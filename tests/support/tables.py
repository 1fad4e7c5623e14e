"""One table of numbered rows, in every form that blobflow reads."""

import gzip
import json

import numpy as np
import pytest

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

FILES = ["parquet", "parquet shards", "arrow", "arrow stream", "feather", "jsonl", "jsonl.gz", "json", "hdf5"]
IN_MEMORY = ["pyarrow", "pandas", "hugging face", "h5py"]


def ids_of(i):
    return [i + 1] * (1 + i * 7919 % 17)


def numbered(count, first=0):
    numbers = range(first, first + count)
    return pa.table({"i": numbers, "ids": list(map(ids_of, numbers)), "text": [f"é {i}" for i in numbers]})


def parquet(path, table, group_rows=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(table), path, row_group_size=group_rows, **options)
    return path


def source_of(kind, table, folder, group_rows=7):
    """What to give `bf.stream` for `numbered`'s table."""
    path, lines = folder / f"table.{kind.split()[0]}", "".join(json.dumps(row) + "\n" for row in table.to_pylist())
    match kind:
        case "parquet":
            parquet(path, table, group_rows)
        case "parquet shards":
            cuts = [0, len(table) // 3, len(table) // 3, len(table)]  # the second is empty
            for number in range(3):
                parquet(path / f"part-{number}.parquet", table[cuts[number] : cuts[number + 1]], group_rows)
        case "arrow" | "arrow stream" | "feather":
            options = pa.ipc.IpcWriteOptions(compression="zstd" if kind == "feather" else None)
            new = pa.ipc.new_stream if kind == "arrow stream" else pa.ipc.new_file
            with new(str(path), table.schema, options=options) as writer:
                writer.write_table(table, group_rows)
        case "jsonl" | "jsonl.gz":
            path.write_bytes(gzip.compress(lines.encode()) if kind == "jsonl.gz" else lines.encode())
        case "json":
            path.write_text(json.dumps(table.to_pylist()))
        case "hdf5" | "h5py":
            h5py = pytest.importorskip("h5py")
            with h5py.File(path, "w") as file:
                file["i"], file["text"] = table["i"].to_numpy(), table["text"].to_pylist()
                ids = file.create_dataset("ids", (len(table),), h5py.vlen_dtype(np.int64))
                for row, values in enumerate(table["ids"].to_pylist()):
                    ids[row] = values
            return h5py.File(path) if kind == "h5py" else path
        case "pyarrow":
            return pa.Table.from_batches(table.to_batches(group_rows))
        case "pandas":
            return pytest.importorskip("pandas").DataFrame(table.to_pydict())
        case "hugging face":
            backwards = pytest.importorskip("datasets").Dataset(table[::-1])
            return backwards.select(range(len(table))[::-1], keep_in_memory=True)
    return path


def records(stream):
    """Each record of a stream as a dict of Python's values."""
    found = []
    for batch in stream:
        columns = [[np.asarray(row).tolist() for row in column] for column in batch.values()]
        found += [dict(zip(batch, row, strict=True)) for row in zip(*columns, strict=True)]
    return found
