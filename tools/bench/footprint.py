"""Benchmarks of start-up time, of memory, and of how time grows with size."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import blobflow as bf
from blobflow.tools.bench.datasets import Images
from blobflow.tools.bench.harness import Figure, Settings, at_most, isolated, process_status, require_proc, wall_seconds
from blobflow.tools.bench.loading.databases.streaming import NET, SMALL
from blobflow.tools.bench.loading.formats.cases import SIZES, cases
from blobflow.tools.bench.nets.architectures import INPUT, SAMPLE, operator, resnet50, squeezenet

_TENFOLD_WITH_NOISE = 12


def startup(settings: Settings) -> Iterator[Figure]:
    images = Images.in_lmdb(settings.folder, 100_000 * settings.scale, SMALL)
    model = settings.folder / "resnet50-to-check"
    model.mkdir(exist_ok=True)
    resnet50(model)
    first_batch = f"import blobflow, sys; next(iter(blobflow.stream({NET!r}, db=sys.argv[1])))"
    first_result = (
        "import blobflow, numpy, sys; "
        f"blobflow.load(sys.argv[1]).run({{{INPUT!r}: numpy.ones({(1, *SAMPLE)}, numpy.float32)}})"
    )
    firsts = {
        "first batch of S1": ["-c", first_batch, str(images.path)],
        "first result of SqueezeNet": ["-c", first_result, str(squeezenet(settings.folder / "squeezenet"))],
    }
    training = "import blobflow, sys; next(iter(blobflow.stream(sys.argv[1], image='train', size=224, shuffle=True)))"
    sources = dict(cases(Path(tempfile.mkdtemp(dir=settings.folder)), SIZES["small"]))
    for name in ("TFRecord, JPEG", "tar, JPEG"):  # these need the most kernels
        firsts[f"first batch of {name}"] = ["-c", training, str(sources[name]().source)]
    for what, arguments, ceiling in [
        ("import blobflow", ["-c", "import blobflow"], 0.2),
        ("blobflow check on ResNet-50, weights included", ["-m", "blobflow", "check", str(model)], 0.7),
        *((f"{what}, from the cache", arguments, 1) for what, arguments in firsts.items()),
    ]:
        _process_seconds(arguments)  # fills the caches
        yield at_most("start", what, statistics.median(_process_seconds(arguments) for _ in range(5)), "s", ceiling)
    for what, arguments in firsts.items():
        caches = [tempfile.mkdtemp(dir=settings.folder) for _ in range(3)]
        times = [_process_seconds(arguments, NUMBA_CACHE_DIR=cache, BLOBFLOW_CACHE=cache) for cache in caches]
        yield at_most("start", f"{what}, with an empty cache", statistics.median(times), "s", 4)


def _process_seconds(arguments: list[str], **environment: str) -> float:
    """Returns the wall time of a new Python process, including the interpreter's start."""
    if arguments[0] == "-c":  # the clock stops at the result, and not after the interpreter has freed its objects
        arguments = ["-c", f"{arguments[1]}; import os; os._exit(0)", *arguments[2:]]
    command, env = [sys.executable, *arguments], os.environ | environment
    return wall_seconds(lambda: subprocess.run(command, check=True, capture_output=True, env=env))


def memory(settings: Settings) -> Iterator[Figure]:
    require_proc()
    images = Images.in_lmdb(settings.folder, 100_000 * settings.scale, SMALL)
    isolated(_resident, NET, images.path, 1)  # compiling takes memory of its own
    epochs = isolated(_resident, NET, images.path, 10)
    yield at_most("memory", "S1, mapped files aside", max(epochs) / 1e6, "MB", 400)
    yield at_most("memory", "S1, growth from the second epoch to the tenth", (epochs[-1] - epochs[1]) / 1e6, "MB", 5)
    counts = [int(count * settings.scale) + 1000 for count in (200_000, 2_000_000)]
    few, many = (max(isolated(_resident, _reading(1), _small_records(settings, count, 1), 2)) for count in counts)
    yield at_most(
        "memory", "for each further record of the data set", (many - few) / (counts[1] - counts[0]), "bytes", 24
    )


def _resident(net: bytes, path: Path, epochs: int) -> list[int]:
    """Streams the net, and returns the process's anonymous resident bytes at the end of each epoch."""
    sizes = []
    with bf.stream(net, db=path) as stream:
        for _ in range(epochs):
            for _batch in stream:
                pass
            sizes.append(process_status("RssAnon") * 1024)
    return sizes


def _small_records(settings: Settings, count: int, fields: int) -> Path:
    path = settings.folder / f"{count}x{fields}.minidb"
    if not path.exists():
        rows = np.broadcast_to(np.arange(16, dtype=np.uint8), (count, 16))
        bf.write_db({f"f{i}": rows for i in range(fields)}, path)
    return path


def _reading(fields: int) -> bytes:
    names = [f"f{i}" for i in range(fields)]
    reader = operator("CreateReader", ["db"], ["reader"], shuffle=1, batch_size=256)
    ops = [operator("CreateDB", [], ["db"]), reader, operator("Read", ["reader"], names)]
    return bf.NetDef(op=ops, external_output=names).SerializeToString()


def growth(settings: Settings) -> Iterator[Figure]:
    def epoch(count: int, fields: int) -> Callable[[], object]:
        path = _small_records(settings, int(count * settings.scale) + 1, fields)
        return lambda: sum(1 for _ in bf.stream(_reading(fields), db=path))

    def chain(operators: int) -> Callable[[], object]:
        net = bf.NetDef(op=[operator(("Relu", "Scale")[i % 2], ["x"], ["x"]) for i in range(operators)])

        def check_compile_and_run() -> None:
            with bf.Workspace() as workspace:
                workspace.feed("x", np.ones(1 << 14, np.float32))
                workspace.run(net, 3)

        return check_compile_and_run

    for what, small, large in [
        ("records, opening and one epoch", epoch(200_000, 1), epoch(2_000_000, 1)),
        ("fields, opening and one epoch", epoch(20_000, 20), epoch(20_000, 200)),
        ("operators (10,000), checked, compiled and run", chain(1000), chain(10_000)),
    ]:
        longer, shorter = (min(wall_seconds(work) for _ in range(3)) for work in (large, small))
        yield at_most("growth", f"10x the {what}", longer / shorter, "x", _TENFOLD_WITH_NOISE)
