"""The benchmarks by name."""

import importlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from blobflow.tools.bench.harness import Figure, Settings

# Maps each benchmark's name to the module that has a function of that name. The module is imported only to run it.
BENCHMARKS = {
    "s1": "loading.databases.streaming",
    "s2": "loading.databases.streaming",
    "s3": "loading.databases.streaming",
    "s4": "loading.queues.threads",
    "s5": "loading.sources",
    "sources": "loading.sources",
    "s10": "loading.python_data_sets",
    "s11": "loading.tables",
    "s12": "loading.remote.shards",
    "s13": "loading.queues.processes",
    "batching": "loading.batching",
    "formats": "loading.formats.sweep",
    "writing": "loading.databases.writing",
    "s6": "loading.images.jpegs",
    "s7": "loading.images.jpegs",
    "s8": "loading.images.recipes.benchmarks",
    "s9": "loading.images.recipes.benchmarks",
    "cifar": "loading.images.recipes.benchmarks",
    "multicrop": "loading.images.recipes.benchmarks",
    "segmentation": "loading.images.recipes.benchmarks",
    "megapixels": "loading.images.recipes.benchmarks",
    "mapped": "loading.images.jpegs",
    "scoring": "nets.scoring",
    "n3": "nets.caffe2",
    "n4": "nets.inference",
    "n8": "nets.inference",
    "n9": "nets.inference",
    "n10": "nets.inference",
    "operators": "nets.operators",
    "n5": "nets.gpu_nets",
    "n6": "nets.gpu_nets",
    "n7": "nets.training",
    "n11": "nets.gpu_nets",
    "decoders": "loading.images.decoders",
    "transfers": "loading.databases.transfers",
    "resnet": "nets.gpu_nets",
    "ray": "loading.clusters.ray_data",
    "startup": "footprint",
    "memory": "footprint",
    "growth": "footprint",
    "cold": "loading.databases.cold",
    "scale": "loading.scale",
    "soak": "soak",
}


def benchmark(name: str) -> Callable[["Settings"], Iterator["Figure"]]:
    return getattr(importlib.import_module(f"blobflow.tools.bench.{BENCHMARKS[name]}"), name)  # type: ignore[no-any-return]
