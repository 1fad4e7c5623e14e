"""The built-in operators, a module per family. A module is imported when one of its operators is first asked for.

After adding, renaming or moving an operator, run `python -m blobflow.tools.operator_index` to regenerate index.py.
"""

import importlib
from typing import Any

from blobflow.operators.index import OPERATORS
from blobflow.runtime.op import registry, tuning
from blobflow.runtime.op.base import Operator


def load(name: str | None) -> None:
    """Registers the built-in operator with this name, if there is one, or with None all of them."""
    for module, names in OPERATORS.items():
        if name is None or name in names.split():
            importlib.import_module(f"{__name__}.{module}")


def _load_cpu_kernels() -> None:
    import blobflow.operators.kernels.cpu  # noqa: F401 (its modules register what they implement)


def _gpu_kernel(op: Operator, request: tuning.KernelRequest) -> tuning.Kernel | None:
    from blobflow.operators.kernels.gpu.selection import choose

    return choose(op, request)


def _gpu_subgraph_kernel(subgraph: Any, request: tuning.KernelRequest) -> tuning.KernelRecipe | None:
    from blobflow.operators.kernels.gpu.selection import choose_for_subgraph

    return choose_for_subgraph(subgraph, request)


def install() -> None:
    """Tells the runtime, which lies below, where the operators and their kernels are. Each loads on first use."""
    registry.loaders.append(load)
    registry.cpu_kernel_loaders.append(_load_cpu_kernels)
    tuning.choosers.append(_gpu_kernel)
    tuning.subgraph_choosers.append(_gpu_subgraph_kernel)
