"""Imports a model's files, in any supported format, as an ImportedModel."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from blobflow.importers.finding import OnnxFile, SingleNet, find_model, is_model
from blobflow.importers.imported_model import ImportedModel
from blobflow.importers.net_files import NetPair, import_pair, import_single_net
from blobflow.importers.predictor import import_predictor
from blobflow.importers.pruning import with_outputs
from blobflow.proto.errors import DataError, NetError

__all__ = ["ImportedModel", "import_model", "is_model"]


def import_model(
    path: Path, inputs: Sequence[str] | None, name: str | None, outputs: Sequence[str] | None = None
) -> ImportedModel:
    """Imports a model. With `outputs`, only the operators that those blobs need are translated and checked."""
    model = _import_format(path, inputs, name, outputs)
    return model if outputs is None else with_outputs(model, outputs)


def _import_format(
    path: Path, inputs: Sequence[str] | None, name: str | None, outputs: Sequence[str] | None
) -> ImportedModel:
    found = find_model(path)
    if isinstance(found, Path):
        return import_predictor(found, inputs, name, outputs)
    if name is not None:
        kind = "a pair of nets" if isinstance(found, NetPair) else "a single model"
        raise NetError(f"name= picks an export in a predictor database, but {path} is {kind}")
    if isinstance(found, NetPair):
        return import_pair(found, inputs, outputs)
    if isinstance(found, SingleNet):
        return import_single_net(*found, inputs, outputs)
    # These are imported late, because their rules and protobuf messages are slow to import.
    if isinstance(found, OnnxFile):
        if importlib.util.find_spec("onnx") is None:
            raise DataError(
                f"cannot read {path}: the onnx package is missing", 'install blobflow with its "onnx" extra'
            )
        from blobflow.importers.onnx.model import import_onnx

        return import_onnx(found.path, inputs, outputs)
    from blobflow.importers.paddle.program import import_paddle

    return import_paddle(found, inputs, outputs)
