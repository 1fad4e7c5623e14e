"""S1 to S3: an LMDB of TensorProtos, shuffled, in batches of 256, delivered as normalised float32."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import blobflow as bf
from blobflow.runtime.transforms.sample_context import default_threads
from blobflow.tools.bench import gpu_access
from blobflow.tools.bench.datasets import BATCH, MEAN, RECORDS, STD, Images
from blobflow.tools.bench.gpu_access import cuda_torch, require_gpu, wait_for_results
from blobflow.tools.bench.harness import (
    Figure,
    Settings,
    against,
    at_least,
    attempt,
    best_of,
    imported,
    isolated,
    rate,
    require,
    trials_of,
    warm_rate,
)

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
    loaders = trials_of(_data_loader, images, (0, 1, cores), "workers", seconds)
    peers = [best_of("S1", "DALI", RECORDS, dali), best_of("S1", "DataLoader", RECORDS, loaders)]
    ours = Figure("S1", "bf.stream on the CPU", isolated(stream_rate, images, "cpu", False, seconds), RECORDS)
    yield from (*peers, ours, against(ours, peers, 8))
    yield Figure("S1", "Workspace.run and fetch, which copies", isolated(_workspace, images, seconds), RECORDS)


@dataclass(frozen=True)
class GpuCase:
    """The records of S2 or S3, and the unit of that target's rates."""

    target: str
    images: Images
    unit: str
    units_per_record: float


def s2_case(settings: Settings) -> GpuCase:
    count = settings.sized(400_000, 4 * BATCH) * settings.scale
    return GpuCase("S2", Images.in_lmdb(settings.folder, count, SMALL), RECORDS, 1)


def s3_case(settings: Settings) -> GpuCase:
    count, shape = settings.sized(80, 2) * BATCH * settings.scale, settings.sized(LARGE, (3, 40, 40))
    return GpuCase("S3", Images.in_lmdb(settings.folder, count, shape), "GB/s", math.prod(shape) / 1e9)


def s2(settings: Settings) -> Iterator[Figure]:
    require_gpu()
    return _on_gpu(s2_case(settings), 6e6, settings.seconds)


def s3(settings: Settings) -> Iterator[Figure]:
    require_gpu()
    return _on_gpu(s3_case(settings), 40, settings.seconds)


def _on_gpu(case: GpuCase, floor: float, seconds: float) -> Iterator[Figure]:
    def measured(what: str, contender: Any, *arguments: object) -> Figure:
        measure = partial(isolated, contender, case.images, *arguments, seconds)
        return attempt(case.target, what, case.unit, lambda: case.units_per_record * measure())

    cores = default_threads()
    workers = sorted({max(1, count) for count in (cores // 4, cores // 2, cores - 2)})
    yield (ours := at_least(measured("bf.stream on the GPU", stream_rate, "gpu", False), floor))
    yield (peer := measured(f"DataLoader (best of {', '.join(map(str, workers))} workers)", _best_loader, workers))
    yield against(ours, [peer], None)
    yield (through_torch := at_least(measured("bf.stream, then torch.from_dlpack", stream_rate, "gpu", True), floor))
    yield against(through_torch, [peer], None)


def stream_rate(images: Images, device: str, to_torch: bool, seconds: float, **keywords: Any) -> float:
    convert = cuda_torch().from_dlpack if to_torch else None
    with bf.stream(NET, device, db=images.path, **keywords) as stream:

        def batches() -> Iterator[tuple[Any, Any]]:
            for batch in stream:
                yield (convert(batch["x"]), convert(batch["label"])) if convert else (batch["x"], batch["label"])

        images.check(batches())
        return warm_rate(batches, seconds, wait_for_results if device == "gpu" else None)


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
    """A tuned PyTorch Dataset: it reads a batch at a time, straight into shared memory."""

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
    """Allocates a tensor. In a worker it is in shared memory, as with the default collate function, to save a copy."""
    import torch

    like = torch.empty(0, dtype=dtype)
    if torch.utils.data.get_worker_info() is None:
        return like.new_empty(shape)
    return like.new(like._typed_storage()._new_shared(math.prod(shape))).resize_(shape)


def data_loader(dataset: Any, size: int | None, workers: int, **options: Any) -> Any:
    """A PyTorch DataLoader whose workers, if it has any, last for all epochs and have one thread each."""
    torch = imported("torch", "PyTorch")
    if workers:
        torch.set_num_threads(1)
        options |= {"persistent_workers": True, "multiprocessing_context": "fork"}
    return torch.utils.data.DataLoader(dataset, size, num_workers=workers, **options)


def lmdb_loader(images: Images, workers: int, pinned: bool = False, endless: bool = False) -> Any:
    """A DataLoader of the pixels as they are stored, and the labels. An endless one joins its epochs into one."""
    torch, records = imported("torch", "PyTorch"), _Records(images)
    sampler = torch.utils.data.RandomSampler(records, num_samples=1 << 40 if endless else None)
    return data_loader(records, BATCH, workers, sampler=sampler, pin_memory=pinned, collate_fn=tuple)


def _best_loader(images: Images, worker_counts: Sequence[int], seconds: float) -> float:
    """Returns DataLoader's best rate onto the GPU. The settings share a process, since PyTorch is slow to start."""
    cuda_torch()
    return max(_data_loader(images, workers, seconds, on_gpu=True) for workers in worker_counts)


def _data_loader(images: Images, workers: int, seconds: float, on_gpu: bool = False) -> float:
    """Times DataLoader over one long epoch, so that its workers are not measured while they start or drain."""
    torch, device = imported("torch", "PyTorch"), gpu_access.TORCH_DEVICE if on_gpu else "cpu"
    loaded = iter(lmdb_loader(images, workers, pinned=on_gpu, endless=True))
    mean, scale = torch.from_numpy(MEAN).to(device), torch.from_numpy(1 / STD).to(device)

    def batches() -> Iterator[tuple[Any, Any]]:
        for pixels, labels in itertools.islice(loaded, 2 * max(2, workers)):  # as many as the workers load ahead
            yield (
                pixels.to(device, non_blocking=True).float().sub_(mean).mul_(scale),
                labels.to(device, non_blocking=True),
            )

    images.check(batches(), exactly_once=False)
    return warm_rate(batches, seconds, torch.cuda.synchronize if on_gpu else None)
