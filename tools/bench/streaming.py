"""S1 to S3: an LMDB of TensorProtos, shuffled, in batches of 256, delivered as normalised float32."""

import math
import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import blobflow as bf
from blobflow.runtime.devices import get_device
from blobflow.tools.bench.datasets import BATCH, MEAN, STD, Images
from blobflow.tools.bench.harness import Figure, Settings, Skip, against, at_least, best_of, isolated, rate, require

RECORDS = "records/s"
SMALL, LARGE = (3, 32, 32), (3, 224, 224)

NET = f"""
op {{ type: "CreateDB"  output: "db" }}
op {{ type: "CreateReader"  input: "db"  output: "reader"
     arg {{ name: "batch_size"  i: {BATCH} }}  arg {{ name: "shuffle"  i: 1 }} }}
op {{ type: "Read"  input: "reader"  output: ["pixels", "label"] }}
op {{ type: "GivenTensorFill"  output: "mean"
     arg {{ name: "shape"  ints: [3, 1, 1] }}  arg {{ name: "values"  floats: {MEAN.ravel().tolist()} }} }}
op {{ type: "GivenTensorFill"  output: "scale"
     arg {{ name: "shape"  ints: [3, 1, 1] }}  arg {{ name: "values"  floats: {(1 / STD).ravel().tolist()} }} }}
op {{ type: "Cast"  input: "pixels"  output: "x"  arg {{ name: "to"  s: "float" }} }}
op {{ type: "Sub"  input: ["x", "mean"]  output: "x" }}
op {{ type: "Mul"  input: ["x", "scale"]  output: "x" }}
external_output: ["x", "label"]
""".encode()


def s1(settings: Settings) -> Iterator[Figure]:
    images, seconds = Images.in_lmdb(settings.folder, 100_000 * settings.scale, SMALL), settings.seconds
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    dali = [
        (f"{threads} threads, {way}", partial(isolated, _dali, images, threads, way, seconds))
        for threads in sorted({1, cores})
        for way in ("crop_mirror_normalize", "arithmetic")
    ]
    loaders = [
        (f"{n} workers", partial(isolated, _data_loader, images, n, "cpu", seconds)) for n in sorted({0, 1, cores})
    ]
    peers = [best_of("S1", "DALI", RECORDS, dali), best_of("S1", "DataLoader", RECORDS, loaders)]
    ours = Figure("S1", "bf.stream on the CPU", isolated(_stream, images, "cpu", False, seconds), RECORDS)
    yield from (*peers, ours, against(ours, peers, 8))
    yield Figure("S1", "Workspace.run and fetch, which copies", isolated(_workspace, images, seconds), RECORDS)


def s2(settings: Settings) -> Iterator[Figure]:
    for figure in _on_gpu("S2", settings, 400_000, SMALL, 15):
        yield at_least(figure, 4e6) if figure.what.startswith("bf.stream") and figure.unit == RECORDS else figure


def s3(settings: Settings) -> Iterator[Figure]:
    for figure in _on_gpu("S3", settings, 30_000, LARGE, 8):
        yield figure
        if figure.what.startswith("bf.stream") and figure.unit == RECORDS:
            yield at_least(Figure("S3", figure.what, (figure.value or 0) * math.prod(LARGE) / 1e9, "GB/s"), 28)


def require_gpu() -> None:
    try:
        get_device("gpu:0")
    except bf.DeviceError as error:
        raise Skip(error.message) from None


def _on_gpu(target: str, settings: Settings, count: int, shape: tuple[int, ...], times: float) -> Iterator[Figure]:
    require_gpu()
    images, seconds = Images.in_lmdb(settings.folder, count * settings.scale, shape), settings.seconds
    loaders = [
        (f"{n} workers, pinned", partial(isolated, _data_loader, images, n, "cuda", seconds)) for n in (4, 8, 14)
    ]
    peer = best_of(target, "DataLoader", RECORDS, loaders)
    ours = Figure(target, "bf.stream on the GPU", isolated(_stream, images, "gpu", False, seconds), RECORDS)
    yield from (peer, ours, against(ours, [peer], times))
    through_torch = [("", partial(isolated, _stream, images, "gpu", True, seconds))]
    yield best_of(target, "bf.stream, then torch.from_dlpack", RECORDS, through_torch)


def _stream(images: Images, device: str, to_torch: bool, seconds: float) -> float:
    convert: Any = None
    if to_torch:
        require("torch", "PyTorch")
        import torch

        convert = torch.from_dlpack
    with bf.stream(NET, device, db=images.path) as stream:

        def batches() -> Iterator[tuple[Any, Any]]:
            for batch in stream:
                yield (convert(batch["x"]), convert(batch["label"])) if convert else (batch["x"], batch["label"])

        def epoch() -> int:
            count = sum(len(labels) for _, labels in batches())
            if device == "gpu":
                get_device("gpu:0").xp.cuda.get_current_stream().synchronize()
            return count

        images.check(batches())
        return rate(epoch, seconds)


def _workspace(images: Images, seconds: float) -> float:
    net = bf.load_net(NET)
    net.op[0].arg.add(name="db", s=os.fsencode(images.path))
    with bf.Workspace() as workspace:

        def batches() -> Iterator[tuple[Any, Any]]:
            try:
                while True:
                    workspace.run(net)
                    yield workspace.fetch("x"), workspace.fetch("label")
            except bf.EndOfData:
                workspace.reader("reader").reset()

        images.check(batches())
        return rate(lambda: sum(len(labels) for _, labels in batches()), seconds)


def _dali(images: Images, threads: int, way: str, seconds: float) -> float:
    require("nvidia.dali", "DALI")
    from nvidia.dali import Pipeline, fn, types

    pipeline = Pipeline(batch_size=BATCH, num_threads=threads, device_id=None, prefetch_queue_depth=4, seed=0)
    with pipeline:
        pixels, label = fn.readers.caffe2(path=str(images.path), random_shuffle=True)
        if way == "arithmetic":
            x = (pixels - types.Constant(MEAN)) * types.Constant(1 / STD)
        else:
            planar = fn.reshape(pixels, layout="CHW")
            x = fn.crop_mirror_normalize(
                planar, mean=MEAN.ravel().tolist(), std=STD.ravel().tolist(), output_layout="CHW"
            )
        pipeline.set_outputs(x, label)
    return dali_rate(pipeline, images, seconds)


def dali_rate(pipeline: Any, images: Images, seconds: float) -> float:
    pipeline.build()

    def batches(count: int) -> Iterator[tuple[Any, Any]]:
        for _ in range(count):
            x, label = pipeline.run()
            yield np.asarray(x.as_tensor()), np.asarray(label.as_tensor())

    images.check(batches(images.count // BATCH), exactly_once=False)  # its batches straddle epochs
    return rate(lambda: sum(len(labels) for _, labels in batches(16)), seconds)


class _Records:
    """A Dataset as one would tune it: a batch at a time, straight into shared memory."""

    def __init__(self, images: Images) -> None:
        self._images = images
        self._transaction: Any = None

    def __len__(self) -> int:
        return self._images.count

    def __getitems__(self, ids: list[int]) -> tuple[Any, Any]:
        import lmdb
        import torch

        if self._transaction is None:
            self._transaction = lmdb.open(str(self._images.path), readonly=True, lock=False).begin(buffers=True)
        pixels = _shared((len(ids), *self._images.shape), torch.uint8)
        rows, labels, record = pixels.numpy().reshape(len(ids), -1), np.empty(len(ids), np.int32), bf.TensorProtos()
        for row, i in enumerate(ids):
            record.ParseFromString(self._transaction.get(b"%010d" % i))
            rows[row] = np.frombuffer(record.protos[0].byte_data, np.uint8)
            labels[row] = record.protos[1].int32_data[0]
        return pixels, torch.from_numpy(labels)


def _shared(shape: tuple[int, ...], dtype: Any) -> Any:
    """In a worker, memory that reaches the main process without a copy, as the default collate function uses."""
    import torch

    like = torch.empty(0, dtype=dtype)
    if torch.utils.data.get_worker_info() is None:
        return like.new_empty(shape)
    return like.new(like._typed_storage()._new_shared(math.prod(shape))).resize_(shape)


def data_loader(images: Images, workers: int, device: str) -> Any:
    """Of the pixels as they are stored, and the labels."""
    require("torch", "PyTorch")
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        raise Skip("this PyTorch has no CUDA")
    torch.set_num_threads(1 if workers else torch.get_num_threads())
    options = {"persistent_workers": True, "multiprocessing_context": "fork"} if workers else {}
    return torch.utils.data.DataLoader(
        _Records(images),
        BATCH,
        shuffle=True,
        num_workers=workers,
        pin_memory=device == "cuda",
        collate_fn=tuple,
        **options,
    )


def _data_loader(images: Images, workers: int, device: str, seconds: float) -> float:
    loader = data_loader(images, workers, device)
    import torch

    mean, scale = torch.from_numpy(MEAN).to(device), torch.from_numpy(1 / STD).to(device)

    def batches() -> Iterator[tuple[Any, Any]]:
        for pixels, labels in loader:
            yield (
                pixels.to(device, non_blocking=True).float().sub_(mean).mul_(scale),
                labels.to(device, non_blocking=True),
            )

    def epoch() -> int:
        count = sum(len(labels) for _, labels in batches())
        if device == "cuda":
            torch.cuda.synchronize()
        return count

    images.check(batches())
    return rate(epoch, seconds)
