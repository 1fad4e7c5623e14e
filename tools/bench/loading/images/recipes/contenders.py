"""Times one recipe in blobflow, DataLoader, Albumentations or DALI. Each function returns records a second."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

import blobflow as bf
from blobflow.runtime.transforms.sample_context import default_threads
from blobflow.tools.bench import gpu_access
from blobflow.tools.bench.gpu_access import cuda_torch, wait_for_results
from blobflow.tools.bench.harness import Skip, imported, require, warm_rate
from blobflow.tools.bench.loading.databases.streaming import data_loader
from blobflow.tools.bench.loading.images.recipes.data import Records, check
from blobflow.tools.bench.loading.images.recipes.definitions import TIMM, Recipe, timm_net


def _timed(
    batches: Callable[[], Iterable[tuple[Any, Any]]], recipe: Recipe, records: Records, seconds: float, wait: Any = None
) -> float:
    check(batches(), recipe.sides, records.has_masks)
    return warm_rate(batches, seconds, wait)


def stream(recipe: Recipe, records: Records, device: str, seconds: float) -> float:
    source, keywords = records.for_stream(), dict[str, Any](batch_size=recipe.batch_size, shuffle=True)
    try:
        keywords["transform"] = recipe.transforms()
    except Skip:
        if recipe.transforms is not TIMM.transforms:
            raise
        source = timm_net(source, recipe.batch_size)
    if records.has_masks:
        keywords.update(image_field="jpg", mask_field="png")
    label = "cls" if records.has_masks else "label"
    with bf.stream(source, device, **keywords) as opened:

        def batches() -> Iterator[tuple[Any, Any]]:
            for batch in opened:
                labels = batch.pop(label)
                yield [value for name, value in batch.items() if not name.startswith("_")], labels

        return _timed(batches, recipe, records, seconds, wait_for_results if device == "gpu" else None)


class _Dataset:
    """Opens a record with Pillow, as torchvision's data sets do, and gives its views and its label."""

    def __init__(self, records: Records, make_transforms: Callable[[], list[Any]]) -> None:
        self.images = records.paths or records.small_images()
        self.masks, self.labels, self.transforms = records.mask_paths, records.labels.tolist(), make_transforms()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, i: int) -> tuple[list[Any], int]:
        from PIL import Image

        source = self.images[i]
        image = Image.open(source).convert("RGB") if isinstance(source, str) else Image.fromarray(source)
        if not self.masks:
            return [transform(image) for transform in self.transforms], self.labels[i]
        from torchvision.tv_tensors import Mask

        return list(self.transforms[0](image, Mask(Image.open(self.masks[i])))), self.labels[i]


class _OpenCvDataset(_Dataset):
    def __getitem__(self, i: int) -> tuple[list[Any], int]:
        cv2, source = imported("cv2", "OpenCV"), self.images[i]
        inputs = {"image": cv2.imread(source, cv2.IMREAD_COLOR_RGB) if isinstance(source, str) else source}
        if self.masks:
            inputs["mask"] = cv2.imread(self.masks[i], cv2.IMREAD_UNCHANGED)
        results = [transform(**inputs) for transform in self.transforms]
        return [result[name] for result in results for name in inputs], self.labels[i]


def torch_loader(recipe: Recipe, records: Records, on_gpu: bool, seconds: float) -> float:
    return _loader(_Dataset(records, recipe.transforms), recipe, records, on_gpu, seconds)


def albumentations(recipe: Recipe, records: Records, seconds: float) -> float:
    if not recipe.albumentations:
        raise Skip("it has no RandAugment")
    dataset = _OpenCvDataset(records, recipe.albumentations)
    imported("cv2", "OpenCV").setNumThreads(0)  # the workers already take every core
    return _loader(dataset, recipe, records, False, seconds)


def _loader(dataset: _Dataset, recipe: Recipe, records: Records, on_gpu: bool, seconds: float) -> float:
    torch = cuda_torch() if on_gpu else imported("torch", "PyTorch")
    device, workers = gpu_access.TORCH_DEVICE if on_gpu else "cpu", max(1, default_threads() - on_gpu)
    # One long epoch, as a real data set has, so that the workers are not measured while they start or drain.
    sampler = torch.utils.data.RandomSampler(dataset, num_samples=1 << 40)
    loaded = iter(data_loader(dataset, recipe.batch_size, workers, sampler=sampler, pin_memory=on_gpu))

    def batches() -> Iterator[tuple[Any, Any]]:
        for outputs, labels in itertools.islice(loaded, 2 * workers):
            yield [output.to(device, non_blocking=True) for output in outputs], labels

    return _timed(batches, recipe, records, seconds, torch.cuda.synchronize if on_gpu else None)


def dali(recipe: Recipe, records: Records, seconds: float) -> float:
    require("nvidia.dali", "DALI")
    from nvidia.dali import fn, pipeline_def

    size, labels = recipe.batch_size, records.labels
    small_images = None if records.photos else records.small_images()

    def random_rows() -> tuple[Any, Any]:
        assert small_images is not None
        rows = np.random.randint(records.count, size=size)
        return small_images[rows], labels[rows]

    def read(paths: list[str]) -> Any:
        return fn.readers.file(files=paths, labels=labels.tolist(), random_shuffle=True, initial_fill=4 * size, seed=0)

    def graph() -> Any:
        images, label = read(records.paths) if records.photos else fn.external_source(random_rows, 2, layout=["HWC"])
        masks = [read(records.mask_paths)[0]] if records.has_masks else []
        return (*recipe.dali(fn, images, *masks), label)

    pipeline = pipeline_def(enable_conditionals=True)(graph)(
        batch_size=size, num_threads=default_threads(), device_id=None, seed=0
    )
    pipeline.build()

    def batches() -> Iterator[tuple[Any, Any]]:
        for _ in range(min(4, math.ceil(records.count / size))):
            *outputs, label = pipeline.run()
            yield outputs, label

    as_arrays = (([_stacked(output) for output in outputs], _stacked(label)) for outputs, label in batches())
    check(as_arrays, recipe.sides, records.has_masks)
    return warm_rate(batches, seconds)


def _stacked(samples: Any) -> Any:
    return np.stack([np.array(sample) for sample in samples])
