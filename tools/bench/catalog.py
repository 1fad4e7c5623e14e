"""The benchmarks by name."""

import importlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from blobflow.tools.bench.harness import Figure, Settings

# Maps each benchmark's name to the module that has a function of that name. The module is imported only to run it.
BENCHMARKS = {
    "s1": "loading.streaming",
    "s2": "loading.streaming",
    "s3": "loading.streaming",
    "s4": "loading.queues",
    "s5": "loading.sources",
    "sources": "loading.sources",
    "s10": "loading.python_data_sets",
    "s11": "loading.tables",
    "s12": "loading.remote",
    "s13": "loading.producers",
    "batching": "loading.batching",
    "formats": "loading.formats",
    "writing": "loading.writing",
    "s6": "loading.images",
    "s7": "loading.images",
    "s8": "loading.recipes.benchmarks",
    "s9": "loading.recipes.benchmarks",
    "cifar": "loading.recipes.benchmarks",
    "multicrop": "loading.recipes.benchmarks",
    "segmentation": "loading.recipes.benchmarks",
    "megapixels": "loading.recipes.benchmarks",
    "mapped": "loading.images",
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
    "decoders": "loading.decoders",
    "transfers": "loading.transfers",
    "resnet": "nets.gpu_nets",
    "ray": "loading.ray_data",
    "startup": "footprint",
    "memory": "footprint",
    "growth": "footprint",
    "cold": "loading.cold",
    "scale": "loading.scale",
    "soak": "soak",
}


def benchmark(name: str) -> Callable[["Settings"], Iterator["Figure"]]:
    return getattr(importlib.import_module(f"blobflow.tools.bench.{BENCHMARKS[name]}"), name)  # type: ignore[no-any-return]
