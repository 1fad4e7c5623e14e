"""One table of numbered rows, in every form that blobflow reads."""

import gzip
import itertools
import json
import random
from collections import Counter

import numpy as np
import pytest

import blobflow as bf
from support.data_sets import saved

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

FILES = ["parquet", "parquet shards", "arrow", "arrow stream", "feather", "jsonl", "jsonl.gz", "json", "hdf5"]
FILES += ["jsonl shards"]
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
        case "jsonl shards":
            for number, rows in enumerate(np.array_split(lines.splitlines(keepends=True), 3)):
                saved(path / f"{number}.jsonl", "".join(rows).encode())
            return path / "*.jsonl"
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


def drawn_case(rng, kind, folder):
    """Returns a source, the stream's keywords, and the records of an epoch."""
    is_large = kind in ("over budget", "huge row groups", "mix")
    count = rng.randrange(1500, 2500) if is_large else rng.randrange(4, 90)
    keywords = {"batch_size": rng.randint(1, 7) * (23 if is_large else 1), "seed": rng.randrange(99)}
    keywords |= {"shuffle": rng.choice([is_large, True, "blocks"]), "prefetch": rng.choice([None, 0, 3])}
    keywords |= {"last_batch": rng.choice(["partial", "even", "pad"])}
    keywords |= {"window_blocks": rng.randint(1, 4)} if keywords["shuffle"] == "blocks" else {}
    table, epoch = numbered(count), list(range(count))
    if kind != "mix" and rng.random() < 0.3:
        epoch = keywords["indices"] = rng.choices(epoch, k=count // 2)
    if kind == "csv":
        return saved(folder / "a.csv", "\n".join(["i", *map(str, range(count))]).encode()), keywords, epoch
    if kind == "raw":
        keywords |= {"db_type": "raw", "fields": [{"name": "i", "dtype": "int64"}, "_valid"]}
        return saved(folder / "a.bin", np.arange(count).tobytes()), keywords, epoch
    keywords |= {"pad": {"ids": 0}} | rng.choice(
        [{}, {}, {"bucket": "ids"}, {"max_tokens": 17 * keywords["batch_size"]}]
    )
    if not is_large:
        return source_of(kind, table, folder, rng.randint(1, 20)), keywords, epoch
    table = table.append_column("wide", pa.FixedShapeTensorArray.from_numpy_ndarray(np.zeros((count, 256))))
    keywords["buffer_mb"], group_rows = 1, 700 if kind == "huge row groups" else rng.randint(3, 30)
    if kind == "mix":
        return bf.mix([parquet(folder / "a.parquet", table[:1000], group_rows), table[1000:]]), keywords, epoch
    return parquet(folder / "a.parquet", table, group_rows), keywords, epoch


def read(batches):
    seen = []
    for batch in batches:
        if "ids" in batch:
            assert batch["ids_mask"].sum(1).tolist() == [len(ids_of(i)) for i in batch["i"].tolist()]
            assert np.array_equal(batch["ids"], batch["ids_mask"] * (batch["i"][:, None] + 1))
        seen.append(batch["i"][batch.get("_valid", ...)].tolist())
    return seen


def counted(batches):
    return Counter(itertools.chain.from_iterable(batches))


def check_orders(kind, number, folder, moved=lambda source: source):
    """Each record comes once an epoch over all shards, and a state resumes exactly, also on more shards."""
    rng = random.Random(f"{kind} {number}")
    (folder := folder / str(number)).mkdir()
    source, keywords, epoch = drawn_case(rng, kind, folder)
    source = moved(source)
    print(len(epoch), keywords | {"indices": "indices" in keywords})

    def opened(shards, shard, state=None):
        stream = bf.stream(source, num_shards=shards, shard_id=shard, **keywords)
        if state:
            stream.load_state_dict(json.loads(json.dumps(state)))
        return stream

    shards, epochs = rng.randint(1, 3), []
    for shard in range(shards):
        with opened(shards, shard) as stream:
            steps = [(read([batch])[0], stream.state_dict()) for batch in stream]
            epochs.append(([batch for batch, _ in steps], read(stream)))
        for taken in rng.sample(range(len(steps)), min(1, len(steps))):
            with opened(shards, shard, steps[taken][1]) as resumed:
                assert (read(resumed), read(resumed)) == (epochs[-1][0][taken + 1 :], epochs[-1][1])
    for number in range(2):
        assert counted(batch for own in epochs for batch in own[number]) == Counter(epoch)
    if (fewest := min(len(first) for first, _ in epochs)) > 1:
        taken, others = rng.randrange(1, fewest), shards + rng.randint(1, 2)
        seen = [batch for first, _ in epochs for batch in first[:taken]]
        for shard in range(others):
            with opened(others, shard, steps[taken - 1][1]) as resumed:
                seen += read(resumed)
        assert counted(seen) == Counter(epoch)
