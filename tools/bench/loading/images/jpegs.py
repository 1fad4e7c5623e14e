"""S6 and S7: a folder of JPEGs, shuffled, cropped at random to 224, flipped and normalised. And a `map=` function."""

import itertools
import math
import os
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import blobflow as bf
from blobflow.runtime.transforms.sample_context import default_threads
from blobflow.tools.bench import gpu_access
from blobflow.tools.bench.datasets import RECORDS
from blobflow.tools.bench.gpu_access import cuda_torch, require_gpu, wait_for_results
from blobflow.tools.bench.harness import (
    Figure,
    Settings,
    WrongResult,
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
from blobflow.tools.bench.loading.databases.streaming import data_loader
from blobflow.tools.bench.photos import MEAN, SIZE, STD, Photos

IMAGES = "images/s"
CPU_BATCH, GPU_BATCH, MAPPED_BATCH = 64, 256, 256
_WHOLE, _CROP = "decode, then crop", "decode the crop"  # DALI's two ways


def s6(settings: Settings) -> Iterator[Figure]:
    photos, seconds = Photos.in_folder(settings.folder, 1024 * settings.scale), settings.seconds
    dali = [(way, partial(isolated, _dali, photos, CPU_BATCH, way, None, seconds)) for way in (_WHOLE, _CROP)]
    loaders = trials_of(partial(_data_loader, CPU_BATCH, False), photos, (1, default_threads()), "workers", seconds)
    peers = [
        best_of("S6", "DALI", IMAGES, dali),
        best_of("S6", "tf.data", IMAGES, [("", partial(isolated, _tf_data, photos, seconds))]),
        best_of("S6", "DataLoader", IMAGES, loaders),
    ]
    yield from peers
    for what, cache, times in (("bf.stream on the CPU", 0, 1.8), ("bf.stream with cache, later epochs", 1, 10)):
        ours = Figure("S6", what, isolated(stream_rate, photos, CPU_BATCH, "cpu", cache, seconds), IMAGES)
        yield from (ours, against(ours, peers, times))


def s7_photos(settings: Settings) -> tuple[Photos, int]:
    """Returns S7's photos and batch size. An epoch is long enough that a decoder never meets a batch twice."""
    batch = settings.sized(GPU_BATCH, 4)
    return Photos.in_folder(settings.folder, settings.sized(32, 3) * batch * settings.scale), batch


def s7(settings: Settings) -> Iterator[Figure]:
    require_gpu()
    (photos, batch), workers = s7_photos(settings), max(1, default_threads() - 1)

    def trial(contender: Any, *arguments: object) -> Callable[[], float]:
        return partial(isolated, contender, photos, batch, *arguments, settings.seconds)

    ours = []
    for what, cache, floor in (("bf.stream on the GPU", 0, 15_000), ("bf.stream with cache, later epochs", 1, 150_000)):
        ours.append(at_least(attempt("S7", what, IMAGES, trial(stream_rate, "gpu", cache)), floor))
        yield ours[-1]
    measure = partial(isolated, _data_loader, batch, True, photos, workers, settings.seconds)
    yield (loader := attempt("S7", f"DataLoader ({workers} workers)", IMAGES, measure))
    yield from (against(figure, [loader], None, f"  {figure.what}, against it") for figure in ours)
    shares = [(f"{share:.0%} in hardware", trial(_dali, _CROP, share)) for share in (0.65, 0.9)]
    yield (dali := best_of("S7", "DALI", IMAGES, shares))
    yield against(ours[0], [dali], None, f"  {ours[0].what}, against it")


def stream_rate(photos: Photos, size: int, device: str, cache: int, seconds: float) -> float:
    with bf.stream(photos.path, device, image="train", size=SIZE, batch_size=size, shuffle=True, cache=cache) as stream:

        def batches() -> Iterator[tuple[Any, Any]]:
            return ((batch["image"], batch["label"]) for batch in stream)

        for _ in range(2):
            photos.check(batches())
        return warm_rate(batches, seconds, wait_for_results if device == "gpu" else None)


def _dali(photos: Photos, size: int, way: str, hardware_share: float | None, seconds: float) -> float:
    """Times DALI. With `hardware_share` it runs on the GPU, whose JPEG engines take that share of the images."""
    require("nvidia.dali", "DALI")
    from nvidia.dali import Pipeline, fn

    on_gpu = hardware_share is not None and gpu_access.TORCH_DEVICE == "cuda"
    decoding: dict[str, Any] = {"device": "mixed" if on_gpu else "cpu"}
    if hardware_share is not None:  # the hints spare the hardware decoder from allocating again for larger images
        decoding.update(hw_decoder_load=hardware_share, preallocate_width_hint=640, preallocate_height_hint=640)
    pipeline = Pipeline(batch_size=size, num_threads=default_threads(), device_id=0 if on_gpu else None, seed=0)
    with pipeline:
        files, label = fn.readers.file(file_root=str(photos.path), random_shuffle=True)
        if way == _CROP:
            x = fn.resize(fn.decoders.image_random_crop(files, **decoding), size=[SIZE, SIZE])
        else:
            x = fn.random_resized_crop(fn.decoders.image(files, **decoding), size=[SIZE, SIZE])
        x = fn.crop_mirror_normalize(x, mirror=fn.random.coin_flip(), mean=MEAN.tolist(), std=STD.tolist())
        pipeline.set_outputs(x, label)
    pipeline.build()

    def batches(count: int = math.ceil(photos.count / size)) -> Iterator[tuple[Any, Any]]:
        return (pipeline.run() for _ in range(count))  # each call returns once its batch is complete

    photos.check(([np.array(image) for image in x.as_cpu()], np.array(label.as_tensor())) for x, label in batches(4))
    return warm_rate(batches, seconds)


def _tf_data(photos: Photos, seconds: float) -> float:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    tf = imported("tensorflow", "TensorFlow")

    def load(path: Any, label: Any) -> tuple[Any, Any]:
        data = tf.io.read_file(path)
        corner, size, _ = tf.image.sample_distorted_bounding_box(
            tf.image.extract_jpeg_shape(data),
            tf.zeros([0, 0, 4]),
            min_object_covered=0,
            area_range=(0.08, 1),
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )
        window = tf.concat([corner[:2], size[:2]], 0)
        x = tf.image.decode_and_crop_jpeg(data, window, channels=3, dct_method="INTEGER_ACCURATE")
        x = tf.image.random_flip_left_right(tf.image.resize(x, (SIZE, SIZE), antialias=True))
        return (x - MEAN) / STD, label

    records = tf.data.Dataset.from_tensor_slices(tuple(map(list, zip(*photos.files(), strict=True))))
    batches = records.shuffle(photos.count).map(load, tf.data.AUTOTUNE).batch(CPU_BATCH).prefetch(2)
    photos.check(batches.as_numpy_iterator(), channels_last=True)
    return rate(lambda: sum(len(labels) for _, labels in batches), seconds)


class _Pictures:
    """A Dataset with torchvision's RandomResizedCrop and flip, on Pillow. Workers return uint8, converted later."""

    def __init__(self, photos: Photos) -> None:
        self._files = photos.files()

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, i: int) -> tuple[Any, int]:
        from PIL import Image

        path, label = self._files[i]
        with Image.open(path) as image:
            crop = image.resize((SIZE, SIZE), Image.Resampling.BILINEAR, _window(*image.size))
        return np.array(crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if random.random() < 0.5 else crop), label


def _window(width: int, height: int) -> tuple[int, int, int, int]:
    while True:
        area, ratio = width * height * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if across <= width and down <= height:
            left, top = random.randint(0, width - across), random.randint(0, height - down)
            return left, top, left + across, top + down


def _data_loader(size: int, on_gpu: bool, photos: Photos, workers: int, seconds: float) -> float:
    torch = cuda_torch() if on_gpu else imported("torch", "PyTorch")
    device, dataset = gpu_access.TORCH_DEVICE if on_gpu else "cpu", _Pictures(photos)
    # One long epoch, as a real data set has, so that the workers are not measured while they start or drain.
    sampler = torch.utils.data.RandomSampler(dataset, num_samples=1 << 40)
    loaded = iter(data_loader(dataset, size, workers, sampler=sampler, pin_memory=on_gpu))
    mean, scale = (torch.from_numpy(array[:, None, None]).to(device) for array in (MEAN, 1 / STD))

    def batches() -> Iterator[tuple[Any, Any]]:
        for pixels, labels in itertools.islice(loaded, 2 * workers):
            x = pixels.to(device, non_blocking=True).permute(0, 3, 1, 2)
            yield x.to(torch.float32, memory_format=torch.contiguous_format).sub_(mean).mul_(scale), labels

    photos.check(batches())
    return warm_rate(batches, seconds, torch.cuda.synchronize if on_gpu else None)


def mapped(settings: Settings) -> Iterator[Figure]:
    """Times `map=` over a dict of arrays, with a function that holds the GIL and one that mostly releases it."""
    for what, function, count, shape in (
        ("a small map= function", _jitter, 50_000, (32,)),
        ("a large map= function", _noise, 2_048, (3, 128, 128)),
    ):
        records = _Mapped(function, max(MAPPED_BATCH, int(count * settings.scale)), shape)
        loaders = trials_of(_mapped_loader, records, (0, default_threads()), "workers", settings.seconds)
        peer = best_of("map", "DataLoader", RECORDS, loaders)
        ours = Figure("map", f"bf.stream, {what}", isolated(_mapped_stream, records, settings.seconds), RECORDS)
        yield from (peer, ours, against(ours, [peer], None))


def _jitter(sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    return {"x": sample["x"] + np.float32(rng.random()), "label": sample["label"]}


def _noise(sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    return {"x": sample["x"] + rng.random(sample["x"].shape, np.float32), "label": sample["label"]}


class _Mapped:
    """Records for `mapped`: record i holds i, and either function adds less than 1. Indexing applies the function."""

    def __init__(self, function: Any, count: int, shape: tuple[int, ...]) -> None:
        self.function, self._count, self._shape = function, count, shape

    def load(self) -> dict[str, Any]:
        labels, self._rng = np.arange(self._count), np.random.default_rng(0)
        x = labels.astype(np.float32).repeat(math.prod(self._shape)).reshape(-1, *self._shape)
        self._arrays: dict[str, Any] = {"x": x, "label": labels}
        return self._arrays

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, i: int) -> Any:
        return self.function({name: array[i] for name, array in self._arrays.items()}, self._rng)


def _checked_rate(batches: Any, seconds: float) -> float:
    for batch in batches:
        added = np.asarray(batch["x"]).reshape(len(batch["label"]), -1)[:, 0] - np.asarray(batch["label"])
        if not (0 <= added.min() < added.max() <= 1):
            raise WrongResult("the function was not applied to each record")
    return rate(lambda: sum(len(batch["label"]) for batch in batches), seconds)


def _mapped_stream(records: _Mapped, seconds: float) -> float:
    with bf.stream(records.load(), map=records.function, batch_size=MAPPED_BATCH, shuffle=True) as stream:
        return _checked_rate(stream, seconds)


def _mapped_loader(records: _Mapped, workers: int, seconds: float) -> float:
    records.load()
    imported("torch", "PyTorch").set_num_threads(1)
    return _checked_rate(data_loader(records, MAPPED_BATCH, workers, shuffle=True), seconds)
