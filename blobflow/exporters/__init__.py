"""Writes models in other frameworks' formats."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path

from blobflow.importers import ImportedModel
from blobflow.proto.errors import DataError
from blobflow.runtime.ir.spec import Spec


def save_onnx(model: ImportedModel, inputs: Mapping[str, Spec], path: Path) -> None:
    """Writes a model as ONNX. `inputs` holds what is known of each of its inputs."""
    if importlib.util.find_spec("onnx") is None:
        raise DataError(f"cannot write {path}: the onnx package is missing", 'install blobflow with its "onnx" extra')
    from blobflow.exporters.onnx.export import export

    export(model, inputs, path)
