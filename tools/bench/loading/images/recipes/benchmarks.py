"""The recipes' benchmarks, each beside the peers that are installed."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from blobflow.tools.bench.gpu_access import require_gpu
from blobflow.tools.bench.harness import Figure, Settings, against, attempt, isolated
from blobflow.tools.bench.loading.images.jpegs import IMAGES, s7_photos, stream_rate
from blobflow.tools.bench.loading.images.recipes import contenders
from blobflow.tools.bench.loading.images.recipes.data import LargePhotos, Records
from blobflow.tools.bench.loading.images.recipes.definitions import CIFAR, LARGE, MULTI_CROP, SEGMENTATION, TIMM, Recipe
from blobflow.tools.bench.photos import Photos


def _records_of(photos: Photos, has_masks: bool = False) -> Records:
    return Records(photos.count, photos, has_masks)


def _measured(target: str, what: str, contender: Callable[..., float], *arguments: object) -> Figure:
    return attempt(target, what, IMAGES, partial(isolated, contender, *arguments))


def _compare(target: str, recipe: Recipe, records: Records, seconds: float, times: float = 1) -> Iterator[Figure]:
    peers = []
    for what, contender, *more in (
        ("DataLoader", contenders.torch_loader, False),
        ("DataLoader with Albumentations", contenders.albumentations),
        ("DALI", contenders.dali),
    ):
        peers.append(_measured(target, what, contender, recipe, records, *more, seconds))
        yield peers[-1]
    ours = _measured(target, "bf.stream on the CPU", contenders.stream, recipe, records, "cpu", seconds)
    yield from (ours, against(ours, peers, times))


def s8(settings: Settings) -> Iterator[Figure]:
    records = _records_of(Photos.in_folder(settings.folder, 1024 * settings.scale))
    return _compare("S8", TIMM, records, settings.seconds, 2.5)


def s9(settings: Settings) -> Iterator[Figure]:
    require_gpu()
    (photos, batch), seconds = s7_photos(settings), settings.seconds
    recipe, records = replace(TIMM, batch_size=batch), _records_of(photos)
    yield (ours := _measured("S9", "bf.stream on the GPU", contenders.stream, recipe, records, "gpu", seconds))
    yield (plain := _measured("S9", "the same with S7's crop and flip", stream_rate, photos, batch, "gpu", 0, seconds))
    yield against(ours, [plain], 0.8, "  against that")
    yield (loader := _measured("S9", "DataLoader", contenders.torch_loader, recipe, records, True, seconds))
    yield against(ours, [loader], None, f"  {ours.what}, against it")


def cifar(settings: Settings) -> Iterator[Figure]:
    return _compare("CIFAR", CIFAR, Records(max(CIFAR.batch_size, int(50_000 * settings.scale))), settings.seconds)


def multicrop(settings: Settings) -> Iterator[Figure]:
    records = _records_of(Photos.in_folder(settings.folder, 256 * settings.scale))
    return _compare("views", MULTI_CROP, records, settings.seconds)


def segmentation(settings: Settings) -> Iterator[Figure]:
    records = _records_of(Photos.in_folder(settings.folder, 1024 * settings.scale), has_masks=True)
    records.write_masks()
    return _compare("masks", SEGMENTATION, records, settings.seconds)


def megapixels(settings: Settings) -> Iterator[Figure]:
    (folder := settings.folder / "large").mkdir(exist_ok=True)
    return _compare("12 MP", LARGE, _records_of(LargePhotos.in_folder(folder, 36 * settings.scale)), settings.seconds)
